//! `ZkMutex` against the leader election recipes. For these, `acquire` means becoming the leader.

use crate::fixture::Fixture;
use crate::layouts::assert_one_way_exclusion;
use crate::peer::Library;
use crate::support::{TEST_TIMEOUT, assert_busy};

#[test]
fn mutex_waits_for_leader_latch() {
    let fixture = Fixture::with(Library::Curator);
    let mutex = fixture.create_mutex();
    fixture.peer.acquire("latch");
    assert_busy(|| mutex.try_lock());
    let waiter = fixture.spawn(2, move || mutex.try_lock_for(TEST_TIMEOUT).map(drop));
    fixture.peer.release("latch");
    assert_eq!(waiter.join(), Ok(()));
}

#[test]
fn leader_latch_ignores_our_mutex() {
    let fixture = Fixture::with(Library::Curator);
    let mutex = fixture.create_mutex();
    assert_one_way_exclusion(&fixture, "latch", || mutex.try_lock());
}

#[test]
fn kazoos_election_ignores_our_mutex() {
    let fixture = Fixture::with(Library::Kazoo);
    let mutex = fixture.create_mutex();
    assert_one_way_exclusion(&fixture, "election", || mutex.try_lock());
}

#[test]
fn leader_selector_and_our_mutex_exclude_each_other() {
    let fixture = Fixture::with(Library::Curator);
    let mutex = fixture.create_mutex();
    let guard = mutex.lock().unwrap();
    fixture.peer.start_acquiring("selector");
    fixture.wait_for_nodes(2);
    fixture.peer.assert_waiting();
    drop(guard);
    fixture.peer.finish_acquiring();
    assert_busy(|| mutex.try_lock());
    fixture.peer.release("selector");
    assert_eq!(mutex.try_lock_for(TEST_TIMEOUT).map(drop), Ok(()));
}
