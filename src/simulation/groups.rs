//! A thread that takes several mutexes in the order of their paths, by `lock_all` or one by one.

use super::acquisition::Participant;
use super::ids::SimAcquisitionId;
use crate::locks::all_round::{LockAllRound, ProbeResult, RoundOutcome, RoundStep};

pub struct Group {
    participant: Participant,
    dirs: Vec<&'static str>,
    /// The acquisitions for a prefix of `dirs`.
    members: Vec<SimAcquisitionId>,
    /// The state of `lock_all`. `None` if the thread calls `lock` on each mutex in turn.
    round: Option<LockAllRound>,
    /// Whether the engine was asked to report a block for the current probe.
    is_probing: bool,
    is_complete: bool,
    /// How many members have read their values, for `update_all`.
    read_count: usize,
    /// The mutation that skips [`RoundStep::Release`].
    keeps_later_locks: bool,
}

/// What a group's thread does next.
pub enum GroupCommand {
    /// Starts an acquisition, and passes its id to [`Group::add`].
    Enqueue(Participant, &'static str),
    /// Asks the engine to report when this acquisition is blocked.
    Probe(SimAcquisitionId),
    ReleaseLater(Vec<SimAcquisitionId>),
    /// Releases these acquisitions, since one has lost its lock. A new round follows.
    Restart(Vec<SimAcquisitionId>),
    /// All mutexes are granted. Releasing this acquisition releases them all.
    Complete(SimAcquisitionId),
}

impl Group {
    pub fn new(
        participant: Participant,
        mut dirs: Vec<&'static str>,
        uses_lock_all: bool,
        keeps_later_locks: bool,
    ) -> Self {
        dirs.sort_unstable();
        Self {
            participant,
            round: uses_lock_all.then(|| LockAllRound::new(&dirs)),
            dirs,
            members: Vec::new(),
            is_probing: false,
            is_complete: false,
            read_count: 0,
            keeps_later_locks,
        }
    }

    pub fn members(&self) -> &[SimAcquisitionId] {
        &self.members
    }

    pub fn add(&mut self, id: SimAcquisitionId) {
        self.members.push(id);
    }

    /// Records that a member has read its value, and returns whether all have.
    pub fn record_read(&mut self) -> bool {
        self.read_count += 1;
        self.read_count == self.members.len()
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Returns the next command, or `None` while the thread is blocked or holds all mutexes.
    ///
    /// `get_validity` returns `None` for a waiter, and for a holder whether its lease is valid.
    pub fn poll_command(
        &mut self,
        get_validity: impl Fn(SimAcquisitionId) -> Option<bool>,
    ) -> Option<GroupCommand> {
        if self.is_complete {
            return None;
        }
        let Some(round) = &mut self.round else { return self.poll_one_by_one(get_validity) };
        loop {
            match round.step() {
                RoundStep::Enqueue(index) if index < self.members.len() => round.on_enqueued(index),
                RoundStep::Enqueue(index) => {
                    return Some(GroupCommand::Enqueue(self.participant, self.dirs[index]));
                }
                RoundStep::Probe(index) if get_validity(self.members[index]).is_some() => {
                    self.is_probing = false;
                    round.on_probed(index, ProbeResult::Granted);
                }
                RoundStep::Probe(_) if self.is_probing => return None,
                RoundStep::Probe(index) => {
                    self.is_probing = true;
                    return Some(GroupCommand::Probe(self.members[index]));
                }
                RoundStep::Release(_) if self.keeps_later_locks => round.on_released(),
                RoundStep::Release(indexes) => {
                    round.on_released();
                    return Some(GroupCommand::ReleaseLater(self.members.drain(indexes).collect()));
                }
                RoundStep::AwaitGrant(index) => {
                    round.on_granted(index, get_validity(self.members[index])?);
                }
                RoundStep::VerifyLeases => {
                    round.on_verified(self.members.iter().all(|&id| get_validity(id) == Some(true)))
                }
                RoundStep::Finish(RoundOutcome::AllGranted) => return Some(self.mark_complete()),
                RoundStep::Finish(RoundOutcome::LeaseExpired) => {
                    *round = LockAllRound::new(&self.dirs);
                    return Some(GroupCommand::Restart(std::mem::take(&mut self.members)));
                }
                RoundStep::Finish(RoundOutcome::EqualPathBusy { .. }) => {
                    unreachable!("the paths of a group are distinct")
                }
            }
        }
    }

    /// Ends the current probe: the engine has reported that the acquisition is blocked.
    pub fn on_blocked(&mut self) {
        let round = self.round.as_mut().expect("only lock_all probes");
        let RoundStep::Probe(index) = round.step() else { panic!("no probe is in progress") };
        self.is_probing = false;
        round.on_probed(index, ProbeResult::Blocked);
    }

    fn poll_one_by_one(
        &mut self,
        get_validity: impl Fn(SimAcquisitionId) -> Option<bool>,
    ) -> Option<GroupCommand> {
        if self.members.last().is_some_and(|&id| get_validity(id).is_none()) {
            return None;
        }
        Some(match self.dirs.get(self.members.len()) {
            Some(dir) => GroupCommand::Enqueue(self.participant, dir),
            None => self.mark_complete(),
        })
    }

    fn mark_complete(&mut self) -> GroupCommand {
        self.is_complete = true;
        GroupCommand::Complete(self.members[0])
    }
}
