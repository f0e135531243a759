//! The lease of a disconnected holder ends before another client can acquire the lock.

use std::time::{Duration, Instant};

use zk_mutex::{Error, ZkMutexGuard, naive::NaiveMutex};

use crate::fixture::{
    Fixture, LONG_TIMEOUT, SECOND, SHORT_TIMEOUT, acquire, assert_lease_ends_before_grant,
    create_mutex,
};
use crate::support::{Options, Relay, Server, TEST_TIMEOUT, WAIT_TIMEOUT, wait_until};

fn assert_holder_is_lost_before_next_grant(fixture: &Fixture, fault: fn(&Relay)) {
    let mutex = fixture.create_mutex();
    let (guard, other_waiter) = (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
    let token = guard.fencing_token().unwrap();
    fault(&fixture.relay);
    assert!(assert_lease_ends_before_grant(&guard, other_waiter).token > token);

    fixture.relay.heal();
    wait_until("the client has reconnected", TEST_TIMEOUT, || mutex.contenders().is_ok());
    assert_eq!(guard.lease_remaining(), Duration::ZERO);
    assert_eq!(ZkMutexGuard::unlock(guard), Err(Error::Lost));
    assert_eq!(acquire(&mutex).ensure_held(), Ok(()));
    fixture.wait_until_empty();
}

#[test]
fn lease_ends_before_next_grant_on_unresponsive_connection() {
    assert_holder_is_lost_before_next_grant(&Fixture::new(SHORT_TIMEOUT), Relay::silence);
}

#[test]
fn lease_ends_before_next_grant_when_connections_are_refused() {
    assert_holder_is_lost_before_next_grant(&Fixture::new(SHORT_TIMEOUT), Relay::refuse);
}

#[test]
fn lease_uses_negotiated_timeout_instead_of_requested_timeout() {
    let server = Server::with(Options::default().config("maxSessionTimeout=4000"));
    let fixture = Fixture::on(&server, LONG_TIMEOUT);
    assert_eq!(fixture.client.session_timeout(), Duration::from_secs(4));
    assert_holder_is_lost_before_next_grant(&fixture, Relay::silence);
}

#[test]
fn naive_lease_ends_before_next_grant() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    let naive = |client| NaiveMutex::new(client, &fixture.path, ()).unwrap();
    let (ours, theirs) = (naive(&fixture.client), naive(&fixture.other_client));
    let guard = ours.try_lock_for(WAIT_TIMEOUT).unwrap();
    fixture.relay.silence();
    let _next = theirs.try_lock_for(WAIT_TIMEOUT).unwrap();
    assert_eq!(guard.ensure_held(), Err(Error::Lost));
}

#[test]
fn hold_for_ends_with_the_lease() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    fixture.relay.silence();
    let start = Instant::now();
    assert_eq!(guard.hold_for(TEST_TIMEOUT), Err(Error::Lost));
    assert!(start.elapsed() < 2 * SHORT_TIMEOUT, "woke after {:?}", start.elapsed());
}

#[test]
fn loss_is_permanent_after_reconnect_within_session_timeout() {
    let fixture = Fixture::new(2 * SHORT_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    fixture.relay.silence();
    assert_eq!(guard.hold_for(TEST_TIMEOUT), Err(Error::Lost));
    fixture.relay.heal();
    wait_until("the client has reconnected", TEST_TIMEOUT, || mutex.contenders().is_ok());
    fixture.wait_until_settled();
    assert_eq!(ZkMutexGuard::unlock(guard), Err(Error::Lost));
    fixture.wait_until_empty();
}

#[test]
fn idle_holder_keeps_its_lock_past_the_timeout() {
    let timeout = 2 * SHORT_TIMEOUT;
    let fixture = Fixture::new(timeout);
    let mutex = fixture.create_mutex();
    let (guard, other_waiter) = (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
    assert_eq!(guard.hold_for(timeout + SECOND), Ok(()));
    assert!(guard.lease_remaining() <= timeout * 2 / 3);
    assert!(!other_waiter.is_done(), "the other client acquired the lock");
    drop(guard);
    other_waiter.join();
}

#[test]
fn waiter_whose_session_expired_queues_again() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    let holder = create_mutex(&fixture.other_client, &fixture.path);
    let (guard, waiter) = (acquire(&holder), fixture.spawn_waiter(&fixture.client));
    fixture.relay.silence();
    fixture.admin.wait_for_children(&fixture.path, 1);
    fixture.enqueue(|| fixture.relay.heal());
    assert!(!waiter.is_done(), "granted behind the holder");
    drop(guard);
    waiter.join();
    fixture.wait_until_empty();
}
