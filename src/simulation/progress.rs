//! The liveness checks of the fault-free period.
//!
//! Holders keep their locks in this period, so that no later release can hide a missed wake-up.
//! Each round waits for quiescence, checks that every waiter is blocked by something, and then lets
//! one thread take one step.

use std::time::Duration;

use super::acquisition::{
    Action, Participant, SimAcquisition, UPDATE_NODE_DATA, is_compatible_with,
};
use super::callers::Callers;
use super::context::Context;
use super::event_queue::Step;
use super::faults::Faults;
use super::hosts::Hosts;
use super::invariant::{CheckResult, Invariant};
use super::network::Network;
use super::quorum::{FIRST_UNUSABLE_SEQUENCE, Quorum};
use super::updaters::Updaters;
use super::value_watchers::ValueWatchers;
use super::watchers::Watchers;
use crate::clock::Time;
use crate::layout::name::{Kind, NAIVE};

/// Long enough for any chain of round trips, and for one poll of a draining directory.
const ROUND_INTERVAL: Duration = Duration::from_millis(250);
/// No watch event tells a semaphore's waiter that the waiter ahead is stalled. Its periodic recheck
/// must detect that within this time.
const RECHECK_TIMEOUT: Duration = Duration::from_secs(6);
const MAX_LATE_CALLS: usize = 6;
/// For how many session timeouts large transfers may delay one round.
const MAX_TRANSFER_TIMEOUTS: u32 = 40;

pub struct ProgressChecker {
    stage: Stage,
    /// The time of the last round in which every waiter was blocked by something.
    last_round: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Holders release one by one, and this many more acquisitions may start.
    Rounds(usize),
    Cleanup,
    Closing,
    Finished,
}

impl ProgressChecker {
    pub fn new() -> Self {
        Self { stage: Stage::Rounds(MAX_LATE_CALLS), last_round: Time::ZERO }
    }

    pub fn is_finished(&self) -> bool {
        self.stage == Stage::Finished
    }

    pub fn start_fault_free_period(&mut self, faults: &Faults, cx: &mut Context) {
        cx.end_fault_injection();
        let scenario = cx.scenario();
        let mut delay = (faults.end_time() - cx.now()) + scenario.max_latency * 2;
        if !faults.injected().is_empty() || !scenario.has_low_latency() {
            // Allow for detecting an unresponsive connection, the last touch, and session expiry.
            delay += scenario.timeout * 3 / 2;
        }
        self.last_round = cx.now() + delay;
        cx.schedule_after(delay + ROUND_INTERVAL, Step::CheckProgress);
    }

    pub fn run_round(
        &mut self,
        (callers, updaters): (&mut Callers, &mut Updaters),
        (watchers, value_watchers): (&Watchers, &ValueWatchers),
        hosts: &mut Hosts,
        quorum: &Quorum,
        network: &Network,
        cx: &mut Context,
    ) -> CheckResult {
        cx.schedule_after(ROUND_INTERVAL, Step::CheckProgress);
        // After a transfer a grant can wait for a renewal, and after a failed one for a session's expiry.
        let timeout = cx.scenario().timeout;
        let delay = if cx.scenario().may_fail_transfers() { timeout * 3 / 2 } else { timeout / 2 };
        if network.last_transfer_end().is_some_and(|end| cx.now() < end + delay) {
            let deadline = self.last_round + timeout * MAX_TRANSFER_TIMEOUTS;
            return Invariant::Progress
                .require(cx.now() < deadline, || "the large transfers never end".to_owned());
        }
        // A group enqueues its next acquisition on its own, which starts more round trips.
        if cx.now() < callers.last_enqueue_time() + ROUND_INTERVAL
            || updaters.is_active_within(ROUND_INTERVAL, cx.now())
        {
            return Ok(());
        }
        // A semaphore's recheck can change the holders just before this round.
        match watchers.check_holders(quorum) {
            Err(_) if cx.now() < quorum.last_delete_time() + ROUND_INTERVAL / 10 => return Ok(()),
            result => result?,
        }
        value_watchers.check_values(quorum)?;
        updaters.check_progress(callers, quorum)?;
        check_orphans(cx.scenario().dirs, callers, quorum)?;
        if let Some(id) = hosts.find_pending_value_access() {
            return Err(Invariant::Progress
                .create_violation(format!("acquisition {id} still reads or stores")));
        }
        let mut overdue = None;
        for waiter in callers.acquisitions() {
            match check_waiter(waiter, callers, quorum) {
                Err(violation) if is_behind_a_waiter(waiter, callers, quorum) => {
                    overdue = Some(violation)
                }
                result => result?,
            }
        }
        if let Some(violation) = overdue {
            return if cx.now() < self.last_round + RECHECK_TIMEOUT {
                Ok(())
            } else {
                Err(violation)
            };
        }
        self.last_round = cx.now();
        let holder =
            cx.rng().choice(callers.list_releasable_holders().copied().collect::<Vec<_>>());
        match (self.stage, holder) {
            (Stage::Rounds(remaining @ 1..), holder)
                if callers.has_idle_thread() && (holder.is_none() || cx.rng().bool()) =>
            {
                self.stage = Stage::Rounds(remaining - 1);
                callers.start_idle_thread(cx);
            }
            (_, Some(holder)) => {
                let actions = [Action::Release, Action::Release, Action::Downgrade];
                let action =
                    if holder.kind == Kind::Write { cx.choose(&actions) } else { Action::Release };
                cx.trace(format_args!("acquisition {}: {action:?}", holder.id));
                callers.perform_action(holder.id, action, cx);
            }
            (_, None) => {
                let waiting: Vec<_> =
                    callers.acquisitions().map(|acquisition| acquisition.id).collect();
                Invariant::Progress.require(waiting.is_empty(), || {
                    format!("deadlock: {waiting:?} wait, and no holder can release")
                })?;
                updaters.end_all_calls(hosts, cx);
                self.advance_shutdown(hosts, cx)?;
            }
        }
        Ok(())
    }

    fn advance_shutdown(&mut self, hosts: &mut Hosts, cx: &Context) -> CheckResult {
        let now = cx.now();
        for host in 0..cx.scenario().thread_counts.len() {
            hosts.call_engine(host, |engine| match self.stage {
                Stage::Rounds(_) | Stage::Cleanup if !engine.is_open() => Ok(()),
                Stage::Cleanup => {
                    let was_empty = engine.is_empty();
                    engine.close(now);
                    Invariant::NoOrphans.require(was_empty, || {
                        format!("host {host} keeps state after its last acquisition")
                    })
                }
                Stage::Closing => Invariant::Progress
                    .require(engine.is_closed(), || format!("host {host} does not close")),
                _ => Ok(()),
            })?;
        }
        self.stage = match self.stage {
            Stage::Cleanup => Stage::Closing,
            Stage::Closing => Stage::Finished,
            _ => Stage::Cleanup,
        };
        Ok(())
    }
}

/// At quiescence, each lock node must be the current node of a waiter or a holder. A node for
/// update calls may exist only while it can be waiting for one of those.
fn check_orphans(dirs: &[&str], callers: &Callers, quorum: &Quorum) -> CheckResult {
    for dir in dirs {
        let naive = Some(format!("{dir}/{NAIVE}")).filter(|p| quorum.get_node(p).is_some());
        for path in quorum.list_lock_nodes(dir).into_iter().map(|(path, _)| path).chain(naive) {
            let mut current_nodes =
                callers.acquisitions().filter_map(|a| quorum.get_current_node(a));
            let owned = current_nodes
                .any(|current_node| current_node.path == path && quorum.has_node(current_node));
            let is_waiting_update = callers.acquisitions().any(|other| other.dir == *dir)
                && quorum
                    .get_node(&path)
                    .is_some_and(|node| node.data == UPDATE_NODE_DATA.as_bytes());
            Invariant::NoOrphans.require(owned || is_waiting_update, || {
                format!("{path} belongs to no acquisition")
            })?;
        }
    }
    Ok(())
}

fn check_waiter(waiter: &SimAcquisition, callers: &Callers, quorum: &Quorum) -> CheckResult {
    let local = |other: &SimAcquisition| {
        other.participant == waiter.participant && other.participant != Participant::ForeignClient
    };
    // A waiter detects the deletion of its node only at its next listing, and local waiters behind
    // it wait until then.
    let has_undetected_deletion =
        |other: &SimAcquisition| quorum.is_tampered(other) && !callers.is_holder(other);
    if callers.is_holder(waiter)
        || has_undetected_deletion(waiter)
        || callers.list_contenders(waiter).any(|o| local(o) && has_undetected_deletion(o))
    {
        return Ok(());
    }
    let id = waiter.id;
    let may_wait =
        waiter.participant == Participant::ForeignClient || !(waiter.fail_fast || waiter.nested);
    Invariant::Progress.require(may_wait, || {
        format!("acquisition {id} is fail-fast or nested, but has no result")
    })?;
    let rank = quorum.get_rank(waiter);
    if rank.is_none() && is_draining(waiter.dir, quorum) {
        return Ok(());
    }
    let mode = waiter.kind.mode();
    let ahead = callers.list_contenders(waiter).filter(|other| {
        quorum.get_rank(other).is_some_and(|theirs| rank.is_none_or(|ours| theirs < ours))
    });
    let guards =
        callers.list_contenders(waiter).filter(|other| local(other) && callers.is_holder(other));
    let behind_nodes = !is_compatible_with(mode, ahead.map(|other| other.kind.mode()));
    let behind_guards = !is_compatible_with(mode, guards.map(|other| other.kind.mode()));
    // A request that was held back queues again once the earlier ones have their lock nodes.
    let behind_request = callers
        .earlier_requests(waiter)
        .any(|earlier| !callers.is_holder(earlier) && quorum.get_rank(earlier).is_none());
    // A lock node blocks other clients, so a waiter must not keep one while only a lost local guard
    // blocks it.
    let has_cause = match rank {
        Some(_) => behind_nodes,
        None => behind_guards || behind_request || waiter.kind == Kind::Naive && behind_nodes,
    };
    Invariant::Progress
        .require(has_cause, || format!("acquisition {id} waits, but nothing blocks it"))
}

fn is_behind_a_waiter(waiter: &SimAcquisition, callers: &Callers, quorum: &Quorum) -> bool {
    let ahead = |other: &SimAcquisition| {
        quorum.get_rank(other).is_some_and(|r| Some(r) < quorum.get_rank(waiter))
    };
    matches!(waiter.kind, Kind::Permit(_))
        && callers.list_contenders(waiter).any(|other| {
            ahead(other)
                && (!callers.is_holder(other) || other.participant == Participant::ForeignClient)
        })
}

/// Whether `dir` has exhausted its sequence numbers, so new waiters must wait until it is empty.
fn is_draining(dir: &str, quorum: &Quorum) -> bool {
    let exhausted =
        quorum.get_node(dir).is_some_and(|node| node.creates >= FIRST_UNUSABLE_SEQUENCE);
    exhausted && !quorum.list_lock_nodes(dir).is_empty()
}
