//! The two error types.

use std::{fmt, io};

/// Why a call failed. The text of a variant names the path or servers, the cause and any fix.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The lock is no longer certain to be held, and this guard will never hold it again.
    Lost,
    /// [`Client::shutdown`](crate::Client::shutdown) or [`close`](crate::Client::close) was called.
    Shutdown,
    /// The request was cancelled with its [`Canceller`](crate::Canceller).
    Cancelled,
    /// The call would wait for a guard that the calling thread itself holds.
    Deadlock,
    /// ZooKeeper did not answer in time. Trying again may help.
    Unavailable(String),
    /// A path, connection string or setting is not valid.
    InvalidInput(String),
    /// The server refused this client's identity, or an ACL forbids the path.
    PermissionDenied(String),
    /// No TLS connection could be set up, for a reason that a retry will not resolve.
    Tls(String),
    /// The client has as many nodes as one session can carry, a directory that this library may not
    /// remove has run out of sequence numbers, a value is too large to store, or a value or a queue's
    /// listing is too large for the network.
    LimitExceeded(String),
    /// A semaphore on this path is in use with another number of permits.
    PermitMismatch {
        /// The path of the semaphore.
        path: String,
        /// The count that this caller gave.
        ours: u32,
        /// The count of those ahead in the queue.
        theirs: u32,
    },
    /// The server refused a request for another reason, such as a quota.
    Server(String),
    /// A stored value does not parse or has a newer format, or a value cannot be written as JSON.
    /// What is stored stays as it is.
    BadValue(String),
    /// A store may or may not have been applied, and the lock may be lost. Drop the guard, lock
    /// again and read the value. Any later write, as by `store`, prevents a delayed one.
    OutcomeUnknown(String),
}

/// Why a `try_` call did not take the lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TryLockError {
    /// A contender ahead in the queue blocks the call. An outage is [`Error::Unavailable`] instead,
    /// except for [`Request::wait_for`](crate::Request::wait_for).
    WouldBlock,
    /// The attempt failed.
    Error(Error),
}

impl Error {
    pub(crate) fn from_spawn_failure(error: io::Error) -> Self {
        Self::Unavailable(format!("cannot start a thread: {error}"))
    }

    /// The text of a variant that has one.
    pub(crate) fn text_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Unavailable(reason)
            | Self::InvalidInput(reason)
            | Self::PermissionDenied(reason)
            | Self::Tls(reason)
            | Self::LimitExceeded(reason)
            | Self::BadValue(reason)
            | Self::OutcomeUnknown(reason)
            | Self::Server(reason) => Some(reason),
            Self::Lost
            | Self::Shutdown
            | Self::Cancelled
            | Self::Deadlock
            | Self::PermitMismatch { .. } => None,
        }
    }
}

impl TryLockError {
    /// Converts the error of a call without a deadline, for which `WouldBlock` can only mean that
    /// the thread's own guard blocks it.
    pub(crate) fn without_deadline(self) -> Error {
        match self {
            Self::Error(error) => error,
            Self::WouldBlock => Error::Deadlock,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lost => f.write_str("the lock is lost: stop the work and drop the guard"),
            Self::Shutdown => f.write_str("the client was shut down"),
            Self::Cancelled => f.write_str("the request was cancelled"),
            Self::Deadlock => {
                f.write_str("this thread would wait for a guard that it holds: drop that one first")
            }
            Self::Unavailable(reason) => write!(f, "ZooKeeper is unavailable: {reason}"),
            Self::InvalidInput(reason) => write!(f, "invalid input: {reason}"),
            Self::PermissionDenied(reason) => write!(f, "permission denied: {reason}"),
            Self::Tls(reason) => write!(f, "TLS failed: {reason}"),
            Self::LimitExceeded(reason) => write!(f, "limit exceeded: {reason}"),
            Self::PermitMismatch { path, ours, theirs } => write!(
                f,
                "{path} is in use with {theirs} permits, not {ours}: give every client the same count"
            ),
            Self::Server(reason) => write!(f, "the server refused a request: {reason}"),
            Self::BadValue(reason) => write!(f, "bad value: {reason}"),
            Self::OutcomeUnknown(reason) => write!(f, "outcome unknown: {reason}"),
        }
    }
}

impl std::error::Error for Error {}

impl fmt::Display for TryLockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WouldBlock => f.write_str("the lock is busy"),
            Self::Error(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for TryLockError {}

impl From<Error> for TryLockError {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// `io::Error::downcast` returns the original error.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Deadlock => io::ErrorKind::Deadlock,
            Error::Unavailable(_) => io::ErrorKind::TimedOut,
            Error::InvalidInput(_) | Error::PermitMismatch { .. } => io::ErrorKind::InvalidInput,
            Error::PermissionDenied(_) => io::ErrorKind::PermissionDenied,
            Error::LimitExceeded(_) => io::ErrorKind::QuotaExceeded,
            Error::BadValue(_) => io::ErrorKind::InvalidData,
            // None of these is `Interrupted`, which I/O loops retry.
            Error::Lost
            | Error::Shutdown
            | Error::Cancelled
            | Error::Tls(_)
            | Error::Server(_)
            | Error::OutcomeUnknown(_) => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl From<TryLockError> for io::Error {
    fn from(error: TryLockError) -> Self {
        match error {
            TryLockError::WouldBlock => Self::new(io::ErrorKind::WouldBlock, error),
            TryLockError::Error(error) => error.into(),
        }
    }
}
