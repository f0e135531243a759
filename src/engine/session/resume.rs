//! When and how a session is resumed on a new connection, so that its nodes stay as they are.
//!
//! A resume that reaches a server closes the old connection and sets the session's timeout again,
//! even if its reply is lost. So each lost connection gets one resume attempt, and the lease is
//! shortened until the reply arrives. A migration needs neither, so it comes first where it is cheap.

use super::connection::ConnectionState;
use super::lease::SessionLease;
use super::timing::SessionTimeout;
use crate::clock::Time;
use crate::connection::{ConnectTarget, ConnectionInfo, RequestId, SessionKey};
use crate::engine::effects::{Effects, Output};
use crate::engine::ids::{ConnectionId, SessionId};

/// A session that is not in use, and has had no resume attempt since it was.
pub struct ResumableSession {
    pub is_migration_refused: bool,
    id: SessionId,
    key: SessionKey,
    lease: SessionLease,
    /// Since when it has had no reply.
    down_since: Time,
    had_slow_writes: bool,
    /// Its holder cannot migrate until a fence, which may be as large, has been answered.
    had_large_write: bool,
    /// The most nodes whose migrations fit into one window.
    max_migration_count: usize,
}

/// A server that has opened a connection, which shows that it works and what it grants.
#[derive(Clone, Copy)]
pub struct ResumeServer {
    pub connection: ConnectionId,
    pub target: ConnectTarget,
    pub timeout: SessionTimeout,
    /// When the attempt to open `connection` began.
    pub connect_time: Time,
    pub has_passed_zxid_check: bool,
}

/// A resume that has been sent.
pub struct ResumeAttempt {
    pub connection: ConnectionId,
    /// Until this time a new session waits for the reply, and no migration starts.
    pub standby_end: Time,
    target: ConnectTarget,
    session: SessionId,
    lease: SessionLease,
    sent_at: Time,
    /// The lease's expiry before it was shortened.
    previous_expiry: Time,
}

impl ResumableSession {
    /// `None` if the session of `connection` cannot be resumed.
    pub fn new<T>(connection: ConnectionState<T>, down_since: Time) -> Option<Self> {
        let had_slow_writes = connection.has_slow_writes();
        Some(Self {
            is_migration_refused: false,
            id: connection.session,
            key: connection.info.key?,
            lease: connection.lease,
            down_since,
            had_slow_writes,
            had_large_write: connection.send_queue.has_large_write_in_flight(),
            max_migration_count: connection.info.max_in_flight / 2,
        })
    }

    /// When to resume on `server`, if the session then still owns its `node_count` nodes.
    pub fn get_resume_time(&self, node_count: usize, server: &ResumeServer) -> Option<Time> {
        let timeout = self.lease.timeout();
        if server.timeout < timeout {
            return None;
        }
        if server.connection.is_resume {
            // If the nodes of two sessions can migrate to neither, the sessions take turns.
            return self.is_migration_refused.then(|| self.down_since + timeout.session_turn());
        }
        // With slow writes, the lease may not last for the round trip of the zxid check.
        let is_server_usable = server.has_passed_zxid_check || self.had_slow_writes;
        if is_server_usable && (self.is_migration_refused || !self.is_migration_cheap(node_count)) {
            return Some(Time::ZERO);
        }

        // The migration comes first. If it turns out to be slow, a resume runs beside it, from the
        // time at which the shortened lease covers the promised outage or is no shorter.
        let remaining_lease = self.lease.expiry() - self.down_since;
        let until_no_shorter = remaining_lease.saturating_sub(timeout.min_timeout_after_resume());
        let earliest = self.down_since + until_no_shorter.min(timeout.resume_delay());
        Some(earliest.max(server.connect_time + timeout.slow_write_threshold()))
    }

    pub fn start(
        self,
        node_count: usize,
        connection: ConnectionId,
        target: ConnectTarget,
        effects: &mut Effects,
    ) -> ResumeAttempt {
        let (sent_at, timeout) = (effects.now, self.lease.timeout());
        let standby_end = if self.is_migration_cheap(node_count) {
            sent_at
        } else {
            sent_at + timeout.max_standby()
        };
        let Self { id: session, key, mut lease, .. } = self;
        let previous_expiry = lease.shorten_to(sent_at + timeout.min_timeout_after_resume());
        effects.emit(Output::Connect(connection, target, Some(key)));
        ResumeAttempt { connection, standby_end, target, session, lease, sent_at, previous_expiry }
    }

    fn is_migration_cheap(&self, node_count: usize) -> bool {
        node_count <= self.max_migration_count && !self.had_slow_writes && !self.had_large_write
    }
}

impl ResumeAttempt {
    pub fn lease_expiry(&self) -> Time {
        self.lease.expiry()
    }

    /// The new server may lag, so the connection starts with a heartbeat, and sends nothing else
    /// until a write with the id `barrier`, or a later one, is acknowledged.
    pub fn into_connection<T>(
        mut self,
        info: ConnectionInfo,
        barrier: RequestId,
        now: Time,
    ) -> ConnectionState<T> {
        let timeout = SessionTimeout(info.timeout);
        self.lease.restore_after_resume(timeout, self.sent_at, self.previous_expiry, now);
        let mut connection = ConnectionState::new(self.connection, self.target, info, self.sent_at);
        connection.session = self.session;
        connection.lease = self.lease;
        connection.last_heartbeat = None;
        connection.send_queue.set_connection_barrier(barrier);
        connection
    }
}
