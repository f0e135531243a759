//! The contract that all lock types share, for a client that cannot reach ZooKeeper.

use std::assert_matches;
use std::time::{Duration, Instant};

use zk_mutex::{Client, Error, TryLockError};

use crate::kinds::{Case, Guard, Kind, for_every_kind};
use crate::support::{TEST_TIMEOUT, Task, WAIT_TIMEOUT, wait_until};
use crate::test_backend::{
    BUSY_WAIT_TIMEOUT, GRACE_PERIOD, LONG_SESSION_TIMEOUT, Network, SHORT_SESSION_TIMEOUT,
    TOLERANCE, TestBackend,
};

on_both! {
    try_lock_during_outage_returns_unavailable,
    disconnected_holder_is_permanently_lost_before_other_client_acquires,
    waiter_survives_session_expiry,
    drop_returns_during_outage,
}

/// Runs `test` on an unresponsive connection and on a refused one. The session timeout is long
/// enough that it can cause neither a timely return nor the deletion of a node.
fn for_each_outage(
    backend: &TestBackend,
    test: impl Fn(&Case, &Client, &dyn Fn(), &Network<'_>) + Sync,
) {
    let backend = &backend.with_session_timeout(LONG_SESSION_TIMEOUT);
    for outage in [Network::cut_off, Network::refuse] {
        for_every_kind(backend, |case| {
            let (client, network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
            test(case, &client, &|| outage(&network), &network);
        });
    }
}

#[track_caller]
fn assert_unavailable_by(deadline: Instant, attempt: Result<Guard<'_>, TryLockError>) {
    let error = attempt.unwrap_err();
    assert_matches!(error, TryLockError::Error(Error::Unavailable(_)));
    assert!(deadline.elapsed() < TOLERANCE, "{:?} late", deadline.elapsed());
}

fn try_lock_during_outage_returns_unavailable(backend: &TestBackend) {
    for_each_outage(backend, |case, client, begin_outage, network| {
        let lock = case.open(client);
        // Once the directory exists, a delayed create produces a node.
        lock.lock().unwrap().unlock().unwrap();
        wait_until("the batch has ended", WAIT_TIMEOUT, || case.count_nodes() == 0);
        begin_outage();
        assert_unavailable_by(Instant::now() + GRACE_PERIOD, lock.try_lock());
        assert_unavailable_by(Instant::now() + GRACE_PERIOD, lock.try_lock_for(BUSY_WAIT_TIMEOUT));
        let deadline = Instant::now() + 2 * GRACE_PERIOD;
        assert_unavailable_by(deadline, lock.try_lock_until(deadline));
        assert!(Instant::now() >= deadline, "the call failed before its deadline");
        network.heal();
        lock.try_lock_for(WAIT_TIMEOUT).unwrap().unlock().unwrap();
        wait_until("no node is left", WAIT_TIMEOUT, || case.count_nodes() == 0);
    });
}

fn disconnected_holder_is_permanently_lost_before_other_client_acquires(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(SHORT_SESSION_TIMEOUT);
    for_every_kind(backend, |case| {
        let (client, network) = backend.client_with_network(SHORT_SESSION_TIMEOUT);
        let (lock, other_lock) = (case.open(&client), case.open_conflicting(&case.observer));
        let guard = lock.lock().unwrap();
        let token = guard.fencing_token().unwrap();
        let successor = Task::spawn(move || {
            let guard = other_lock.lock().unwrap();
            (Instant::now(), guard.fencing_token().unwrap())
        });
        network.cut_off();
        assert_eq!(guard.hold_for(TEST_TIMEOUT), Err(Error::Lost));
        let notified = Instant::now();
        let (acquired, next_token) = successor.join();
        assert!(notified < acquired, "notified {:?} late", notified - acquired);
        assert!(token < next_token);

        network.heal();
        wait_until("the client has reconnected", TEST_TIMEOUT, || {
            client.contenders(&case.path).is_ok()
        });
        assert_eq!(guard.ensure_held(), Err(Error::Lost));
        assert_eq!(guard.lease_remaining(), Duration::ZERO);
        // The thread of the lost guard may still be working, so no other thread of this client is
        // granted.
        let local_lock = case.open_conflicting(&client);
        assert!(Task::spawn(move || local_lock.try_lock_for(BUSY_WAIT_TIMEOUT).is_err()).join());
        assert_eq!(guard.unlock(), Err(Error::Lost));
        lock.try_lock_for(TEST_TIMEOUT).unwrap().unlock().unwrap();
    });
}

fn waiter_survives_session_expiry(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(SHORT_SESSION_TIMEOUT);
    for_every_kind(backend, |case| {
        let (client, network) = backend.client_with_network(SHORT_SESSION_TIMEOUT);
        let other_lock = case.open_conflicting(&case.observer);
        let guard = other_lock.lock().unwrap();
        let waiter = case.spawn_waiter(&client, |lock| lock.lock().map(drop));
        network.cut_off();
        drop(guard);
        case.wait_until_empty();
        assert!(!waiter.is_done());
        network.heal();
        assert_eq!(waiter.join(), Ok(()));
    });
}

fn drop_returns_during_outage(backend: &TestBackend) {
    for_each_outage(backend, |case, client, begin_outage, network| {
        let lock = case.open(client);
        let guard = lock.lock().unwrap();
        begin_outage();
        let start = Instant::now();
        drop(guard);
        let guards = if case.kind == Kind::All { 2 } else { 1 };
        assert!(start.elapsed() < guards * GRACE_PERIOD + TOLERANCE, "{:?}", start.elapsed());
        assert!(case.count_nodes() > 0, "the delete reached the server during the outage");
        network.heal();
        // The node of a naive lock stays until its session ends.
        if case.kind != Kind::Naive {
            wait_until("no node is left", WAIT_TIMEOUT, || case.count_nodes() == 0);
        }
    });
}
