//! An operator deletes nodes manually.

use zk_mutex::naive::NaiveMutex;
use zk_mutex::{Error, ZkMutexGuard, ZkRwLock, ZkRwLockWriteGuard, ZkSemaphore};

use crate::fixture::{Fixture, LONG_TIMEOUT, SECOND, SHORT_TIMEOUT, acquire, create_mutex};
use crate::support::{Task, WAIT_TIMEOUT, wait_until};

fn delete_node(fixture: &Fixture, index: usize) {
    assert!(fixture.admin.delete(&format!("{}/{}", fixture.path, fixture.list_nodes()[index])));
}

#[test]
fn holder_whose_node_is_deleted_is_lost() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let mutex = fixture.create_mutex();
    let (guard, other_waiter) = (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
    let token = guard.fencing_token().unwrap();
    delete_node(&fixture, 0);
    assert_eq!(guard.hold_for(WAIT_TIMEOUT), Err(Error::Lost));
    assert!(other_waiter.join().token > token);
    assert_eq!(ZkMutexGuard::unlock(guard), Err(Error::Lost));
}

#[test]
fn holder_whose_node_is_deleted_after_a_reconnect_is_lost() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let node = fixture.list_nodes().remove(0);
    fixture.relay.cut();
    fixture.wait_until_reconnected(&node);
    delete_node(&fixture, 0);
    assert_eq!(guard.hold_for(WAIT_TIMEOUT), Err(Error::Lost));
}

#[test]
fn waiter_whose_node_is_deleted_requeues_at_tail() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let holder = create_mutex(&fixture.other_client, &fixture.path);
    let guard = acquire(&holder);
    let (waiter, behind) =
        (fixture.spawn_waiter(&fixture.client), fixture.spawn_waiter(&fixture.other_client));
    delete_node(&fixture, 1);
    // The client may use a cached listing for 100 ms.
    assert_eq!(guard.hold_for(SECOND), Ok(()));
    drop(guard);
    let (first, second) = (behind.join(), waiter.join());
    assert!(first.at < second.at && first.token < second.token, "{first:?} {second:?}");
    fixture.wait_until_empty();
}

#[test]
fn deleting_the_directory_loses_the_holder_and_requeues_the_waiters() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let token = guard.fencing_token().unwrap();
    let waiters = [&fixture.other_client, &fixture.client, &fixture.other_client]
        .map(|client| fixture.spawn_waiter(client));
    // A waiter may use a cached listing for 100 ms, which would hide the deletion.
    assert_eq!(guard.hold_for(SECOND), Ok(()));
    fixture.admin.delete_all(&fixture.path);
    assert_eq!(guard.hold_for(WAIT_TIMEOUT), Err(Error::Lost));
    drop(guard);
    for waiter in waiters {
        assert!(waiter.join().token > token);
    }
    fixture.wait_until_empty();
}

#[test]
fn migration_does_not_recreate_deleted_directory() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    fixture.relay.refuse();
    fixture.admin.delete_all(&fixture.path);
    fixture.relay.heal();
    assert_eq!(guard.hold_for(WAIT_TIMEOUT), Err(Error::Lost));
    assert!(!fixture.admin.exists(&fixture.path));
}

#[test]
fn waiter_behind_lost_local_guard_does_not_block_other_clients() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let (local, other_waiter) =
        (fixture.spawn_waiter(&fixture.client), fixture.spawn_waiter(&fixture.other_client));
    delete_node(&fixture, 0);
    let passed = other_waiter.join();
    wait_until("no contender is left", WAIT_TIMEOUT, || mutex.contenders() == Ok(Vec::new()));
    assert!(!local.is_done(), "two guards of one client exist");
    drop(guard);
    assert!(local.join().token > passed.token);
    fixture.wait_until_empty();
}

#[test]
fn local_successor_waits_for_a_lost_guard_to_be_dropped() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    let mutex = fixture.create_mutex();
    let (guard, successor) = (acquire(&mutex), fixture.spawn_waiter(&fixture.client));
    fixture.relay.refuse();
    fixture.wait_until_empty();
    let changes = || fixture.admin.stat(&fixture.path).unwrap().cversion;
    let before = changes();
    fixture.relay.heal();
    wait_until("the successor has queued again", WAIT_TIMEOUT, || changes() > before);
    fixture.wait_until_settled();
    fixture.wait_until_empty();
    assert!(!successor.is_done(), "two guards of one client exist");
    drop(guard);
    successor.join();
}

#[test]
fn reader_behind_lost_local_writer_blocks_no_other_client_and_is_granted_on_downgrade() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let rw_lock = || ZkRwLock::new(&fixture.client, &fixture.path, ()).unwrap();
    let (writer, reader) = (rw_lock(), rw_lock());
    let guard = writer.try_write_for(WAIT_TIMEOUT).unwrap();
    let local = fixture.enqueue(|| Task::spawn(move || reader.read().map(drop)));
    let other_waiter = fixture.spawn_waiter(&fixture.other_client);
    delete_node(&fixture, 0);
    other_waiter.join();
    assert!(!local.is_done(), "one client has a read guard and a write guard at once");
    let _read = ZkRwLockWriteGuard::downgrade(guard);
    assert_eq!(local.join(), Ok(()));
}

#[test]
fn lost_permit_counts_only_against_its_own_client() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let semaphore = |client| ZkSemaphore::new(client, &fixture.path, 2).unwrap();
    let (ours, theirs) = (semaphore(&fixture.client), semaphore(&fixture.other_client));
    let lost = ours.try_acquire_for(WAIT_TIMEOUT).unwrap();
    let foreign = theirs.try_acquire_for(WAIT_TIMEOUT).unwrap();
    delete_node(&fixture, 0);
    assert_eq!(lost.hold_for(WAIT_TIMEOUT), Err(Error::Lost));
    let _second = ours.try_acquire_for(WAIT_TIMEOUT).unwrap();

    let third = semaphore(&fixture.client);
    let local = fixture.enqueue(|| Task::spawn(move || third.acquire().map(drop)));
    drop(foreign);
    drop(theirs.try_acquire_for(WAIT_TIMEOUT).unwrap());
    assert!(!local.is_done(), "three permits of one client exist");
    drop(lost);
    assert_eq!(local.join(), Ok(()));
}

#[test]
fn naive_waiter_behind_lost_local_guard_does_not_block_other_clients() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let naive = |client| NaiveMutex::new(client, &fixture.path, ()).unwrap();
    let (holder, waiter, other_mutex) =
        (naive(&fixture.client), naive(&fixture.client), naive(&fixture.other_client));
    let guard = holder.try_lock_for(WAIT_TIMEOUT).unwrap();
    let local = Task::spawn(move || waiter.lock().map(drop));
    let changes = || fixture.admin.stat(&fixture.path).unwrap().cversion;
    let before = changes();
    assert!(fixture.admin.delete(&format!("{}/naive", fixture.path)));
    wait_until("the waiter has created the node", WAIT_TIMEOUT, || changes() >= before + 2);
    drop(other_mutex.try_lock_for(WAIT_TIMEOUT).unwrap());
    assert!(!local.is_done(), "two guards of one client exist");
    drop(guard);
    assert_eq!(local.join(), Ok(()));
}
