//! Which server to try next for a new session, and when.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::timing::SessionTimeout;
use crate::Error;
use crate::clock::Time;
use crate::connection::ConnectTarget;
use crate::engine::ids::ConnectionId;

/// How long an attempt runs before the next one starts beside it. It doubles with each pass.
const FIRST_STAGGER: Duration = Duration::from_millis(250);
const MAX_STAGGER: Duration = Duration::from_secs(2);
/// The pause after a pass in which every attempt failed. It doubles with each pass.
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const MAX_PENDING_PER_SERVER: usize = 8;
/// A delay is at most the remaining lease divided by these, so that no delay outlasts the lease.
/// Unanswered attempts are limited, so their delays shrink more slowly.
const STAGGERS_PER_LEASE: u32 = 2;
const BACKOFFS_PER_LEASE: u32 = 4;

pub struct ConnectScheduler {
    servers: Vec<ServerStatus>,
    /// Counts through the servers, pass after pass.
    cursor: usize,
    /// The number of attempts since a connection last worked.
    attempt_count: usize,
    last_connection_number: u64,
    pending: FxHashMap<ConnectionId, PendingAttempt>,
    next_attempt_at: Time,
    /// The last granted timeout.
    timeout: Option<SessionTimeout>,
    /// When the lease of a session that owns lock nodes expires.
    lease_expiry: Time,
    rng: fastrand::Rng,
}

#[derive(Default)]
struct ServerStatus {
    name: String,
    last_error: Option<Error>,
    excluded_until: Time,
    /// Since when its zxid has been behind the highest that this client has seen.
    behind_since: Option<Time>,
}

#[derive(Clone, Copy)]
pub struct PendingAttempt {
    pub target: ConnectTarget,
    pub started_at: Time,
}

impl ConnectScheduler {
    pub fn new(names: Vec<String>, mut rng: fastrand::Rng) -> Self {
        let servers = names.into_iter().map(|name| ServerStatus { name, ..Default::default() });
        Self {
            servers: servers.collect(),
            // A random start spreads clients over the servers.
            cursor: rng.usize(..1 << 16),
            attempt_count: 0,
            last_connection_number: 0,
            pending: FxHashMap::default(),
            next_attempt_at: Time::ZERO,
            timeout: None,
            lease_expiry: Time::ZERO,
            rng,
        }
    }

    pub fn next_attempt_at(&self) -> Time {
        self.next_attempt_at
    }

    pub fn server_name(&self, target: ConnectTarget) -> &str {
        &self.servers[target.server].name
    }

    pub fn get_pending(&self, id: ConnectionId) -> Option<PendingAttempt> {
        self.pending.get(&id).copied()
    }

    /// The attempt `id` has waited in this process for `delay`, which says nothing about its server.
    pub fn record_start_delay(&mut self, id: ConnectionId, delay: Duration) {
        if let Some(attempt) = self.pending.get_mut(&id) {
            attempt.started_at = attempt.started_at + delay;
        }
    }

    pub fn lease_expiry(&self) -> Time {
        self.lease_expiry
    }

    /// Shortens the delays that are chosen from now until `lease_expiry`.
    pub fn set_lease_expiry(&mut self, lease_expiry: Time) {
        self.lease_expiry = lease_expiry;
    }

    /// Starts the next attempt, if one is due.
    pub fn poll_attempt(&mut self, now: Time) -> Option<(ConnectionId, ConnectTarget)> {
        if now < self.next_attempt_at {
            return None;
        }
        let max_stagger = self
            .limit_delay(MAX_STAGGER, SessionTimeout::max_attempt_stagger)
            .min(self.divide_lease(STAGGERS_PER_LEASE, now));
        self.next_attempt_at = now + self.double_per_pass(FIRST_STAGGER).min(max_stagger);

        let server_count = self.servers.len();
        let cursor = (self.cursor..self.cursor + server_count)
            .find(|cursor| self.is_eligible(cursor % server_count, now))?;
        self.attempt_count += cursor + 1 - self.cursor;
        self.cursor = cursor + 1;

        let target = ConnectTarget { server: cursor % server_count, pass: cursor / server_count };
        let id = self.issue_id(false);
        self.pending.insert(id, PendingAttempt { target, started_at: now });
        Some((id, target))
    }

    /// Returns the id for a resume, which this type does not track.
    pub fn issue_resume_id(&mut self) -> ConnectionId {
        self.issue_id(true)
    }

    /// Cancels all other attempts. Returns `None` if this one was cancelled already.
    pub fn record_success(
        &mut self,
        id: ConnectionId,
        timeout: SessionTimeout,
    ) -> Option<PendingAttempt> {
        let attempt = self.pending.remove(&id)?;
        self.cancel_attempts();
        self.cursor = attempt.target.pass * self.servers.len() + attempt.target.server + 1;
        self.timeout = Some(timeout);
        Some(attempt)
    }

    /// Returns a line for the log, or `None` if the attempt was cancelled.
    pub fn record_failure(&mut self, id: ConnectionId, error: Error, now: Time) -> Option<String> {
        let attempt = self.pending.remove(&id)?;
        self.next_attempt_at = self.next_attempt_at.min(now + self.choose_backoff(now));
        let ServerStatus { name, last_error, .. } = &mut self.servers[attempt.target.server];
        Some(format!("{name}: {}", last_error.insert(error)))
    }

    /// Returns the error for an attempt whose server's zxid is behind. That counts as an outage at
    /// first, and as a refusal after the grace period.
    pub fn record_behind(&mut self, id: ConnectionId, reason: String, now: Time) -> Error {
        let Some(attempt) = self.pending.get(&id) else { return Error::Unavailable(reason) };
        let behind_since = *self.servers[attempt.target.server].behind_since.get_or_insert(now);
        if now < behind_since + self.timeout.unwrap_or_default().zxid_grace_period() {
            Error::Unavailable(reason)
        } else {
            Error::Server(format!("{reason}; to use it all the same, create a new Client"))
        }
    }

    pub fn cancel_attempts(&mut self) {
        self.pending.clear();
        for server in &mut self.servers {
            server.last_error = None;
            server.behind_since = None;
        }
    }

    /// Schedules the next attempt after a connection has failed. One that `has_replied` resets the
    /// backoff, and any other counts as a failed attempt.
    pub fn restart(&mut self, has_replied: bool, now: Time) {
        if has_replied {
            self.attempt_count = 0;
        }
        self.next_attempt_at = now + self.choose_backoff(now);
    }

    /// Skips a server until the time `until`, or until all others have failed.
    pub fn exclude_server(&mut self, target: ConnectTarget, until: Time, reason: &str) {
        let server = &mut self.servers[target.server];
        server.excluded_until = until;
        server.last_error = Some(Error::Unavailable(reason.into()));
    }

    /// The error for waiters, if the servers reject this client and retrying cannot help.
    pub fn find_refusal(&self) -> Option<Error> {
        let errors = self.servers.iter().map(|server| server.last_error.as_ref());
        let errors: Vec<&Error> = errors.collect::<Option<_>>()?;
        let is_refusal = |error: &&Error| !matches!(error, Error::Unavailable(_));
        // A client that has had a session survives one refusing server while the others elect a leader.
        if self.timeout.is_some() && !errors.iter().all(is_refusal) {
            return None;
        }
        let mut refusal = errors.into_iter().find(is_refusal)?.clone();
        if let Some(text) = refusal.text_mut() {
            *text = self.describe_attempts();
        }
        Some(refusal)
    }

    /// Lists each server with the result of the last attempt on it.
    pub fn describe_attempts(&self) -> String {
        let results = self.servers.iter().map(|server| {
            let reason = server.last_error.clone().and_then(|mut error| error.text_mut().cloned());
            format!("{} ({})", server.name, reason.as_deref().unwrap_or("no answer"))
        });
        format!("tried {}", results.collect::<Vec<_>>().join(", "))
    }

    fn issue_id(&mut self, is_resume: bool) -> ConnectionId {
        self.last_connection_number += 1;
        ConnectionId { number: self.last_connection_number, is_resume }
    }

    fn is_eligible(&self, server_index: usize, now: Time) -> bool {
        let is_excluded = now < self.servers[server_index].excluded_until;
        let have_all_failed = self.servers.iter().all(|server| server.last_error.is_some());
        let pending = self.pending.values().filter(|attempt| attempt.target.server == server_index);
        (!is_excluded || have_all_failed) && pending.count() < MAX_PENDING_PER_SERVER
    }

    /// Zero during the first pass over the servers.
    fn choose_backoff(&mut self, now: Time) -> Duration {
        let server_count = self.servers.len();
        if self.attempt_count < server_count {
            return Duration::ZERO;
        }
        let max_backoff = self
            .limit_delay(MAX_BACKOFF, SessionTimeout::max_backoff)
            .min(self.divide_lease(BACKOFFS_PER_LEASE, now));
        let backoff_per_pass = self.double_per_pass(FIRST_BACKOFF).min(max_backoff);
        let jitter = 0.5 + self.rng.f64() / 2.0;
        backoff_per_pass.mul_f64(jitter / server_count as f64)
    }

    fn double_per_pass(&self, first_delay: Duration) -> Duration {
        let pass_count = self.attempt_count / self.servers.len();
        first_delay * (1 << pass_count.min(10))
    }

    /// The remaining lease divided by `divisor`, or no limit if no lease remains.
    fn divide_lease(&self, divisor: u32, now: Time) -> Duration {
        match self.lease_expiry - now {
            Duration::ZERO => Duration::MAX,
            remaining => {
                (remaining / divisor).max(self.timeout.unwrap_or_default().min_attempt_delay())
            }
        }
    }

    fn limit_delay(&self, delay: Duration, get_limit: fn(SessionTimeout) -> Duration) -> Duration {
        self.timeout.map_or(delay, |timeout| get_limit(timeout).min(delay))
    }
}
