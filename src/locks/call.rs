//! The forms of a locking call: blocking, with a timeout and with a deadline.

use std::panic::Location;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use crate::client::Deadlines;
use crate::{Error, TryLockError};

/// One call of a locking method, which may make several attempts.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub deadlines: Deadlines,
    pub caller: &'static Location<'static>,
    /// Whether a contender has already blocked this call, so that a timeout does not imply an
    /// outage.
    pub was_contended: bool,
    /// The calling thread, if the call creates a `Request`.
    pub requester: Option<ThreadId>,
    /// Whether the holder will read the lock's stored value.
    pub reads_value: bool,
}

/// The result of a lock type's private acquire function, for every form of call.
pub(super) type TryLockResult<G> = Result<G, TryLockError>;

impl Call {
    #[track_caller]
    pub fn new(deadlines: Deadlines) -> Self {
        Self {
            deadlines,
            caller: Location::caller(),
            was_contended: false,
            requester: None,
            reads_value: false,
        }
    }

    /// Whether the calling thread does nothing else until the lock is granted.
    pub fn blocks_without_timeout(&self) -> bool {
        self.requester.is_none() && self.deadlines.queue.is_none()
    }
}

#[track_caller]
pub(super) fn run_blocking<G>(acquire: impl FnOnce(Call) -> TryLockResult<G>) -> Result<G, Error> {
    acquire(Call::new(Deadlines::NEVER)).map_err(TryLockError::without_deadline)
}

#[track_caller]
pub(super) fn run_with_timeout<G>(
    timeout: Duration,
    acquire: impl FnOnce(Call) -> TryLockResult<G>,
) -> TryLockResult<G> {
    run_timed(Deadlines::within(timeout), acquire)
}

#[track_caller]
pub(super) fn run_with_deadline<G>(
    deadline: Instant,
    acquire: impl FnOnce(Call) -> TryLockResult<G>,
) -> TryLockResult<G> {
    run_timed(Deadlines::until(deadline), acquire)
}

#[track_caller]
fn run_timed<G>(
    deadlines: Deadlines,
    acquire: impl FnOnce(Call) -> TryLockResult<G>,
) -> TryLockResult<G> {
    match acquire(Call::new(deadlines)) {
        // A `try_` call reports the thread's own guard like any other blocking contender.
        Err(TryLockError::Error(Error::Deadlock)) => Err(TryLockError::WouldBlock),
        other => other,
    }
}
