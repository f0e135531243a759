//! A client with credentials locks under an operator's open directory, so that only the client's
//! nodes use its ACL. The server frees the id of an ACL with the last node that uses it.

use zk_mutex::naive::NaiveMutex;
use zk_mutex::{Client, ZkMutex};

use crate::fixture::Fixture;
use crate::support::WAIT_TIMEOUT;
use crate::support::held_locks::HeldLocks;

const LOCK_PATH: &str = "/locks/job";
const HANDOVER_COUNT: usize = 3;

/// Passes the lock from one new client to the next during a snapshot, and restarts the server.
fn assert_restart_after_handovers(fixture: &Fixture) {
    let paths = [LOCK_PATH.to_owned()];
    let mut holder = HeldLocks::acquire(fixture.connect_with_credentials(), &paths);
    let snapshot = fixture.start_snapshot();
    for _ in 0..HANDOVER_COUNT {
        holder.release();
        holder = HeldLocks::acquire(fixture.connect_with_credentials(), &paths);
    }
    snapshot.finish();

    fixture.assert_restart_preserves_tree();
    assert_eq!(holder.find_double_grants(&fixture.connect_with_credentials()), [""; 0]);
    assert_eq!(holder.count_valid_guards(), 1);
}

#[test]
fn server_restarts_after_handovers_under_operator_parent() {
    let fixture = Fixture::start();
    fixture.admin.create("/locks", "");
    assert_restart_after_handovers(&fixture);
}

#[test]
fn server_restarts_after_handovers_in_operator_lock_directory() {
    let fixture = Fixture::start();
    fixture.admin.create(LOCK_PATH, "");
    assert_restart_after_handovers(&fixture);
}

#[test]
fn server_restarts_when_acl_is_unused_at_snapshot_start() {
    let fixture = Fixture::start();
    fixture.admin.create(LOCK_PATH, "");
    let mutex = ZkMutex::new(&fixture.connect_with_credentials(), LOCK_PATH, ()).unwrap();
    // Each hold takes a new ACL id, so the replay assigns a lower id than the snapshot contains.
    for _ in 0..HANDOVER_COUNT {
        drop(mutex.try_lock_for(WAIT_TIMEOUT).unwrap());
    }
    let snapshot = fixture.start_snapshot();
    let guard = mutex.try_lock_for(WAIT_TIMEOUT).unwrap();
    snapshot.finish();
    drop(guard);

    fixture.assert_restart_preserves_tree();
    assert_eq!(mutex.try_lock_for(WAIT_TIMEOUT).unwrap().ensure_held(), Ok(()));
}

#[test]
fn server_restarts_after_naive_handover_in_operator_lock_directory() {
    let fixture = Fixture::start();
    fixture.admin.create(LOCK_PATH, "");
    let create_mutex = |client: &Client| NaiveMutex::new(client, LOCK_PATH, ()).unwrap();
    let first_client = fixture.connect_with_credentials();
    let first_mutex = create_mutex(&first_client);
    let first_guard = first_mutex.try_lock_for(WAIT_TIMEOUT).unwrap();

    let snapshot = fixture.start_snapshot();
    drop(first_guard);
    first_client.close();
    let second_mutex = create_mutex(&fixture.connect_with_credentials());
    let _second_guard = second_mutex.try_lock_for(WAIT_TIMEOUT).unwrap();
    snapshot.finish();

    fixture.assert_restart_preserves_tree();
}
