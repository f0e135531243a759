//! The promises hold under TLS and SASL, and between the backends.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use zk_mutex::ZkMutex;
use zookeeper_client::{Acl, AuthId, Permission};

use crate::support::secure::{PASSWORD, USER};
use crate::support::{
    Admin, Op, Relay, RelayAction, TEST_TIMEOUT, assert_busy, round_trip, unique_path, wait_until,
    wait_until_reconnected,
};
use crate::{OPEN, STRICT, builder, create_tls, plain_builder, strict_builder};

#[test]
fn backends_exclude_each_other() {
    let path = unique_path("both");
    let clients =
        [plain_builder(&OPEN.server.hosts()), builder(&OPEN.tls_hosts()).tls(create_tls(&OPEN))];
    let mutexes = clients.map(|c| ZkMutex::new(&c.connect().unwrap(), &path, ()).unwrap());
    for (holder, contender) in [(0, 1), (1, 0)] {
        let _guard = mutexes[holder].lock().unwrap();
        assert_busy(|| mutexes[contender].try_lock());
    }
    let counter = AtomicU32::new(0);
    thread::scope(|scope| {
        for mutex in mutexes.iter().cycle().take(8) {
            scope.spawn(|| {
                for _ in 0..25 {
                    let _guard = mutex.try_lock_for(TEST_TIMEOUT).unwrap();
                    let value = counter.load(SeqCst);
                    thread::yield_now();
                    counter.store(value + 1, SeqCst);
                }
            });
        }
    });
    assert_eq!(counter.into_inner(), 200);
}

#[test]
#[cfg(feature = "serde")]
fn large_value_is_updated_under_tls_at_low_bandwidth() {
    let relay = Relay::opaque(OPEN.tls_addr());
    let client = builder(&relay.hosts()).tls(create_tls(&OPEN)).connect().unwrap();
    let value = zk_mutex::StoredMutex::<String>::new(&client, unique_path("large")).unwrap();
    value.update(|text| *text = "x".repeat(250_000)).unwrap();
    // The read and the write each take a third of the session timeout.
    relay.set_bandwidth(Some(50_000));
    crate::support::Task::spawn(move || value.update(|text| text.push('y'))).join().unwrap();
    assert_eq!(client.stats().connections, 1);
}

#[test]
fn holder_and_waiter_reconnect_under_tls_and_sasl() {
    let (path, relay) = (unique_path("reconnect"), Relay::opaque(STRICT.tls_addr()));
    let clients = [(); 2].map(|()| strict_builder(&relay.hosts()).connect().unwrap());
    let [holder, waiter] = clients.each_ref().map(|c| ZkMutex::new(c, &path, ()).unwrap());
    let admin = Admin::connect_with_sasl(STRICT.server.hosts(), USER, PASSWORD);
    thread::scope(|scope| {
        let guard = holder.lock().unwrap();
        let token = guard.fencing_token().unwrap();
        let waiting = scope.spawn(|| waiter.try_lock_for(TEST_TIMEOUT).unwrap().fencing_token());
        let mut nodes = admin.wait_for_children(&path, 2);
        // The waiter has received its create reply once a later request is answered.
        assert!(round_trip(&clients[1]));
        for _ in 0..2 {
            relay.cut();
            for (node, client) in nodes.iter_mut().zip(&clients) {
                *node = wait_until_reconnected(&admin, &path, node, || round_trip(client));
            }
            guard.ensure_held().unwrap();
            assert_eq!(guard.fencing_token(), Ok(token));
            assert!(!waiting.is_finished());
        }
        drop(guard);
        assert!(waiting.join().unwrap().unwrap() > token);
    });
    assert_eq!(admin.children(&path), [""; 0]);
}

#[test]
fn dropped_connection_does_not_close_its_session() {
    let (path, relay) = (unique_path("dead"), Relay::opaque(OPEN.tls_addr()));
    let client = builder(&relay.hosts()).tls(create_tls(&OPEN)).connect().unwrap();
    let mutex = ZkMutex::new(&client, &path, ()).unwrap();
    let admin = Admin::connect(OPEN.server.hosts());
    let guard = mutex.lock().unwrap();
    let session = admin.owner(&format!("{path}/{}", admin.children(&path)[0]));
    // Without `CREATE` no migration is possible, so the client resumes the session.
    admin.set_acl(&path, &[Acl::new(Permission::READ | Permission::DELETE, AuthId::anyone())]);
    relay.cut();
    wait_until("the session is resumed", TEST_TIMEOUT, || {
        let stats = client.stats();
        stats.connections > stats.sessions && round_trip(&client)
    });
    assert_eq!(client.contenders(&path).unwrap()[0].session, Some(session));
    guard.ensure_held().unwrap();
}

#[test]
fn session_timeout_is_the_negotiated_value() {
    let [instant, second, minute] = [1, 1_000, 60_000].map(Duration::from_millis);
    for (requested, granted) in [(instant, second), (7 * second, 7 * second), (60 * minute, minute)]
    {
        let client = builder(&OPEN.tls_hosts()).tls(create_tls(&OPEN)).session_timeout(requested);
        assert_eq!(client.connect().unwrap().session_timeout(), granted);
    }
}

#[test]
fn repeatedly_set_watch_fires_once() {
    let (path, relay) = (unique_path("watch"), Relay::to(STRICT.server.addr()));
    let [holder, waiter] = [STRICT.server.hosts(), relay.hosts()]
        .map(|hosts| builder(&hosts).sasl_digest_md5(USER, PASSWORD).connect().unwrap());
    let [holder_mutex, waiter_mutex] =
        [&holder, &waiter].map(|c| Arc::new(ZkMutex::new(c, &path, ()).unwrap()));
    let guard = holder_mutex.lock().unwrap();
    let (sender, watch_requests) = mpsc::channel();
    relay.on_request(move |request| {
        if request.op == Op::GetData && request.path.contains("-lock-") {
            _ = sender.send(());
        }
        RelayAction::Pass
    });
    for _ in 0..10 {
        let _cancelled_request = waiter_mutex.request();
        watch_requests.recv_timeout(TEST_TIMEOUT).expect("the waiter watches the holder's node");
    }
    // The server has set the last watch before it answers a later read.
    waiter_mutex.contenders().unwrap();
    drop(guard);
    drop(waiter_mutex.lock().unwrap());
    wait_until("the client counts what the server sent", Duration::from_secs(10), || {
        relay.watch_events() > 0 && waiter.stats().watch_events == relay.watch_events()
    });
}

#[test]
fn dropping_the_client_closes_its_session() {
    let relay = Relay::to(STRICT.server.addr());
    relay.on_nth(1, RelayAction::CutAfter, |r| r.op == Op::Close);
    let client = builder(&relay.hosts()).sasl_digest_md5(USER, PASSWORD).connect().unwrap();
    assert_eq!(relay.faults(), 0);
    drop(client);
    wait_until("the server is requested to close it", TEST_TIMEOUT, || relay.faults() == 1);
}
