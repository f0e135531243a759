//! The decisions of `lock_all`, as a state machine without I/O that the simulation also runs.
//!
//! A round enqueues on all locks at once, and probes them in path order. If one is busy, the round
//! releases the acquisitions after it and acquires those locks one by one. So a caller never waits
//! for a release while it has a lock node on a later path, which rules out a deadlock.

use std::ops::Range;

/// One try to acquire all locks. Each index refers to the `paths` given to [`Self::new`].
///
/// The caller executes [`Self::step`] and reports the result to the matching `on_*` method, until
/// the step is [`RoundStep::Finish`]. After an error it releases every acquisition instead.
pub(crate) struct LockAllRound {
    /// For each lock, the index of the first lock with an equal path.
    first_equal_indexes: Vec<usize>,
    /// How many of the initial acquisitions were kept. `None` until they have been probed.
    kept_count: Option<usize>,
    step: RoundStep,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RoundStep {
    /// Start an acquisition of this lock, without blocking.
    Enqueue(usize),
    /// Wait until this acquisition is granted or known to be blocked. That needs only server
    /// replies and no holder's release, so the acquisitions on later paths can stay meanwhile.
    Probe(usize),
    /// Release the acquisitions of these locks, without blocking.
    Release(Range<usize>),
    /// Wait until this acquisition is granted.
    AwaitGrant(usize),
    /// Check that every lock is still held: one can be lost during the wait for a later one.
    VerifyLeases,
    Finish(RoundOutcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeResult {
    Granted,
    Blocked,
    /// The acquisition failed or the probe timed out. [`RoundStep::AwaitGrant`] reports the error.
    Inconclusive,
}

/// Unless it is `AllGranted`, the caller releases every acquisition and starts a new round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RoundOutcome {
    AllGranted,
    /// A lease expired before all locks were granted.
    LeaseExpired,
    /// The lock at `busy_index` is busy, and those from `first_index` on have its path. Another
    /// caller may take them in the opposite order, so the next round must wait for it first.
    EqualPathBusy {
        first_index: usize,
        busy_index: usize,
    },
}

impl LockAllRound {
    /// `paths` must be sorted. Equal paths stand for locks on different ensembles.
    pub fn new(paths: &[impl Ord]) -> Self {
        let find_first_equal = |path| paths.partition_point(|other| other < path);
        Self {
            first_equal_indexes: paths.iter().map(find_first_equal).collect(),
            kept_count: None,
            step: if paths.is_empty() { RoundStep::VerifyLeases } else { RoundStep::Enqueue(0) },
        }
    }

    pub fn step(&self) -> RoundStep {
        self.step.clone()
    }

    pub fn on_enqueued(&mut self, index: usize) {
        self.step = match self.kept_count {
            None if index + 1 < self.lock_count() => RoundStep::Enqueue(index + 1),
            None => RoundStep::Probe(0),
            Some(_) => self.plan_wait(index),
        };
    }

    pub fn on_probed(&mut self, index: usize, result: ProbeResult) {
        self.step = match (self.kept_count, result) {
            (None, ProbeResult::Granted) if index + 1 < self.lock_count() => {
                RoundStep::Probe(index + 1)
            }
            (None, _) => {
                self.kept_count = Some(index + 1);
                RoundStep::Release(index + 1..self.lock_count())
            }
            (Some(_), ProbeResult::Blocked) => RoundStep::Finish(RoundOutcome::EqualPathBusy {
                first_index: self.first_equal_indexes[index],
                busy_index: index,
            }),
            (Some(_), _) => RoundStep::AwaitGrant(index),
        };
    }

    pub fn on_released(&mut self) {
        self.step = self.plan_acquisition(0);
    }

    /// `is_held` is false if the lease expired between the grant and this call.
    pub fn on_granted(&mut self, index: usize, is_held: bool) {
        self.step = if is_held {
            self.plan_acquisition(index + 1)
        } else {
            RoundStep::Finish(RoundOutcome::LeaseExpired)
        };
    }

    pub fn on_verified(&mut self, all_are_held: bool) {
        let outcome =
            if all_are_held { RoundOutcome::AllGranted } else { RoundOutcome::LeaseExpired };
        self.step = RoundStep::Finish(outcome);
    }

    fn lock_count(&self) -> usize {
        self.first_equal_indexes.len()
    }

    /// Returns the first step for the lock at `index`, once all locks before it are held.
    fn plan_acquisition(&self, index: usize) -> RoundStep {
        if index == self.lock_count() {
            RoundStep::VerifyLeases
        } else if self.kept_count.is_some_and(|kept_count| index < kept_count) {
            self.plan_wait(index)
        } else {
            RoundStep::Enqueue(index)
        }
    }

    /// Equal paths have no order, so a lock is probed first if one with its path is already held.
    fn plan_wait(&self, index: usize) -> RoundStep {
        if self.first_equal_indexes[index] < index {
            RoundStep::Probe(index)
        } else {
            RoundStep::AwaitGrant(index)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RoundStep::{AwaitGrant, Enqueue, Finish, Probe, Release, VerifyLeases};
    use super::*;

    /// Returns the steps of a round in which each probe of `busy_index` gives `busy_result`.
    fn record_steps(paths: &[&str], busy_index: usize, busy_result: ProbeResult) -> Vec<RoundStep> {
        let mut round = LockAllRound::new(paths);
        let mut steps = Vec::new();
        for _ in 0..100 {
            steps.push(round.step());
            match round.step() {
                Enqueue(index) => round.on_enqueued(index),
                Probe(index) if index == busy_index => round.on_probed(index, busy_result),
                Probe(index) => round.on_probed(index, ProbeResult::Granted),
                Release(_) => round.on_released(),
                AwaitGrant(index) => round.on_granted(index, true),
                VerifyLeases => round.on_verified(true),
                Finish(_) => break,
            }
        }
        steps
    }

    #[test]
    fn later_locks_are_released_before_waiting_for_busy_lock() {
        let expected = [
            Enqueue(0),
            Enqueue(1),
            Enqueue(2),
            Probe(0),
            Probe(1),
            Release(2..3),
            AwaitGrant(0),
            AwaitGrant(1),
            Enqueue(2),
            AwaitGrant(2),
            VerifyLeases,
            Finish(RoundOutcome::AllGranted),
        ];
        for result in [ProbeResult::Blocked, ProbeResult::Inconclusive] {
            assert_eq!(record_steps(&["/a", "/b", "/c"], 1, result), expected);
        }
    }

    #[test]
    fn busy_lock_is_not_awaited_while_equal_path_is_held() {
        let steps = record_steps(&["/a", "/b", "/b"], 2, ProbeResult::Blocked);
        let outcome = RoundOutcome::EqualPathBusy { first_index: 1, busy_index: 2 };
        assert!(steps.ends_with(&[AwaitGrant(1), Probe(2), Finish(outcome)]), "{steps:?}");
    }

    #[test]
    fn round_without_locks_succeeds() {
        let steps = record_steps(&[], 0, ProbeResult::Blocked);
        assert_eq!(steps, [VerifyLeases, Finish(RoundOutcome::AllGranted)]);
    }
}
