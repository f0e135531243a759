//! Keeping a session after its connection closes or becomes unresponsive.

use std::assert_matches;
use std::time::Duration;

use super::harness::{EngineHarness, T};
use crate::Error;
use crate::connection::{ConnectionEvent, ErrorCode, ServerRequest};
use crate::engine::{AcquisitionId, ConnectionId, Input};
use crate::layout::name::Kind;

/// Drops the connection, and opens the spare session. Returns the resume attempt that follows.
fn begin_resume(harness: &mut EngineHarness) -> ConnectionId {
    harness.drop_connection();
    harness.accept();
    assert_eq!(harness.resume_count(), 1);
    harness.await_connect_attempt().0
}

fn resume(harness: &mut EngineHarness) {
    let connection = begin_resume(harness);
    harness.open(connection);
}

fn get_remaining_lease(harness: &EngineHarness, acquisition: AcquisitionId) -> Duration {
    harness.get_lease(acquisition).unwrap().remaining(harness.now())
}

#[test]
fn a_resume_leaves_the_nodes_as_they_are_and_closes_only_the_spare_session() {
    let (mut harness, acquisition) = EngineHarness::holding_many(Kind::Lock);
    let nodes = harness.nodes();
    resume(&mut harness);
    harness.serve_for(T * 2);
    assert!(harness.holds(acquisition));
    assert_eq!((harness.nodes(), harness.get_closed_flags()), (nodes, vec![false, true, false]));
}

#[test]
fn resumed_connection_sends_only_writes_until_one_is_answered() {
    let (mut harness, _) = EngineHarness::holding_many(Kind::Read);
    resume(&mut harness);
    let second = harness.enqueue(Kind::Read);
    harness.advance_time(T / 32);
    let (id, write, reply) = harness.apply_next();
    assert_matches!(write, ServerRequest::Set { .. });
    assert!(harness.take_requests().is_empty());
    harness.reply(id, reply);
    harness.serve_all();
    assert!(harness.holds(second));
}

#[test]
fn a_holder_watches_its_node_again_after_a_resume() {
    let (mut harness, acquisition) = EngineHarness::holding_many(Kind::Lock);
    harness.serve_for(T / 4);
    resume(&mut harness);
    harness.serve_for(T / 4);
    harness.delete(&harness.nodes()[0]);
    harness.serve_all();
    assert!(!harness.holds(acquisition));
}

#[test]
fn lease_is_shortened_until_the_resume_is_answered() {
    let (mut harness, acquisition) = EngineHarness::holding_many(Kind::Lock);
    let connection = begin_resume(&mut harness);
    assert_eq!(get_remaining_lease(&harness, acquisition), Duration::from_secs(4));
    harness.open(connection);
    assert_eq!(get_remaining_lease(&harness, acquisition), T * 2 / 3);
}

#[test]
fn the_lease_follows_a_shorter_timeout() {
    let (mut harness, acquisition) = EngineHarness::holding_many(Kind::Lock);
    let connection = begin_resume(&mut harness);
    harness.open_with(connection, T / 2);
    assert_eq!(get_remaining_lease(&harness, acquisition), T / 3);
    harness.serve_for(T);
    assert!(harness.holds(acquisition) && get_remaining_lease(&harness, acquisition) <= T / 3);
}

#[test]
fn shorter_granted_timeout_causes_migration_instead_of_resume() {
    let (mut harness, acquisition) = EngineHarness::holding_many(Kind::Lock);
    harness.drop_connection();
    let (connection, _) = harness.await_connect_attempt();
    harness.open_with(connection, T / 2);
    harness.serve_for(T);
    assert!(harness.holds(acquisition));
    assert_eq!((harness.resume_count(), harness.queue()), (0, vec![(0, harness.session())]));
}

#[test]
fn nodes_migrate_to_the_spare_session_if_the_resume_fails_or_hangs() {
    for hangs in [false, true] {
        let (mut harness, acquisition) = EngineHarness::holding_many(Kind::Lock);
        let connection = begin_resume(&mut harness);
        if !hangs {
            harness.fail_connect(connection, Error::Unavailable("reset".into()));
        }
        harness.serve_for(T);
        assert!(harness.holds(acquisition), "hangs: {hangs}");
        assert_eq!(harness.queue(), [(0, harness.session())]);
    }
}

#[test]
fn resumed_session_ends_if_the_search_for_its_lost_create_is_denied() {
    let (mut harness, _) = EngineHarness::holding_many(Kind::Lock);
    let waiter = harness.enqueue(Kind::Lock);
    _ = harness.apply_next();
    harness.release(waiter);
    resume(&mut harness);
    harness.advance_time(T / 32);
    harness.serve_next();
    for (id, request) in harness.take_requests() {
        if matches!(request, ServerRequest::List { .. }) {
            harness.reply(id, Err(ErrorCode::NoAuth));
        }
    }
    assert!(!harness.engine.is_connected());
}

#[test]
fn a_create_whose_reply_was_lost_is_deleted_at_once() {
    let (mut harness, _) = EngineHarness::holding_many(Kind::Lock);
    let nodes = harness.nodes();
    let waiter = harness.enqueue(Kind::Lock);
    _ = harness.apply_next();
    harness.release(waiter);
    assert_ne!(harness.nodes(), nodes);
    resume(&mut harness);
    harness.serve_for(Duration::from_millis(1));
    assert_eq!(harness.nodes(), nodes);
}

#[test]
fn node_created_long_after_the_resume_is_deleted() {
    let (mut harness, _) = EngineHarness::holding_many(Kind::Lock);
    let nodes = harness.nodes();
    let waiter = harness.enqueue(Kind::Lock);
    let (_, create) = harness.take_requests().remove(0);
    harness.release(waiter);
    resume(&mut harness);
    harness.serve_for(T * 2);

    let (session, now) = (harness.session(), harness.now());
    harness.ensemble.apply(session, create, now);
    assert_ne!(harness.nodes(), nodes);
    harness.serve_for(T / 3);
    assert_eq!(harness.nodes(), nodes);
}

#[test]
fn session_that_has_created_a_naive_node_is_not_resumed() {
    let (mut harness, _) = EngineHarness::holding_many(Kind::Naive);
    harness.drop_connection();
    harness.accept();
    assert_eq!(harness.resume_count(), 0);
}

#[test]
fn unresponsive_connection_that_recovers_first_stays_in_use() {
    let (mut harness, acquisition) = EngineHarness::holding_many(Kind::Lock);
    let nodes = harness.nodes();
    let (second_attempt, _) = harness.await_connect_attempt();
    harness.serve_all();
    harness.open(second_attempt);
    assert!(harness.holds(acquisition) && harness.engine.is_connected());
    assert_eq!(
        (harness.nodes(), harness.get_closed_flags(), harness.resume_count()),
        (nodes, vec![false, true], 0)
    );
}

#[test]
fn a_server_that_pauses_and_then_dies_leaves_the_holder_its_whole_lease() {
    let (mut harness, acquisition) = EngineHarness::holding_many(Kind::Lock);
    let nodes = harness.nodes();
    harness.serve_for(T / 32);
    // Two heartbeats are answered late, the second by more than T/16.
    harness.advance_time(T * 10 / 32);
    harness.serve_all();
    harness.drop_connection();
    let (connection, _) = harness.await_connect_attempt();
    harness.fail_connect(connection, Error::Unavailable("refused".into()));
    assert!(get_remaining_lease(&harness, acquisition) > T / 2);

    harness.accept();
    harness.accept();
    harness.serve_for(T);
    assert!(harness.holds(acquisition));
    assert_eq!(harness.nodes(), nodes);
}

#[test]
fn few_nodes_migrate_without_a_shorter_lease_through_a_slow_handshake_and_a_stall() {
    let (mut harness, acquisition) = EngineHarness::holding_resumable(Kind::Lock);
    harness.serve_for(T / 32);
    let expiry = harness.now() + get_remaining_lease(&harness, acquisition);
    harness.drop_connection();
    let (connection, _) = harness.await_connect_attempt();
    harness.advance_time(T / 6);
    harness.open(connection);
    assert_eq!(harness.now() + get_remaining_lease(&harness, acquisition), expiry);

    harness.advance_time(T / 3);
    harness.serve_for(T);
    assert!(harness.holds(acquisition));
    assert_eq!(harness.queue(), [(0, harness.session())]);
}

#[test]
fn resume_runs_beside_a_slow_migration_once_that_cannot_shorten_the_promised_outage() {
    let (mut harness, acquisition) = EngineHarness::holding_resumable(Kind::Lock);
    harness.serve_for(T / 32);
    let (nodes, dropped_at) = (harness.nodes(), harness.now());
    harness.drop_connection();
    let (connection, _) = harness.await_connect_attempt();
    harness.advance_time(T / 8);
    harness.open(connection);
    while harness.take_connect_attempt().is_some() {}
    assert_eq!(harness.resume_count(), 0);

    let (resume, _) = harness.await_connect_attempt();
    assert!(resume.is_resume);
    assert!(harness.now() + get_remaining_lease(&harness, acquisition) > dropped_at + T / 2);
    // The requests of the migration are lost.
    harness.take_requests();
    harness.open(resume);
    harness.serve_for(T);
    assert!(harness.holds(acquisition));
    assert_eq!((harness.nodes(), harness.get_closed_flags()), (nodes, vec![false, true, false]));
}

#[test]
fn wait_for_the_attempt_limit_does_not_count_as_a_slow_migration() {
    let (mut harness, acquisition) = EngineHarness::holding_resumable(Kind::Lock);
    harness.drop_connection();
    let (connection, _) = harness.await_connect_attempt();
    harness.start_delay = T / 3;
    harness.advance_time(T / 3);
    harness.open(connection);
    harness.serve_for(T);
    assert!(harness.holds(acquisition));
    assert_eq!(harness.resume_count(), 0);
}

#[test]
fn refused_migration_leads_to_a_resume_that_keeps_holders_and_waiters() {
    let (mut harness, holder) = EngineHarness::holding_resumable(Kind::Lock);
    let waiter = harness.enqueue(Kind::Lock);
    harness.serve_all();
    let nodes = harness.nodes();
    harness.drop_connection();
    harness.accept();
    for (id, _) in harness.take_requests() {
        harness.reply(id, Err(ErrorCode::Other("the quota is full".into())));
    }
    assert_eq!(harness.resume_count(), 1);
    harness.accept();
    harness.serve_for(T);
    assert!(harness.holds(holder));
    assert_eq!(harness.nodes(), nodes);
    harness.release(holder);
    harness.serve_all();
    assert!(harness.holds(waiter));
}

#[test]
fn session_with_an_undeletable_node_is_not_resumed() {
    let (mut harness, _) = EngineHarness::holding_resumable(Kind::Lock);
    let waiter = harness.enqueue(Kind::Lock);
    harness.serve_all();
    harness.drop_connection();
    harness.release(waiter);
    harness.accept();
    // The delete is denied first, and then the holder's migration.
    for (id, _) in harness.take_requests() {
        harness.reply(id, Err(ErrorCode::NoAuth));
    }
    assert_eq!(harness.resume_count(), 0);
}

#[test]
fn resume_starts_at_once_if_writes_are_too_slow_for_a_new_session() {
    let (mut harness, acquisition) = EngineHarness::holding_resumable(Kind::Lock);
    harness.serve_for(T / 32);
    // Each heartbeat is answered after the next has been sent.
    harness.advance_time(T * 5 / 32);
    for _ in 0..3 {
        harness.advance_time(T / 8);
        harness.serve_next();
    }
    harness.drop_connection();
    assert_eq!(harness.resume_count(), 1);
    harness.accept();
    harness.serve_for(T);
    assert!(harness.holds(acquisition));
}

#[test]
fn cleanup_is_not_done_while_a_former_session_owns_a_node() {
    let (mut harness, _) = EngineHarness::holding_resumable(Kind::Lock);
    harness.drop_connection();
    harness.call(|engine, now| engine.revoke(now));
    assert!(!harness.engine.is_cleanup_done());
    harness.accept();
    harness.serve_all();
    assert!(harness.engine.is_cleanup_done());
    assert_eq!(harness.queue(), [(0, harness.session())]);
}

/// Answers requests for 100 round trips, and refuses each create.
fn serve_with_full_quota(harness: &mut EngineHarness) {
    for _ in 0..100 {
        for (id, request) in harness.take_requests() {
            let reply = match request {
                ServerRequest::Create { .. } => Err(ErrorCode::Other("the quota is full".into())),
                request => {
                    harness.ensemble.apply(harness.session(), request, harness.now()).unwrap()
                }
            };
            harness.reply(id, reply);
        }
    }
}

#[test]
fn resume_after_a_partly_refused_migration_keeps_every_holder() {
    let (mut harness, first) = EngineHarness::holding_resumable(Kind::Lock);
    let second = harness.enqueue_at("/locks/b", Kind::Lock);
    harness.serve_all();
    harness.drop_connection();
    harness.accept();
    // The quota has room for one node. Another client fills it after the old node's delete.
    harness.serve_next();
    serve_with_full_quota(&mut harness);
    assert_eq!(harness.resume_count(), 1);
    for _ in 0..200 {
        if let Some((resume, _)) = harness.take_connect_attempt() {
            harness.open(resume);
        }
        harness.advance_time(T / 100);
        serve_with_full_quota(&mut harness);
    }
    assert_eq!((harness.holds(first), harness.holds(second)), (true, true));
    assert!(harness.resume_count() <= 9, "{} resumes in 2T", harness.resume_count());
}

#[test]
fn late_resume_does_not_double_the_nodes_of_the_resumed_session() {
    const LOCK_COUNT: usize = 100;
    let mut harness = EngineHarness::connecting(3);
    (harness.resumable, harness.max_in_flight) = (true, 8);
    harness.accept();
    let dirs: Vec<_> = (0..LOCK_COUNT).map(|index| format!("/many/{index}")).collect();
    for dir in &dirs {
        harness.enqueue_at(dir, Kind::Lock);
        harness.serve_all();
    }
    harness.serve_for(T / 32);
    let count_nodes = |harness: &EngineHarness| {
        let tree = &harness.ensemble.tree;
        let paths = dirs.iter().flat_map(|dir| {
            tree.get(dir).unwrap().children.iter().map(move |child| format!("{dir}/{child}"))
        });
        paths
            .filter(|path| tree.get(path).unwrap().stat().ephemeral_owner == harness.session())
            .count()
    };

    let resume = begin_resume(&mut harness);
    harness.advance_time(T / 6 + Duration::from_millis(1));
    let has_migrated = (0..1000).any(|_| {
        harness.serve_next();
        count_nodes(&harness) == LOCK_COUNT
    });
    assert!(has_migrated);
    harness.take_requests();
    harness.open(resume);
    harness.advance_time(Duration::from_millis(1));
    let mut max_node_count = 0;
    for _ in 0..1000 {
        for (id, request) in harness.take_requests() {
            let reply = harness.ensemble.apply(harness.session(), request, harness.now());
            harness.reply(id, reply.unwrap());
            max_node_count = max_node_count.max(count_nodes(&harness));
        }
    }
    assert_eq!(max_node_count, LOCK_COUNT);
}

#[test]
fn refused_migration_leads_to_a_resume_after_the_new_connection_has_stalled() {
    let (mut harness, _) = EngineHarness::holding_resumable(Kind::Lock);
    harness.serve_for(T / 32);
    harness.drop_connection();
    let (stalled, _) = harness.await_connect_attempt();
    harness.open(stalled);
    let (create_id, _) = harness.take_requests().remove(0);
    let (second_attempt, _) = harness.await_connect_attempt();
    assert!(!second_attempt.is_resume);
    harness.open_before_zxid_check(second_attempt, T);

    let refusal = Err(ErrorCode::Other("the quota is full".into()));
    let event = ConnectionEvent::Reply(create_id, refusal);
    harness.call(|engine, now| engine.handle_input(now, Input::Event(stalled, event)));
    assert_eq!(harness.resume_count(), 1);
}
