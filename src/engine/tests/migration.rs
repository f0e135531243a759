//! Migration to a replacement node, on a new session or for a downgrade.

use std::assert_matches;

use super::harness::{EngineHarness, T};
use crate::connection::{ErrorCode, ServerRequest};
use crate::engine::AcquisitionId;
use crate::layout::name::Kind;

/// A holder whose connection has closed, just after a new session has opened.
fn start_migration() -> (EngineHarness, AcquisitionId) {
    let (mut harness, acquisition) = EngineHarness::holding(Kind::Lock);
    harness.drop_connection();
    harness.accept();
    (harness, acquisition)
}

#[test]
fn migration_creates_a_replacement_then_verifies_and_deletes_the_old_node() {
    let (mut harness, acquisition) = start_migration();
    let old_node = harness.nodes().remove(0);
    let token = harness.ensemble.tree.get(&old_node).unwrap().stat().czxid;

    assert_matches!(harness.serve_next(), ServerRequest::Create { .. });
    assert_matches!(harness.serve_next(), ServerRequest::Set { path, .. } if path == old_node);
    assert_matches!(harness.serve_next(), ServerRequest::Delete { path, .. } if path == old_node);
    assert_eq!(harness.queue(), [(0, harness.session())]);
    assert_eq!(harness.engine.token(acquisition), Some(Ok(token)));
    harness.serve_for(T * 2);
    assert!(harness.holds(acquisition));
}

#[test]
fn old_session_is_closed_only_once_it_owns_no_acquisition() {
    let (mut harness, _) = start_migration();
    harness.serve_next();
    assert_eq!(harness.get_closed_flags(), [false, false]);
    harness.serve_next();
    assert_eq!(harness.get_closed_flags(), [true, false]);
}

#[test]
fn holder_whose_old_node_is_deleted_is_lost_and_leaves_no_replacement() {
    let (mut harness, acquisition) = start_migration();
    harness.delete(&harness.nodes()[0]);
    harness.serve_all();
    assert!(!harness.holds(acquisition));
    assert_eq!(harness.queue(), []);
}

#[test]
fn waiter_logs_a_refused_replacement_as_the_cause() {
    let (mut harness, holder) = EngineHarness::holding(Kind::Lock);
    harness.enqueue(Kind::Lock);
    harness.serve_all();
    harness.drop_connection();
    harness.release(holder);
    harness.accept();
    let replacement = harness
        .take_requests()
        .into_iter()
        .find(|(_, r)| matches!(r, ServerRequest::Create { .. }));
    harness.reply(replacement.unwrap().0, Err(ErrorCode::Other("the quota is full".into())));
    let line = harness.log.iter().find(|line| line.starts_with("queueing again")).unwrap();
    assert!(line.contains("refused"), "{line}");
}

#[test]
fn waiter_keeps_its_sequence_unless_its_old_node_is_deleted() {
    let (mut harness, _) = EngineHarness::holding(Kind::Lock);
    harness.enqueue(Kind::Lock);
    harness.enqueue(Kind::Lock);
    harness.serve_all();
    harness.drop_connection();
    harness.delete(&harness.nodes()[1]);
    harness.accept();
    harness.serve_all();
    let numbers: Vec<_> = harness.queue().into_iter().map(|(number, _)| number).collect();
    assert!(matches!(numbers[..], [0, 2, last] if last > 2), "{numbers:?}");
}

#[test]
fn migration_interrupted_at_any_step_leaves_one_node() {
    for answered in 0..3 {
        let (mut harness, acquisition) = start_migration();
        (0..answered).for_each(|_| _ = harness.serve_next());
        _ = harness.apply_next();
        harness.drop_connection();
        harness.accept();
        harness.serve_all();
        assert_eq!(harness.queue(), [(0, harness.session())], "after {answered} replies");
        assert!(harness.holds(acquisition));
    }
}

#[test]
fn release_during_migration_deletes_both_nodes() {
    for answered in 0..3 {
        let (mut harness, acquisition) = start_migration();
        (0..answered).for_each(|_| _ = harness.serve_next());
        harness.release(acquisition);
        harness.serve_all();
        assert_eq!(harness.queue(), [], "after {answered} replies");
        assert!(harness.engine.is_deleted(acquisition));
    }
}

#[test]
fn holder_retries_a_refused_replacement() {
    let (mut harness, acquisition) = start_migration();
    let (replacement, _) = harness.take_requests().remove(0);
    harness.reply(replacement, Err(ErrorCode::Other("no".into())));
    harness.serve_for(T);
    assert!(harness.holds(acquisition));
    assert_eq!(harness.queue(), [(0, harness.session())]);
}

#[test]
fn migration_after_lease_expiry_does_not_restore_the_guard() {
    let (mut harness, acquisition) = EngineHarness::holding(Kind::Lock);
    harness.drop_connection();
    harness.advance_time(T * 2 / 3);
    harness.accept();
    harness.serve_for(T);
    assert!(!harness.holds(acquisition));
}

#[test]
fn downgrade_keeps_the_sequence_in_a_read_node() {
    let (mut harness, acquisition) = EngineHarness::holding(Kind::Write);
    harness.call(|engine, now| engine.downgrade(now, acquisition));
    harness.serve_all();
    assert_matches!(&harness.nodes()[..], [node] if node.ends_with("__READ__0000000000"));
    assert!(harness.holds(acquisition));
}
