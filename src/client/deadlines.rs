//! How long a locking call may take.

use std::time::{Duration, Instant};

/// The time allowed for one full attempt or one delete. The documented limit is one second, which
/// includes the time to wake the thread.
pub(crate) const GRACE_PERIOD: Duration = Duration::from_millis(950);

/// The deadlines of one locking call. `None` means no deadline.
#[derive(Clone, Copy)]
pub(crate) struct Deadlines {
    /// When to stop waiting for other contenders.
    pub queue: Option<Instant>,
    /// When to stop waiting for the server's replies.
    pub reply: Option<Instant>,
    /// When the call returns, even if its nodes are still being deleted.
    end: Option<Instant>,
}

impl Deadlines {
    pub const NEVER: Self = Self { queue: None, reply: None, end: None };

    pub fn until(deadline: Instant) -> Self {
        Self::between(Instant::now(), deadline)
    }

    pub fn within(timeout: Duration) -> Self {
        let now = Instant::now();
        now.checked_add(timeout).map_or(Self::NEVER, |deadline| Self::between(now, deadline))
    }

    fn between(start: Instant, deadline: Instant) -> Self {
        Self {
            queue: Some(deadline),
            reply: Some(deadline.max(start + GRACE_PERIOD)),
            end: deadline.max(start).checked_add(GRACE_PERIOD),
        }
    }

    pub fn has_queue_timed_out(&self) -> bool {
        self.queue.is_some_and(|deadline| deadline <= Instant::now())
    }

    #[cfg(feature = "serde")]
    pub fn end(&self) -> Option<Instant> {
        self.end
    }

    /// Returns how long a call that fails at `now` may wait for the deletes of its nodes.
    pub fn get_cleanup_deadline(&self, now: Instant) -> Instant {
        let grace_end = now + GRACE_PERIOD;
        self.end.map_or(grace_end, |end| end.min(grace_end))
    }
}

pub(crate) fn get_time_left(deadline: Option<Instant>) -> Duration {
    deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn call_without_timeout_returns_within_one_second() {
        let start = Instant::now() + SECOND;
        for deadline in [start - SECOND, start] {
            let deadlines = Deadlines::between(start, deadline);
            assert_eq!(deadlines.reply, Some(start + GRACE_PERIOD));
            for failed_at in
                [start, start + GRACE_PERIOD / 2, start + GRACE_PERIOD, start + 2 * GRACE_PERIOD]
            {
                assert!(deadlines.get_cleanup_deadline(failed_at) < start + SECOND);
            }
        }
    }

    #[test]
    fn cleanup_ends_within_one_second_of_deadline() {
        let start = Instant::now();
        for deadline in [start + SECOND / 10, start + 2 * SECOND] {
            let deadlines = Deadlines::between(start, deadline);
            assert_eq!(deadlines.get_cleanup_deadline(deadline), deadline + GRACE_PERIOD);
            assert!(deadlines.reply < Some(deadline + SECOND));
            assert!(deadlines.get_cleanup_deadline(deadline + GRACE_PERIOD) < deadline + SECOND);
        }
    }

    #[test]
    fn cleanup_after_early_failure_takes_at_most_grace_period() {
        let start = Instant::now();
        for deadlines in [Deadlines::NEVER, Deadlines::between(start, start + 60 * SECOND)] {
            assert_eq!(deadlines.get_cleanup_deadline(start), start + GRACE_PERIOD);
        }
    }
}
