//! Requests that a server rejects, because of throttling or a full quota.

use std::assert_matches;
use std::time::Duration;

use super::harness::{DIR, EngineHarness};
use crate::connection::{CreateMode, ErrorCode, ServerRequest};
use crate::layout::name::Kind;
use crate::{Error, TryLockError};

const SECOND: Duration = Duration::from_secs(1);

/// Fails every request with `code` for one second, and returns those requests.
fn reject_all_requests(harness: &mut EngineHarness, code: &ErrorCode) -> Vec<ServerRequest> {
    let mut rejected = Vec::new();
    for _ in 0..200 {
        harness.advance_time(SECOND / 200);
        for (id, request) in harness.take_requests() {
            harness.reply(id, Err(code.clone()));
            rejected.push(request);
        }
    }
    rejected
}

#[test]
fn waiter_backs_off_and_survives_throttling() {
    let mut harness = EngineHarness::connected();
    let acquisition = harness.enqueue(Kind::Lock);
    let rejected = reject_all_requests(&mut harness, &ErrorCode::Throttled);
    let tries = rejected
        .iter()
        .filter(|r| {
            matches!(r, ServerRequest::Create { mode: CreateMode::EphemeralSequential, .. })
        })
        .count();
    assert!((10..20).contains(&tries), "{tries} tries");
    harness.serve_for(SECOND);
    assert!(harness.holds(acquisition));
}

#[test]
fn holder_whose_watch_was_throttled_still_detects_a_deletion() {
    let (mut harness, acquisition) = EngineHarness::holding(Kind::Lock);
    reject_all_requests(&mut harness, &ErrorCode::Throttled);
    harness.serve_for(SECOND);
    harness.delete(&harness.nodes()[0]);
    harness.serve_all();
    assert!(!harness.holds(acquisition));
}

#[test]
fn rejected_renewal_is_not_reported_as_permission_denied() {
    let (mut harness, _) = EngineHarness::holding(Kind::Lock);
    harness.ensemble.tree.advance_sequence(DIR, i32::MAX - 10).unwrap();
    let waiter = harness.enqueue(Kind::Lock);
    harness.serve_all();
    reject_all_requests(&mut harness, &ErrorCode::Other("the quota is full".into()));
    let outcome = harness.engine.outcome(waiter);
    assert_matches!(outcome, Some(Err(TryLockError::Error(Error::Server(_)))));
}
