//! Watchers of holders.

use crate::layout::queue_path::QueuePath;
use std::assert_matches;

use super::harness::{DIR, EngineHarness, T};
use crate::Error;
use crate::connection::CreateMode::{Ephemeral, Persistent};
use crate::engine::WatcherId;

fn get_node_path(sequence: i32) -> String {
    format!("{DIR}/lock-{sequence:010}")
}

/// A watcher of a lock that has `contenders` nodes, with its first listing sent.
fn create_watcher(contenders: i32) -> (EngineHarness, WatcherId) {
    let mut harness = EngineHarness::connected();
    ["/locks", DIR].iter().for_each(|dir| harness.create(dir, Persistent));
    (0..contenders).for_each(|sequence| harness.create(&get_node_path(sequence), Ephemeral));
    let id =
        harness.call(|engine, now| engine.start_watcher(now, QueuePath::new(DIR.into(), None)));
    (harness, id)
}

/// The holders' sequence numbers, once they are known.
fn get_holders(harness: &EngineHarness, id: WatcherId) -> Option<Vec<i32>> {
    Some(harness.engine.holders(id)?.unwrap().iter().map(|holder| holder.name.sequence).collect())
}

#[test]
fn an_event_that_overtakes_the_reply_to_its_read_is_not_lost() {
    let (mut harness, id) = create_watcher(2);
    harness.serve_next();
    let (read, _, reply) = harness.apply_next();
    harness.delete(&get_node_path(0));
    harness.serve_all();
    harness.reply(read, reply);
    harness.serve_all();
    assert_eq!(get_holders(&harness, id), Some(vec![1]));
}

#[test]
fn holder_deleted_before_it_is_read_is_not_reported() {
    let (mut harness, id) = create_watcher(2);
    harness.serve_next();
    harness.delete(&get_node_path(0));
    harness.serve_next();
    assert_eq!(get_holders(&harness, id), None);
    harness.serve_all();
    assert_eq!(get_holders(&harness, id), Some(vec![1]));
}

#[test]
fn holders_always_deleted_before_the_read_are_reported_without_content() {
    let (mut harness, id) = create_watcher(5);
    for sequence in 0..4 {
        harness.serve_next();
        harness.delete(&get_node_path(sequence));
        harness.serve_next();
    }
    assert_eq!(get_holders(&harness, id), Some(vec![3]));
}

#[test]
fn directory_created_before_its_parent_is_listed_is_found() {
    let mut harness = EngineHarness::connected();
    let id =
        harness.call(|engine, now| engine.start_watcher(now, QueuePath::new(DIR.into(), None)));
    harness.serve_next();
    assert_eq!(get_holders(&harness, id), Some(vec![]));
    ["/locks", DIR].iter().for_each(|dir| harness.create(dir, Persistent));
    harness.create(&get_node_path(0), Ephemeral);
    harness.serve_all();
    assert_eq!(get_holders(&harness, id), Some(vec![0]));
}

/// A server that has lost its quorum answers reads, and shows no more changes.
#[test]
fn a_watcher_makes_the_heartbeat_a_write() {
    let (mut harness, id) = create_watcher(1);
    harness.serve_all();
    harness.advance_time(T / 8);
    assert!(harness.serve_next().is_write());
    harness.call(|engine, now| engine.end_watcher(now, id));
    harness.advance_time(T / 8);
    assert!(!harness.serve_next().is_write());
}

#[test]
fn an_ended_watcher_sends_nothing() {
    let (mut harness, id) = create_watcher(2);
    harness.serve_all();
    harness.call(|engine, now| engine.end_watcher(now, id));
    harness.delete(&get_node_path(0));
    assert!(harness.serve_all().is_empty());
}

#[test]
fn the_servers_refusal_ends_a_watcher() {
    let mut harness = EngineHarness::connecting(1);
    let id =
        harness.call(|engine, now| engine.start_watcher(now, QueuePath::new(DIR.into(), None)));
    let (connection, _) = harness.await_connect_attempt();
    harness.fail_connect(connection, Error::PermissionDenied("access denied".into()));
    assert_matches!(harness.engine.holders(id), Some(Err(Error::PermissionDenied(_))));
}
