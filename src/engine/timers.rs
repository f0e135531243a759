//! The engine's timers. Each is set by one part only.

use crate::clock::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timer {
    /// A heartbeat, a retry or a connection attempt is due, or the connection is unresponsive.
    Session,
    /// A holder's lease may have expired.
    Lease,
    /// A hold has lasted long enough to watch its own node.
    OwnNodeWatch,
    /// Retry the migrations that the server refused.
    MigrationRetry,
    /// Poll the directories that accept no creates.
    Directories,
    /// List the directories in which a create may have been applied late.
    OrphanSearch,
    /// Poll the missing directories whose holders are watched.
    Watchers,
    /// Send the deferred creates.
    DeferredCreates,
    /// List again for the waiters of semaphores.
    SemaphoreRecheck,
    /// Ask the quorum whether the blocking nodes exist, and remove the unused watches.
    ConsistencyCheck,
    /// Store the changes that a slow closure delays, or stop waiting for a store's outcome.
    Updates,
}

/// Timers that are due together fire in this order, which is also the order of declaration.
const ALL_TIMERS: [Timer; 11] = [
    Timer::Session,
    Timer::Lease,
    Timer::OwnNodeWatch,
    Timer::MigrationRetry,
    Timer::Directories,
    Timer::OrphanSearch,
    Timer::Watchers,
    Timer::DeferredCreates,
    Timer::SemaphoreRecheck,
    Timer::ConsistencyCheck,
    Timer::Updates,
];

/// Each timer's deadline. `Time::MAX` means that it is not set.
pub(super) struct Timers([Time; ALL_TIMERS.len()]);

impl Timers {
    pub fn new() -> Self {
        Self([Time::MAX; ALL_TIMERS.len()])
    }

    pub fn set(&mut self, timer: Timer, deadline: Time) {
        self.0[timer as usize] = deadline;
    }

    /// Sets the timer, unless it already has an earlier deadline.
    pub fn set_no_later_than(&mut self, timer: Timer, deadline: Time) {
        self.set(timer, deadline.min(self.0[timer as usize]));
    }

    pub fn next_deadline(&self) -> Time {
        self.0.into_iter().fold(Time::MAX, Time::min)
    }

    /// Stops the first timer that is due, and returns it.
    pub fn take_due(&mut self, now: Time) -> Option<Timer> {
        let timer = ALL_TIMERS.into_iter().find(|&timer| self.0[timer as usize] <= now)?;
        self.set(timer, Time::MAX);
        Some(timer)
    }
}
