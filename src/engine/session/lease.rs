//! How long a session, and so a holder's node, is certain to exist.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::timing::SessionTimeout;
use crate::clock::Time;

/// One session's lease. With T the granted timeout and W the last acknowledged write, it expires at
/// the earlier of
///
/// - 2T/3 after W was sent, and
/// - T after the send time of the newest request that was answered at least T/4 before W was sent.
///
/// Each request *touches* the session, but a follower reports that to the leader only later. So W
/// proves that the session is alive, and that the leader has counted the older request's touch.
pub struct SessionLease {
    timeout: SessionTimeout,
    /// The send time of the newest request whose touch the leader has counted.
    last_touch: Time,
    /// Candidates for `last_touch`, oldest first.
    recent_touches: VecDeque<Touch>,
    expiry: Arc<SharedExpiry>,
}

struct Touch {
    sent_at: Time,
    answered_at: Time,
}

/// The expiry of an uninterrupted lease in nanoseconds, shared with the guards that depend on it.
#[derive(Debug, Default)]
struct SharedExpiry(AtomicU64);

/// One guard's lease, which the guard reads without the client's mutex.
#[derive(Debug)]
pub(crate) struct GuardLease(Mutex<LeaseStatus>);

#[derive(Debug)]
enum LeaseStatus {
    Valid(Arc<SharedExpiry>),
    Expired,
    /// The holder's node was deleted, or may have been.
    NodeDeleted,
}

impl SessionLease {
    /// `connect_time` is when the connection attempt began. The lease starts with the first
    /// acknowledged write.
    pub fn new(timeout: SessionTimeout, connect_time: Time) -> Self {
        let (recent_touches, expiry) = Default::default();
        Self { timeout, last_touch: connect_time, recent_touches, expiry }
    }

    /// Records a reply that arrived at `now`. Only one that `is_write` came through the quorum.
    pub fn record_reply(&mut self, sent_at: Time, now: Time, is_write: bool) {
        // Omitting a touch can only shorten the lease. Both times count, because after a stall the
        // replies to requests that were sent far apart arrive together.
        let interval = self.timeout.touch_sample_interval();
        let is_distinct =
            |last: &Touch| sent_at >= last.sent_at + interval || now >= last.answered_at + interval;
        if self.recent_touches.back().is_none_or(is_distinct) {
            self.recent_touches.push_back(Touch { sent_at, answered_at: now });
        }
        if !is_write {
            // Of the touches that are older than T, only the newest can matter to a later write.
            let is_old = |touch: &Touch| touch.answered_at + self.timeout.0 <= now;
            while self.recent_touches.get(1).is_some_and(is_old) {
                self.recent_touches.pop_front();
            }
            return;
        }

        let report_delay = self.timeout.touch_report_delay();
        let is_reported = |touch: &mut Touch| touch.answered_at + report_delay <= sent_at;
        while let Some(touch) = self.recent_touches.pop_front_if(is_reported) {
            self.last_touch = self.last_touch.max(touch.sent_at);
        }
        if self.remaining(now).is_zero() {
            // The guards that share the expired value stay lost, whether or not they have read it.
            self.expiry = Arc::default();
        }
        let expiry = (sent_at + self.timeout.lease_after_write()).min(self.session_expiry());
        self.expiry.set(expiry.max(self.expiry.get()));
    }

    /// Makes the lease expire at `limit` or earlier, and returns its previous expiry.
    pub fn shorten_to(&mut self, limit: Time) -> Time {
        let previous_expiry = self.expiry.get();
        self.expiry.set(previous_expiry.min(limit));
        previous_expiry
    }

    /// Undoes [`Self::shorten_to`] after a resume, sent at `sent_at`, has granted `timeout`.
    pub fn restore_after_resume(
        &mut self,
        timeout: SessionTimeout,
        sent_at: Time,
        previous_expiry: Time,
        now: Time,
    ) {
        // The timeout never increases, because a new leader uses the session's original one.
        self.timeout = self.timeout.min(timeout);
        // A server asks the leader before it resumes a session, which is a touch.
        self.last_touch = self.last_touch.max(sent_at);
        if !self.remaining(now).is_zero() {
            self.expiry.set(previous_expiry.min(sent_at + self.timeout.lease_after_write()));
        }
    }

    pub fn timeout(&self) -> SessionTimeout {
        self.timeout
    }

    pub fn expiry(&self) -> Time {
        self.expiry.get()
    }

    pub fn remaining(&self, now: Time) -> Duration {
        self.expiry.get() - now
    }

    /// Whether a new holder's lease would last until the next renewal.
    pub fn allows_grant(&self, now: Time) -> bool {
        let renewal = self.next_useful_renewal().unwrap_or(now + self.timeout.touch_report_delay());
        self.remaining(now) > self.timeout.min_lease_for_grant()
            && renewal + self.timeout.renewal_margin() < self.session_expiry()
    }

    /// When a write must be sent, if a gap in the replies leaves no time to wait for a heartbeat.
    pub fn urgent_renewal(&self) -> Option<Time> {
        let threshold = self.timeout.urgent_renewal_threshold();
        self.next_useful_renewal().filter(|&renewal| renewal + threshold > self.session_expiry())
    }

    /// The earliest time at which the leader can expire the session.
    fn session_expiry(&self) -> Time {
        self.last_touch + self.timeout.0
    }

    /// The earliest send time at which an acknowledged write advances `last_touch` by at least
    /// `min_renewal_gain`.
    fn next_useful_renewal(&self) -> Option<Time> {
        let earliest = self.last_touch + self.timeout.min_renewal_gain();
        let touch = self.recent_touches.iter().find(|touch| touch.sent_at >= earliest)?;
        Some(touch.answered_at + self.timeout.touch_report_delay())
    }
}

/// Only the engine writes it, under the client's mutex.
impl SharedExpiry {
    fn get(&self) -> Time {
        Time::ZERO + Duration::from_nanos(self.0.load(Ordering::Acquire))
    }

    fn set(&self, expiry: Time) {
        self.0.store((expiry - Time::ZERO).as_nanos() as u64, Ordering::Release);
    }
}

impl GuardLease {
    pub(in crate::engine) fn new(lease: &SessionLease) -> Self {
        Self(Mutex::new(LeaseStatus::Valid(lease.expiry.clone())))
    }

    /// After it has returned zero once, it always does.
    pub fn remaining(&self, now: Time) -> Duration {
        self.0.lock().check_remaining(now)
    }

    pub fn is_node_deleted(&self) -> bool {
        matches!(*self.0.lock(), LeaseStatus::NodeDeleted)
    }

    /// Switches to another session's `lease` after a migration, unless this one has expired.
    pub(in crate::engine) fn transfer_to(&self, lease: &SessionLease, now: Time) {
        let mut status = self.0.lock();
        if !status.check_remaining(now).is_zero() {
            *status = LeaseStatus::Valid(lease.expiry.clone());
        }
    }

    pub(in crate::engine) fn mark_expired(&self) {
        *self.0.lock() = LeaseStatus::Expired;
    }

    pub(in crate::engine) fn mark_node_deleted(&self) {
        *self.0.lock() = LeaseStatus::NodeDeleted;
    }
}

impl LeaseStatus {
    fn check_remaining(&mut self, now: Time) -> Duration {
        let Self::Valid(expiry) = self else { return Duration::ZERO };
        let remaining = expiry.get() - now;
        if remaining.is_zero() {
            *self = Self::Expired;
        }
        remaining
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const T: Duration = Duration::from_secs(12);

    fn at_second(seconds: u32) -> Time {
        Time::ZERO + SECOND * seconds
    }

    /// A lease after writes with these send and reply times, in seconds.
    fn record_writes(writes: &[(u32, u32)]) -> SessionLease {
        let mut lease = SessionLease::new(SessionTimeout(T), Time::ZERO);
        for &(sent, answered) in writes {
            lease.record_reply(at_second(sent), at_second(answered), true);
        }
        lease
    }

    #[test]
    fn only_a_write_extends_the_lease_and_from_its_send_time() {
        let mut lease = record_writes(&[]);
        lease.record_reply(at_second(0), at_second(1), false);
        assert_eq!(lease.remaining(at_second(1)), Duration::ZERO);
        lease.record_reply(at_second(1), at_second(3), true);
        assert_eq!(lease.remaining(at_second(3)), SECOND * 6);
    }

    #[test]
    fn write_after_a_pause_depends_on_the_touch_before_the_pause() {
        let mut lease = record_writes(&[(1, 1), (8, 8)]);
        assert_eq!(lease.remaining(at_second(8)), SECOND * 5);
        lease.record_reply(at_second(11), at_second(11), true);
        assert_eq!(lease.remaining(at_second(11)), SECOND * 8);
    }

    #[test]
    fn last_request_of_a_stall_counts_as_a_touch() {
        let lease = record_writes(&[(0, 5), (4, 5), (8, 10)]);
        assert_eq!(lease.remaining(at_second(10)), SECOND * 6);
    }

    #[test]
    fn lease_that_would_expire_before_its_renewal_allows_no_grant() {
        let mut lease = record_writes(&[(0, 0), (8, 8)]);
        assert_eq!(lease.remaining(at_second(8)), SECOND * 4);
        assert!(!lease.allows_grant(at_second(8)));
        assert_eq!(lease.urgent_renewal(), Some(at_second(11)));
        lease.record_reply(at_second(11), at_second(11), true);
        assert!(lease.allows_grant(at_second(11)));
    }

    #[test]
    fn each_heartbeat_allows_grants_while_writes_take_less_than_a_quarter_timeout() {
        for latency in (0..64).map(|step| T * step / 256) {
            let mut lease = record_writes(&[]);
            // The handshake takes two round trips.
            for sent_at in (0..40).map(|index| Time::ZERO + 2 * latency + T / 8 * index) {
                lease.record_reply(sent_at, sent_at + latency, true);
                let is_steady = sent_at > Time::ZERO + T;
                assert!(!is_steady || lease.allows_grant(sent_at + latency), "{latency:?}");
            }
        }
    }

    #[test]
    fn guard_stays_lost_after_an_expiry_that_it_did_not_observe() {
        let mut lease = record_writes(&[(0, 0)]);
        let guard_lease = GuardLease::new(&lease);
        lease.record_reply(at_second(9), at_second(9), true);
        guard_lease.transfer_to(&lease, at_second(9));
        assert_eq!(lease.remaining(at_second(9)), SECOND * 3);
        assert_eq!(guard_lease.remaining(at_second(9)), Duration::ZERO);
    }
}
