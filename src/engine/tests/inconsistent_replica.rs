//! A server that lacks the lock's directory, and answers `NoNode` to creates that the quorum applies.

use std::assert_matches;

use super::harness::{DIR, EngineHarness, T, new_params};
use crate::connection::{CreateMode, ErrorCode, Reply, ServerRequest};
use crate::engine::AcquisitionParams;
use crate::layout::key::Key;
use crate::layout::name::Kind;
use crate::layout::queue_path::QueuePath;
use crate::{Error, TryLockError};

/// What the inconsistent server answers to `request`, given the quorum's `reply`.
fn get_inconsistent_reply(request: &ServerRequest, reply: Reply) -> Reply {
    match request {
        ServerRequest::Create { path, .. } if path == DIR => reply,
        ServerRequest::Create { path, .. }
        | ServerRequest::Get { path, .. }
        | ServerRequest::List { path, .. }
            if path.starts_with(DIR) =>
        {
            Err(ErrorCode::NoNode)
        }
        _ => reply,
    }
}

/// Answers up to `max_count` requests as the inconsistent server.
fn serve_inconsistently(harness: &mut EngineHarness, max_count: usize) {
    for _ in 0..max_count {
        if !harness.has_requests() {
            return;
        }
        let (id, request, reply) = harness.apply_next();
        harness.reply(id, get_inconsistent_reply(&request, reply));
    }
}

/// A client that resumes first, and whose call has left a node that it believes was not created.
fn create_orphan_node() -> EngineHarness {
    let (mut harness, holder) = EngineHarness::holding_many(Kind::Lock);
    harness.enqueue_at("/other/last", Kind::Lock);
    harness.release(holder);
    harness.serve_all();
    let waiter = harness.enqueue(Kind::Lock);
    harness.release(waiter);
    serve_inconsistently(&mut harness, 4);
    assert_eq!(harness.nodes().len(), 1);
    harness
}

fn drop_connection_and_resume(harness: &mut EngineHarness) {
    harness.drop_connection();
    harness.accept();
    assert_eq!(harness.resume_count(), 1);
    harness.accept();
}

/// The `zookeeper` backend can deliver replies in any order.
#[test]
fn session_ends_if_node_reply_overtakes_denied_directory_create() {
    let mut harness = EngineHarness::connected();
    harness.create("/locks", CreateMode::Persistent);
    harness.create(DIR, CreateMode::Persistent);
    let waiter = harness.enqueue(Kind::Lock);
    let [parent_create, directory_create, node_create] = [(); 3].map(|()| harness.apply_next());
    harness.reply(parent_create.0, parent_create.2);
    harness.reply(node_create.0, Err(ErrorCode::NoNode));
    harness.reply(directory_create.0, Err(ErrorCode::NoAuth));
    let outcome = harness.engine.outcome(waiter);
    assert_matches!(outcome, Some(Err(TryLockError::Error(Error::PermissionDenied(_)))));
    assert_eq!(harness.nodes().len(), 1);

    harness.release(waiter);
    serve_inconsistently(&mut harness, 100);
    assert_eq!(harness.get_closed_flags(), [true]);
}

#[test]
fn orphan_node_is_deleted_if_connection_drops_during_the_check() {
    let mut harness = create_orphan_node();
    drop_connection_and_resume(&mut harness);
    harness.serve_for(T / 8);
    assert_eq!(harness.nodes(), [""; 0]);
}

#[test]
fn session_with_orphan_node_ends_if_it_is_resumed_on_the_inconsistent_server() {
    let mut harness = create_orphan_node();
    drop_connection_and_resume(&mut harness);
    harness.advance_time(T / 32);
    serve_inconsistently(&mut harness, 100);
    assert!(harness.log.iter().any(|line| line.contains("its data is damaged")));
}

#[test]
fn session_with_orphan_node_ends_if_the_check_cannot_get_through() {
    let mut harness = create_orphan_node();
    for (id, _) in harness.take_requests() {
        harness.reply(id, Err(ErrorCode::TooLarge));
    }
    harness.accept();
    harness.serve_all();
    assert_eq!((harness.resume_count(), harness.get_closed_flags()), (0, vec![true, false]));

    harness.enqueue(Kind::Lock);
    assert!(!harness.has_requests(), "the directory is not paused");
}

#[test]
fn failed_create_on_consistent_server_leaves_no_cleanup_work() {
    let (mut harness, holder) = EngineHarness::holding(Kind::Lock);
    harness.release(holder);
    harness.serve_all();
    harness.delete(DIR);
    let waiter = harness.enqueue(Kind::Lock);
    harness.serve_all();
    assert!(harness.holds(waiter));

    harness.release(waiter);
    harness.serve_all();
    assert!(harness.engine.is_cleanup_done());
}

#[test]
fn blocking_node_of_each_key_in_a_bucket_is_checked() {
    let get_queue = |key: &Key| QueuePath::new(DIR.into(), Some(key));
    let bucket = get_queue(&Key::new("0").unwrap()).dir;
    let keys = (0..100_000).map(|index| Key::new(&index.to_string()).unwrap());
    let keys: Vec<_> = keys.filter(|key| get_queue(key).dir == bucket).take(2).collect();
    let create_params = |key: &Key| AcquisitionParams {
        key: Some(key.clone()),
        fail_fast: true,
        ..new_params(&bucket, Kind::Lock)
    };

    let mut harness = EngineHarness::connected();
    for path in ["/locks", DIR, &bucket] {
        harness.create(path, CreateMode::Persistent);
    }
    for key in &keys {
        let uuid = uuid::Uuid::max();
        let prefix = format!("{bucket}/{}-_c_{uuid}-lock-", key.hash());
        harness.create(&prefix, CreateMode::EphemeralSequential);
        let waiter = harness.enqueue_params(create_params(key));
        harness.serve_all();
        assert_matches!(harness.engine.outcome(waiter), Some(Err(TryLockError::WouldBlock)));
        harness.release(waiter);
    }

    let mut checked_count = 0;
    for _ in 0..110 {
        harness.advance_time(T / 100);
        let is_check = |request: &&ServerRequest| matches!(request, ServerRequest::Set { path, .. } if path.starts_with(&*bucket));
        checked_count += harness.serve_all().iter().filter(is_check).count();
    }
    assert_eq!(checked_count, 2);
}
