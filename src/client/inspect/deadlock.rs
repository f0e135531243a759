//! The description of a deadlock.

use super::contenders::Contender;

/// Calls that wait for each other's locks for ever. From
/// [`Survey::find_deadlocks`](crate::Survey::find_deadlocks).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Deadlock {
    /// The calls on the cycle, in the survey's order. Calls that only wait behind it are left out.
    pub calls: Vec<BlockedCall>,
}

/// One waiting call of a [`Deadlock`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockedCall {
    /// The path of the lock that it waits for.
    pub path: String,
    /// Its entry in that lock's queue, with the key, host, pid and source line.
    pub waiter: Contender,
    /// The path and the entry of each lock on the cycle that cannot be released while it waits. It
    /// is empty for a call that blocks others only by its queue position, as a writer does readers.
    pub held: Vec<(String, Contender)>,
}
