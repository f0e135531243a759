//! Servers whose zxid is behind what the client has seen.

use std::assert_matches;
use std::time::Duration;

use super::harness::{DIR, EngineHarness, T};
use crate::connection::{CreateMode, Response};
use crate::layout::name::Kind;
use crate::testing::tree::Tree;
use crate::{Error, TryLockError};

/// A holder that has read its own node, and so has seen a zxid.
fn hold_and_see_zxid() -> (EngineHarness, crate::engine::AcquisitionId) {
    let (mut harness, holder) = EngineHarness::holding(Kind::Lock);
    harness.serve_for(Duration::from_secs(1));
    (harness, holder)
}

#[test]
fn server_of_another_ensemble_is_skipped_and_the_holder_keeps_its_lock() {
    let (mut harness, holder) = hold_and_see_zxid();
    let own_tree = std::mem::replace(&mut harness.ensemble.tree, Tree::new());
    harness.drop_connection();
    harness.accept();
    assert!(!harness.engine.is_connected());
    assert_eq!(harness.get_closed_flags(), [false, true]);

    harness.ensemble.tree = own_tree;
    harness.accept();
    harness.serve_for(T);
    assert!(harness.holds(holder));
}

#[test]
fn waiter_fails_with_the_cause_once_every_server_has_been_behind_for_a_timeout() {
    let (mut harness, holder) = hold_and_see_zxid();
    harness.release(holder);
    harness.serve_all();
    harness.ensemble.tree = Tree::new();
    harness.drop_connection();
    let (start, waiter) = (harness.now(), harness.enqueue(Kind::Lock));
    for _ in 0..1000 {
        if harness.engine.is_waiting(waiter) {
            harness.accept();
        }
    }
    assert!((T..T * 5 / 4).contains(&(harness.now() - start)), "{:?}", harness.now() - start);
    assert_matches!(
        harness.engine.outcome(waiter),
        Some(Err(TryLockError::Error(Error::Server(text)))) if text.contains("new Client")
    );
    assert!(!harness.exists("/locks"));
}

#[test]
fn own_ensemble_passes_after_the_recorded_path_was_deleted_or_created_again() {
    for is_created_again in [false, true] {
        let (mut harness, holder) = hold_and_see_zxid();
        harness.release(holder);
        harness.serve_all();
        harness.delete(DIR);
        harness.delete("/locks");
        if is_created_again {
            harness.create("/locks", CreateMode::Persistent);
        }
        harness.drop_connection();
        harness.accept();
        assert!(harness.engine.is_connected());
    }
}

#[test]
fn own_ensemble_passes_when_the_recorded_node_is_deleted_during_the_check() {
    for served_count in 0..4 {
        let (mut harness, _) = EngineHarness::holding(Kind::Permit(2));
        harness.serve_for(Duration::from_secs(1));
        let node = harness.nodes().remove(0);
        harness.drop_connection();
        let (connection, _) = harness.await_connect_attempt();
        harness.open_before_zxid_check(connection, T);
        for _ in 0..served_count {
            harness.serve_next();
        }
        harness.delete(&node);
        harness.serve_round_trip();
        assert!(harness.engine.is_connected(), "deleted after {served_count} reads");
    }
}

/// The first waiter of a semaphore reads no node, and on the `zookeeper` backend the reply to a
/// create has no czxid.
#[test]
fn semaphore_waiter_without_czxid_is_not_granted_by_another_ensemble() {
    let (mut harness, kind) = (EngineHarness::connected(), Kind::Permit(1));
    harness.create("/locks", CreateMode::Persistent);
    harness.create(DIR, CreateMode::Persistent);
    let holder_prefix = kind.path(DIR, None, uuid::Uuid::from_u128(1 << 100), None);
    harness.create(&holder_prefix, CreateMode::EphemeralSequential);
    let waiter = harness.enqueue(kind);
    for _ in 0..100 {
        for (id, request) in harness.take_requests() {
            let reply = match harness.ensemble.apply(harness.session(), request, harness.now()) {
                Some(Ok(Response::Created(path, _))) => Ok(Response::Created(path, None)),
                reply => reply.unwrap(),
            };
            harness.reply(id, reply);
        }
        harness.advance_time(T / 50);
    }
    assert!(harness.engine.is_waiting(waiter) && harness.engine.was_blocked(waiter));

    harness.ensemble.tree = Tree::new();
    harness.drop_connection();
    harness.accept();
    harness.serve_all();
    assert!(!harness.holds(waiter));
}
