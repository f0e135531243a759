//! Stores whose replies are lost, or that are applied late, with and without `multi`.

use std::sync::Arc;

use super::harness::{DIR, EngineHarness, T};
use crate::Error;
use crate::connection::{CreateMode, ErrorCode, ServerRequest};
use crate::engine::{AcquisitionId, StoreOutcome};
use crate::layout::name::Kind;
use crate::layout::path::value_path;
use crate::testing::ensemble::SessionId;

const APPLIED: Option<StoreOutcome> = Some(StoreOutcome::Applied { released: false });
const LOST: Option<StoreOutcome> = Some(StoreOutcome::Refused(Error::Lost));

/// A write that is somewhere in the network, and the session that sent it.
type DelayedWrite = (SessionId, ServerRequest);

/// Runs `test` on a holder that has read, with and without `multi`, and with and without a value.
fn run_in_each_setup(test: impl Fn(EngineHarness, AcquisitionId)) {
    for (has_multi, has_value) in [(false, false), (false, true), (true, false), (true, true)] {
        println!("multi: {has_multi}, value: {has_value}");
        let (harness, acquisition) = hold_and_read(has_multi, has_value);
        test(harness, acquisition);
    }
}

fn hold_and_read(has_multi: bool, has_value: bool) -> (EngineHarness, AcquisitionId) {
    let mut harness = EngineHarness::connecting(3);
    harness.has_multi = has_multi;
    acquire_and_read(harness, has_value)
}

fn acquire_and_read(mut harness: EngineHarness, has_value: bool) -> (EngineHarness, AcquisitionId) {
    harness.accept();
    let acquisition = harness.enqueue(Kind::Lock);
    harness.serve_all();
    if has_value {
        overwrite(&mut harness, "old");
    }
    harness.call(|engine, now| engine.fetch_value(now, acquisition));
    harness.serve_all();
    (harness, acquisition)
}

fn store(harness: &mut EngineHarness, acquisition: AcquisitionId, text: &str) {
    harness.call(|engine, now| engine.store_value(now, acquisition, text.as_bytes(), false));
}

/// Starts a store, and drops the connection while the write is in flight.
fn store_delayed(harness: &mut EngineHarness, acquisition: AcquisitionId) -> DelayedWrite {
    store(harness, acquisition, "new");
    let (_, write) = harness.take_requests().remove(0);
    harness.drop_connection();
    (harness.session(), write)
}

fn try_apply(harness: &mut EngineHarness, (session, write): DelayedWrite) -> bool {
    matches!(harness.ensemble.apply(session, write, harness.now()), Some(Ok(_)))
}

fn read_stored_text(harness: &EngineHarness) -> String {
    let node = harness.ensemble.tree.get(&value_path(DIR));
    node.map_or_default(|node| String::from_utf8(node.data.clone()).unwrap())
}

/// Writes the value as another client.
fn overwrite(harness: &mut EngineHarness, text: &str) {
    let path = value_path(DIR);
    if !harness.exists(&path) {
        harness.create(&path, CreateMode::Persistent);
    }
    harness.ensemble.tree.set(&path, text.into(), None, Default::default()).unwrap();
}

/// Lets the lease and the session expire while there is no connection.
fn expire(harness: &mut EngineHarness) {
    harness.advance_time(T);
    harness.ensemble.close(harness.session());
}

/// Reconnects, even if the engine discards the attempts that were pending.
fn reconnect(harness: &mut EngineHarness) {
    for _ in 0..100 {
        harness.accept();
        if harness.engine.is_connected() {
            return;
        }
    }
    panic!("the engine accepted none of 100 sessions");
}

#[test]
fn write_arriving_at_any_step_of_the_reconnect_is_applied_once() {
    for answered in 0..5 {
        run_in_each_setup(|mut harness, acquisition| {
            let late = store_delayed(&mut harness, acquisition);
            harness.accept();
            (0..answered).for_each(|_| _ = harness.serve_next());
            assert_eq!(try_apply(&mut harness, late.clone()), answered == 0);
            harness.serve_all();
            assert_eq!(
                (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
                (APPLIED, "new")
            );

            store(&mut harness, acquisition, "newer");
            harness.serve_all();
            assert!(!try_apply(&mut harness, late));
            assert_eq!(
                (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
                (APPLIED, "newer")
            );
        });
    }
}

#[test]
fn fence_is_not_sent_to_a_node_that_may_have_been_pruned_and_recreated() {
    for has_multi in [false, true] {
        let (mut harness, acquisition) = hold_and_read(has_multi, true);
        store_delayed(&mut harness, acquisition);
        expire(&mut harness);
        harness.advance_time(std::time::Duration::from_hours(1));
        // The new node reaches the version that the former holder read.
        harness.delete(&value_path(DIR));
        overwrite(&mut harness, "newer");
        reconnect(&mut harness);
        harness.serve_all();
        assert_eq!(read_stored_text(&harness), "newer");
        std::assert_matches!(
            harness.engine.store_outcome(acquisition),
            Some(StoreOutcome::Unknown(_))
        );
    }
}

#[test]
fn write_arriving_late_on_a_resumed_session_is_applied_once() {
    for answered in 0..4 {
        let mut harness = EngineHarness::connecting(3);
        (harness.has_multi, harness.resumable) = (true, true);
        // With this window, the resume comes before a migration.
        harness.max_in_flight = 1;
        let (mut harness, acquisition) = acquire_and_read(harness, true);
        let late = store_delayed(&mut harness, acquisition);
        for _spare_and_resume in 0..2 {
            harness.accept();
        }
        assert_eq!(harness.session(), late.0);
        harness.advance_time(T / 100);
        (0..answered).for_each(|_| _ = harness.serve_next());
        // The heartbeat comes first, and then the fence.
        assert_eq!(try_apply(&mut harness, late), answered < 2);
        harness.serve_all();
        assert_eq!(
            (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
            (APPLIED, "new")
        );
    }
}

#[test]
fn store_is_applied_if_the_next_connection_closes_at_any_step() {
    for (is_applied, answered) in
        [false, true].into_iter().flat_map(|l| (0..4).map(move |n| (l, n)))
    {
        run_in_each_setup(|mut harness, acquisition| {
            let late = store_delayed(&mut harness, acquisition);
            assert!(!is_applied || try_apply(&mut harness, late));
            harness.accept();
            (0..answered).for_each(|_| _ = harness.serve_next());
            _ = harness.apply_next();
            harness.drop_connection();
            harness.accept();
            harness.serve_all();
            assert_eq!(
                (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
                (APPLIED, "new")
            );
            assert!(harness.holds(acquisition));
        });
    }
}

#[test]
fn store_reported_as_lost_cannot_be_applied_on_its_open_session() {
    run_in_each_setup(|mut harness, acquisition| {
        let (before, late) = (read_stored_text(&harness), store_delayed(&mut harness, acquisition));
        harness.advance_time(T * 3 / 4);
        harness.call(|engine, now| engine.withdraw_store(now, acquisition));
        assert_eq!(harness.engine.store_outcome(acquisition), None);
        reconnect(&mut harness);
        harness.serve_next();
        assert_eq!(harness.engine.store_outcome(acquisition), LOST);
        assert!(!try_apply(&mut harness, late));
        harness.serve_all();
        assert_eq!(read_stored_text(&harness), before);
    });
}

#[test]
fn released_node_stays_until_its_pending_write_is_fenced() {
    run_in_each_setup(|mut harness, acquisition| {
        let (node, before) = (harness.nodes(), read_stored_text(&harness));
        let late = store_delayed(&mut harness, acquisition);
        harness.release(acquisition);
        harness.accept();
        let (id, fence) = harness.take_requests().remove(0);
        let successor = harness.enqueue(Kind::Lock);
        harness.serve_for(T / 100);
        assert!(harness.exists(&node[0]) && !harness.holds(successor));

        let reply = harness.ensemble.apply(harness.session(), fence, harness.now()).unwrap();
        harness.reply(id, reply);
        harness.serve_all();
        assert!(harness.holds(successor) && !try_apply(&mut harness, late));
        assert_eq!(read_stored_text(&harness), before);
    });
}

#[test]
fn only_the_fence_is_sent_while_a_write_is_in_doubt() {
    for is_released in [false, true] {
        run_in_each_setup(|mut harness, acquisition| {
            store_delayed(&mut harness, acquisition);
            if is_released {
                harness.release(acquisition);
            }
            harness.accept();
            let sent = harness.take_requests();
            let is_fence = |request: &ServerRequest| {
                matches!(request, ServerRequest::Set { path, .. } | ServerRequest::Create { path, .. }
                    if *path == value_path(DIR))
            };
            assert!(matches!(&sent[..], [(_, only)] if is_fence(only)), "{sent:?}");
        });
    }
}

#[test]
fn former_holder_keeps_and_reports_the_value_of_a_later_holder() {
    run_in_each_setup(|mut harness, acquisition| {
        store_delayed(&mut harness, acquisition);
        expire(&mut harness);
        overwrite(&mut harness, "later");
        reconnect(&mut harness);
        harness.serve_all();
        let found = StoreOutcome::Overtaken(Arc::from(&b"later"[..]));
        assert_eq!(
            (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
            (Some(found), "later")
        );
    });
}

#[test]
fn a_former_holders_fence_does_not_fail_a_healthy_holders_store() {
    run_in_each_setup(|mut harness, acquisition| {
        let same = read_stored_text(&harness);
        overwrite(&mut harness, &same);
        store(&mut harness, acquisition, "new");
        harness.serve_all();
        assert_eq!(
            (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
            (APPLIED, "new")
        );
    });
}

#[test]
fn a_value_that_somebody_else_has_written_is_not_overwritten() {
    run_in_each_setup(|mut harness, acquisition| {
        overwrite(&mut harness, "edited");
        store(&mut harness, acquisition, "new");
        harness.serve_all();
        assert_eq!(
            (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
            (LOST, "edited")
        );
        assert!(!harness.holds(acquisition));
    });
}

#[test]
fn a_throttled_write_is_sent_again_unless_its_holder_is_lost() {
    for is_lost in [false, true] {
        run_in_each_setup(|mut harness, acquisition| {
            store(&mut harness, acquisition, "new");
            let (id, _) = harness.take_requests().remove(0);
            harness.reply(id, Err(ErrorCode::Throttled));
            if is_lost {
                harness.call(|engine, now| engine.withdraw_store(now, acquisition));
            }
            harness.serve_for(T);
            assert_eq!(
                harness.engine.store_outcome(acquisition),
                if is_lost { LOST } else { APPLIED }
            );
            assert_eq!(read_stored_text(&harness) == "new", !is_lost);
        });
    }
}

#[test]
fn migrating_holder_writes_only_once_the_new_session_owns_its_node() {
    run_in_each_setup(|mut harness, acquisition| {
        harness.drop_connection();
        harness.accept();
        store(&mut harness, acquisition, "new");
        for _create_and_verify in 0..2 {
            harness.serve_next();
            assert_ne!(read_stored_text(&harness), "new");
        }
        harness.serve_all();
        assert_eq!(
            (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
            (APPLIED, "new")
        );
    });
}

#[test]
fn with_multi_a_holder_whose_node_was_deleted_stores_nothing() {
    for is_last in [false, true] {
        let (mut harness, acquisition) = hold_and_read(true, true);
        harness.delete(&harness.nodes()[0]);
        harness.call(|engine, now| engine.store_value(now, acquisition, b"new", is_last));
        harness.serve_all();
        assert_eq!(
            (harness.engine.store_outcome(acquisition), &*read_stored_text(&harness)),
            (LOST, "old")
        );
    }
}

#[test]
fn last_store_deletes_the_node_and_is_no_loss_even_without_its_reply() {
    let (mut harness, acquisition) = hold_and_read(true, true);
    harness.call(|engine, now| engine.store_value(now, acquisition, b"new", true));
    _ = harness.apply_next();
    assert!(harness.nodes().is_empty());
    harness.drop_connection();
    harness.accept();
    harness.serve_all();
    assert_eq!(
        harness.engine.store_outcome(acquisition),
        Some(StoreOutcome::Applied { released: true })
    );
    assert_eq!((harness.nodes().len(), harness.engine.stats().losses), (0, 0));
}

#[test]
fn a_local_successor_is_handed_the_value_without_a_read() {
    run_in_each_setup(|mut harness, acquisition| {
        let successor = harness.enqueue(Kind::Lock);
        harness.call(|engine, now| engine.store_value(now, acquisition, b"new", true));
        harness.serve_all();
        harness.release(acquisition);
        assert_eq!(harness.engine.value(successor), Some(Ok(Arc::from(&b"new"[..]))));
    });
}

#[test]
fn load_discards_a_read_that_overtakes_its_write_on_a_new_connection() {
    let mut harness = EngineHarness::connected();
    // After these the client expects a small value, whose read directly follows its write.
    for _ in 0..4 {
        harness.call(|engine, now| engine.start_load(now, &DIR.into()));
        harness.serve_all();
    }
    let query = harness.call(|engine, now| engine.start_load(now, &DIR.into()));
    assert!(harness.serve_next().is_write());
    harness.drop_connection();
    harness.accept();
    let (write_id, write, write_reply) = harness.apply_next();
    assert!(write.is_write() && !harness.serve_next().is_write());
    assert_eq!(harness.engine.loaded_value(query, &DIR.into()), None);
    harness.reply(write_id, write_reply);
    assert!(!harness.serve_next().is_write());
    assert_eq!(harness.engine.loaded_value(query, &DIR.into()), Some(Ok(Arc::default())));
}

#[test]
fn a_read_that_overtakes_a_releasing_store_shows_no_loss() {
    let mut harness = EngineHarness::connecting(1);
    harness.has_multi = true;
    harness.accept();
    let acquisition = harness.enqueue(Kind::Lock);
    harness.serve_all();
    harness.call(|engine, now| engine.fetch_value(now, acquisition));
    harness.serve_all();
    harness.call(|engine, now| engine.store_value(now, acquisition, b"last", true));
    let (store, _, reply) = harness.apply_next();
    // By then the holder watches its own node.
    harness.serve_for(T / 32);
    harness.reply(store, reply);
    assert_eq!(
        harness.engine.store_outcome(acquisition),
        Some(StoreOutcome::Applied { released: true })
    );
    assert_eq!(harness.engine.stats().losses, 0);
}
