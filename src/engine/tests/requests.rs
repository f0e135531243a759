//! Several requests of one thread on one lock, whose creates arrive out of order.

use std::assert_matches;
use std::time::Duration;

use super::harness::{DIR, EngineHarness, T, new_params};
use crate::connection::{CreateMode, ErrorCode};
use crate::engine::{AcquisitionId, AcquisitionParams};
use crate::layout::name::Kind;

const SECOND: Duration = Duration::from_secs(1);

/// The first of the requests is throttled, so that the others overtake it.
fn enqueue_out_of_order<const N: usize>(kinds: [Kind; N]) -> (EngineHarness, [AcquisitionId; N]) {
    let (mut harness, holder) = EngineHarness::holding(Kind::Write);
    let first = harness.enqueue_request(kinds[0]);
    for (id, _) in harness.take_requests() {
        harness.reply(id, Err(ErrorCode::Throttled));
    }
    let acquisitions =
        std::array::from_fn(|n| if n == 0 { first } else { harness.enqueue_request(kinds[n]) });
    harness.serve_all();
    harness.serve_for(SECOND);
    harness.release(holder);
    harness.serve_for(SECOND);
    (harness, acquisitions)
}

#[test]
fn requests_are_granted_in_call_order() {
    let (mut harness, acquisitions) = enqueue_out_of_order([Kind::Read, Kind::Write, Kind::Write]);
    for acquisition in acquisitions {
        assert!(harness.holds(acquisition));
        harness.release(acquisition);
        harness.serve_for(SECOND);
    }
    assert!(harness.nodes().is_empty());
}

#[test]
fn compatible_requests_all_hold_the_lock() {
    let (harness, acquisitions) = enqueue_out_of_order([Kind::Read; 3]);
    assert_eq!(acquisitions.map(|acquisition| harness.holds(acquisition)), [true; 3]);
}

#[test]
fn failed_request_does_not_block_later_requests() {
    let (mut harness, holder) = EngineHarness::holding(Kind::Lock);
    harness.release(holder);
    harness.serve_all();
    let first = harness.enqueue_request(Kind::Lock);
    let unanswered = harness.take_requests();
    let second = harness.enqueue_request(Kind::Lock);
    harness.serve_all();
    for (id, _) in unanswered {
        harness.reply(id, Err(ErrorCode::Other("the quota is full".into())));
    }
    harness.serve_for(SECOND);
    assert_matches!(harness.engine.outcome(first), Some(Err(_)));
    assert!(harness.holds(second));
}

#[test]
fn order_is_kept_when_requests_are_cancelled_or_throttled() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut harness, mut open) = (EngineHarness::connected(), Vec::new());
        for _ in 0..60 {
            match rng.u8(..8) {
                0 | 1 => open.push(harness.enqueue_request(Kind::Lock)),
                2 if !open.is_empty() => harness.release(open.remove(rng.usize(..open.len()))),
                3 => {
                    for (id, _) in harness.take_requests() {
                        harness.reply(id, Err(ErrorCode::Throttled));
                    }
                }
                4 => harness.advance_time(Duration::from_millis(rng.u64(..12))),
                _ => _ = harness.serve_all(),
            }
            assert!(
                !open.iter().skip(1).any(|&acquisition| harness.holds(acquisition)),
                "seed {seed}"
            );
        }
        for acquisition in open {
            harness.serve_for(SECOND);
            assert!(harness.holds(acquisition), "seed {seed}");
            harness.release(acquisition);
        }
        harness.serve_for(SECOND);
        assert!(harness.nodes().is_empty(), "seed {seed}");
    }
}

#[test]
fn later_request_is_granted_when_the_earlier_one_fails_without_a_sequence_number() {
    let (mut harness, previous_reader) = EngineHarness::holding(Kind::Read);
    harness.release(previous_reader);
    harness.serve_all();
    let reader = harness.enqueue(Kind::Read);
    // With a local waiter in the queue, the later acquisitions send no listing of their own.
    harness.serve_next();
    let listing = harness.take_requests();

    let requester = Some(std::thread::current().id());
    let params = AcquisitionParams { fail_fast: true, requester, ..new_params(DIR, Kind::Write) };
    let earlier = harness.enqueue_params(params);
    let earlier_create = harness.take_requests();
    let later = harness.enqueue_request(Kind::Read);
    let later_create = harness.take_requests();
    for (id, request) in [later_create, listing, earlier_create].concat() {
        let reply = harness.ensemble.apply(harness.session(), request, harness.now());
        harness.reply(id, reply.unwrap());
    }
    harness.serve_for(SECOND);
    assert_matches!(harness.engine.outcome(earlier), Some(Err(_)));
    assert!(harness.holds(reader) && harness.holds(later));
}

fn collect_request(harness: &mut EngineHarness, id: AcquisitionId) -> bool {
    harness.call(|engine, now| engine.collect_request(now, id)).is_some_and(|found| found.is_ok())
}

#[test]
fn request_that_is_lost_before_it_is_collected_stays_ahead_of_later_requests() {
    for kind in [Kind::Lock, Kind::Permit(1)] {
        let mut harness = EngineHarness::connected();
        let [first, second] = [(); 2].map(|()| harness.enqueue_request(kind));
        harness.serve_all();
        harness.drop_connection();
        harness.advance_time(T * 3 / 4);
        harness.accept();
        harness.serve_for(SECOND);

        assert!(!collect_request(&mut harness, first));
        harness.serve_for(T);
        assert!(collect_request(&mut harness, first) && harness.holds(first));
        assert!(harness.engine.is_waiting(second));
        harness.release(first);
        harness.serve_all();
        assert!(collect_request(&mut harness, second));
    }
}

#[test]
fn lost_request_does_not_wait_for_a_writer_that_its_threads_later_grant_blocks() {
    let mut harness = EngineHarness::connected();
    let [first, second] = [(); 2].map(|()| harness.enqueue_request(Kind::Read));
    harness.serve_for(SECOND);
    assert!(harness.holds(first) && harness.holds(second));
    let first_node = harness.nodes().into_iter().find(|node| node.ends_with('0')).unwrap();
    let writer_prefix = Kind::Write.path(DIR, None, uuid::Uuid::from_u128(1 << 100), None);
    harness.create(&writer_prefix, CreateMode::EphemeralSequential);
    harness.delete(&first_node);
    harness.serve_all();

    assert!(!collect_request(&mut harness, first));
    harness.serve_all();
    let writer_node = format!("{writer_prefix}0000000002");
    assert_eq!(harness.queue()[0].0, 2, "the writer is not first");
    harness.delete(&writer_node);
    harness.serve_all();
    assert!(collect_request(&mut harness, first) && collect_request(&mut harness, second));
}

#[test]
fn lost_request_does_not_wait_for_a_writer_that_its_threads_earlier_lost_grant_blocks() {
    let mut harness = EngineHarness::connected();
    let [first, second] = [(); 2].map(|()| harness.enqueue_request(Kind::Read));
    harness.serve_for(SECOND);
    assert!(harness.holds(first) && harness.holds(second));
    let writer_prefix = Kind::Write.path(DIR, None, uuid::Uuid::from_u128(1 << 100), None);
    harness.create(&writer_prefix, CreateMode::EphemeralSequential);
    harness.drop_connection();
    harness.advance_time(T * 3 / 4);
    harness.accept();
    harness.serve_for(SECOND);

    assert!(!collect_request(&mut harness, second));
    harness.serve_for(T);
    assert_eq!(harness.queue()[0].0, 2, "the writer is not first");
}
