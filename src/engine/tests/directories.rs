//! Creating and renewing a lock's directory.

use std::assert_matches;
use std::time::Duration;

use super::harness::{DIR, EngineHarness, new_params};
use crate::connection::{ConnectionEvent, CreateMode, ErrorCode, ServerRequest};
use crate::engine::{AcquisitionParams, Input};
use crate::layout::key::Key;
use crate::layout::name::Kind;
use crate::{Error, TryLockError};

const SECOND: Duration = Duration::from_secs(1);

fn get_created_directories(requests: &[ServerRequest]) -> Vec<&str> {
    let created = requests.iter().filter_map(|request| match request {
        ServerRequest::Create { path, mode: CreateMode::Persistent, .. } => Some(path.as_str()),
        _ => None,
    });
    created.collect()
}

/// A client whose lock's directory was created by another client.
fn create_foreign_directory() -> EngineHarness {
    let mut harness = EngineHarness::connected();
    harness.create("/locks", CreateMode::Persistent);
    harness.create(DIR, CreateMode::Persistent);
    harness
}

#[test]
fn missing_directory_and_ancestors_are_created_once_for_all_waiters() {
    let mut harness = EngineHarness::connected();
    let acquisitions = [(); 3].map(|()| harness.enqueue(Kind::Read));
    assert_eq!(get_created_directories(&harness.serve_all()), ["/locks", DIR]);
    assert!(acquisitions.iter().all(|&acquisition| harness.holds(acquisition)));
}

#[test]
fn concurrently_deleted_ancestor_is_created_again() {
    let mut harness = EngineHarness::connected();
    let acquisition = harness.enqueue(Kind::Lock);
    assert!((0..10).any(|_| get_created_directories(&[harness.serve_next()]) == ["/locks"]));
    harness.delete("/locks");
    harness.serve_all();
    assert!(harness.holds(acquisition));
}

#[test]
fn directory_creation_restarts_on_the_next_connection() {
    let mut harness = EngineHarness::connected();
    let acquisition = harness.enqueue(Kind::Lock);
    assert!((0..10).any(|_| get_created_directories(&[harness.serve_next()]) == [DIR]));
    harness.drop_connection();
    harness.accept();
    harness.serve_all();
    assert!(harness.holds(acquisition));
}

#[test]
fn exhausted_directory_is_renewed_once_it_is_empty() {
    let (mut harness, holder) = EngineHarness::holding(Kind::Lock);
    harness.ensemble.tree.advance_sequence(DIR, i32::MAX - 10).unwrap();
    let waiter = harness.enqueue(Kind::Lock);
    harness.serve_for(SECOND);
    assert_eq!(harness.queue().len(), 1, "the waiter keeps a node");
    harness.release(holder);
    harness.serve_for(SECOND);
    assert!(harness.holds(waiter));
    assert_eq!(harness.queue(), [(0, harness.session())]);
}

#[test]
fn exhausted_foreign_directory_fails_the_waiter_and_stays() {
    let mut harness = create_foreign_directory();
    harness.ensemble.tree.advance_sequence(DIR, i32::MAX - 10).unwrap();
    let acquisition = harness.enqueue(Kind::Lock);
    harness.serve_for(SECOND);
    let outcome = harness.engine.outcome(acquisition);
    assert_matches!(outcome, Some(Err(TryLockError::Error(Error::LimitExceeded(_)))));
    assert!(harness.exists(DIR) && harness.nodes().is_empty());
}

#[test]
fn directory_stays_after_release_and_is_not_created_again() {
    let (mut harness, acquisition) = EngineHarness::holding(Kind::Lock);
    harness.release(acquisition);
    harness.serve_for(SECOND * 60);
    assert!(harness.exists(DIR) && harness.engine.is_empty());
    harness.enqueue(Kind::Lock);
    assert_eq!(get_created_directories(&harness.serve_all()), [""; 0]);
}

#[test]
fn cached_directory_that_was_deleted_costs_one_more_round_trip() {
    let (mut harness, acquisition) = EngineHarness::holding(Kind::Lock);
    harness.release(acquisition);
    harness.serve_all();
    harness.delete(DIR);
    harness.delete("/locks");
    let acquisition = harness.enqueue(Kind::Lock);
    harness.serve_round_trip();
    assert!(!harness.holds(acquisition));
    harness.serve_round_trip();
    assert!(harness.holds(acquisition));
}

#[test]
fn client_warns_once_after_creating_ten_thousand_directories() {
    let mut harness = EngineHarness::connected();
    let count_warnings =
        |harness: &EngineHarness| harness.log.iter().filter(|l| l.contains("prune")).count();
    // The parent is the first directory.
    for created_count in 2..=10_100 {
        let acquisition = harness.enqueue_at(&format!("/locks/{created_count}"), Kind::Lock);
        harness.serve_all();
        harness.release(acquisition);
        assert_eq!(count_warnings(&harness), usize::from(created_count >= 10_000));
    }
}

#[test]
fn call_cancelled_while_the_window_is_full_sends_no_directory_request() {
    let mut harness = EngineHarness::connected();
    for _ in 0..1000 {
        let read = ServerRequest::Get { path: "/other".into(), watch: false };
        harness.call(|engine, now| engine.start_query(now, read));
    }
    let acquisition = harness.enqueue_with(Kind::Lock, true);
    harness.release(acquisition);
    assert!(harness.engine.is_deleted(acquisition) && harness.engine.is_empty());
    let sent: Vec<_> = (0..1000).map(|_| harness.serve_next()).collect();
    assert!(
        sent.iter().all(|read| matches!(read, ServerRequest::Get { path, .. } if path == "/other"))
    );
    assert!(harness.take_requests().is_empty());
}

#[test]
fn cancelled_directory_create_does_not_fail_another_waiter() {
    let mut harness = EngineHarness::connected();
    harness.create("/locks", CreateMode::Persistent);
    let first = harness.enqueue_with(Kind::Lock, true);
    let first_requests = harness.take_requests();
    let second = harness.enqueue(Kind::Lock);
    // The root forbids creates, so the create of the existing `/locks` fails with `NoAuth`.
    for (index, (id, _)) in first_requests.into_iter().enumerate() {
        harness.reply(id, Err(if index == 0 { ErrorCode::NoAuth } else { ErrorCode::Throttled }));
    }
    harness.release(first);
    harness.serve_for(SECOND);
    assert!(harness.holds(second), "{:?}", harness.engine.outcome(second));
}

#[test]
fn buckets_are_assumed_to_exist_after_a_streak_until_one_is_missing() {
    let mut harness = create_foreign_directory();
    let get_bucket = |index: u32| format!("{DIR}/%key-{index:03x}");
    (0..10).for_each(|index| harness.create(&get_bucket(index), CreateMode::Persistent));
    let mut count_bucket_creates = |index| {
        let acquisition = harness.enqueue_at(&get_bucket(index), Kind::Lock);
        let requests = harness.serve_all();
        assert!(harness.holds(acquisition));
        get_created_directories(&requests).iter().filter(|path| path.contains("%key")).count()
    };
    let create_counts = [0, 1, 2, 3, 4, 5, 6, 7, 8, 100, 9].map(&mut count_bucket_creates);
    assert_eq!(create_counts, [1, 1, 1, 1, 1, 1, 1, 1, 0, 1, 1]);
}

#[test]
fn waiter_fails_if_another_key_keeps_an_exhausted_bucket_occupied() {
    let (mut harness, bucket) = (EngineHarness::connected(), format!("{DIR}/%key-000"));
    let enqueue_key = |harness: &mut EngineHarness, key| {
        let key = Some(Key::new(key).unwrap());
        harness.enqueue_params(AcquisitionParams { key, ..new_params(&bucket, Kind::Lock) })
    };
    let holder = enqueue_key(&mut harness, "a");
    harness.serve_all();
    harness.ensemble.tree.advance_sequence(&bucket, i32::MAX - 10).unwrap();
    let waiter = enqueue_key(&mut harness, "b");
    harness.serve_for(SECOND * 11);
    let outcome = harness.engine.outcome(waiter);
    assert_matches!(outcome, Some(Err(TryLockError::Error(Error::LimitExceeded(_)))));

    [waiter, holder].into_iter().for_each(|acquisition| harness.release(acquisition));
    let retry = enqueue_key(&mut harness, "b");
    harness.serve_for(SECOND);
    assert!(harness.holds(retry));
}

/// Whether `/locks/naive` remains if its create is answered after the call and the connection have ended.
fn survives_late_create(dir: &str, kind: Kind) -> bool {
    let (mut harness, _) = EngineHarness::holding(Kind::Lock);
    let retired_connection = harness.connection_id();
    let waiter = harness.enqueue_at(dir, kind);
    let (request_id, _, reply) = harness.apply_next();
    assert!(harness.exists("/locks/naive"));
    harness.release(waiter);
    harness.accept();
    harness.take_requests();

    let event = ConnectionEvent::Reply(request_id, reply);
    harness.call(|engine, now| engine.handle_input(now, Input::Event(retired_connection, event)));
    harness.serve_all();
    harness.exists("/locks/naive")
}

#[test]
fn late_naive_node_is_deleted_but_not_a_late_directory_of_that_name() {
    assert!(!survives_late_create("/locks", Kind::Naive));
    assert!(survives_late_create("/locks/naive", Kind::Lock));
}
