//! Calls return by their deadlines during any connection fault. The conformance suite covers timed
//! locks and drops, which every lock type has.

use std::assert_matches;
use std::time::{Duration, Instant};

use zk_mutex::{Error, TryLockError};

use crate::fixture::{
    Fixture, LONG_TIMEOUT, SECOND, acquire, connect, create_mutex, spawn_lock_once,
};
use crate::support::{self, Relay, Server, Task};

/// The tolerance for a loaded machine. A client with `LONG_TIMEOUT` takes far longer to abandon a
/// connection.
const TOLERANCE: Duration = Duration::from_secs(2);

#[track_caller]
fn assert_returns_within<T>(limit: Duration, call: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), call());
    assert!(
        start.elapsed() < limit + TOLERANCE,
        "took {:?}, expected at most {limit:?}",
        start.elapsed()
    );
    result
}

#[track_caller]
fn assert_unavailable<T>(result: Result<T, impl Into<TryLockError>>) {
    let error = result.err().map(Into::into);
    assert_matches!(error, Some(TryLockError::Error(Error::Unavailable(_))));
}

#[test]
fn waiter_times_out_on_unresponsive_connection() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let (holder, ours) =
        (create_mutex(&fixture.other_client, &fixture.path), fixture.create_mutex());
    let guard = acquire(&holder);
    let wait = move || assert_returns_within(3 * SECOND, || ours.try_lock_for(3 * SECOND).is_err());
    let waiter = fixture.enqueue(|| Task::spawn(wait));
    fixture.relay.silence();
    assert!(waiter.join());
    fixture.relay.heal();
    drop(guard);
    fixture.wait_until_empty();
}

#[test]
fn dropping_the_client_returns_during_an_outage() {
    for fault in [Relay::silence, Relay::refuse] {
        let fixture = Fixture::new(LONG_TIMEOUT);
        drop(acquire(&fixture.create_mutex()));
        fault(&fixture.relay);
        assert_returns_within(SECOND, || drop(fixture.client));
    }
}

#[test]
fn shutdown_wakes_waiter_on_unresponsive_connection() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let (holder, ours) =
        (create_mutex(&fixture.other_client, &fixture.path), fixture.create_mutex());
    let _guard = acquire(&holder);
    let waiter = fixture.enqueue(|| Task::spawn(move || ours.lock().err()));
    fixture.relay.silence();
    assert_returns_within(SECOND, || {
        fixture.client.shutdown();
        assert_eq!(waiter.join(), Some(Error::Shutdown));
    });
}

#[test]
fn other_calls_fail_after_connect_timeout() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let timeout = 4 * SECOND;
    let builder = support::builder(fixture.relay.hosts()).session_timeout(LONG_TIMEOUT);
    let mutex = create_mutex(&builder.connect_timeout(timeout).connect().unwrap(), &fixture.path);
    let guard = acquire(&mutex);
    fixture.relay.silence();
    let start = Instant::now();
    assert_unavailable(assert_returns_within(timeout, || mutex.contenders()));
    assert!(start.elapsed() >= timeout, "the call failed before the connect timeout");
    assert_eq!(guard.ensure_held(), Ok(()));
}

#[test]
fn connect_error_names_unresponsive_host() {
    let relay = Relay::to(Server::shared().addr());
    relay.silence();
    let builder = support::builder(relay.hosts()).connect_timeout(SECOND);
    let error = assert_returns_within(SECOND, || builder.connect()).unwrap_err();
    assert!(
        matches!(&error, Error::Unavailable(reason) if reason.contains(&relay.hosts())),
        "{error}"
    );
}

#[test]
fn connect_skips_unresponsive_host() {
    let server = Server::shared();
    let unresponsive = Relay::to(server.addr());
    unresponsive.silence();
    let hosts = format!("{},{}", unresponsive.hosts(), server.hosts());
    // The client picks its first host at random.
    let tried_unresponsive_host = (0..40).any(|_| {
        assert_returns_within(3 * SECOND, || connect(&hosts, LONG_TIMEOUT));
        unresponsive.connections() > 0
    });
    assert!(tried_unresponsive_host);
}

#[test]
fn lock_blocks_until_outage_ends() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    fixture.relay.refuse();
    let waiter = spawn_lock_once(&fixture.client, &fixture.path);
    assert_unavailable(fixture.create_mutex().try_lock_for(2 * SECOND));
    assert!(!waiter.is_done(), "lock returned during the outage");
    fixture.relay.heal();
    waiter.join();
}
