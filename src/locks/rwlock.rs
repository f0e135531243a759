//! The read-write lock.

use std::sync::Arc;

use async_lock::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use ouroboros::self_referencing;

use super::call::{Call, TryLockResult};
use super::held_locks::{self, HeldLockEntry};
use super::macros::{
    forward, forward_trait, guard_methods, locking_methods, owned_method, try_methods,
};
use super::owned::OwnedRawGuard;
use super::raw::{RawGuard, RawLock};
use crate::layout::name::Kind;
use crate::{Client, Error, Request};

/// A read-write lock across machines: many readers, or one writer.
///
/// Grants are in FIFO order, so no contender starves: a reader waits only for earlier writers, and
/// consecutive readers are granted together. An upgrade gets [`Error::Deadlock`], as does a
/// thread's second read if a writer has queued since its first. The notes of
/// [`ZkMutex`](crate::ZkMutex) on lost locks and on `T` apply here too.
///
/// ```
/// use zk_mutex::{ZkRwLock, ZkRwLockWriteGuard};
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let client = ensemble.client();
///
/// let schema = ZkRwLock::new(&client, "/locks/schema", 1)?;
/// let mut version = schema.write()?;
/// *version += 1;
/// let version = ZkRwLockWriteGuard::downgrade(version);
/// assert_eq!(*version, *schema.read()?);
/// # Ok::<(), zk_mutex::Error>(())
/// ```
pub struct ZkRwLock<T: ?Sized> {
    raw: RawLock,
    /// This lock is never contended, since the queue grants only compatible local guards together.
    value: RwLock<T>,
}

/// Shares a [`ZkRwLock`] with other readers. It is dropped like a [`ZkMutexGuard`](crate::ZkMutexGuard).
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct ZkRwLockReadGuard<'a, T: ?Sized> {
    value: RwLockReadGuard<'a, T>,
    raw: RawGuard,
    _held_entry: HeldLockEntry<'a>,
}

/// Holds a [`ZkRwLock`] alone. It is dropped like a [`ZkMutexGuard`](crate::ZkMutexGuard).
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct ZkRwLockWriteGuard<'a, T: ?Sized> {
    value: RwLockWriteGuard<'a, T>,
    raw: RawGuard,
    held_entry: HeldLockEntry<'a>,
}

/// Shares a [`ZkRwLock`] through its `Arc`, like an [`OwnedZkMutexGuard`](crate::OwnedZkMutexGuard).
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct OwnedZkRwLockReadGuard<T: ?Sized + 'static> {
    value: SharedValue<T>,
    raw: OwnedRawGuard,
}

/// Holds a [`ZkRwLock`] alone through its `Arc`, like an [`OwnedZkMutexGuard`](crate::OwnedZkMutexGuard).
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct OwnedZkRwLockWriteGuard<T: ?Sized + 'static> {
    value: ExclusiveValue<T>,
    raw: OwnedRawGuard,
}

#[self_referencing]
struct SharedValue<T: ?Sized + 'static> {
    lock: Arc<ZkRwLock<T>>,
    #[borrows(lock)]
    #[covariant]
    guard: RwLockReadGuard<'this, T>,
}

#[self_referencing]
struct ExclusiveValue<T: ?Sized + 'static> {
    lock: Arc<ZkRwLock<T>>,
    #[borrows(lock)]
    #[covariant]
    guard: RwLockWriteGuard<'this, T>,
}

impl<T> ZkRwLock<T> {
    /// A read-write lock at `path`, around a local `value`. Does no I/O.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path.
    pub fn new(client: &Client, path: impl AsRef<str>, value: T) -> Result<Self, Error> {
        Ok(Self {
            raw: RawLock::new(client, path.as_ref(), Kind::Write)?,
            value: RwLock::new(value),
        })
    }

    /// A read-write lock for one `key` of the many at `path`. Does no I/O. See
    /// [`ZkMutex::with_key`](crate::ZkMutex::with_key).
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
            RawLock::with_optional_key(client, path.as_ref(), Some(key.as_ref()), Kind::Write)?;
        Ok(Self { raw, value: RwLock::new(value) })
    }
}

impl<T: ?Sized> ZkRwLock<T> {
    locking_methods!("a read lock", ZkRwLockReadGuard<'_, T>, self.acquire_read_guard => read, try_read, try_read_for, try_read_until);
    locking_methods!("the write lock", ZkRwLockWriteGuard<'_, T>, self.acquire_write_guard => write, try_write, try_write_for, try_write_until);
    forward!(path => self.raw);
    forward!(key => self.raw);
    forward!(contenders => self.raw);
    forward!(get_mut, into_inner => self.value);

    fn acquire_read_guard(&self, call: Call) -> TryLockResult<ZkRwLockReadGuard<'_, T>> {
        let (raw, _held_entry) = held_locks::acquire(&self.raw, Kind::Read, call)?;
        Ok(ZkRwLockReadGuard { value: self.value.read_blocking(), raw, _held_entry })
    }

    fn acquire_write_guard(&self, call: Call) -> TryLockResult<ZkRwLockWriteGuard<'_, T>> {
        let (raw, held_entry) = held_locks::acquire(&self.raw, Kind::Write, call)?;
        Ok(ZkRwLockWriteGuard { value: self.value.write_blocking(), raw, held_entry })
    }
}

impl<T: ?Sized + Send + Sync + 'static> ZkRwLock<T> {
    /// Joins the queue as a reader, and does not block.
    #[track_caller]
    pub fn request_read(self: &Arc<Self>) -> Request<OwnedZkRwLockReadGuard<T>> {
        let lock = self.clone();
        Request::new(&self.raw, Kind::Read, |raw| OwnedZkRwLockReadGuard::new(lock, raw))
    }

    /// Joins the queue as a writer, and does not block.
    #[track_caller]
    pub fn request_write(self: &Arc<Self>) -> Request<OwnedZkRwLockWriteGuard<T>> {
        let lock = self.clone();
        Request::new(&self.raw, Kind::Write, |raw| OwnedZkRwLockWriteGuard::new(lock, raw))
    }

    owned_method!("a read lock", OwnedZkRwLockReadGuard<T>, self.request_read => read_owned);
    owned_method!("the write lock", OwnedZkRwLockWriteGuard<T>, self.request_write => write_owned);
    try_methods!("an owned read guard", OwnedZkRwLockReadGuard<T>, (&Arc<Self>).acquire_owned_read_guard => try_read_owned, try_read_owned_for, try_read_owned_until);
    try_methods!("an owned write guard", OwnedZkRwLockWriteGuard<T>, (&Arc<Self>).acquire_owned_write_guard => try_write_owned, try_write_owned_for, try_write_owned_until);

    fn acquire_owned_read_guard(
        self: &Arc<Self>,
        call: Call,
    ) -> TryLockResult<OwnedZkRwLockReadGuard<T>> {
        let raw = OwnedRawGuard::acquire(&self.raw, Kind::Read, call)?;
        Ok(OwnedZkRwLockReadGuard::new(self.clone(), raw))
    }

    fn acquire_owned_write_guard(
        self: &Arc<Self>,
        call: Call,
    ) -> TryLockResult<OwnedZkRwLockWriteGuard<T>> {
        let raw = OwnedRawGuard::acquire(&self.raw, Kind::Write, call)?;
        Ok(OwnedZkRwLockWriteGuard::new(self.clone(), raw))
    }
}

impl<T: ?Sized> OwnedZkRwLockReadGuard<T> {
    fn new(lock: Arc<ZkRwLock<T>>, raw: OwnedRawGuard) -> Self {
        Self { value: SharedValue::new(lock, |lock| lock.value.read_blocking()), raw }
    }
}

impl<T: ?Sized> OwnedZkRwLockWriteGuard<T> {
    fn new(lock: Arc<ZkRwLock<T>>, raw: OwnedRawGuard) -> Self {
        Self { value: ExclusiveValue::new(lock, |lock| lock.value.write_blocking()), raw }
    }

    /// Becomes a reader at the same queue position, as [`ZkRwLockWriteGuard::downgrade`] does.
    pub fn downgrade(guard: Self) -> OwnedZkRwLockReadGuard<T> {
        // The acquisition stays exclusive while the local write guard is exchanged for a read
        // guard.
        let reader = OwnedZkRwLockReadGuard::new(guard.value.into_heads().lock, guard.raw);
        reader.raw.downgrade();
        reader
    }
}

impl<'a, T: ?Sized> ZkRwLockWriteGuard<'a, T> {
    /// Becomes a reader with the same queue position and token, so that no writer can intervene.
    ///
    /// Does not block. Other clients' readers are granted a few round trips later.
    pub fn downgrade(guard: Self) -> ZkRwLockReadGuard<'a, T> {
        let Self { value, raw, held_entry } = guard;
        let value = RwLockWriteGuard::downgrade(value);
        held_entry.downgrade();
        raw.downgrade();
        ZkRwLockReadGuard { value, raw, _held_entry: held_entry }
    }
}

forward_trait!(Debug for ZkRwLock<T> => self.raw);
guard_methods!(ZkRwLockReadGuard<'_, T> where T, self.raw);
forward_trait!(Debug for ZkRwLockReadGuard<'_, T> => self.raw);
guard_methods!(ZkRwLockWriteGuard<'_, T> where T, self.raw);
forward_trait!(Debug for ZkRwLockWriteGuard<'_, T> => self.raw);
forward_trait!(Display for ZkRwLockReadGuard<'_, T>);
forward_trait!(Deref for ZkRwLockReadGuard<'_, T> => self.value);
forward_trait!(Display for ZkRwLockWriteGuard<'_, T>);
forward_trait!(Deref for ZkRwLockWriteGuard<'_, T> => self.value);
forward_trait!(DerefMut for ZkRwLockWriteGuard<'_, T> => self.value);

guard_methods!(OwnedZkRwLockReadGuard<T> where T, self.raw);
forward_trait!(Debug for OwnedZkRwLockReadGuard<T> => self.raw);
forward_trait!(Display for OwnedZkRwLockReadGuard<T>);
forward_trait!(Deref for OwnedZkRwLockReadGuard<T> => self.value.borrow_guard());
guard_methods!(OwnedZkRwLockWriteGuard<T> where T, self.raw);
forward_trait!(Debug for OwnedZkRwLockWriteGuard<T> => self.raw);
forward_trait!(Display for OwnedZkRwLockWriteGuard<T>);
forward_trait!(Deref for OwnedZkRwLockWriteGuard<T> => self.value.borrow_guard());
forward_trait!(DerefMut for OwnedZkRwLockWriteGuard<T> => self.value.with_guard_mut());
