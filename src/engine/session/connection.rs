//! The state of one TCP connection: its session's lease, its requests and its heartbeat.

use std::time::Duration;

use super::lease::SessionLease;
use super::send_queue::{SendQueue, SentRequest, is_authoritative};
use super::timing::SessionTimeout;
use super::transfer_history::TransferHistory;
use crate::clock::Time;
use crate::connection::{ConnectTarget, ConnectionInfo, Reply, RequestId};
use crate::engine::ids::{ConnectionId, SessionId};

/// A new session and a resume take four round trips. On a busy disk each can be half as slow again as
/// the slowest write so far.
const WRITE_LATENCIES_PER_RECONNECT: u32 = 6;

pub struct ConnectionState<T> {
    pub id: ConnectionId,
    pub session: SessionId,
    pub target: ConnectTarget,
    pub info: ConnectionInfo,
    pub lease: SessionLease,
    pub send_queue: SendQueue<T>,
    /// The send time of the last heartbeat or acknowledged write. `None` if a heartbeat is due at once.
    pub last_heartbeat: Option<Time>,
    pub has_replied: bool,
    slow_writes: Option<SlowWrites>,
}

/// The slow writes since the last fast one.
struct SlowWrites {
    first_reply_at: Time,
    max_latency: Duration,
    /// They cannot all be due to one stall, after which the replies arrive together.
    are_repeated: bool,
}

impl<T> ConnectionState<T> {
    /// The first connection of a new session, whose attempt began at `connect_time`.
    pub fn new(
        id: ConnectionId,
        target: ConnectTarget,
        info: ConnectionInfo,
        connect_time: Time,
    ) -> Self {
        Self {
            id,
            session: SessionId(id),
            target,
            lease: SessionLease::new(SessionTimeout(info.timeout), connect_time),
            send_queue: SendQueue::new(id, &info),
            info,
            last_heartbeat: Some(connect_time),
            has_replied: false,
            slow_writes: None,
        }
    }

    pub fn timeout(&self) -> SessionTimeout {
        self.lease.timeout()
    }

    /// Renews the lease, and returns the answered request unless it will be sent again.
    pub fn handle_reply(
        &mut self,
        id: RequestId,
        reply: &Reply,
        history: &mut TransferHistory,
        now: Time,
    ) -> Option<SentRequest<T>> {
        self.has_replied = true;
        let sent = self.send_queue.handle_reply(id, reply, history, now)?;
        let SentRequest { ref pending, sent_at, has_stalled, .. } = sent;
        // A transfer that outlasts the lease has failed too: its caller would repeat it for ever.
        if !has_stalled || self.lease.remaining(now) > self.timeout().reconnect_reserve() {
            history.record_success(&pending.request);
        }
        if is_authoritative(reply) {
            let is_write = pending.request.is_write();
            self.lease.record_reply(sent_at, now, is_write);
            if is_write {
                self.record_write(sent_at, now);
            }
        }
        Some(sent)
    }

    pub fn next_heartbeat(&self) -> Time {
        let Some(last_heartbeat) = self.last_heartbeat else { return Time::ZERO };
        let interval = match self.slow_writes {
            Some(_) => self.timeout().slow_heartbeat_interval(),
            None => self.timeout().heartbeat_interval(),
        };
        let regular = last_heartbeat + interval;
        let urgent = self.lease.urgent_renewal().filter(|&renewal| renewal > last_heartbeat);
        urgent.map_or(regular, |urgent| urgent.min(regular))
    }

    /// When the connection counts as unresponsive, unless a reply arrives first. A large
    /// transfer gets more time, as long as the lease would still last for a reconnect.
    pub fn unresponsive_at(&self) -> Time {
        let (since, timeout) = (self.unanswered_since(), self.timeout());
        let spare_lease = self.lease.remaining(since).saturating_sub(timeout.reconnect_reserve());
        let usual_time = since + timeout.unresponsive_after();
        (usual_time + self.send_queue.get_max_transfer_time())
            .min(since + spare_lease)
            .max(usual_time)
    }

    /// When the connection is closed, unless a reply arrives first.
    pub fn close_at(&self) -> Time {
        self.unanswered_since() + self.timeout().close_unresponsive_after()
    }

    pub fn has_slow_writes(&self) -> bool {
        self.slow_writes.as_ref().is_some_and(|slow| slow.are_repeated)
    }

    /// Whether writes are so slow that the lease would not last for opening a new session.
    pub fn is_too_slow_for_new_session(&self, now: Time) -> bool {
        self.slow_writes.as_ref().is_some_and(|slow| {
            slow.are_repeated
                && self.lease.remaining(now) < slow.max_latency * WRITE_LATENCIES_PER_RECONNECT
        })
    }

    fn unanswered_since(&self) -> Time {
        self.send_queue.unanswered_since().unwrap_or(Time::MAX)
    }

    fn record_write(&mut self, sent_at: Time, now: Time) {
        self.last_heartbeat = self.last_heartbeat.max(Some(sent_at));
        let (latency, threshold) = (now - sent_at, self.timeout().slow_write_threshold());
        if latency <= threshold {
            self.slow_writes = None;
            return;
        }
        let slow = self.slow_writes.get_or_insert(SlowWrites {
            first_reply_at: now,
            max_latency: latency,
            are_repeated: false,
        });
        slow.max_latency = slow.max_latency.max(latency);
        slow.are_repeated |= now - slow.first_reply_at > threshold / 2;
    }
}
