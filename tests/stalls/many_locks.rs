//! A client with many locks: 1,000, times `ZK_MUTEX_SCALE`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;
use std::{env, thread};

use parking_lot::{Mutex, RwLock};
use zk_mutex::{Client, ZkMutex};

use crate::support::{self, Op, Relay, RelayAction, Server, TEST_TIMEOUT, unique_path, wait_until};
use crate::{connect_with_long_timeout, create_mutex};

#[test]
fn dropped_connection_causes_writes_per_lock_only_with_migration() {
    let scale = env::var("ZK_MUTEX_SCALE").map_or(Ok(1), |scale| scale.parse());
    let count = 1000 * scale.expect("ZK_MUTEX_SCALE is a whole number");
    let relay = Relay::to(Server::shared().addr());
    let (client, root) = (connect_with_long_timeout(&relay.hosts()), unique_path("many"));
    let mutexes: Vec<_> =
        (0..count).map(|n| create_mutex(&client, &format!("{root}/{n}"))).collect();
    let (held, release_barrier) = (AtomicUsize::new(0), RwLock::new(()));
    thread::scope(|scope| {
        let _barrier_guard = release_barrier.write();
        // The locks are split among 50 threads, since sequential round trips would be slow.
        for chunk in mutexes.chunks(count / 50) {
            scope.spawn(|| {
                let acquire = |mutex| ZkMutex::try_lock_for(mutex, TEST_TIMEOUT).unwrap();
                let guards: Vec<_> = chunk.iter().map(acquire).collect();
                held.fetch_add(guards.len(), SeqCst);
                drop(release_barrier.read());
                assert!(guards.iter().all(|guard| guard.ensure_held().is_ok()));
            });
        }
        wait_until("all locks are held", 2 * TEST_TIMEOUT, || held.load(SeqCst) == count);
        disconnect_and_count_writes(&relay, &client, root, count);
    });
}

fn disconnect_and_count_writes(relay: &Relay, client: &Client, root: String, count: usize) {
    let requests = Arc::<Mutex<Vec<Op>>>::default();
    let recorded_requests = requests.clone();
    relay.on_request(move |request| {
        if request.path.starts_with(&root) {
            recorded_requests.lock().push(request.op);
        }
        RelayAction::Pass
    });
    let sent = |op| requests.lock().iter().filter(|sent| **sent == op).count();
    let replacement_count = if support::uses_zookeeper_crate() { count } else { 0 };

    let disconnected_at = Instant::now();
    relay.cut();
    create_mutex(client, &unique_path("after")).try_lock_for(TEST_TIMEOUT).map(drop).unwrap();
    wait_until("the old nodes are deleted", TEST_TIMEOUT, || sent(Op::Delete) >= replacement_count);
    println!(
        "{count} locks: next grant {:.1?} after the disconnect, {} creates, {} requests",
        disconnected_at.elapsed(),
        sent(Op::Create),
        requests.lock().len(),
    );
    assert_eq!([Op::Create, Op::SetData, Op::Delete].map(sent), [replacement_count; 3]);
}
