//! The calling threads, which lock, wait, time out, hold, store, downgrade and release.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::acquisition::{Action, Call, Participant, Requester, SimAcquisition};
use super::context::Context;
use super::event_queue::Step;
use super::groups::{Group, GroupCommand};
use super::ids::{FIRST_UPDATE_STORE_ID, GroupId, SimAcquisitionId, StoreId};
use super::mutation::Mutation;
use crate::clock::Time;
use crate::engine::GuardLease;
use crate::layout::name::Kind;

/// The minimum time that a timed call waits for the server's replies.
const MIN_CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// The most requests that one thread makes in a row.
const MAX_REQUESTS: usize = 5;

#[derive(Default)]
pub struct Callers {
    /// The acquisitions that are waiting or holding.
    acquisitions: BTreeMap<SimAcquisitionId, SimAcquisition>,
    guards: BTreeMap<SimAcquisitionId, Guard>,
    groups: BTreeMap<GroupId, Group>,
    /// The number of calls started. A group or a series of requests counts once.
    started_call_count: usize,
    last_acquisition_id: SimAcquisitionId,
    last_enqueue_time: Time,
    last_store_id: StoreId,
    mutation: Option<Mutation>,
    /// The threads that wait for the progress checker to start them.
    idle_threads: Vec<Participant>,
    calls: VecDeque<(SimAcquisition, Call)>,
}

#[derive(Default)]
struct Guard {
    lease: Option<Arc<GuardLease>>,
    is_notified_of_loss: bool,
    pending_store: Option<PendingStore>,
}

#[derive(Clone, Copy, PartialEq)]
enum PendingStore {
    KeepsLock,
    /// The store consumes the guard, as `update` does.
    ReleasesLock,
}

impl Guard {
    fn is_valid(&self, now: Time) -> bool {
        self.lease.as_ref().is_none_or(|lease| !lease.remaining(now).is_zero())
    }
}

impl Callers {
    pub fn new(mutation: Option<Mutation>, cx: &mut Context) -> Self {
        let mut callers = Self { mutation, ..Self::default() };
        for (host, &thread_count) in cx.scenario().thread_counts.iter().enumerate() {
            (0..thread_count).for_each(|_| callers.schedule_next_call(Participant::Host(host), cx));
        }
        (0..cx.scenario().foreign_client_count)
            .for_each(|_| callers.schedule_next_call(Participant::ForeignClient, cx));
        callers
    }

    pub fn on_thread_ready(&mut self, participant: Participant, cx: &mut Context) {
        if !cx.is_injecting_faults() {
            return self.idle_threads.push(participant);
        }
        if self.started_call_count == cx.scenario().call_count {
            cx.schedule_within(cx.scenario().max_hold_time, Step::EndFaultInjection);
        }
        self.start_call(participant, cx);
    }

    pub fn start_idle_thread(&mut self, cx: &mut Context) {
        let participant = self.idle_threads.swap_remove(cx.rng().usize(..self.idle_threads.len()));
        self.start_call(participant, cx);
    }

    pub fn perform_action(&mut self, id: SimAcquisitionId, action: Action, cx: &mut Context) {
        let is_valid = self.get(id).is_some_and(|acquisition| self.is_valid(acquisition, cx.now()));
        let is_storing = self.guards.get(&id).is_some_and(|guard| guard.pending_store.is_some());
        let Some(acquisition) = self.acquisitions.get_mut(&id) else { return };
        let call = match action {
            // The thread is blocked until the store completes or the lock is lost.
            Action::Release if is_storing && is_valid => return,
            Action::Store if is_valid => return self.start_store(id, cx),
            Action::Store => return,
            Action::RequestAgain => return self.request_again(id, cx),
            Action::Cancel => {
                cx.count_event("cancels");
                self.calls.push_back((*acquisition, Call::Cancel));
                return self.finish_call(id, cx);
            }
            Action::FailFast | Action::TimeOut if self.guards.contains_key(&id) => return,
            Action::TimeOut | Action::Release => return self.finish_call(id, cx),
            Action::FailFast => {
                acquisition.fail_fast = true;
                Call::FailFast
            }
            Action::ReadToken => Call::ReadToken,
            Action::Downgrade if acquisition.kind != Kind::Write => return,
            Action::Downgrade => {
                acquisition.kind = Kind::Read;
                cx.count_event("downgrades");
                Call::Downgrade
            }
        };
        self.calls.push_back((*acquisition, call));
    }

    pub fn on_granted(
        &mut self,
        id: SimAcquisitionId,
        lease: Option<Arc<GuardLease>>,
        cx: &mut Context,
    ) {
        cx.trace(format_args!("acquisition {id} is granted"));
        cx.count_event("grants");
        self.guards.insert(id, Guard { lease, ..Guard::default() });
        let acquisition = self.acquisitions[&id];
        if acquisition.group.is_some() {
            return;
        }
        if cx.scenario().has_stores
            && acquisition.kind == Kind::Lock
            && acquisition.participant.host().is_some()
        {
            self.calls.push_back((acquisition, Call::ReadValue));
        }
        let hold_time = cx.draw_duration(cx.scenario().max_hold_time);
        for action in [Action::ReadToken, Action::Downgrade] {
            if cx.rng().bool() {
                cx.schedule_within(hold_time, Step::PerformAction(id, action));
            }
        }
        cx.schedule_after(hold_time, Step::PerformAction(id, Action::Release));
    }

    /// Ends the acquisition `id`, and the other members of its group.
    pub fn finish_call(&mut self, id: SimAcquisitionId, cx: &mut Context) {
        let Some(&acquisition) = self.acquisitions.get(&id) else { return };
        match acquisition.group.and_then(|group| self.groups.remove(&group)) {
            Some(group) => {
                group.members().iter().for_each(|&member| self.release_acquisition(member))
            }
            None => self.release_acquisition(id),
        }
        if !self.acquisitions().any(|other| other.has_same_requester(&acquisition)) {
            self.schedule_next_call(acquisition.participant, cx);
        }
    }

    /// Randomly cancels a waiter of `host` before its thread has handled the latest engine output.
    pub fn maybe_cancel_waiter(&mut self, host: usize, cx: &mut Context) {
        if !cx.scenario().has_cancels || !cx.is_injecting_faults() || cx.rng().u8(..8) > 0 {
            return;
        }
        let waiters = self
            .acquisitions()
            .filter(|a| a.participant == Participant::Host(host) && !self.is_holder(a));
        if let Some(id) = cx.rng().choice(waiters.map(|waiter| waiter.id).collect::<Vec<_>>()) {
            self.perform_action(id, Action::Cancel, cx);
        }
    }

    pub fn on_lost(&mut self, acquisition: SimAcquisition, cx: &mut Context) {
        cx.count_event("losses");
        let guard = self.guards.get_mut(&acquisition.id).expect("only a holder is lost");
        guard.is_notified_of_loss = true;
        if guard.pending_store.is_some() {
            // The first member of a group owns its store.
            let owner =
                acquisition.group.map_or(acquisition.id, |id| self.groups[&id].members()[0]);
            self.calls.push_back((self.acquisitions[&owner], Call::WithdrawStore));
            cx.schedule_within(
                cx.scenario().timeout * 4,
                Step::PerformAction(acquisition.id, Action::Release),
            );
        }
    }

    pub fn take_call(&mut self) -> Option<(SimAcquisition, Call)> {
        self.calls.pop_front()
    }

    pub fn get(&self, id: SimAcquisitionId) -> Option<&SimAcquisition> {
        self.acquisitions.get(&id)
    }

    pub fn acquisitions(&self) -> impl Iterator<Item = &SimAcquisition> {
        self.acquisitions.values()
    }

    pub fn holders(&self) -> impl Iterator<Item = &SimAcquisition> {
        self.acquisitions().filter(|acquisition| self.is_holder(acquisition))
    }

    /// Returns the other acquisitions of the lock of `of`.
    pub fn list_contenders(&self, of: &SimAcquisition) -> impl Iterator<Item = &SimAcquisition> {
        self.acquisitions().filter(|other| other.id != of.id && other.lock_id() == of.lock_id())
    }

    pub fn is_holder(&self, acquisition: &SimAcquisition) -> bool {
        self.guards.contains_key(&acquisition.id)
    }

    /// Whether `ensure_held` would pass.
    pub fn is_valid(&self, acquisition: &SimAcquisition, now: Time) -> bool {
        self.guards.get(&acquisition.id).is_some_and(|guard| guard.is_valid(now))
    }

    pub fn is_notified_of_loss(&self, acquisition: &SimAcquisition) -> bool {
        self.guards.get(&acquisition.id).is_some_and(|guard| guard.is_notified_of_loss)
    }

    /// Whether `acquisition` has passed its guard to a store that may delete its lock node.
    pub fn is_releasing_by_store(&self, acquisition: &SimAcquisition) -> bool {
        self.guards
            .get(&acquisition.id)
            .is_some_and(|g| g.pending_store == Some(PendingStore::ReleasesLock))
    }

    /// Returns the holders whose threads wait for no further lock.
    pub fn list_releasable_holders(&self) -> impl Iterator<Item = &SimAcquisition> {
        let has_all = |group| self.groups[&group].is_complete();
        self.holders().filter(move |holder| holder.group.is_none_or(has_all))
    }

    pub fn last_enqueue_time(&self) -> Time {
        self.last_enqueue_time
    }

    pub fn has_idle_thread(&self) -> bool {
        !self.idle_threads.is_empty()
    }

    /// Schedules the thread's next call, or marks it idle in the fault-free period.
    fn schedule_next_call(&mut self, participant: Participant, cx: &mut Context) {
        if cx.is_injecting_faults() {
            cx.schedule_within(cx.scenario().max_hold_time, Step::StartCall(participant));
        } else {
            self.idle_threads.push(participant);
        }
    }

    fn start_call(&mut self, participant: Participant, cx: &mut Context) {
        self.started_call_count += 1;
        let scenario = cx.scenario();
        if scenario.has_groups
            && scenario.dirs.len() > 1
            && participant.host().is_some()
            && cx.rng().bool()
        {
            return self.start_group(participant, cx);
        }
        if scenario.has_requests && participant.host().is_some() && cx.rng().u8(..3) > 0 {
            return self.start_requests(participant, cx);
        }
        let id = self.last_acquisition_id + 1;
        let (dir, key) = (cx.choose(scenario.dirs), cx.choose_key());
        let kind = match cx.choose(scenario.kinds) {
            Kind::Naive if participant == Participant::ForeignClient => Kind::Lock,
            kind => kind,
        };
        let is_timed =
            scenario.has_deadlines && participant != Participant::ForeignClient && cx.rng().bool();
        let fail_fast = is_timed && cx.rng().bool();
        let is_local_read = |a: &SimAcquisition| {
            (a.participant, a.dir, a.key, a.kind) == (participant, dir, key, Kind::Read)
        };
        let nested = kind == Kind::Read && self.holders().any(is_local_read) && cx.rng().bool();
        self.start_acquisition(
            SimAcquisition {
                key,
                fail_fast,
                nested,
                ..SimAcquisition::new(id, participant, dir, kind)
            },
            cx,
        );
        if is_timed {
            let timeout =
                if fail_fast { Duration::ZERO } else { cx.draw_duration(scenario.max_hold_time) };
            cx.schedule_after(timeout, Step::PerformAction(id, Action::FailFast));
            cx.schedule_after(
                timeout.max(MIN_CALL_TIMEOUT),
                Step::PerformAction(id, Action::TimeOut),
            );
        }
    }

    fn start_acquisition(&mut self, acquisition: SimAcquisition, cx: &Context) {
        cx.trace(format_args!("{acquisition:?}"));
        (self.last_acquisition_id, self.last_enqueue_time) = (acquisition.id, cx.now());
        self.acquisitions.insert(acquisition.id, acquisition);
        self.calls.push_back((acquisition, Call::Enqueue));
    }

    fn release_acquisition(&mut self, id: SimAcquisitionId) {
        self.guards.remove(&id);
        self.calls
            .extend(self.acquisitions.remove(&id).map(|acquisition| (acquisition, Call::Release)));
    }
}

/// Stores of a mutex's value.
impl Callers {
    pub fn on_value_read(&mut self, id: SimAcquisitionId, cx: &mut Context) {
        if let Some(group) = self.acquisitions[&id].group {
            return self.store_all_once_read(group, cx);
        }
        cx.schedule_within(cx.scenario().max_hold_time / 8, Step::PerformAction(id, Action::Store));
    }

    pub fn on_stored(&mut self, id: SimAcquisitionId, cx: &mut Context) {
        let pending_store = self.guards.get_mut(&id).and_then(|guard| guard.pending_store.take());
        if pending_store == Some(PendingStore::ReleasesLock) {
            return self.finish_call(id, cx);
        }
        let next = cx.choose(&[Action::Store, Action::Release]);
        cx.schedule_within(cx.scenario().max_hold_time / 8, Step::PerformAction(id, next));
    }

    fn start_store(&mut self, holder: SimAcquisitionId, cx: &mut Context) {
        let Some(id) = self.issue_store_id() else { return };
        let pending_store = cx.choose(&[PendingStore::KeepsLock, PendingStore::ReleasesLock]);
        self.guards.get_mut(&holder).expect("only a holder stores").pending_store =
            Some(pending_store);
        let is_last = pending_store == PendingStore::ReleasesLock;
        self.calls.push_back((self.acquisitions[&holder], Call::Store { id, is_last }));
    }

    /// Stores as `update_all` does, once every member of `group` has read its value.
    fn store_all_once_read(&mut self, group: GroupId, cx: &mut Context) {
        let group = self.groups.get_mut(&group).expect("a member's group exists");
        let (has_read_all, mut writers) = (group.record_read(), group.members().to_vec());
        if !has_read_all || !writers.iter().all(|id| self.guards[id].is_valid(cx.now())) {
            return;
        }
        let Some(id) = self.issue_store_id() else { return };
        for member in &writers {
            self.guards.get_mut(member).expect("each member holds").pending_store =
                Some(PendingStore::ReleasesLock);
        }
        cx.count_event("transactions");
        let readers = writers.split_off(cx.rng().usize(1..=writers.len() + 1).min(writers.len()));
        self.calls
            .push_back((self.acquisitions[&writers[0]], Call::StoreAll { id, writers, readers }));
    }

    fn issue_store_id(&mut self) -> Option<StoreId> {
        self.last_store_id =
            Some(self.last_store_id + 1).filter(|&id| id < FIRST_UPDATE_STORE_ID)?;
        Some(self.last_store_id)
    }
}

/// Threads that take several mutexes.
impl Callers {
    fn start_group(&mut self, participant: Participant, cx: &mut Context) {
        let (dirs, count) = (cx.scenario().dirs.iter().copied(), cx.rng().usize(2..=3));
        let dirs = cx.rng().choose_multiple(dirs, count);
        let (group, uses_lock_all) = (self.last_acquisition_id + 1, cx.rng().u8(..3) > 0);
        let keeps_later_locks = self.mutation == Some(Mutation::LockAllKeepsLaterLocks);
        self.groups.insert(group, Group::new(participant, dirs, uses_lock_all, keeps_later_locks));
        self.advance_group(group, cx);
    }

    /// Executes the commands of the group's thread, until it blocks or holds all mutexes.
    pub fn advance_group(&mut self, group: GroupId, cx: &mut Context) {
        while let Some(command) = self.poll_group(group, cx.now()) {
            match command {
                GroupCommand::Enqueue(participant, dir) => {
                    let acquisition = SimAcquisition::new(
                        self.last_acquisition_id + 1,
                        participant,
                        dir,
                        Kind::Lock,
                    );
                    self.groups.entry(group).and_modify(|group| group.add(acquisition.id));
                    self.start_acquisition(
                        SimAcquisition { key: cx.choose_key(), group: Some(group), ..acquisition },
                        cx,
                    );
                }
                GroupCommand::Probe(id) => {
                    self.calls.push_back((self.acquisitions[&id], Call::ReportBlocks));
                }
                GroupCommand::ReleaseLater(members) => {
                    for member in members {
                        cx.count_event("later locks released");
                        self.release_acquisition(member);
                    }
                }
                GroupCommand::Restart(members) => {
                    cx.count_event("lock_all restarts");
                    members.into_iter().for_each(|member| self.release_acquisition(member));
                }
                GroupCommand::Complete(member) => {
                    cx.count_event("groups");
                    let members = self.groups[&group].members().iter();
                    if cx.scenario().has_updates
                        && cx.scenario().max_multi_size.is_some()
                        && members.clone().all(|id| self.guards[id].is_valid(cx.now()))
                    {
                        self.calls
                            .extend(members.map(|id| (self.acquisitions[id], Call::ReadValue)));
                    }
                    cx.schedule_within(
                        cx.scenario().max_hold_time,
                        Step::PerformAction(member, Action::Release),
                    );
                }
            }
        }
    }

    fn poll_group(&mut self, group: GroupId, now: Time) -> Option<GroupCommand> {
        let get_validity = |id| self.guards.get(&id).map(|guard| guard.is_valid(now));
        self.groups.get_mut(&group)?.poll_command(get_validity)
    }

    /// Handles the engine's report that the probed `member` of a group is blocked.
    pub fn end_probe(&mut self, member: SimAcquisitionId, cx: &mut Context) {
        let group = self.acquisitions[&member].group.expect("only a group probes");
        self.groups.entry(group).and_modify(Group::on_blocked);
        self.advance_group(group, cx);
    }
}

/// Several outstanding requests of one thread on one lock.
impl Callers {
    /// Returns the outstanding requests that the thread of `request` made before it.
    pub fn earlier_requests(
        &self,
        request: &SimAcquisition,
    ) -> impl Iterator<Item = &SimAcquisition> {
        self.acquisitions()
            .filter(|other| other.id < request.id && other.has_same_requester(request))
    }

    fn start_requests(&mut self, participant: Participant, cx: &mut Context) {
        let requesters = self
            .acquisitions()
            .filter(|a| a.participant == participant)
            .filter_map(|a| a.requester);
        let used_indexes: Vec<_> = requesters.map(|requester| requester.thread_index).collect();
        let thread_index = (0..).find(|index| !used_indexes.contains(index)).expect("a free index");
        let lock = (cx.choose(cx.scenario().dirs), cx.choose_key());
        self.make_request(participant, lock, Requester { thread_index, request_index: 0 }, cx);
    }

    fn request_again(&mut self, previous: SimAcquisitionId, cx: &mut Context) {
        let SimAcquisition { participant, dir, key, requester, .. } = self.acquisitions[&previous];
        let mut requester = requester.expect("only a request is followed by another");
        requester.request_index += 1;
        self.make_request(participant, (dir, key), requester, cx);
    }

    /// Makes one request. The next one may follow at once, or after a delay.
    fn make_request(
        &mut self,
        participant: Participant,
        (dir, key): (&'static str, Option<&'static str>),
        requester: Requester,
        cx: &mut Context,
    ) {
        let id = self.last_acquisition_id + 1;
        let kind = match cx.choose(cx.scenario().kinds) {
            // A naive lock has no requests.
            Kind::Naive => Kind::Lock,
            kind => kind,
        };
        self.start_acquisition(
            SimAcquisition {
                key,
                requester: Some(requester),
                ..SimAcquisition::new(id, participant, dir, kind)
            },
            cx,
        );
        if requester.request_index + 1 == MAX_REQUESTS {
            return;
        }
        match cx.rng().u8(..8) {
            0..4 => self.request_again(id, cx),
            4 => cx.schedule_within(
                cx.scenario().max_latency,
                Step::PerformAction(id, Action::RequestAgain),
            ),
            5 => cx.schedule_within(
                cx.scenario().max_hold_time,
                Step::PerformAction(id, Action::RequestAgain),
            ),
            _ => {}
        }
    }
}
