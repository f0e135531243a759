//! Acquisitions that survive the loss of their connection.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use zk_mutex::{Error, State, ZkMutexGuard, ZkRwLock, ZkRwLockWriteGuard, ZkSemaphore};

use crate::fixture::{
    DEFAULT_TIMEOUT, Fixture, LONG_TIMEOUT, SECOND, SHORT_TIMEOUT, acquire, connect,
    connect_first_to, create_mutex,
};
use crate::support::{
    Op, RelayAction, Server, Task, WAIT_TIMEOUT, round_trip, uses_zookeeper_crate, wait_until,
    wait_until_reconnected,
};

#[test]
fn two_consecutive_migrations_keep_token() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let mut node = fixture.list_nodes().remove(0);
    let original = fixture.admin.stat(&format!("{}/{node}", fixture.path)).unwrap().czxid;
    let other_waiter = fixture.spawn_waiter(&fixture.other_client);
    for _ in 0..2 {
        fixture.relay.cut();
        node = fixture.wait_until_reconnected(&node);
    }
    // The token is first requested here, after its original node has been deleted.
    assert_eq!(guard.fencing_token(), Ok(original));
    assert!(!other_waiter.is_done(), "the other client acquired the lock");
    assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
    assert!(other_waiter.join().token > original);
}

#[test]
fn holder_survives_first_session_on_unresponsive_connection() {
    let fixture = Fixture::new(DEFAULT_TIMEOUT);
    let mutex = fixture.create_mutex();
    let (guard, other_waiter) = (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
    let node = fixture.list_nodes().remove(0);
    fixture.relay.silence_open_connections();
    assert_eq!(guard.hold_for(DEFAULT_TIMEOUT + SECOND), Ok(()));
    fixture.wait_until_reconnected(&node);
    assert!(!other_waiter.is_done(), "the other client acquired the lock");
    drop(guard);
    other_waiter.join();
}

#[test]
fn waiter_keeps_queue_position_on_unresponsive_connection() {
    let fixture = Fixture::new(DEFAULT_TIMEOUT);
    let holder = create_mutex(&fixture.other_client, &fixture.path);
    let guard = acquire(&holder);
    let (waiter, behind) =
        (fixture.spawn_waiter(&fixture.client), fixture.spawn_waiter(&fixture.other_client));
    fixture.wait_until_settled();
    fixture.relay.silence_open_connections();
    // The watch event for this release never arrives.
    drop(guard);
    assert!(waiter.join().at < behind.join().at);
}

#[test]
fn holder_fails_over_from_unresponsive_host() {
    let mut fixture = Fixture::new(DEFAULT_TIMEOUT);
    let (client, _second_relay) =
        connect_first_to(&fixture.relay.hosts(), Server::shared(), DEFAULT_TIMEOUT);
    fixture.client = client;
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let node = fixture.list_nodes().remove(0);
    fixture.relay.silence();
    fixture.wait_until_reconnected(&node);
    assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
    fixture.wait_until_empty();
}

#[test]
fn lock_is_acquired_migrated_and_handed_over_with_300_ms_round_trip() {
    let mut fixture = Fixture::new(DEFAULT_TIMEOUT);
    fixture.relay.set_round_trip(Duration::from_millis(300));
    fixture.client = connect(&fixture.relay.hosts(), DEFAULT_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let (other_waiter, local) =
        (fixture.spawn_waiter(&fixture.other_client), fixture.spawn_waiter(&fixture.client));
    let node = fixture.list_nodes().remove(0);
    fixture.relay.cut();
    fixture.wait_until_reconnected(&node);
    assert!(!other_waiter.is_done(), "the other client acquired the lock");
    assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
    assert!(other_waiter.join().at < local.join().at);
    fixture.wait_until_empty();
}

#[test]
fn release_during_each_migration_step_leaves_no_node() {
    for step in [Op::Create, Op::SetData, Op::Delete] {
        for arrives_late in [true, false] {
            println!("{step:?}, arrives late: {arrives_late}");
            let fixture = Fixture::new(LONG_TIMEOUT);
            let mutex = fixture.create_mutex();
            let (guard, other_waiter) =
                (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
            let path = format!("{}/", fixture.path);
            fixture
                .relay
                .on_nth(1, RelayAction::Stall, move |r| r.op == step && r.path.contains(&path));
            fixture.relay.cut();
            fixture.wait_for_fault();
            drop(guard);
            if arrives_late {
                fixture.relay.heal()
            } else {
                fixture.relay.cut()
            }
            other_waiter.join();
            fixture.wait_until_settled();
            fixture.wait_until_empty();
        }
    }
}

#[test]
fn create_applied_after_disconnect_is_removed_with_its_session() {
    let fixture = Fixture::new(Duration::from_secs(8));
    fixture.admin.create(&fixture.path, "");
    fixture.relay.on_nth(1, RelayAction::Stall, |request| request.op == Op::Create);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    fixture.relay.heal();
    wait_until("both creates are applied", WAIT_TIMEOUT, || {
        fixture.admin.stat(&fixture.path).is_some_and(|directory| directory.cversion >= 2)
    });
    let other_waiter = fixture.spawn_waiter(&fixture.other_client);
    drop(guard);
    other_waiter.join();
    fixture.wait_until_empty();
}

#[test]
fn holder_whose_node_is_deleted_during_outage_is_lost_and_leaves_no_replacement_node() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let (ours, successor) =
        (fixture.create_mutex(), create_mutex(&fixture.other_client, &fixture.path));
    let guard = acquire(&ours);
    fixture.relay.refuse();
    fixture.admin.delete(&format!("{}/{}", fixture.path, fixture.list_nodes()[0]));
    let next = acquire(&successor);
    let nodes = fixture.list_nodes();
    fixture.relay.heal();
    assert_eq!(guard.hold_for(WAIT_TIMEOUT), Err(Error::Lost));
    wait_until("the replacement node is deleted", WAIT_TIMEOUT, || fixture.list_nodes() == nodes);
    assert_eq!(next.ensure_held(), Ok(()));
}

#[test]
fn downgraded_guard_migrates_as_reader() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let rw_lock = |client| ZkRwLock::new(client, &fixture.path, ()).unwrap();
    let (ours, theirs) = (rw_lock(&fixture.client), rw_lock(&fixture.other_client));
    let guard = ours.try_write_for(WAIT_TIMEOUT).unwrap();
    let (node, token) = (fixture.list_nodes().remove(0), guard.fencing_token().unwrap());
    let guard = ZkRwLockWriteGuard::downgrade(guard);
    let node = fixture.wait_for_replacement_node(&node);
    fixture.relay.cut();
    assert!(fixture.wait_until_reconnected(&node).contains("__READ__"));
    assert!(theirs.try_write_for(Duration::from_millis(200)).is_err());
    drop(theirs.try_read_for(WAIT_TIMEOUT).unwrap());
    assert_eq!((guard.ensure_held(), guard.fencing_token()), (Ok(()), Ok(token)));
    drop(guard);
    fixture.wait_until_empty();
}

#[test]
fn old_and_replacement_nodes_count_as_one_permit() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let semaphore = |client| ZkSemaphore::new(client, &fixture.path, 2).unwrap();
    let (ours, second, third) = (
        semaphore(&fixture.client),
        semaphore(&fixture.other_client),
        semaphore(&fixture.other_client),
    );
    let permit = ours.try_acquire_for(WAIT_TIMEOUT).unwrap();
    let node = fixture.list_nodes().remove(0);
    fixture.relay.on_nth(1, RelayAction::Stall, |request| request.op == Op::Delete);
    fixture.relay.cut();
    fixture.wait_for_fault();
    assert_eq!(fixture.list_nodes().len(), 2);
    assert_eq!(second.contenders().unwrap().len(), 1);
    let _second = second.try_acquire_for(WAIT_TIMEOUT).unwrap();
    let third = fixture.enqueue(|| Task::spawn(move || drop(third.acquire().unwrap())));
    fixture.relay.heal();
    fixture.wait_for_replacement_node(&node);
    fixture.wait_until_settled();
    assert!(!third.is_done(), "three permits are held, but the limit is two");
    drop(permit);
    third.join();
}

#[test]
fn all_acquisitions_of_client_migrate_together() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let path = |n| format!("{}/{n}", fixture.path);
    let mutexes: Vec<_> = (0..200).map(|n| create_mutex(&fixture.client, &path(n))).collect();
    let guards: Vec<_> = mutexes.iter().map(acquire).collect();
    let before: Vec<_> = (0..200).map(|n| fixture.admin.children(&path(n)).remove(0)).collect();
    fixture.relay.cut();
    for (n, (guard, node)) in guards.iter().zip(before).enumerate() {
        wait_until_reconnected(&fixture.admin, &path(n), &node, || round_trip(&fixture.client));
        assert_eq!(guard.ensure_held(), Ok(()));
    }
}

#[test]
fn client_dropped_while_disconnected_lets_its_session_expire() {
    let mut fixture = Fixture::new(SHORT_TIMEOUT);
    let mutex = fixture.create_mutex();
    let (guard, other_waiter) = (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
    fixture.relay.refuse();
    drop(guard);
    drop(mutex);
    fixture.client = fixture.other_client.clone();
    let requests = fixture.relay.requests();
    fixture.relay.heal();
    other_waiter.join();
    // An attempt that began before the drop may still open and close its sessions.
    let max_request_count = if uses_zookeeper_crate() { 3 } else { 1 };
    assert!(
        fixture.relay.requests() <= requests + max_request_count,
        "the dropped client still sends requests"
    );
}

#[test]
fn new_key_as_first_lock_on_connection_opens_no_extra_connection() {
    if uses_zookeeper_crate() {
        // That backend has no `multi`.
        return;
    }
    let fixture = Fixture::new(LONG_TIMEOUT);
    let lock_key = |key: u32| {
        drop(acquire(&create_mutex(&fixture.client, &format!("{}/{key}", fixture.path))))
    };
    // After 32 new keys the client predicts another, and creates its directory in a `multi`.
    (0..32).for_each(lock_key);
    for key in 32..37 {
        let connections_before = fixture.client.stats().connections;
        fixture.relay.cut();
        wait_until("the client has a new connection", WAIT_TIMEOUT, || {
            fixture.client.stats().connections > connections_before
        });
        round_trip(&fixture.client);
        let connections = fixture.relay.connections();
        lock_key(key);
        assert_eq!(fixture.relay.connections(), connections);
    }
}

#[test]
fn close_just_after_a_dropped_connection_frees_the_lock() {
    // `close` waits for a limited time, which a reconnect can exceed on a busy machine.
    let has_closed_in_time = |_| {
        let fixture = Fixture::new(LONG_TIMEOUT);
        let mutex = fixture.create_mutex();
        let guard = acquire(&mutex);
        fixture.relay.refuse();
        wait_until("the client is disconnected", WAIT_TIMEOUT, || {
            fixture.client.state() == State::Reconnecting
        });
        let start = Instant::now();
        thread::scope(|scope| {
            scope.spawn(|| fixture.client.close());
            wait_until("the guard is lost", WAIT_TIMEOUT, || guard.ensure_held().is_err());
            fixture.relay.heal();
        });
        // `close` stops waiting for the reconnect after 633 ms.
        let is_in_time = start.elapsed() < SECOND * 3 / 5;
        assert!(!is_in_time || fixture.list_nodes().is_empty(), "the lock is still held");
        is_in_time
    };
    assert!((0..30).any(has_closed_in_time), "no close was in time");
}

#[test]
fn first_request_of_a_thread_is_granted_first_after_an_outage_longer_than_the_lease() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    let mutex = Arc::new(fixture.create_mutex());
    let [mut first, mut second] = [mutex.request(), mutex.request()];
    wait_until("the first is granted", WAIT_TIMEOUT, || fixture.client.stats().grants > 0);
    fixture.relay.refuse();
    wait_until("the lease has expired", WAIT_TIMEOUT, || fixture.client.stats().losses > 0);
    fixture.relay.heal();
    drop(first.wait_for(WAIT_TIMEOUT).unwrap());
    drop(second.wait_for(WAIT_TIMEOUT).unwrap());
    fixture.wait_until_empty();
}
