//! Stores whose requests or replies are lost or late.

use std::assert_matches;
use std::time::Duration;

use zk_mutex::{Client, Error, StoredMutex, StoredMutexGuard};

use crate::connection_cuts::run_with_cut_at_each_request;
use crate::fixture::{Fixture, LONG_TIMEOUT, SECOND, SHORT_TIMEOUT};
use crate::support::{
    self, RelayAction, TEST_TIMEOUT, Task, WAIT_TIMEOUT, uses_zookeeper_crate, wait_until,
};

fn create_counter(client: &Client, path: &str) -> StoredMutex<u64> {
    StoredMutex::new(client, path).unwrap()
}

fn fetch_add(counter: &StoredMutex<u64>, amount: u64) -> Result<u64, Error> {
    counter.update(|n| std::mem::replace(n, *n + amount))
}

/// Starts to add 1, and begins an outage at the write request. `action` determines whether the
/// server applies the write.
fn spawn_add_with_outage(fixture: &Fixture, action: RelayAction) -> Task<Result<u64, Error>> {
    let ours = create_counter(&fixture.client, &fixture.path);
    fixture.relay.hang_up_on(fixture.relay.connections()..u64::MAX);
    fixture.relay.on_nth(1, action, |request| request.is_store());
    let adder = Task::spawn(move || fetch_add(&ours, 1));
    fixture.wait_for_fault();
    adder
}

fn end_outage(fixture: &Fixture) {
    fixture.relay.hang_up_on(0..0);
    fixture.relay.heal();
}

#[test]
fn update_is_applied_once_at_every_cut_point() {
    for before in [0, 10] {
        run_with_cut_at_each_request(3, |fixture, arm_fault| {
            let theirs = create_counter(&fixture.other_client, &fixture.path);
            if before > 0 {
                fetch_add(&theirs, before).unwrap();
            }
            arm_fault(fixture);
            assert_eq!(fetch_add(&create_counter(&fixture.client, &fixture.path), 1), Ok(before));
            assert_eq!(fetch_add(&theirs, 0), Ok(before + 1));
            assert_eq!(fixture.client.stats().losses, 0);
        });
    }
}

#[test]
fn store_with_lost_reply_is_resolved_at_every_cut_point_of_next_connection() {
    for first in [RelayAction::CutBefore, RelayAction::CutAfter] {
        for second in [RelayAction::CutBefore, RelayAction::CutAfter] {
            for n in 1..=5 {
                println!("{first:?} the store, and {second:?} request {n} after it");
                let fixture = Fixture::new(LONG_TIMEOUT);
                let (ours, theirs) = (
                    create_counter(&fixture.client, &fixture.path),
                    create_counter(&fixture.other_client, &fixture.path),
                );
                let mut guard = ours.try_lock_for(WAIT_TIMEOUT).unwrap();
                let other_waiter = fixture.enqueue(|| Task::spawn(move || fetch_add(&theirs, 10)));
                let mut since_store = None;
                fixture.relay.on_request(move |request| {
                    since_store = since_store.map(|n| n + 1).or(request.is_store().then_some(0));
                    match since_store {
                        Some(0) => first,
                        Some(count) if count == n => second,
                        _ => RelayAction::Pass,
                    }
                });
                assert_eq!((guard.store(1), guard.store(2)), (Ok(()), Ok(())));
                assert_eq!(StoredMutexGuard::unlock(guard), Ok(()));
                assert_eq!((other_waiter.join(), ours.load()), (Ok(2), Ok(12)));
            }
        }
    }
}

#[test]
fn delayed_write_overwrites_nothing() {
    let fixture = Fixture::new(3 * SHORT_TIMEOUT);
    let ours = create_counter(&fixture.client, &fixture.path);
    let mut guard = ours.try_lock_for(WAIT_TIMEOUT).unwrap();
    guard.store(1).unwrap();
    fixture.relay.on_nth(1, RelayAction::Stall, |request| request.is_store());
    assert_eq!((guard.store(2), guard.store(3)), (Ok(()), Ok(())));
    fixture.relay.heal();
    assert_eq!(guard.hold_for(SECOND / 2), Ok(()));
    assert_eq!((fixture.relay.faults(), ours.load()), (1, Ok(3)));
}

#[test]
fn former_holder_learns_store_outcome_after_later_holders_have_stored() {
    std::thread::scope(|scope| {
        for (action, outcome, added) in [
            (RelayAction::CutAfter, Ok(0), 1),
            (RelayAction::CutBefore, Err(Error::Lost), 0),
            (RelayAction::Stall, Err(Error::Lost), 0),
        ] {
            scope.spawn(move || {
                let fixture = Fixture::new(SHORT_TIMEOUT);
                let adder = spawn_add_with_outage(&fixture, action);
                let theirs = create_counter(&fixture.other_client, &fixture.path);
                assert_eq!(fetch_add(&theirs, 10), Ok(added));
                theirs.delete().unwrap();
                fetch_add(&theirs, 100).unwrap();
                end_outage(&fixture);
                assert_eq!((adder.join(), theirs.load()), (outcome, Ok(100)), "{action:?}");
            });
        }
    });
}

#[test]
fn applied_update_that_released_the_lock_is_no_loss_after_later_holders_have_stored() {
    if uses_zookeeper_crate() {
        // Without `multi` a store cannot release the lock.
        return;
    }
    let fixture = Fixture::new(LONG_TIMEOUT);
    let adder = spawn_add_with_outage(&fixture, RelayAction::CutAfter);
    assert_eq!(fetch_add(&create_counter(&fixture.other_client, &fixture.path), 10), Ok(1));
    end_outage(&fixture);
    assert_eq!(adder.join(), Ok(0));
    fixture.wait_until_settled();
    assert_eq!(fixture.client.stats().losses, 0);
}

#[test]
fn reconnecting_former_holder_does_not_affect_current_holder() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    let adder = spawn_add_with_outage(&fixture, RelayAction::CutBefore);
    let theirs = create_counter(&fixture.other_client, &fixture.path);
    let mut guard = theirs.try_lock_for(TEST_TIMEOUT).unwrap();
    end_outage(&fixture);
    assert_eq!(adder.join(), Err(Error::Lost));
    assert_eq!((guard.store(10), theirs.load()), (Ok(()), Ok(10)));
}

#[test]
fn outcome_is_unknown_if_no_server_can_be_reached_and_no_node_is_left() {
    let mut fixture = Fixture::new(LONG_TIMEOUT);
    let builder = support::builder(fixture.relay.hosts()).session_timeout(SHORT_TIMEOUT);
    fixture.client = builder.connect_timeout(Duration::from_secs(3)).connect().unwrap();
    let error = spawn_add_with_outage(&fixture, RelayAction::CutAfter).join();
    assert_matches!(&error, Err(Error::OutcomeUnknown(reason)) if reason.contains(&fixture.path));
    end_outage(&fixture);
    assert_eq!(fetch_add(&create_counter(&fixture.client, &fixture.path), 1), Ok(1));
    fixture.wait_until_empty();
}

#[test]
fn holder_whose_node_was_deleted_cannot_overwrite_its_successor() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    fixture.relay.drop_watch_events();
    let (ours, theirs) = (
        create_counter(&fixture.client, &fixture.path),
        create_counter(&fixture.other_client, &fixture.path),
    );
    let mut guard = ours.try_lock_for(WAIT_TIMEOUT).unwrap();
    fixture.admin.delete(&format!("{}/{}", fixture.path, fixture.list_nodes()[0]));
    // With `multi`, the store fails even before another client has stored.
    let expected = if uses_zookeeper_crate() { 10 } else { 0 };
    if uses_zookeeper_crate() {
        fetch_add(&theirs, 10).unwrap();
    }
    assert_eq!((guard.store(1), theirs.load()), (Err(Error::Lost), Ok(expected)));
    wait_until("the guard is lost", WAIT_TIMEOUT, || guard.ensure_held().is_err());
}
