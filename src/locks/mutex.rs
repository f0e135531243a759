//! The mutex.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::{Mutex, MutexGuard};
use ouroboros::self_referencing;

use super::call::{self, Call, TryLockResult};
use super::held_locks::{self, HeldLockEntry};
use super::macros::{forward_trait, guard_methods, try_methods};
use super::owned::OwnedRawGuard;
use super::raw::{RawGuard, RawLock};
use crate::layout::name::Kind;
use crate::{Client, Contender, Error, Lease, Request, TryLockError};

/// A mutex across threads, processes and machines, granted in order of arrival.
///
/// # Differences from [`std::sync::Mutex`]
/// - The lock can be lost, when this process is disconnected from ZooKeeper or stopped for too long.
///   Call [`ensure_held`](ZkMutexGuard::ensure_held) before each step that needs it, and give
///   the [`fencing_token`](ZkMutexGuard::fencing_token) to resources that can check one.
/// - `T` is local: each process has its own, and nothing is copied between them. A local mutex
///   guards it for the guard's whole life, lost or not. To share a value, use `StoredMutex`.
/// - There is no poisoning, and a thread that locks a path twice gets [`Error::Deadlock`].
///
/// ```
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let client = ensemble.client();
/// let ledger = zk_mutex::ZkMutex::new(&client, "/locks/ledger", Vec::new())?;
/// let mut entries = ledger.lock()?;
/// entries.push("opened");
/// entries.ensure_held()?;
/// # Ok::<(), zk_mutex::Error>(())
/// ```
pub struct ZkMutex<T: ?Sized> {
    pub(super) raw: RawLock,
    /// This mutex is never contended, since the queue grants one local guard at a time. Unlike that
    /// of `parking_lot`, its guard is `Send`.
    value: Mutex<T>,
}

/// Holds a [`ZkMutex`], and deletes its node when dropped.
///
/// Drop never panics. It waits for the delete, so the process may exit at once; after a second it
/// leaves the delete to be retried in the background.
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct ZkMutexGuard<'a, T: ?Sized> {
    // This field is dropped first, so that the next local holder finds the value unlocked.
    value: MutexGuard<'a, T>,
    raw: RawGuard,
    _held_entry: HeldLockEntry<'a>,
}

/// Holds a [`ZkMutex`] through its `Arc`, so it can be returned, stored or sent to another thread.
///
/// It is dropped like a [`ZkMutexGuard`], unless it came from `await`: then Drop never blocks.
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct OwnedZkMutexGuard<T: ?Sized + 'static> {
    value: OwnedValue<T>,
    raw: OwnedRawGuard,
}

#[self_referencing]
struct OwnedValue<T: ?Sized + 'static> {
    mutex: Arc<ZkMutex<T>>,
    #[borrows(mutex)]
    #[covariant]
    guard: MutexGuard<'this, T>,
}

impl<T> ZkMutex<T> {
    /// A mutex at `path`, such as `/locks/ledger`, around a local `value`. Does no I/O.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path; see [`path_segment`](crate::path_segment).
    pub fn new(client: &Client, path: impl AsRef<str>, value: T) -> Result<Self, Error> {
        Ok(Self { raw: RawLock::new(client, path.as_ref(), Kind::Lock)?, value: Mutex::new(value) })
    }

    /// A mutex for one `key` of the many at `path`, such as an order's id. Does no I/O.
    ///
    /// Each path of [`Self::new`] keeps a directory on the server, while any number of keys share
    /// 1,024. Different keys never wait for each other. A key is any text, and is compared byte by
    /// byte. The lock excludes no plain one, whether on `path` or on `path/key`.
    ///
    /// ```
    /// # use zk_mutex::ZkMutex;
    /// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
    /// # let client = ensemble.client();
    /// let order = ZkMutex::with_key(&client, "/locks/orders", "EU/2041", ())?;
    /// let _guard = order.lock()?;
    /// # Ok::<(), zk_mutex::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path, or a key above 1,024 bytes.
    pub fn with_key(
        client: &Client,
        path: impl AsRef<str>,
        key: impl AsRef<str>,
        value: T,
    ) -> Result<Self, Error> {
        let raw =
            RawLock::with_optional_key(client, path.as_ref(), Some(key.as_ref()), Kind::Lock)?;
        Ok(Self { raw, value: Mutex::new(value) })
    }

    /// Returns the local value, without locking.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T: ?Sized> ZkMutex<T> {
    /// Blocks until this thread has the lock, through outages and expired sessions.
    ///
    /// # Errors
    /// Only errors that a retry cannot resolve, such as [`Error::Shutdown`],
    /// [`Error::PermissionDenied`], or [`Error::Deadlock`] if this thread already holds the lock.
    #[track_caller]
    pub fn lock(&self) -> Result<ZkMutexGuard<'_, T>, Error> {
        call::run_blocking(|call| self.acquire_guard(call))
    }

    /// Acquires the lock if it is free. Blocks for at most a second.
    ///
    /// # Errors
    /// As [`Self::try_lock_for`].
    #[track_caller]
    pub fn try_lock(&self) -> Result<ZkMutexGuard<'_, T>, TryLockError> {
        self.try_lock_for(Duration::ZERO)
    }

    /// Waits up to `timeout` for the lock. `Duration::MAX` means forever.
    ///
    /// It always makes one full attempt. If that fails, it waits for its node to be deleted, so the
    /// process may exit at once. It returns at most a second after `timeout`, even if the servers
    /// are unresponsive.
    ///
    /// # Errors
    /// [`TryLockError::WouldBlock`] if a contender blocks the call, including this thread's own
    /// guard; [`Error::Unavailable`] in an outage; otherwise as [`Self::lock`].
    #[track_caller]
    pub fn try_lock_for(&self, timeout: Duration) -> Result<ZkMutexGuard<'_, T>, TryLockError> {
        call::run_with_timeout(timeout, |call| self.acquire_guard(call))
    }

    /// Waits until `deadline` for the lock.
    ///
    /// # Errors
    /// As [`Self::try_lock_for`], which also says how long it blocks.
    #[track_caller]
    pub fn try_lock_until(&self, deadline: Instant) -> Result<ZkMutexGuard<'_, T>, TryLockError> {
        call::run_with_deadline(deadline, |call| self.acquire_guard(call))
    }

    /// The lock's path, without the client's chroot.
    pub fn path(&self) -> &str {
        self.raw.path()
    }

    /// The key that was given to [`Self::with_key`], or `None` for a mutex from [`Self::new`].
    pub fn key(&self) -> Option<&str> {
        self.raw.key()
    }

    /// The holders and waiters of all clients, holders first.
    ///
    /// # Errors
    /// As [`Client::contenders`], which also says how long it blocks.
    pub fn contenders(&self) -> Result<Vec<Contender>, Error> {
        self.raw.read_contenders()
    }

    /// The local value, without locking: `&mut self` shows that no guard exists here.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    fn acquire_guard(&self, call: Call) -> TryLockResult<ZkMutexGuard<'_, T>> {
        let (raw, held_entry) = held_locks::acquire(&self.raw, Kind::Lock, call)?;
        Ok(self.create_guard(raw, held_entry))
    }

    pub(super) fn create_guard<'a>(
        &'a self,
        raw: RawGuard,
        held_entry: HeldLockEntry<'a>,
    ) -> ZkMutexGuard<'a, T> {
        ZkMutexGuard { value: self.value.lock_blocking(), raw, _held_entry: held_entry }
    }
}

impl<T: ?Sized + Send + 'static> ZkMutex<T> {
    /// Joins the queue, and does not block. The [`Request`] reports any error.
    #[track_caller]
    pub fn request(self: &Arc<Self>) -> Request<OwnedZkMutexGuard<T>> {
        let mutex = self.clone();
        Request::new(&self.raw, Kind::Lock, |raw| OwnedZkMutexGuard::new(mutex, raw))
    }

    /// Blocks until it has the lock, for a guard that borrows nothing.
    ///
    /// # Errors
    /// As [`Request::wait`]. A thread that already holds the lock waits forever.
    #[track_caller]
    pub fn lock_owned(self: &Arc<Self>) -> Result<OwnedZkMutexGuard<T>, Error> {
        self.request().wait()
    }

    try_methods!("an owned guard", OwnedZkMutexGuard<T>, (&Arc<Self>).acquire_owned_guard => try_lock_owned, try_lock_owned_for, try_lock_owned_until);

    fn acquire_owned_guard(self: &Arc<Self>, call: Call) -> TryLockResult<OwnedZkMutexGuard<T>> {
        let raw = OwnedRawGuard::acquire(&self.raw, Kind::Lock, call)?;
        Ok(OwnedZkMutexGuard::new(self.clone(), raw))
    }
}

impl<T: ?Sized> OwnedZkMutexGuard<T> {
    fn new(mutex: Arc<ZkMutex<T>>, raw: OwnedRawGuard) -> Self {
        Self { value: OwnedValue::new(mutex, |mutex| mutex.value.lock_blocking()), raw }
    }
}

impl<T: ?Sized> ZkMutexGuard<'_, T> {
    /// Checks that the lock is still held. Does no I/O, and is accurate even directly after a
    /// process pause.
    ///
    /// # Errors
    /// [`Error::Lost`], permanently. A disconnected holder gets it before another client can
    /// acquire.
    pub fn ensure_held(&self) -> Result<(), Error> {
        self.raw.ensure_held()
    }

    /// How long the lock is certain to last, or zero once it is lost. Does no I/O.
    ///
    /// The client renews it in the background; it is usually between a half and two thirds of the
    /// session timeout.
    pub fn lease_remaining(&self) -> Duration {
        self.raw.lease_remaining()
    }

    /// A handle with which any thread can check this guard. Does no I/O.
    pub fn lease(&self) -> Lease {
        self.raw.lease()
    }

    /// Runs `callback` once if the lock is lost: see [`Lease::on_lost`].
    pub fn on_lost(&self, callback: impl FnOnce() + Send + 'static) {
        self.lease().on_lost(callback);
    }

    /// Sleeps for `duration` with the lock held.
    ///
    /// # Errors
    /// Ends early with [`Error::Lost`] or [`Error::Shutdown`].
    pub fn hold_for(&self, duration: Duration) -> Result<(), Error> {
        self.raw.hold_for(duration)
    }

    /// A number that is larger for each later holder, for a resource to refuse earlier ones.
    ///
    /// The first call may block for one read; after that the token is kept, also once lost.
    ///
    /// # Errors
    /// [`Error::Lost`] if the lock was lost before the token was read, and [`Error::Unavailable`]
    /// after the connect timeout.
    pub fn fencing_token(&self) -> Result<i64, Error> {
        self.raw.fencing_token()
    }

    /// Drops the guard, and returns whether the lock was held until then.
    ///
    /// # Errors
    /// [`Error::Lost`] if it was not.
    pub fn unlock(guard: Self) -> Result<(), Error> {
        drop(guard.value);
        guard.raw.unlock()
    }

    /// Drops the guard, and does not wait for the delete.
    ///
    /// It saves this thread a round trip. Until the delete arrives, another client's `try_lock` may
    /// still fail, and a process that exits without dropping its client may leave the node behind.
    pub fn release_in_background(guard: Self) {
        drop(guard.value);
        guard.raw.release_in_background();
    }

    /// Unlocks the local value, and returns the guard of the lock node.
    pub(super) fn into_raw(guard: Self) -> RawGuard {
        guard.raw
    }
}

impl<T: ?Sized> Deref for ZkMutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: ?Sized> DerefMut for ZkMutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: ?Sized> fmt::Debug for ZkMutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.format_debug("ZkMutex", f)
    }
}

impl<T: ?Sized> fmt::Debug for ZkMutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.format_debug("ZkMutexGuard", f)
    }
}

forward_trait!(Display for ZkMutexGuard<'_, T>);

guard_methods!(OwnedZkMutexGuard<T> where T, self.raw);
forward_trait!(Debug for OwnedZkMutexGuard<T> => self.raw);
forward_trait!(Display for OwnedZkMutexGuard<T>);
forward_trait!(Deref for OwnedZkMutexGuard<T> => self.value.borrow_guard());
forward_trait!(DerefMut for OwnedZkMutexGuard<T> => self.value.with_guard_mut());
