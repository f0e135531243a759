//! Which waiters a queue grants, and which nodes it creates and watches.

use std::assert_matches;
use std::time::Duration;

use super::harness::{DIR, EngineHarness};
use crate::TryLockError;
use crate::connection::{ConnectionEvent, CreateMode, Response, ServerRequest, Stat, WatchEvent};
use crate::engine::AcquisitionId;
use crate::layout::name::Kind;

/// One local waiter that is queued behind the other clients' nodes `ahead`, with its watches sent.
fn create_waiter(kind: Kind, ahead: &[String]) -> (EngineHarness, AcquisitionId) {
    let mut harness = EngineHarness::connected();
    let acquisition = harness.enqueue(kind);
    reply_with_sequence(&mut harness, ahead.len(), ahead);
    (harness, acquisition)
}

/// Replies to a create with `sequence`, and to its listing with the new node behind those `ahead`.
fn reply_with_sequence(harness: &mut EngineHarness, sequence: usize, ahead: &[String]) {
    let [.., (create, ServerRequest::Create { path, .. }), (list, _)] =
        &harness.take_requests()[..]
    else {
        panic!("expected a create and a listing");
    };
    let path = format!("{path}{sequence:010}");
    let own = path[DIR.len() + 1..].to_owned();
    harness.reply(*create, Ok(Response::Created(path, Some(1))));
    harness.reply(*list, Ok(Response::Children([ahead, &[own]].concat())));
}

fn count_creates(harness: &mut EngineHarness) -> usize {
    harness
        .take_requests()
        .iter()
        .filter(|sent| matches!(sent.1, ServerRequest::Create { .. }))
        .count()
}

/// The first `length` nodes of a queue, all of one other client.
fn generate_node_names(length: u128) -> Vec<String> {
    let name = |n| format!("_c_{}-lock-{n:010}", uuid::Uuid::from_u128(1 << 100 | n));
    (0..length).map(name).collect()
}

#[test]
fn creates_behind_a_local_waiter_are_sent_together_after_10_ms() {
    let (mut harness, _) = create_waiter(Kind::Lock, &generate_node_names(1));
    harness.enqueue(Kind::Lock);
    harness.enqueue(Kind::Lock);
    assert_eq!(count_creates(&mut harness), 0);
    harness.advance_time(Duration::from_millis(10));
    assert_eq!(count_creates(&mut harness), 2);
}

#[test]
fn create_is_not_deferred_while_the_previous_create_is_in_flight() {
    let (mut harness, _) = create_waiter(Kind::Lock, &generate_node_names(1));
    harness.enqueue(Kind::Lock);
    harness.advance_time(Duration::from_millis(10));
    harness.enqueue(Kind::Lock);
    assert_eq!(count_creates(&mut harness), 2);
}

#[test]
fn client_that_polls_a_contended_lock_creates_only_one_node() {
    let (mut harness, first) = EngineHarness::holding(Kind::Lock);
    harness.create(&format!("{DIR}/{}", generate_node_names(1)[0]), CreateMode::Persistent);
    harness.release(first);
    harness.serve_all();
    let is_node_create = |sent: &ServerRequest| matches!(sent, ServerRequest::Create { mode, .. } if mode.is_ephemeral());
    let mut created_count = 0;
    for _ in 0..10 {
        let acquisition = harness.enqueue_with(Kind::Lock, true);
        created_count += harness.serve_all().iter().filter(|sent| is_node_create(sent)).count();
        assert_matches!(harness.engine.outcome(acquisition), Some(Err(TryLockError::WouldBlock)));
        harness.release(acquisition);
        harness.serve_for(Duration::from_millis(300));
    }
    assert_eq!(created_count, 1);
}

#[test]
fn call_that_times_out_flushes_its_deferred_create() {
    let (mut harness, _) = create_waiter(Kind::Lock, &generate_node_names(1));
    let acquisition = harness.enqueue(Kind::Lock);
    harness.call(|engine, now| engine.enable_fail_fast(now, acquisition));
    assert_eq!(count_creates(&mut harness), 1);
}

#[test]
fn only_an_exclusive_waiter_watches_a_whole_run_and_only_a_short_one() {
    let watches =
        |kind, length| create_waiter(kind, &generate_node_names(length)).0.take_requests().len();
    assert_eq!(watches(Kind::Lock, 8), 8);
    assert_eq!(watches(Kind::Lock, 9), 2);
    assert_eq!(watches(Kind::Read, 8), 2);
}

#[test]
fn a_naive_try_lock_does_not_wait_for_a_local_guard_whose_node_is_gone() {
    let mut harness = EngineHarness::connected();
    let [first, second] =
        [false, true].map(|fail_fast| harness.enqueue_with(Kind::Naive, fail_fast));
    // Both creates succeed, because the first node is deleted between them.
    for (id, request) in harness.take_requests() {
        if let ServerRequest::Create { path, .. } = request {
            harness.reply(id, Ok(Response::Created(path, None)));
        }
    }
    assert!(harness.holds(first));
    assert_matches!(harness.engine.outcome(second), Some(Err(TryLockError::WouldBlock)));
}

#[test]
fn node_listed_after_its_deletion_event_blocks_again() {
    let other = generate_node_names(1);
    let (mut harness, first) = create_waiter(Kind::Lock, &other);
    let (watch, _) = harness.take_requests().remove(0);
    harness.reply(watch, Ok(Response::Data(Vec::new(), Stat::default())));
    harness
        .deliver_event(ConnectionEvent::Watch(format!("{DIR}/{}", other[0]), WatchEvent::Deleted));

    let next = harness.enqueue(Kind::Lock);
    reply_with_sequence(&mut harness, 2, &other);
    assert!(harness.holds(first));
    harness.release(first);
    assert!(harness.engine.outcome(next).is_none(), "granted beside a listed node");
}
