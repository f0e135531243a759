//! A point in time that can be sent to another process.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// Milliseconds on a clock that all processes share, and that advances during system suspend.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Deadline(pub(super) u64);

impl Deadline {
    pub(super) const PAST: Self = Self(0);

    pub fn now() -> Self {
        #[cfg(target_os = "linux")]
        const CLOCK: ClockId = ClockId::CLOCK_BOOTTIME;
        #[cfg(not(target_os = "linux"))]
        const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;
        Self(0).saturating_add(clock_gettime(CLOCK).map_or(Duration::MAX, Duration::from))
    }

    pub fn saturating_add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// Returns `None` once the deadline has passed.
    pub(super) fn remaining_time(self) -> Option<Duration> {
        let now = Self::now();
        (now < self).then(|| Duration::from_millis(self.0 - now.0))
    }
}
