//! The counters of a client.

use std::time::Duration;

/// What a [`Client`](crate::Client) has done since it was made.
///
/// Locking is counted by queue positions. `lock_all` takes one for each of its locks; if it must
/// wait, it releases those on later paths and takes new ones. A
/// [`BatchedMutex`](crate::BatchedMutex) takes one for each batch, and the local holds and waits
/// within a batch are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests queued for ZooKeeper, including heartbeats and those cancelled before they were sent.
    pub requests: u64,
    /// Watch events received.
    pub watch_events: u64,
    /// Connections used. More than one means that a connection was replaced.
    pub connections: u64,
    /// Sessions used. A new connection opens a new session, unless it resumes an earlier one.
    pub sessions: u64,
    /// Locks granted.
    pub grants: u64,
    /// Locks lost.
    pub losses: u64,
    /// Waits that ended without the lock: busy, timed out, cancelled, dropped or failed.
    pub gave_up: u64,
    /// Locks held now, not counting lost ones.
    pub holders: u64,
    /// Waits in progress.
    pub waiters: u64,
    /// The sum of all waits that have ended, with the lock or without.
    pub time_waited: Duration,
    /// The sum of all holds that have ended, by release or by loss.
    pub time_held: Duration,
}
