//! Large requests and replies, and reads that share a reply.

use std::assert_matches;

use super::harness::{DIR, EngineHarness, T};
use crate::Error;
use crate::connection::{CreateMode, ServerRequest};
use crate::engine::ids::QueryId;
use crate::layout::name::Kind;
use crate::layout::path::value_path;

const LARGE_VALUE_BYTES: usize = 250_000;

/// Writes a large value that consists of `byte`, as another client.
fn write_value(harness: &mut EngineHarness, byte: u8) {
    let path = value_path(DIR);
    if !harness.exists(&path) {
        harness.create(&path, CreateMode::Persistent);
    }
    let data = vec![byte; LARGE_VALUE_BYTES];
    harness.ensemble.tree.set(&path, data, None, Default::default()).unwrap();
}

fn start_load(harness: &mut EngineHarness) -> QueryId {
    harness.call(|engine, now| engine.start_load(now, &DIR.into()))
}

fn get_loaded_byte(harness: &EngineHarness, load: QueryId) -> Option<Result<u8, Error>> {
    Some(harness.engine.loaded_value(load, &DIR.into())?.map(|data| data[0]))
}

fn is_value_read(request: &ServerRequest) -> bool {
    matches!(request, ServerRequest::Get { path, .. } if *path == value_path(DIR))
}

/// Answers requests up to the next read of the value, which stays unanswered like all later ones.
fn stall_at_value_read(harness: &mut EngineHarness) {
    for _ in 0..20 {
        let (id, request, reply) = harness.apply_next();
        if is_value_read(&request) {
            return;
        }
        harness.reply(id, reply);
    }
    panic!("the value is not read");
}

#[test]
fn loads_share_a_read_but_not_one_that_is_already_in_flight() {
    let (mut harness, _) = EngineHarness::holding(Kind::Lock);
    write_value(&mut harness, 1);
    let first_load = start_load(&mut harness);
    harness.serve_next();
    let (read_id, _, reply) = harness.apply_next();

    write_value(&mut harness, 2);
    let later_loads: Vec<_> = (0..50).map(|_| start_load(&mut harness)).collect();
    // Their barrier writes are acknowledged before the earlier read's reply arrives.
    assert!(!harness.serve_all().iter().any(is_value_read));
    harness.call(|engine, now| engine.end_query(now, later_loads[0]));
    harness.reply(read_id, reply);
    assert_eq!(harness.serve_all().iter().filter(|request| is_value_read(request)).count(), 1);

    assert_eq!(get_loaded_byte(&harness, first_load), Some(Ok(1)));
    for &load in &later_loads[1..] {
        assert_eq!(get_loaded_byte(&harness, load), Some(Ok(2)));
    }
}

#[test]
fn free_lock_takes_one_round_trip_beside_a_backlog_of_large_reads() {
    let (mut harness, _) = EngineHarness::holding(Kind::Lock);
    for index in 0..20 {
        harness.call(|engine, now| engine.start_load(now, &format!("/other-{index}").into()));
    }
    assert!(harness.take_requests().iter().filter(|(_, request)| !request.is_write()).count() < 20);
    let acquisition = harness.enqueue_at("/locks/b", Kind::Lock);
    harness.serve_round_trip();
    assert!(harness.holds(acquisition));
}

#[test]
fn read_that_stalls_three_connections_fails_and_costs_no_lock() {
    let (mut harness, acquisition) = EngineHarness::holding(Kind::Lock);
    write_value(&mut harness, 1);
    let loads = [(); 3].map(|()| start_load(&mut harness));
    for _ in 0..3 {
        stall_at_value_read(&mut harness);
        harness.advance_time(T / 3);
        assert!(harness.engine.is_connected());
        let (connection, _) = harness.await_connect_attempt();
        assert!(harness.holds(acquisition));
        harness.take_requests();
        harness.open(connection);
    }
    assert!(!harness.serve_all().iter().any(is_value_read));
    assert!(harness.holds(acquisition));
    for load in loads {
        assert_matches!(get_loaded_byte(&harness, load), Some(Err(Error::LimitExceeded(_))));
    }

    harness.serve_for(T);
    let load = start_load(&mut harness);
    harness.serve_all();
    assert_eq!(get_loaded_byte(&harness, load), Some(Ok(1)));
}

#[test]
fn moderately_large_read_delays_the_second_connection_by_its_size_only() {
    let (mut harness, _) = EngineHarness::holding(Kind::Lock);
    harness.create(&value_path(DIR), CreateMode::Persistent);
    let data = vec![1; 10_000];
    harness.ensemble.tree.set(&value_path(DIR), data, None, Default::default()).unwrap();
    start_load(&mut harness);
    harness.serve_all();

    start_load(&mut harness);
    stall_at_value_read(&mut harness);
    let stalled_at = harness.now();
    harness.await_connect_attempt();
    assert!((T / 4..T * 5 / 16).contains(&(harness.now() - stalled_at)));
}

#[test]
fn large_fence_does_not_wait_for_a_busy_connection_to_become_idle() {
    let (mut harness, holder) = EngineHarness::holding(Kind::Lock);
    write_value(&mut harness, 1);
    harness.call(|engine, now| engine.fetch_value(now, holder));
    harness.serve_all();
    harness.call(|engine, now| engine.store_value(now, holder, &[2; LARGE_VALUE_BYTES], false));
    harness.drop_connection();
    harness.enqueue_at("/locks/b", Kind::Lock);
    harness.accept();
    let is_fence = |(_, request): &(_, ServerRequest)| matches!(request, ServerRequest::Set { path, .. } if *path == value_path(DIR));
    assert!(harness.take_requests().iter().any(is_fence));
}
