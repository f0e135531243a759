//! The library's other writes, replayed on top of a snapshot that already contains them.

use std::time::Duration;

use zk_mutex::naive::NaiveMutex;
use zk_mutex::{
    Client, Start, StoredMutex, ZkMutex, ZkRwLock, ZkRwLockWriteGuard, ZkSemaphore, lock_all,
};

use crate::fixture::Fixture;
use crate::support::held_locks::HeldLocks;
use crate::support::{WAIT_TIMEOUT, round_trip, wait_until_reconnected};

fn increment_counter(client: &Client, path: &str, count: u64) {
    let counter = StoredMutex::<u64>::new(client, path).unwrap();
    for _ in 0..count {
        counter.update(|value| *value += 1).unwrap();
    }
}

fn load_counter(client: &Client, path: &str) -> u64 {
    StoredMutex::<u64>::new(client, path).unwrap().load().unwrap()
}

#[test]
fn value_stored_during_snapshot_survives_two_restarts() {
    let fixture = Fixture::start();
    let path = "/state/tenant/counter";
    let first_holder = HeldLocks::acquire(fixture.connect(), &[path.to_owned()]);

    let snapshot = fixture.start_snapshot();
    // This leaves /state/tenant without a lock node or a value below it.
    first_holder.release();
    increment_counter(&fixture.connect(), path, 3);
    snapshot.finish();

    // The first restart replays, and writes a snapshot of the nodes that listings reach.
    for restart_count in 1..=2 {
        fixture.server.restart();
        assert_eq!(load_counter(&fixture.connect(), path), 3, "after {restart_count} restarts");
    }
}

#[test]
fn deleted_values_and_last_starts_survive_replay() {
    let fixture = Fixture::start();
    fixture.admin.create("/state", "");
    let client = fixture.connect_with_credentials();
    let (reused_path, deleted_path) = ("/state/reused", "/state/deleted");
    let interval = Duration::from_hours(1);
    increment_counter(&client, reused_path, 5);

    let snapshot = fixture.start_snapshot();
    increment_counter(&client, deleted_path, 1);
    for path in [reused_path, deleted_path] {
        StoredMutex::<u64>::new(&client, path).unwrap().delete().unwrap();
    }
    increment_counter(&client, reused_path, 2);
    assert_eq!(client.record_start(reused_path, interval), Ok(Start::Recorded));
    snapshot.finish();
    increment_counter(&client, reused_path, 1);

    fixture.assert_restart_preserves_tree();
    fixture.assert_restart_preserves_tree();
    assert_eq!(load_counter(&client, reused_path), 3);
    assert_eq!(load_counter(&client, deleted_path), 0);
    assert!(matches!(client.record_start(reused_path, interval), Ok(Start::TooSoon(_))));
}

#[test]
fn multis_downgrades_and_migrations_survive_replay() {
    let fixture = Fixture::start();
    fixture.admin.create("/locks", "");
    let client = fixture.connect_with_credentials();
    let create_mutex = |index| ZkMutex::new(&client, format!("/locks/{index}"), ()).unwrap();
    let mutexes: Vec<_> = (0..10).map(create_mutex).collect();
    let rw_lock = ZkRwLock::new(&client, "/locks/table", ()).unwrap();
    let semaphore = ZkSemaphore::new(&client, "/locks/pool", 2).unwrap();
    let write_guard = rw_lock.write().unwrap();

    let snapshot = fixture.start_snapshot();
    drop(lock_all(&mutexes).unwrap());
    let guards = lock_all(&mutexes).unwrap();
    let permit = semaphore.acquire().unwrap();
    let node = fixture.admin.wait_for_children("/locks/pool", 1).remove(0);
    let read_guard = ZkRwLockWriteGuard::downgrade(write_guard);
    fixture.relay.cut();
    wait_until_reconnected(&fixture.admin, "/locks/pool", &node, || round_trip(&client));
    snapshot.finish();

    fixture.assert_restart_preserves_tree();
    assert!(round_trip(&client));
    assert!(guards.iter().all(|guard| guard.ensure_held().is_ok()));
    assert_eq!((read_guard.ensure_held(), permit.ensure_held()), (Ok(()), Ok(())));
}

#[test]
fn naive_handovers_and_closed_sessions_survive_replay() {
    let fixture = Fixture::start();
    let create_mutex = |client: &Client| NaiveMutex::new(client, "/locks/job", ()).unwrap();
    let last_mutex = create_mutex(&fixture.connect_with_credentials());
    let guard = last_mutex.try_lock_for(WAIT_TIMEOUT).unwrap();

    let snapshot = fixture.start_snapshot();
    drop(guard);
    for _ in 0..3 {
        let client = fixture.connect_with_credentials();
        let mutex = create_mutex(&client);
        let _guard = mutex.try_lock_for(WAIT_TIMEOUT).unwrap();
        client.close();
    }
    let _guard = last_mutex.try_lock_for(WAIT_TIMEOUT).unwrap();
    snapshot.finish();

    fixture.assert_restart_preserves_tree();
}
