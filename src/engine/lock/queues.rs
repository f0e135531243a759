//! The queues of all paths in use. Each method finds the queue that a change belongs to, applies
//! the change, and then processes that queue's waiters.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::acquisition::{Acquisition, AcquisitionParams, Phase};
use super::context::LockContext;
use super::lifecycle;
use super::listing::{self, Listing};
use super::naive::NaiveQueue;
use super::nodes::{self, NodeEvent};
use super::queue::LockQueue;
use crate::connection::{ErrorCode, Reply, RequestId, WatchEvent};
use crate::engine::ids::AcquisitionId;
use crate::engine::timers::Timer;
use crate::layout::key::KeyHash;
use crate::layout::name::{Kind, NAIVE};
use crate::layout::path::Dir;
use crate::layout::queue_path::QueuePath;
use crate::{Error, TryLockError};

/// The least time between two passes over all queues for the semaphores' rechecks.
const MIN_RECHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The queues in each directory. Only a bucket of keyed locks has more than one entry.
#[derive(Default)]
pub struct Queues(FxHashMap<Dir, Vec<PathQueues>>);

/// The naive lock and the ordered lock on one path do not exclude each other.
struct PathQueues {
    ordered: LockQueue,
    naive: NaiveQueue,
    /// The acquisitions on this path that their callers have not released.
    acquisition_count: usize,
}

/// Changes that callers make.
impl Queues {
    pub fn add_acquisition(
        &mut self,
        id: AcquisitionId,
        params: AcquisitionParams,
        cx: &mut LockContext,
    ) -> Result<(), TryLockError> {
        let (path, kind) = (params.queue_path(), params.kind);
        let is_blocked = self.is_blocked_by_local_guard(&path, kind)?;
        if is_blocked && params.fail_fast {
            return Err(TryLockError::WouldBlock);
        }
        cx.acquisitions.insert(id, params, cx.io.now())?.was_blocked = is_blocked;
        cx.trace(id, format_args!("is waiting, as {kind:?}"));

        let queues = self.get_or_insert(path);
        queues.acquisition_count += 1;
        match kind {
            Kind::Naive => nodes::request_nodes(cx, [id]),
            _ => queues.ordered.add_acquisition(id, cx),
        }
        Ok(())
    }

    /// Call it after setting the waiter's `fail_fast` or `reports_blocks`.
    pub fn add_checked_waiter(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        let Some((queues, kind)) = self.find_queues(id, cx) else { return };
        match kind {
            Kind::Naive => queues.naive.add_checked_waiter(id, cx),
            _ => queues.ordered.add_checked_waiter(id, cx),
        }
        queues.process_waiters(cx);
    }

    pub fn on_downgraded(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        if let Some((queues, _)) = self.find_queues(id, cx) {
            queues.ordered.on_downgraded(cx);
            queues.process_waiters(cx);
        }
    }

    /// Makes the lost grants that the thread of `id` has not collected wait again. So do its later
    /// uncollected grants, behind which they could otherwise wait for ever. Returns them all.
    pub fn revoke_grants(&mut self, id: AcquisitionId, cx: &mut LockContext) -> Vec<AcquisitionId> {
        let Some(params @ AcquisitionParams { requester: Some(thread), .. }) =
            cx.acquisitions.get(id).map(|request| &request.params)
        else {
            return Vec::new();
        };
        let (Some(queues), thread) = (self.get_mut(&params.queue_path()), *thread) else {
            return Vec::new();
        };
        let guards = queues.ordered.list_guards().filter_map(|guard| cx.acquisitions.get(guard));
        let ids: Vec<_> = guards
            .filter(|guard| guard.params.requester == Some(thread) && !guard.is_collected)
            .skip_while(|guard| guard.is_held(cx.io.now()))
            .map(|guard| guard.id)
            .collect();
        queues.ordered.revoke_grants(thread, &ids, cx);
        queues.process_waiters(cx);
        ids
    }

    /// Returns the local successor, if this release has granted one.
    pub fn release(&mut self, id: AcquisitionId, cx: &mut LockContext) -> Option<AcquisitionId> {
        let acquisition = cx.acquisitions.get(id)?;
        if matches!(acquisition.phase, Phase::Released(_)) {
            return None;
        }
        let (path, kind, was_granted) =
            (acquisition.params.queue_path(), acquisition.params.kind, acquisition.is_granted());
        let queues = self.get_mut(&path)?;

        lifecycle::release(cx, id);
        match kind {
            Kind::Naive => queues.naive.remove_acquisition(id, cx),
            _ if was_granted => queues.ordered.remove_guard(id, cx),
            _ => queues.ordered.remove_waiter(id, cx),
        }
        nodes::remove_if_finished(cx, id);

        let successor = queues.process_waiters(cx);
        queues.acquisition_count -= 1;
        if queues.acquisition_count == 0 {
            self.remove(&path);
        }
        successor
    }

    pub fn fail_all_waiters(&mut self, error: &Error, cx: &mut LockContext) {
        // Latest first, so that a failure does not make a held-back request create its node.
        for id in cx.acquisitions.find_ids(Acquisition::is_waiting).into_iter().rev() {
            match self.find_queues(id, cx) {
                Some((queues, kind)) if kind != Kind::Naive => {
                    queues.ordered.fail_waiter(id, error.clone(), cx)
                }
                _ => lifecycle::fail_waiter(cx, id, error.clone()),
            }
        }
    }

    pub fn list_directories(&self) -> impl Iterator<Item = Dir> {
        self.0.keys().cloned()
    }

    /// The number of unreleased acquisitions on `dir`.
    pub fn count_acquisitions(&self, dir: &str) -> usize {
        self.0.get(dir).into_iter().flatten().map(|queues| queues.acquisition_count).sum()
    }

    fn is_blocked_by_local_guard(&mut self, path: &QueuePath, kind: Kind) -> Result<bool, Error> {
        let Some(queues) = self.get_mut(path) else { return Ok(false) };
        if kind == Kind::Naive {
            return Ok(queues.naive.has_guard());
        }
        let Some(reason) = queues.ordered.find_local_block_reason(kind.mode()) else {
            return Ok(false);
        };
        reason.to_error(&path.dir).map_or(Ok(true), Err)
    }
}

/// Changes that come from the server.
impl Queues {
    pub fn handle_node_event(
        &mut self,
        id: AcquisitionId,
        event: Option<NodeEvent>,
        cx: &mut LockContext,
    ) {
        if let Some(event) = event
            && let Some(queues) = self.apply_node_event(id, event, cx)
        {
            queues.process_waiters(cx);
        }
    }

    /// Parses any listing of `dir`, with the nodes of all keys. The caller must then call
    /// [`Self::process_directory`].
    pub fn read_directory_listing(
        &mut self,
        dir: &Dir,
        request_id: RequestId,
        reply: Reply,
        cx: &mut LockContext,
    ) -> Result<Listing, Error> {
        self.read_listing(&QueuePath::new(dir.clone(), None), request_id, reply, cx)
    }

    /// Parses a listing, and passes the own nodes that it reveals to their queue.
    fn read_listing(
        &mut self,
        path: &QueuePath,
        request_id: RequestId,
        reply: Reply,
        cx: &mut LockContext,
    ) -> Result<Listing, Error> {
        let (listing, events) = listing::read_listing(cx, path, request_id, reply)?;
        for (id, event) in events {
            self.apply_node_event(id, event, cx);
        }
        Ok(listing)
    }

    pub fn handle_listing_reply(
        &mut self,
        path: &QueuePath,
        request_id: RequestId,
        reply: Reply,
        cx: &mut LockContext,
    ) {
        let is_cancelled = matches!(reply, Err(ErrorCode::Cancelled));
        let listing = self.read_listing(path, request_id, reply, cx);
        let Some(queues) = self.get_mut(path) else { return };
        if is_cancelled {
            queues.ordered.on_listing_cancelled(request_id);
        } else {
            queues.ordered.handle_listing(listing, cx);
        }
        queues.process_waiters(cx);
    }

    pub fn handle_precheck_reply(
        &mut self,
        path: &QueuePath,
        id: AcquisitionId,
        request_id: RequestId,
        reply: Reply,
        cx: &mut LockContext,
    ) {
        // After an error the waiter queues, and its own listing reports the error.
        let listing = self.read_listing(path, request_id, reply, cx).unwrap_or_default();
        if let Some(queues) = self.get_mut(path) {
            queues.ordered.handle_precheck(id, &listing.foreign, cx);
            queues.process_waiters(cx);
        }
    }

    pub fn handle_watch_reply(
        &mut self,
        path: &QueuePath,
        child: &str,
        request_id: RequestId,
        reply: Reply,
        cx: &mut LockContext,
    ) {
        let Some(queues) = self.get_mut(path) else { return };
        match child {
            NAIVE => queues.naive.handle_watch_reply(request_id, reply, cx),
            _ => queues.ordered.cache.handle_watch_reply(child, request_id, reply),
        }
        queues.process_waiters(cx);
    }

    /// A watch has fired on a directory, or on another client's node.
    pub fn handle_watch_event(&mut self, path: &str, event: WatchEvent, cx: &mut LockContext) {
        for queues in self.list_in_directory(path) {
            queues.ordered.cache.on_children_changed();
            queues.process_waiters(cx);
        }
        let Some((dir, child)) = path.rsplit_once('/') else { return };
        if let Some(queues) = self.find_queue_of_child(dir, child) {
            match child {
                NAIVE => queues.naive.on_node_changed(cx),
                _ => queues.ordered.cache.on_node_event(child, event),
            }
            queues.process_waiters(cx);
        }
    }

    /// The quorum has no node at `path`, although no event has reported its deletion.
    pub fn on_event_lost(&mut self, path: &str, cx: &mut LockContext) {
        let Some((dir, child)) = path.rsplit_once('/') else { return };
        if let Some(queues) = self.find_queue_of_child(dir, child) {
            queues.ordered.cache.on_event_lost(child);
            queues.process_waiters(cx);
        }
    }

    pub fn on_disconnected(&mut self, cx: &mut LockContext) {
        for queues in self.0.values_mut().flatten() {
            queues.ordered.on_disconnected(cx);
            queues.naive.on_disconnected(cx);
        }
        for id in cx.acquisitions.find_ids(|_| true) {
            if let Some(event) = nodes::on_disconnected(cx, id) {
                self.apply_node_event(id, event, cx);
            }
        }
    }

    pub fn process_directory(&mut self, dir: &str, cx: &mut LockContext) {
        for queues in self.list_in_directory(dir) {
            queues.process_waiters(cx);
        }
    }

    pub fn process_all(&mut self, cx: &mut LockContext) {
        for queues in self.0.values_mut().flatten() {
            queues.process_waiters(cx);
        }
    }

    pub fn recheck_semaphores(&mut self, cx: &mut LockContext) {
        let deadlines =
            self.0.values_mut().flatten().filter_map(|queues| queues.ordered.recheck_semaphore(cx));
        if let Some(deadline) = deadlines.min() {
            let deadline = deadline.max(cx.io.now() + MIN_RECHECK_INTERVAL);
            cx.io.timers().set(Timer::SemaphoreRecheck, deadline);
        }
    }

    pub fn start_consistency_round(&self, cx: &mut LockContext) {
        let ordered = self.0.values().flatten().map(|queues| &queues.ordered);
        let blocking_nodes = ordered.map(|queue| (queue.cache.dir(), queue.get_blocking_nodes()));
        cx.consistency.start_round(blocking_nodes, &mut cx.io);
    }

    fn apply_node_event(
        &mut self,
        id: AcquisitionId,
        event: NodeEvent,
        cx: &mut LockContext,
    ) -> Option<&mut PathQueues> {
        let (queues, kind) = self.find_queues(id, cx)?;
        match kind {
            Kind::Naive => queues.naive.handle_node_event(id, event, cx),
            _ => queues.ordered.handle_node_event(id, event, cx),
        }
        Some(queues)
    }
}

/// Lookup.
impl Queues {
    fn list_in_directory(&mut self, dir: &str) -> &mut [PathQueues] {
        self.0.get_mut(dir).map_or(&mut [], Vec::as_mut_slice)
    }

    fn get_mut(&mut self, path: &QueuePath) -> Option<&mut PathQueues> {
        self.list_in_directory(&path.dir).iter_mut().find(|queues| queues.has_path(path))
    }

    fn get_or_insert(&mut self, path: QueuePath) -> &mut PathQueues {
        let all = self.0.entry(path.dir.clone()).or_insert_with(|| Vec::with_capacity(1));
        match all.iter().position(|queues| queues.has_path(&path)) {
            Some(index) => &mut all[index],
            None => all.push_mut(PathQueues {
                naive: NaiveQueue::new(path.dir.clone()),
                ordered: LockQueue::new(path),
                acquisition_count: 0,
            }),
        }
    }

    fn remove(&mut self, path: &QueuePath) {
        match self.0.get_mut(&path.dir) {
            Some(all) if all.len() > 1 => all.retain(|queues| !queues.has_path(path)),
            _ => _ = self.0.remove(&path.dir),
        }
    }

    fn find_queue_of_child(&mut self, dir: &str, child: &str) -> Option<&mut PathQueues> {
        let key_hash = KeyHash::split_node_name(child).map(|(key_hash, _)| key_hash);
        let mut all = self.list_in_directory(dir).iter_mut();
        all.find(|queues| queues.ordered.cache.path().contains(key_hash))
    }

    fn find_queues(
        &mut self,
        id: AcquisitionId,
        cx: &LockContext,
    ) -> Option<(&mut PathQueues, Kind)> {
        let params = &cx.acquisitions.get(id)?.params;
        Some((self.get_mut(&params.queue_path())?, params.kind))
    }
}

impl PathQueues {
    fn has_path(&self, path: &QueuePath) -> bool {
        self.ordered.cache.path().key_hash == path.key_hash
    }

    fn process_waiters(&mut self, cx: &mut LockContext) -> Option<AcquisitionId> {
        self.naive.process_waiters(cx);
        self.ordered.process_waiters(cx)
    }
}

#[cfg(test)]
impl Queues {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn check_invariants(&self, cx: &LockContext) {
        for queues in self.0.values().flatten() {
            let is_guard = |found: &Acquisition| {
                found.is_granted()
                    && found.params.queue_path() == *queues.ordered.cache.path()
                    && found.params.kind != Kind::Naive
            };
            queues.ordered.check_invariants(cx.acquisitions.find_ids(is_guard).len(), cx);
        }
    }
}
