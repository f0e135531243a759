//! One connection's requests, from their submission to their reply.
//!
//! **The write-then-read barrier.** A server answers reads from its own copy of the tree, which may
//! lag. It acknowledges a write only after it has applied all earlier transactions. So a read is
//! current if it is answered after a write that was submitted later than the moment of interest.
//! A resumed connection holds all its requests behind such a write, and a fresh read waits for one.
//!
//! **Large requests** keep the heartbeat's reply waiting for as long as their transfer takes. So each
//! follows a write that renews the lease, and on a new connection they wait for the migrations. A
//! store's fence does not, since its holder's migration waits for it.

use std::collections::BTreeMap;
use std::iter;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::backlog::{Backlog, PendingRequest, Priority};
use super::deferred::{DeferredRequests, is_fence};
use super::sizes::{LARGE_BYTES, count_request_bytes};
use super::timing::SessionTimeout;
use super::transfer_history::TransferHistory;
use super::window::{Estimate, Reservation, Window};
use crate::clock::Time;
use crate::connection::{ConnectionInfo, ErrorCode, Reply, RequestId, ServerRequest};
use crate::engine::effects::{Effects, Output};
use crate::engine::ids::{ConnectionId, WaitKey};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(5);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct SendQueue<T> {
    connection: ConnectionId,
    timeout: SessionTimeout,
    keeps_order: bool,
    window: Window,
    backlog: Backlog<T>,
    deferred: DeferredRequests<T>,
    in_flight: FxHashMap<RequestId, (SentRequest<T>, Reservation)>,
    /// Requests that the server throttled, by the time of their retry.
    throttled: BTreeMap<(Time, RequestId), PendingRequest<T>>,
    /// Reads that wait for a write, by their barrier.
    behind_barrier: BTreeMap<RequestId, PendingRequest<T>>,
    /// The barrier of all requests other than heartbeats.
    connection_barrier: RequestId,
    /// The barrier of large requests.
    transfer_barrier: RequestId,
    last_acknowledged_write: RequestId,
    /// When the last write was sent, or the `transfer_barrier` was passed.
    renewed_at: Option<Time>,
    /// Large requests wait until the connection is idle for the first time, or until this time.
    transfers_start_at: Time,
    /// The time of the last reply, or of the send that ended an idle period.
    last_progress: Time,
}

pub struct SentRequest<T> {
    pub pending: PendingRequest<T>,
    /// The equal reads that share its reply.
    sharers: Vec<PendingRequest<T>>,
    pub sent_at: Time,
    pub has_stalled: bool,
}

/// Whether `reply` comes from the tree. Other errors can come from a server that has lost its quorum.
pub fn is_authoritative(reply: &Reply) -> bool {
    matches!(reply, Ok(_) | Err(ErrorCode::BadVersion | ErrorCode::NoNode | ErrorCode::NodeExists))
}

impl<T> SendQueue<T> {
    pub fn new(connection: ConnectionId, info: &ConnectionInfo) -> Self {
        let timeout = SessionTimeout(info.timeout);
        Self {
            connection,
            timeout,
            keeps_order: info.keeps_order,
            window: Window::new(info.max_in_flight, timeout),
            backlog: Backlog::new(),
            deferred: DeferredRequests::new(),
            in_flight: FxHashMap::default(),
            throttled: BTreeMap::new(),
            behind_barrier: BTreeMap::new(),
            connection_barrier: RequestId::default(),
            transfer_barrier: RequestId::default(),
            last_acknowledged_write: RequestId::default(),
            renewed_at: None,
            transfers_start_at: Time::MAX,
            last_progress: Time::ZERO,
        }
    }

    /// Sends only heartbeats until a write with the id `barrier`, or a later one, is acknowledged.
    pub fn set_connection_barrier(&mut self, barrier: RequestId) {
        self.connection_barrier = barrier;
    }

    /// Whether a barrier waits for a write.
    pub fn needs_write(&self) -> bool {
        !self.has_passed(self.connection_barrier.max(self.transfer_barrier))
            || !self.behind_barrier.is_empty()
    }

    pub fn submit(
        &mut self,
        pending: PendingRequest<T>,
        history: &TransferHistory,
        effects: &mut Effects,
    ) {
        if pending.priority == Priority::Heartbeat {
            return self.transmit(pending, Vec::new(), Estimate::HEARTBEAT, effects);
        }
        // On an ordered connection the read follows its write at once, which saves a round trip.
        if let Some(barrier) = pending.barrier.filter(|_| !self.keeps_order) {
            self.behind_barrier.insert(barrier, pending);
            return;
        }
        self.send_backlog(history, effects);
        if self.has_room() {
            self.transmit_or_defer(pending, history, effects);
        } else {
            self.backlog.push(pending);
        }
    }

    /// Sends the retries that are due, and as many small requests as the window allows.
    pub fn flush_small(&mut self, history: &TransferHistory, effects: &mut Effects) {
        while let Some(entry) = self.throttled.first_entry()
            && entry.key().0 <= effects.now
        {
            let pending = entry.remove();
            if pending.priority == Priority::Heartbeat {
                self.transmit(pending, Vec::new(), Estimate::HEARTBEAT, effects);
            } else {
                self.backlog.push(pending);
            }
        }
        self.send_backlog(history, effects);

        let is_idle = self.in_flight.is_empty() && self.has_passed(self.connection_barrier);
        let max_delay = if is_idle { Duration::ZERO } else { self.timeout.max_transfer_delay() };
        self.transfers_start_at = self.transfers_start_at.min(effects.now + max_delay);
    }

    /// No node has to migrate, so large requests need not wait.
    pub fn allow_transfers(&mut self) {
        self.transfers_start_at = Time::ZERO;
    }

    /// Whether a large request is ready, and no recent write has renewed the lease for its transfer.
    pub fn needs_renewal(&mut self, history: &TransferHistory, now: Time) -> bool {
        let max_age = self.timeout.max_renewal_age();
        // A fence does not wait for a new session's first lease, and an earlier write cannot be relied
        // on for that: if its `multi` fails, it is sent again behind the fence.
        let is_fence_without_lease = self.last_acknowledged_write == RequestId::default()
            && self.deferred.peek_request(true).is_some_and(is_fence);
        self.can_send_large(history, now)
            && (is_fence_without_lease || self.renewed_at.is_none_or(|time| time + max_age < now))
    }

    /// Keeps large requests from overtaking the write `renewal`.
    pub fn set_transfer_barrier(&mut self, renewal: RequestId) {
        if !self.keeps_order {
            self.transfer_barrier = renewal;
        }
    }

    /// Sends as many large requests as the window allows.
    pub fn flush_large(&mut self, history: &mut TransferHistory, effects: &mut Effects) {
        while self.can_send_large(history, effects.now)
            && let Some((pending, sharers)) = self.deferred.pop_group(true)
        {
            let estimate = history.estimate_request(&pending.request, effects.now);
            history.record_send(&pending.request, self.timeout, effects.now);
            self.transmit(pending, sharers, Estimate { is_large: true, ..estimate }, effects);
        }
    }

    /// Returns the answered request, unless it is unknown or will be sent again.
    pub fn handle_reply(
        &mut self,
        id: RequestId,
        reply: &Reply,
        history: &mut TransferHistory,
        now: Time,
    ) -> Option<SentRequest<T>> {
        let (sent, reservation) = self.in_flight.remove(&id)?;
        self.last_progress = now;
        let request = &sent.pending.request;
        let byte_count = match sent.pending.priority {
            Priority::Heartbeat => 0,
            _ => history.record_reply(request, reply, now),
        };
        self.window.release(reservation, byte_count, now);
        self.deferred.record_reply(request, || history.estimate_request(request, now).is_large);

        if matches!(reply, Err(ErrorCode::Throttled)) {
            if request.is_write() {
                // The server has received all of it.
                history.record_success(request);
            }
            sent.into_requests().for_each(|pending| self.schedule_retry(pending, now));
            return None;
        }
        if request.is_write() && is_authoritative(reply) {
            self.record_acknowledged_write(id, now);
        }
        if sent.requests().any(|read| read.barrier.is_some_and(|barrier| !self.has_passed(barrier)))
        {
            // The read has overtaken a write, so its reply may be stale.
            sent.into_requests().for_each(|read| self.requeue_read(read));
            return None;
        }
        Some(sent)
    }

    /// Records a stall for each request in flight, once the connection has been silent for too long.
    pub fn record_stalls(&mut self, history: &mut TransferHistory, now: Time) {
        if now < self.last_progress + self.timeout.unresponsive_after() {
            return;
        }
        let mut stalled = Vec::new();
        for (sent, _) in self.in_flight.values_mut() {
            if sent.pending.priority != Priority::Heartbeat && !sent.has_stalled {
                sent.has_stalled = true;
                stalled.push(&sent.pending.request);
            }
        }
        history.record_stall(stalled.into_iter(), self.connection, self.timeout, now);
    }

    /// Removes and returns the requests of `call` that are not in flight.
    pub fn remove_call(&mut self, call: WaitKey) -> Vec<PendingRequest<T>> {
        let mut removed = self.backlog.remove_call(call);
        removed.extend(self.deferred.remove_call(call));
        let throttled = self.throttled.extract_if(.., |_, pending| pending.belongs_to(call));
        removed.extend(throttled.map(|(_, pending)| pending));
        let reads = self.behind_barrier.extract_if(.., |_, pending| pending.belongs_to(call));
        removed.extend(reads.map(|(_, pending)| pending));
        removed
    }

    /// Tells the backend not to repeat the creates of `call` that are in flight.
    pub fn withdraw_creates(&self, call: WaitKey, effects: &mut Effects) {
        for (SentRequest { pending, .. }, _) in self.in_flight.values() {
            if pending.belongs_to(call) && matches!(pending.request, ServerRequest::Create { .. }) {
                effects.emit(Output::Withdraw(self.connection, pending.id));
            }
        }
    }

    /// The ids of the creates of ephemeral nodes that are in flight.
    pub fn list_node_creates(&self) -> Vec<RequestId> {
        let creates = self.in_flight.iter().filter(|(_, (sent, _))| {
            matches!(sent.pending.request, ServerRequest::Create { mode, .. } if mode.is_ephemeral())
        });
        creates.map(|(&id, _)| id).collect()
    }

    pub fn next_retry(&self) -> Time {
        self.throttled.first_key_value().map_or(Time::MAX, |(&(due, _), _)| due)
    }

    /// Since when a request has been in flight without any reply arriving.
    pub fn unanswered_since(&self) -> Option<Time> {
        (!self.in_flight.is_empty()).then_some(self.last_progress)
    }

    /// Whether a request with this `estimate` would wait for no large request.
    pub fn can_send_at_once(&mut self, estimate: Estimate, now: Time) -> bool {
        !estimate.is_large
            || now >= self.transfers_start_at
                && self.window.has_room_for_large(estimate)
                && self.deferred.peek_request(true).is_none()
    }

    /// The longest that the large requests in flight are expected to take.
    pub fn get_max_transfer_time(&self) -> Duration {
        self.window.get_max_transfer_time()
    }

    pub fn has_large_write_in_flight(&self) -> bool {
        let mut requests = self.in_flight.values().map(|(sent, _)| &sent.pending.request);
        requests.any(|request| count_request_bytes(request) > LARGE_BYTES && request.is_write())
    }

    fn has_passed(&self, barrier: RequestId) -> bool {
        self.last_acknowledged_write >= barrier
    }

    fn has_room(&self) -> bool {
        self.has_passed(self.connection_barrier) && self.window.has_room_for_small()
    }

    fn can_send_large(&mut self, history: &TransferHistory, now: Time) -> bool {
        self.has_passed(self.connection_barrier.max(self.transfer_barrier))
            && self.deferred.peek_request(true).is_some_and(|pending| {
                (now >= self.transfers_start_at || is_fence(pending))
                    && self
                        .window
                        .has_room_for_large(history.estimate_request(&pending.request, now))
            })
    }

    fn record_acknowledged_write(&mut self, id: RequestId, now: Time) {
        if !self.has_passed(self.transfer_barrier) && id >= self.transfer_barrier {
            // However long the renewal took, the transfer does not wait for another.
            self.renewed_at = Some(now);
        }
        self.last_acknowledged_write = self.last_acknowledged_write.max(id);
        for (_, read) in self.behind_barrier.extract_if(..=id, |_, _| true) {
            self.backlog.push(read);
        }
    }

    fn requeue_read(&mut self, read: PendingRequest<T>) {
        match read.barrier.filter(|&barrier| !self.has_passed(barrier)) {
            Some(barrier) => _ = self.behind_barrier.insert(barrier, read),
            None => self.backlog.push(read),
        }
    }

    fn schedule_retry(&mut self, mut pending: PendingRequest<T>, now: Time) {
        let delay = (FIRST_RETRY_DELAY * (1 << pending.retry_count.min(5))).min(MAX_RETRY_DELAY);
        pending.retry_count = pending.retry_count.saturating_add(1);
        self.throttled.insert((now + delay, pending.id), pending);
    }

    fn send_backlog(&mut self, history: &TransferHistory, effects: &mut Effects) {
        while self.has_room() {
            if let Some((pending, sharers)) = self.deferred.pop_group(false) {
                let estimate = history.estimate_request(&pending.request, effects.now);
                if estimate.is_large {
                    // The estimate has grown while the requests waited.
                    for request in iter::once(pending).chain(sharers) {
                        self.deferred.defer_if_needed(request, true);
                    }
                } else {
                    self.transmit(pending, sharers, estimate, effects);
                }
            } else if let Some(pending) = self.backlog.pop() {
                self.transmit_or_defer(pending, history, effects);
            } else {
                return;
            }
        }
    }

    fn transmit_or_defer(
        &mut self,
        pending: PendingRequest<T>,
        history: &TransferHistory,
        effects: &mut Effects,
    ) {
        let estimate = history.estimate_request(&pending.request, effects.now);
        if let Some(pending) = self.deferred.defer_if_needed(pending, estimate.is_large) {
            self.transmit(pending, Vec::new(), estimate, effects);
        }
    }

    fn transmit(
        &mut self,
        pending: PendingRequest<T>,
        sharers: Vec<PendingRequest<T>>,
        estimate: Estimate,
        effects: &mut Effects,
    ) {
        let sent_at = effects.now;
        if self.in_flight.is_empty() {
            self.last_progress = sent_at;
        }
        if pending.request.is_write() {
            self.renewed_at = Some(sent_at);
        }
        effects.emit(Output::Send(self.connection, pending.id, pending.request.clone()));
        self.deferred.record_send(&pending.request);
        let reservation = self.window.reserve(estimate, self.last_progress);
        let id = pending.id;
        let sent = SentRequest { pending, sharers, sent_at, has_stalled: false };
        self.in_flight.insert(id, (sent, reservation));
    }
}

impl<T> SentRequest<T> {
    /// Every request that the reply answers.
    pub fn into_requests(self) -> impl Iterator<Item = PendingRequest<T>> {
        iter::once(self.pending).chain(self.sharers)
    }

    pub fn requests(&self) -> impl Iterator<Item = &PendingRequest<T>> {
        iter::once(&self.pending).chain(&self.sharers)
    }
}
