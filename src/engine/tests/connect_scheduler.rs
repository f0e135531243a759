//! Which server is tried next, and when.

use std::time::Duration;

use super::harness::{EngineHarness, T};
use crate::clock::Time;
use crate::layout::name::Kind;
use crate::{Error, TryLockError};

fn unavailable_error() -> Error {
    Error::Unavailable("down".into())
}

/// Any error but `Unavailable` is a refusal.
fn refusal_error() -> Error {
    Error::Server("access denied".into())
}

/// Fails the next connection attempt with `error`, and returns the index of its server.
fn fail_next_attempt(harness: &mut EngineHarness, error: Error) -> usize {
    let (connection, target) = harness.await_connect_attempt();
    harness.fail_connect(connection, error);
    target.server
}

#[test]
fn first_pass_tries_each_server_without_delay() {
    let mut harness = EngineHarness::connecting(3);
    let mut servers = [(); 3].map(|()| fail_next_attempt(&mut harness, unavailable_error()));
    servers.sort_unstable();
    assert_eq!((servers, harness.now()), ([0, 1, 2], Time::ZERO));
    assert!(harness.take_connect_attempt().is_none());
}

#[test]
fn later_passes_back_off_up_to_a_second() {
    let mut harness = EngineHarness::connecting(1);
    let mut delays = Vec::new();
    for _ in 0..20 {
        let before = harness.now();
        fail_next_attempt(&mut harness, unavailable_error());
        delays.push((harness.now() - before).as_millis());
    }
    assert!((10..=20).contains(&delays[1]), "{delays:?}");
    assert!(delays[10..].iter().all(|delay| (500..=1000).contains(delay)), "{delays:?}");
}

#[test]
fn second_attempt_starts_after_250_ms_and_the_slower_is_closed() {
    let mut harness = EngineHarness::connecting(2);
    let (slow, first) = harness.await_connect_attempt();
    let (second_attempt, second) = harness.await_connect_attempt();
    assert_eq!(harness.now() - Time::ZERO, Duration::from_millis(250));
    assert_ne!(first.server, second.server);
    harness.open(second_attempt);
    harness.open(slow);
    assert_eq!(harness.get_closed_flags(), [false, true]);
}

#[test]
fn unresponsive_server_gets_at_most_eight_attempts() {
    let mut harness = EngineHarness::connecting(1);
    harness.advance_time(T * 10);
    assert_eq!(std::iter::from_fn(|| harness.take_connect_attempt()).count(), 8);
}

#[test]
fn closed_connection_is_replaced_at_once_on_another_server() {
    let mut harness = EngineHarness::connecting(3);
    let (connection, first) = harness.await_connect_attempt();
    harness.open(connection);
    harness.serve_for(T);
    harness.drop_connection();
    let (_, second) = harness.take_connect_attempt().expect("a connection attempt");
    assert_ne!(first.server, second.server);
}

#[test]
fn a_refusal_fails_a_waiter_only_once_every_server_has_been_tried() {
    let mut harness = EngineHarness::connecting(2);
    let acquisition = harness.enqueue(Kind::Lock);
    fail_next_attempt(&mut harness, refusal_error());
    assert!(harness.engine.outcome(acquisition).is_none());
    fail_next_attempt(&mut harness, unavailable_error());
    let Some(Err(TryLockError::Error(Error::Server(text)))) = harness.engine.outcome(acquisition)
    else {
        panic!("the waiter was not refused");
    };
    assert!(text.contains("(access denied)") && text.contains("(down)"), "{text}");
}

#[test]
fn queued_waiter_survives_one_refusing_server_while_the_others_are_down() {
    let (mut harness, _) = EngineHarness::holding(Kind::Lock);
    let waiter = harness.enqueue(Kind::Lock);
    harness.serve_all();
    harness.drop_connection();
    for error in [refusal_error(), unavailable_error(), unavailable_error()] {
        fail_next_attempt(&mut harness, error);
    }
    assert!(harness.engine.outcome(waiter).is_none());
}

#[test]
fn no_delay_between_attempts_outlasts_the_lease() {
    // The drop comes just before a heartbeat, when the lease is shortest.
    for outage in (0..32).map(|step| T / 2 - T * step / 512) {
        let (mut harness, holder) = EngineHarness::holding(Kind::Lock);
        harness.advance_time(T / 8 - Duration::from_millis(1));
        harness.drop_connection();
        let outage_end = harness.now() + outage;
        for _ in 0..1000 {
            let (connection, _) = harness.await_connect_attempt();
            if harness.now() >= outage_end {
                harness.open(connection);
                break;
            }
            harness.fail_connect(connection, unavailable_error());
        }
        assert!(harness.now() - outage_end < T / 64, "{:?}", harness.now() - outage_end);
        harness.serve_for(T / 64);
        harness.serve_for(T);
        assert!(harness.holds(holder), "lost after {outage:?}");
    }
}
