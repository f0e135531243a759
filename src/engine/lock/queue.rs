//! The queue of one lock, which all threads of a client and all kinds of lock share.
//! [`LockQueue::run_recipe`] is the algorithm.
//!
//! The grant rule: a waiter is granted if a recent listing contains its node, no node ahead of it and
//! no local guard conflicts with its mode, and its session has enough lease.
//!
//! Only the first local waiter lists and watches. This client's released nodes do not count, so a
//! local successor is granted without waiting for their deletes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::thread::ThreadId;

use rustc_hash::FxHashMap;

use super::acquisition::Prefetch;
use super::context::LockContext;
use super::listing::Listing;
use super::local_guards::LocalGuards;
use super::nodes::{self, NodeEvent};
use super::queue_cache::{ListingStatus, QueueCache};
use super::thread_fifo::ThreadFifos;
use super::{lifecycle, watch_plan};
use crate::clock::Time;
use crate::connection::{RequestId, ServerRequest};
use crate::engine::consistency;
use crate::engine::ids::AcquisitionId;
use crate::engine::reply_target::ReplyTarget;
use crate::engine::timers::Timer;
use crate::layout::contender::{ContenderNode, group_positions};
use crate::layout::name::Mode;
use crate::layout::queue_path::QueuePath;
use crate::layout::sharing::{self, BlockReason};
use crate::{Error, TryLockError};

pub struct LockQueue {
    pub cache: QueueCache,
    guards: LocalGuards,
    thread_fifos: ThreadFifos,
    /// The local waiters that have a node, in queue order.
    waiters: BTreeMap<(i32, AcquisitionId), Mode>,
    /// The sequence number of each of the `waiters`.
    sequences: FxHashMap<AcquisitionId, i32>,
    /// The waiters that must learn what blocks them even if they are not the first: those that fail
    /// fast, are nested in a hold of their own thread, or report blocks to `lock_all`.
    checked_waiters: BTreeSet<AcquisitionId>,
    /// Those of them for which something has changed.
    pending_checks: Vec<AcquisitionId>,
    /// The waiters whose precheck is in flight.
    prechecks: BTreeSet<AcquisitionId>,
    /// The waiters that have deleted their node, until a lost local guard is dropped.
    withdrawn: BTreeSet<AcquisitionId>,
    /// When a semaphore's waiter lists again.
    recheck_at: Option<Time>,
    has_deferred_creates: bool,
    newest_acquisition: Option<AcquisitionId>,
}

/// Why a waiter cannot be granted.
enum Blocker {
    Nodes(BlockReason),
    /// No node blocks it, but a local guard does that has lost its node.
    LostGuard,
}

/// The recipe.
impl LockQueue {
    pub fn new(path: QueuePath) -> Self {
        Self {
            cache: QueueCache::new(path),
            guards: LocalGuards::new(),
            thread_fifos: ThreadFifos::default(),
            waiters: BTreeMap::new(),
            sequences: FxHashMap::default(),
            checked_waiters: BTreeSet::new(),
            pending_checks: Vec::new(),
            prechecks: BTreeSet::new(),
            withdrawn: BTreeSet::new(),
            recheck_at: None,
            has_deferred_creates: false,
            newest_acquisition: None,
        }
    }

    /// Takes the next step for one waiter. Each step that sends a request returns, and the reply
    /// leads back here through [`Self::process_waiters`].
    fn run_recipe(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        let Some(mode) = cx.acquisitions.get_waiter(id).map(|waiter| waiter.mode()) else { return };

        // 1. Create a sequential node. `NodeEvent::Created` then adds the waiter to `waiters`. Only
        // a new acquisition gets here: `nodes::request_nodes` sends deferred and repeated creates.
        let Some(&sequence) = self.sequences.get(&id) else { return self.create_node(id, cx) };
        // No node is live while the client is disconnected, or until it has migrated to a new session.
        let Some(status) = self.get_listing_status(id, cx) else { return };
        if self.yield_to_earlier_request(id, cx) {
            return;
        }

        // 2. List the directory.
        match status {
            ListingStatus::Unknown => return self.cache.request_listing(&mut cx.io),
            ListingStatus::Missing => return self.requeue_unlisted(id, cx),
            ListingStatus::Listed => {}
        }

        // 3. Watch what blocks the waiter.
        match self.evaluate_blockers(id, cx) {
            _ if !cx.acquisitions.is_waiting(id) => return,
            Some(Blocker::Nodes(reason)) => return self.watch_blockers(reason, sequence, mode, cx),
            Some(Blocker::LostGuard) => return self.withdraw_behind_lost_guard(id, cx),
            None => {}
        }

        // 4. Grant, if the lease is long enough and the listing is recent. A new session has no lease
        // until a write is acknowledged. `SessionEvent::GrantsAllowed` runs the recipe again.
        if !lifecycle::is_lease_sufficient(cx) {
            return;
        }
        if !self.cache.is_fresh(cx.io.now()) {
            return self.cache.request_listing(&mut cx.io);
        }
        lifecycle::grant(cx, id);
        self.guards.add(id, mode);
        cx.recent_conflicts.remove(self.cache.path());
        self.remove_waiter(id, cx);
    }

    /// Runs the recipe for the first local waiter, and for each one that then becomes the first.
    /// Call it after every change. Returns the first acquisition that it has granted.
    pub fn process_waiters(&mut self, cx: &mut LockContext) -> Option<AcquisitionId> {
        let mut first_granted = None;
        while let Some((&(_, id), _)) = self.waiters.first_key_value() {
            self.run_recipe(id, cx);
            if self.sequences.contains_key(&id) {
                break;
            }
            if cx.acquisitions.get(id).is_some_and(|acquisition| acquisition.is_granted()) {
                first_granted.get_or_insert(id);
            }
        }
        if self.waiters.is_empty() {
            self.flush_deferred_creates(cx);
        }
        let mut has_failed_waiter = false;
        for id in mem::take(&mut self.pending_checks) {
            let is_blocked = self.evaluate_blockers(id, cx).is_some();
            has_failed_waiter |= is_blocked && !cx.acquisitions.is_waiting(id);
        }
        if has_failed_waiter {
            // The first waiter may have waited for the one that has failed.
            first_granted = first_granted.or(self.process_waiters(cx));
        }
        first_granted
    }

    fn create_node(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        self.flush_deferred_creates(cx);
        // The first node of a new directory needs no listing.
        let needs_listing =
            self.waiters.is_empty() && !cx.directories.is_likely_new(self.cache.dir(), cx.io.now());
        nodes::request_nodes(cx, [id]);
        // A listing directly behind the create saves a round trip.
        if needs_listing
            && cx.acquisitions.is_creating(id)
            && let Some(waiter) = cx.acquisitions.get_mut(id)
        {
            // Behind a local guard the listing cannot show the waiter first.
            let may_be_first = self.guards.count_all().1 == 0;
            if !(waiter.params.reads_value && may_be_first && cx.io.session.has_multi()) {
                self.cache.request_listing_after_create(waiter.priority(), &mut cx.io);
            } else if self.cache.request_prefetch(id, waiter.priority(), &mut cx.io) {
                waiter.prefetch = Prefetch::InFlight;
            }
        }
    }

    /// `None` if the waiter has no node in the current session.
    fn get_listing_status(&self, id: AcquisitionId, cx: &LockContext) -> Option<ListingStatus> {
        cx.get_live_node(id).map(|node| self.cache.get_listing_status(node))
    }

    /// Finds what is known to block a waiter, and fails the waiter if it must not wait for that.
    /// If nothing is known and no listing can tell, it requests one.
    fn evaluate_blockers(&mut self, id: AcquisitionId, cx: &mut LockContext) -> Option<Blocker> {
        let waiter = cx.acquisitions.get_waiter(id)?;
        let (mode, is_nested) = (waiter.mode(), waiter.params.is_nested);
        let sequence = self.sequences.get(&id).copied();
        let status = self.get_listing_status(id, cx);

        // A listing without the waiter's node may contain contenders that left before it arrived.
        let foreign_ahead = match (sequence, status) {
            (Some(sequence), Some(ListingStatus::Listed)) => self.cache.get_nodes_ahead(sequence),
            _ => &[],
        };
        let local_ahead =
            sequence.into_iter().flat_map(|sequence| self.waiters.range(..(sequence, id)));
        let ahead = [self.guards.count_with_nodes()]
            .into_iter()
            .chain(count_modes(foreign_ahead))
            .chain(local_ahead.map(|(_, &mode)| (mode, 1)));

        let node_reason = sharing::find_block_reason(mode, ahead);
        let Some(reason) = node_reason.or(self.find_local_block_reason(mode)) else {
            if status == Some(ListingStatus::Unknown) {
                self.cache.request_listing(&mut cx.io);
            }
            return None;
        };
        if let Some(error) = reason.to_error(self.cache.dir()) {
            lifecycle::fail_waiter(cx, id, error);
        } else if is_nested && node_reason == Some(BlockReason::Conflict) {
            lifecycle::fail_waiter(cx, id, Error::Deadlock);
        } else {
            lifecycle::mark_blocked_or_fail(cx, id);
        }
        if !cx.acquisitions.is_waiting(id) {
            record_conflict(self.cache.path(), foreign_ahead, mode, cx);
            self.remove_waiter(id, cx);
        }
        Some(node_reason.map_or(Blocker::LostGuard, Blocker::Nodes))
    }

    fn watch_blockers(
        &mut self,
        reason: BlockReason,
        sequence: i32,
        mode: Mode,
        cx: &mut LockContext,
    ) {
        let (cache, io) = (&mut self.cache, &mut cx.io);
        if reason != BlockReason::NoPermit {
            return watch_plan::watch_conflicting_nodes(cache, sequence, mode, io);
        }
        let (_, local_holder_count) = self.guards.count_with_nodes();
        if let Some(delay) =
            watch_plan::watch_for_permit(cache, sequence, mode, local_holder_count, io)
        {
            let deadline = io.now() + delay;
            self.recheck_at = Some(self.recheck_at.unwrap_or(Time::MAX).min(deadline));
            io.timers().set_no_later_than(Timer::SemaphoreRecheck, deadline);
        }
    }

    fn requeue_unlisted(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        // A server that lacks the directory reports a create in a `multi` as done, and never lists it.
        consistency::check_missing_directory(self.cache.dir(), &mut cx.io);
        self.remove_sequence(id);
        nodes::on_node_lost(cx, id, "its node is gone");
    }

    /// The waiter's node would block other clients for as long as the lost guard exists.
    fn withdraw_behind_lost_guard(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        self.remove_sequence(id);
        self.withdrawn.insert(id);
        nodes::withdraw_waiter(cx, id);
    }
}

/// Changes that callers make.
impl LockQueue {
    /// What the local guards alone put in the way of a new acquisition.
    pub fn find_local_block_reason(&self, mode: Mode) -> Option<BlockReason> {
        sharing::find_block_reason(mode, [self.guards.count_all()])
    }

    /// The local guards, in the order of their calls.
    pub fn list_guards(&self) -> impl Iterator<Item = AcquisitionId> {
        self.guards.list_ids()
    }

    pub fn add_acquisition(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        let Some(waiter) = cx.acquisitions.get(id) else { return };
        let (params, priority) = (&waiter.params, waiter.priority());
        if params.requester.is_some_and(|thread| !self.thread_fifos.push(thread, id)) {
            return;
        }
        let previous = self.newest_acquisition.replace(id);
        let path = self.cache.path();
        if params.fail_fast || params.is_nested {
            self.checked_waiters.insert(id);
            let is_connected = cx.io.session.id().is_some();
            if params.fail_fast && is_connected && cx.recent_conflicts.contains(path, cx.io.now()) {
                // A server that lags could list a holder that has left.
                let request = ServerRequest::List { path: path.dir.to_string(), watch: false };
                cx.io.send_fresh_read(request, ReplyTarget::Precheck(path.clone(), id), priority);
                self.prechecks.insert(id);
                return;
            }
        } else if self.should_defer_create(previous, cx) {
            self.has_deferred_creates = true;
            return nodes::defer_create(cx, id);
        }
        self.run_recipe(id, cx);
    }

    /// From now on the waiter learns what blocks it even if it is not the first.
    pub fn add_checked_waiter(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        if cx.acquisitions.is_waiting(id) {
            self.checked_waiters.insert(id);
            self.evaluate_blockers(id, cx);
        }
        if cx.acquisitions.is_waiting(id) {
            // Its create may be deferred, and without a node it cannot tell who is ahead.
            self.flush_deferred_creates(cx);
        }
    }

    pub fn on_downgraded(&mut self, cx: &mut LockContext) {
        self.guards.downgrade();
        nodes::request_nodes(cx, mem::take(&mut self.withdrawn));
    }

    pub fn remove_guard(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        self.guards.remove(id);
        nodes::request_nodes(cx, mem::take(&mut self.withdrawn));
    }

    /// Forgets a waiter that has been granted, has failed, or is being released.
    pub fn remove_waiter(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        self.remove_sequence(id);
        self.checked_waiters.remove(&id);
        self.prechecks.remove(&id);
        self.withdrawn.remove(&id);
        if let Some(thread) = get_requester(id, cx) {
            self.thread_fifos.remove(thread, id);
            self.requeue_held_back(thread, cx);
        }
    }

    pub fn fail_waiter(
        &mut self,
        id: AcquisitionId,
        error: impl Into<TryLockError>,
        cx: &mut LockContext,
    ) {
        lifecycle::fail_waiter(cx, id, error);
        self.remove_waiter(id, cx);
    }

    /// Creates that are sent together get adjacent sequence numbers, and a hand-over within such a
    /// run costs no round trip. So a create that must wait for local waiters anyway is deferred,
    /// unless it can directly follow the unanswered create of the `previous` acquisition.
    fn should_defer_create(&self, previous: Option<AcquisitionId>, cx: &LockContext) -> bool {
        !self.waiters.is_empty()
            && !self.cache.get_nodes_ahead(i32::MAX).is_empty()
            && !previous.is_some_and(|id| cx.acquisitions.is_creating(id))
    }

    fn flush_deferred_creates(&mut self, cx: &mut LockContext) {
        if mem::take(&mut self.has_deferred_creates) {
            nodes::flush_deferred_creates(cx);
        }
    }

    fn remove_sequence(&mut self, id: AcquisitionId) {
        if let Some(sequence) = self.sequences.remove(&id) {
            self.waiters.remove(&(sequence, id));
        }
    }
}

/// Changes that come from the server.
impl LockQueue {
    pub fn handle_node_event(&mut self, id: AcquisitionId, event: NodeEvent, cx: &mut LockContext) {
        let Some(acquisition) = cx.acquisitions.get_mut(id) else { return };
        match event {
            NodeEvent::Created(sequence) => {
                acquisition.was_blocked |= !self.waiters.is_empty();
                self.waiters.insert((sequence, id), acquisition.mode());
                self.sequences.insert(id, sequence);
                self.pending_checks.extend(self.checked_waiters.get(&id));
                if let (0, Some(current)) = (sequence, cx.get_live_node(id)) {
                    self.cache.on_first_node_created(current.node.id, cx.io.now());
                }
                if let Some(thread) = get_requester(id, cx) {
                    self.requeue_held_back(thread, cx);
                }
            }
            NodeEvent::Migrated => self.pending_checks.extend(self.checked_waiters.get(&id)),
            NodeEvent::Lost if acquisition.is_granted() => self.guards.on_node_lost(id),
            NodeEvent::Lost => self.remove_sequence(id),
            // The directory cannot become empty while this thread has a node in it.
            NodeEvent::Blocked if acquisition.params.is_nested => {
                self.fail_waiter(id, Error::Deadlock, cx)
            }
            NodeEvent::Blocked => self.mark_blocked_or_remove(id, cx),
            NodeEvent::CreateFailed(error) => self.fail_waiter(id, error, cx),
        }
    }

    pub fn handle_listing(&mut self, listing: Result<Listing, Error>, cx: &mut LockContext) {
        self.pending_checks.extend(&self.checked_waiters);
        match listing {
            Ok(listing) => self.cache.on_listing(listing, cx.io.now()),
            Err(error) => {
                self.cache.clear();
                while let Some((&(_, id), _)) = self.waiters.last_key_value() {
                    self.fail_waiter(id, error.clone(), cx);
                }
            }
        }
    }

    pub fn on_listing_cancelled(&mut self, request_id: RequestId) {
        self.cache.on_listing_cancelled(request_id);
        self.pending_checks.extend(&self.checked_waiters);
    }

    /// Fails `id` with `WouldBlock` if one of the `foreign` nodes blocks it. Otherwise creates its node.
    pub fn handle_precheck(
        &mut self,
        id: AcquisitionId,
        foreign: &[ContenderNode],
        cx: &mut LockContext,
    ) {
        self.prechecks.remove(&id);
        let Some(mode) = cx.acquisitions.get_waiter(id).map(|waiter| waiter.mode()) else { return };
        match sharing::find_block_reason(mode, count_modes(foreign)) {
            Some(BlockReason::Conflict | BlockReason::NoPermit) => {
                record_conflict(self.cache.path(), foreign, mode, cx);
                self.mark_blocked_or_remove(id, cx);
            }
            Some(BlockReason::PermitMismatch { .. }) | None => self.run_recipe(id, cx),
        }
    }

    pub fn on_disconnected(&mut self, cx: &mut LockContext) {
        self.cache.clear();
        nodes::request_nodes(cx, mem::take(&mut self.prechecks));
        self.pending_checks.extend(&self.checked_waiters);
    }

    /// Lists again if a semaphore's recheck is due. Returns the time of the next one.
    pub fn recheck_semaphore(&mut self, cx: &mut LockContext) -> Option<Time> {
        let now = cx.io.now();
        if self.recheck_at.take_if(|due| *due <= now).is_some() && cx.io.session.id().is_some() {
            self.cache.recheck_listing(&mut cx.io);
            self.process_waiters(cx);
        }
        self.recheck_at
    }

    /// The other clients' nodes that could block the first waiter for ever.
    pub fn get_blocking_nodes(&self) -> &[ContenderNode] {
        let Some((&(sequence, _), &mode)) = self.waiters.first_key_value() else { return &[] };
        select_blocking_nodes(self.cache.get_nodes_ahead(sequence), mode)
    }

    fn mark_blocked_or_remove(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        lifecycle::mark_blocked_or_fail(cx, id);
        if !cx.acquisitions.is_waiting(id) {
            self.remove_waiter(id, cx);
        }
    }
}

/// The order of one thread's requests; see `thread_fifo.rs`.
impl LockQueue {
    /// Whether an earlier request of the same thread must be granted first. The later ones then
    /// delete their nodes, unless the earlier one's create may still turn out to be ahead.
    fn yield_to_earlier_request(&mut self, id: AcquisitionId, cx: &mut LockContext) -> bool {
        let Some(thread) = get_requester(id, cx) else { return false };
        let Some(first) = self.thread_fifos.get_first(thread).filter(|&first| first != id) else {
            return false;
        };
        if !cx.acquisitions.is_creating(first) {
            // `id` may be held back already, and have a node from a deferred create.
            for later in self.thread_fifos.hold_back_later(thread).into_iter().chain([id]) {
                self.remove_sequence(later);
                nodes::withdraw_waiter(cx, later);
            }
            self.requeue_held_back(thread, cx);
        }
        true
    }

    /// Makes the granted requests `ids` of `thread` wait again, ahead of its later requests.
    pub fn revoke_grants(&mut self, thread: ThreadId, ids: &[AcquisitionId], cx: &mut LockContext) {
        for &id in ids {
            lifecycle::revoke_grant(cx, id);
            self.guards.remove(id);
            self.thread_fifos.insert_again(thread, id);
        }
        for later in self.thread_fifos.hold_back_later(thread) {
            self.remove_sequence(later);
            self.withdrawn.remove(&later);
            nodes::withdraw_waiter(cx, later);
        }
        self.withdrawn.extend(self.thread_fifos.get_first(thread));
        nodes::request_nodes(cx, mem::take(&mut self.withdrawn));
        self.requeue_held_back(thread, cx);
    }

    /// Creates nodes for as many held-back requests as cannot overtake each other.
    fn requeue_held_back(&mut self, thread: ThreadId, cx: &mut LockContext) {
        let max_count = if cx.io.session.keeps_order() { usize::MAX } else { 1 };
        let has_sequence = |id| self.sequences.contains_key(&id);
        // A request whose create was deferred may have its number already, and then the next follows.
        while let ids = self.thread_fifos.release_held_back(thread, max_count, has_sequence)
            && !ids.is_empty()
        {
            nodes::request_nodes(cx, ids);
        }
    }
}

#[cfg(test)]
impl LockQueue {
    pub fn check_invariants(&self, guard_count: usize, cx: &LockContext) {
        assert_eq!(self.guards.count_all().1, guard_count);
        let keys = self.sequences.iter().map(|(&id, &sequence)| (sequence, id));
        assert!(keys.collect::<BTreeSet<_>>().iter().eq(self.waiters.keys()));
        let sets = [&self.checked_waiters, &self.prechecks, &self.withdrawn];
        for &id in sets.into_iter().flatten().chain(self.sequences.keys()) {
            assert!(cx.acquisitions.is_waiting(id), "{id:?} is queued, but does not wait");
        }
    }
}

fn get_requester(id: AcquisitionId, cx: &LockContext) -> Option<ThreadId> {
    cx.acquisitions.get(id)?.params.requester
}

/// The queue positions of `nodes`, in the form that the sharing rule takes.
fn count_modes(nodes: &[ContenderNode]) -> impl Iterator<Item = (Mode, usize)> {
    group_positions(nodes).map(|position| (position.mode, 1))
}

/// Records that other clients' nodes have made a call fail, which its caller may repeat.
fn record_conflict(
    path: &QueuePath,
    foreign_ahead: &[ContenderNode],
    mode: Mode,
    cx: &mut LockContext,
) {
    if !foreign_ahead.is_empty() {
        cx.recent_conflicts.insert(path, cx.io.now());
        cx.consistency.record_blocking_nodes(&path.dir, select_blocking_nodes(foreign_ahead, mode));
    }
}

/// The nearest node `ahead` that conflicts with `mode`, or else all of a semaphore's holders.
fn select_blocking_nodes(ahead: &[ContenderNode], mode: Mode) -> &[ContenderNode] {
    let nearest = ahead.iter().rfind(|node| !sharing::is_compatible(mode, node.name.mode));
    nearest.map_or(ahead, std::slice::from_ref)
}
