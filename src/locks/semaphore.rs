//! The counting semaphore.

use std::sync::Arc;

use super::call::{Call, TryLockResult};
use super::held_locks::{self, HeldLockEntry};
use super::macros::{
    forward, forward_trait, guard_methods, locking_methods, owned_method, try_methods,
};
use super::owned::OwnedRawGuard;
use super::raw::{RawGuard, RawLock};
use crate::layout::name::Kind;
use crate::{Client, Error, Request};

const MAX_PERMITS: u32 = 10_000;

/// A semaphore across machines: at most `permits` holders at once, granted in FIFO order.
///
/// All clients must give the same count; one that finds another count in use gets
/// [`Error::PermitMismatch`]. A thread may hold several permits, and gets [`Error::Deadlock`] if it
/// asks for more than there are. A permit can be lost, like a [`ZkMutex`](crate::ZkMutex).
///
/// ```
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let client = ensemble.client();
/// let exports = zk_mutex::ZkSemaphore::new(&client, "/limits/exports", 2)?;
/// let _both = (exports.acquire()?, exports.acquire()?);
/// assert!(exports.try_acquire().is_err());
/// # Ok::<(), zk_mutex::Error>(())
/// ```
pub struct ZkSemaphore {
    raw: RawLock,
    kind: Kind,
}

/// One permit of a [`ZkSemaphore`]. It is dropped like a [`ZkMutexGuard`](crate::ZkMutexGuard).
#[must_use = "the permit is released as soon as it is dropped"]
pub struct ZkSemaphorePermit<'a> {
    raw: RawGuard,
    _held_entry: HeldLockEntry<'a>,
}

/// A permit that borrows nothing, like an [`OwnedZkMutexGuard`](crate::OwnedZkMutexGuard).
#[must_use = "the permit is released as soon as it is dropped"]
pub struct OwnedZkSemaphorePermit {
    raw: OwnedRawGuard,
}

impl ZkSemaphore {
    /// A semaphore at `path` with this many `permits`. Does no I/O.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path, or a count outside 1 to 10,000.
    pub fn new(client: &Client, path: impl AsRef<str>, permits: u32) -> Result<Self, Error> {
        Self::with_optional_key(client, path.as_ref(), None, permits)
    }

    /// A semaphore for one `key` of the many at `path`. Each key has its own `permits`. Does no I/O.
    /// See [`ZkMutex::with_key`](crate::ZkMutex::with_key).
    ///
    /// # Errors
    /// As [`Self::new`], and [`Error::InvalidInput`] for a key above 1,024 bytes.
    pub fn with_key(
        client: &Client,
        path: impl AsRef<str>,
        key: impl AsRef<str>,
        permits: u32,
    ) -> Result<Self, Error> {
        Self::with_optional_key(client, path.as_ref(), Some(key.as_ref()), permits)
    }

    fn with_optional_key(
        client: &Client,
        path: &str,
        key: Option<&str>,
        permits: u32,
    ) -> Result<Self, Error> {
        let kind = Kind::Permit(permits);
        let raw = RawLock::with_optional_key(client, path, key, kind)?;
        if !(1..=MAX_PERMITS).contains(&permits) {
            let reason = format!("{} needs 1 to {MAX_PERMITS} permits, not {permits}", raw.path());
            return Err(Error::InvalidInput(reason));
        }
        Ok(Self { raw, kind })
    }

    /// Joins the queue, and does not block.
    #[track_caller]
    pub fn request(self: &Arc<Self>) -> Request<OwnedZkSemaphorePermit> {
        Request::new(&self.raw, self.kind, |raw| OwnedZkSemaphorePermit { raw })
    }

    owned_method!("a permit", OwnedZkSemaphorePermit, self.request => acquire_owned);
    try_methods!("an owned permit", OwnedZkSemaphorePermit, (&Arc<Self>).acquire_owned_permit => try_acquire_owned, try_acquire_owned_for, try_acquire_owned_until);
    locking_methods!("a permit", ZkSemaphorePermit<'_>, self.acquire_guard => acquire, try_acquire, try_acquire_for, try_acquire_until);
    forward!(path => self.raw);
    forward!(key => self.raw);
    forward!(contenders => self.raw);

    fn acquire_guard(&self, call: Call) -> TryLockResult<ZkSemaphorePermit<'_>> {
        let (raw, _held_entry) = held_locks::acquire(&self.raw, self.kind, call)?;
        Ok(ZkSemaphorePermit { raw, _held_entry })
    }

    fn acquire_owned_permit(&self, call: Call) -> TryLockResult<OwnedZkSemaphorePermit> {
        Ok(OwnedZkSemaphorePermit { raw: OwnedRawGuard::acquire(&self.raw, self.kind, call)? })
    }
}

forward_trait!(Debug for ZkSemaphore => self.raw);
guard_methods!(ZkSemaphorePermit<'_>, self.raw);
forward_trait!(Debug for ZkSemaphorePermit<'_> => self.raw);
guard_methods!(OwnedZkSemaphorePermit, self.raw);
forward_trait!(Debug for OwnedZkSemaphorePermit => self.raw);
