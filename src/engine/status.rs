//! What callers read from the engine. No method here changes anything.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::ids::{AcquisitionId, ConnectionId, QueryId, UpdateId, WaitKey, WatcherId};
use super::lock::acquisition::Outcome;
use super::update::UpdateStatus;
use super::value::{StoreOutcome, VersionedValue};
use crate::clock::Time;
use crate::connection::Reply;
use crate::layout::contender::ContenderNode;
use crate::layout::path::{Dir, value_path};
use crate::{Error, Stats};

/// Acquisitions.
impl Engine {
    /// `None` while the acquisition waits, and after its release.
    pub fn outcome(&self, id: AcquisitionId) -> Option<Outcome> {
        self.cx.acquisitions.get(id)?.outcome()
    }

    pub fn is_waiting(&self, id: AcquisitionId) -> bool {
        self.cx.acquisitions.is_waiting(id)
    }

    /// Whether a contender has ever been seen to block the acquisition.
    pub fn was_blocked(&self, id: AcquisitionId) -> bool {
        self.cx.acquisitions.get(id).is_some_and(|acquisition| acquisition.was_blocked)
    }

    /// The holder's fencing token, or why it could not be read. `None` until either is known.
    pub fn token(&self, id: AcquisitionId) -> Option<Result<i64, Error>> {
        self.cx.acquisitions.get(id)?.token.clone()
    }

    /// Whether a released acquisition has no node left that this client could still delete.
    pub fn is_deleted(&self, id: AcquisitionId) -> bool {
        self.cx.acquisitions.get(id).is_none() || !self.is_open()
    }

    /// The holder's stored value. `None` while it is being read or stored.
    pub fn value(&self, id: AcquisitionId) -> Option<Result<Arc<[u8]>, Error>> {
        Some(self.values.get_known(id)?.map(|known| known.data))
    }

    /// The outcome of the holder's latest store. `None` until that has finished.
    pub fn store_outcome(&self, id: AcquisitionId) -> Option<StoreOutcome> {
        self.values.get_store_outcome(id)
    }

    /// `None` after [`Self::end_update`].
    pub fn update_status(&self, id: UpdateId) -> Option<UpdateStatus> {
        self.updates.get_status(id)
    }

    /// Whether the acquisition or update call that `key` stands for has yet to end its wait.
    pub fn is_pending(&self, key: WaitKey) -> bool {
        match key {
            WaitKey::Acquisition(id) => self.is_waiting(id),
            WaitKey::UpdateTurn(id) => {
                matches!(self.update_status(id), Some(UpdateStatus::Pending))
            }
            WaitKey::UpdateOutcome(id) => {
                !matches!(self.update_status(id), None | Some(UpdateStatus::Finished(_)))
            }
            WaitKey::Client | WaitKey::Query(_) | WaitKey::Watcher(_) => false,
        }
    }

    /// A random number that identifies this client among a value's writers.
    pub fn writer_id(&self) -> u64 {
        self.writer_id
    }
}

/// Queries and watchers.
impl Engine {
    pub fn query_reply(&self, id: QueryId) -> Option<Reply> {
        self.queries.get_reply(id)
    }

    /// The result of [`Self::start_load`] for the lock at `dir`.
    pub fn loaded_value(&self, id: QueryId, dir: &Dir) -> Option<Result<Arc<[u8]>, Error>> {
        let data = VersionedValue::parse(self.query_reply(id)?).map(|found| found.data);
        Some(data.map_err(|code| code.to_error("read", &value_path(dir))))
    }

    /// False after [`Self::shutdown`] or [`Self::close`].
    pub(super) fn accepts_calls(&self) -> bool {
        !self.is_shut_down && self.is_open()
    }

    /// The node data as last seen, or the error that ended the watcher. `None` until either is known.
    pub fn watched_value(&self, id: WatcherId, dir: &Dir) -> Option<Result<Arc<[u8]>, Error>> {
        if !self.accepts_calls() {
            return Some(Err(Error::Shutdown));
        }
        self.value_watches.get_data(dir, id)
    }

    /// The holders as last seen, or the error that ended the watcher. `None` until either is known.
    pub fn holders(&self, id: WatcherId) -> Option<Result<Arc<[ContenderNode]>, Error>> {
        if !self.accepts_calls() {
            return Some(Err(Error::Shutdown));
        }
        self.watchers.get_holders(id)
    }
}

/// The client as a whole.
impl Engine {
    pub fn is_connected(&self) -> bool {
        self.cx.io.session.connections().is_connected()
    }

    /// Whether the current connection can send a `multi`.
    pub fn has_multi(&self) -> bool {
        self.cx.io.session.has_multi()
    }

    /// Since when this client has waited for a reply without receiving any.
    pub fn unanswered_since(&self) -> Option<Time> {
        self.cx.io.session.connections().unanswered_since()
    }

    /// When a large request was last answered.
    pub fn last_transfer_at(&self) -> Time {
        self.cx.io.session.last_transfer_at()
    }

    /// The outcome of connecting: the timeout that a server last granted, or the servers' refusal.
    pub fn session_timeout(&self) -> Option<Result<Duration, Error>> {
        self.cx.io.session.connections().get_connect_outcome()
    }

    /// The error for a call about `subject` that has timed out, or has found the client closed.
    pub fn explain_timeout(&self, subject: &str) -> Error {
        if !self.is_open() {
            Error::Shutdown
        } else if self.is_connected() {
            Error::Unavailable(format!("{subject}: the server did not answer in time"))
        } else {
            let attempts = self.cx.io.session.connections().scheduler.describe_attempts();
            Error::Unavailable(format!("{subject}: {attempts}"))
        }
    }

    pub fn stats(&self) -> Stats {
        self.cx.counters.merge_into(self.cx.io.session.stats())
    }

    pub fn is_shut_down(&self) -> bool {
        self.is_shut_down
    }

    /// Whether the engine still waits for the result of the attempt `id` at a new session.
    pub fn is_attempt_pending(&self, id: ConnectionId) -> bool {
        self.cx.io.session.connections().scheduler.get_pending(id).is_some()
    }

    /// While the client reconnects: the lease that its holders have left, if it has holders and a lease.
    pub fn get_holder_lease(&self, now: Time) -> Option<Duration> {
        let remaining = self.cx.io.session.connections().scheduler.lease_expiry() - now;
        (self.stats().holders > 0 && !remaining.is_zero()).then_some(remaining)
    }

    /// True until [`Self::close`].
    pub fn is_open(&self) -> bool {
        self.cx.io.session.connections().is_open()
    }

    /// Whether the server has ended the session, or there is no connection to close it on.
    pub fn is_closed(&self) -> bool {
        self.cx.io.session.connections().is_closed()
    }

    /// Whether closing the current session would leave no node: every discarded node is deleted, and
    /// no former session owns one.
    pub fn is_cleanup_done(&self) -> bool {
        self.cx.cleanup.is_empty() && self.cx.io.session.connections().former_sessions.is_empty()
    }
}

/// For the simulation and the unit tests.
#[cfg(test)]
impl Engine {
    /// The uuid of the acquisition's current node, if the current session owns that node.
    pub fn current_node(&self, id: AcquisitionId) -> Option<uuid::Uuid> {
        Some(self.cx.get_live_node(id)?.node.id.0)
    }

    /// Whether the waiter has no node, and has requested none.
    pub fn is_withdrawn(&self, id: AcquisitionId) -> bool {
        use super::lock::acquisition::NodeState;
        let waiter = self.cx.acquisitions.get_waiter(id);
        waiter.is_some_and(|waiter| matches!(waiter.node_state, NodeState::Absent))
    }

    pub fn has_seen_zxid(&self) -> bool {
        self.cx.io.session.has_seen_zxid()
    }

    /// Whether no state of any acquisition remains.
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
            && self.updates.is_empty()
            && self.cx.acquisitions.is_empty()
            && self.cx.directories.is_idle()
            && self.cx.io.session.connections().former_sessions.is_empty()
    }

    /// Panics unless the parts are consistent with themselves and with each other.
    pub fn check_invariants(&self) {
        assert!(self.cx.io.session.connections().events.is_empty(), "an event is undelivered");
        self.cx.acquisitions.check_invariants(self.cx.io.session.id());
        self.queues.check_invariants(&self.cx);
        for id in self.cx.cleanup.owners().chain(self.values.holders()) {
            assert!(self.cx.acquisitions.get(id).is_some(), "{id:?} is used after its removal");
        }
    }
}
