//! The clock that leases run on, and its time type.

use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::time::Duration;

/// A point in time. The engine has no clock, and takes the current time as an argument.
///
/// Its arithmetic saturates, so [`Time::MAX`] can stand for "never".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(Duration);

/// The current time, including time spent suspended, which Linux's `Instant` does not count.
pub(crate) fn now() -> Time {
    static ORIGIN: LazyLock<boot_time::Instant> = LazyLock::new(boot_time::Instant::now);
    Time(ORIGIN.elapsed())
}

impl Time {
    /// The clock's arbitrary origin.
    pub const ZERO: Self = Self(Duration::ZERO);
    pub const MAX: Self = Self(Duration::MAX);
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}
