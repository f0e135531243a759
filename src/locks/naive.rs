//! The single-node lock, kept to show what a queue is for.
//!
//! Every waiting thread watches one node and races to create it when it is deleted, so each release
//! costs work for all waiters: the herd effect. Use [`ZkMutex`](crate::ZkMutex) in production.

use parking_lot::{Mutex, MutexGuard};

use super::call::{Call, TryLockResult};
use super::held_locks::{self, HeldLockEntry};
use super::macros::{forward, forward_trait, guard_methods, locking_methods};
use super::raw::{RawGuard, RawLock};
use crate::layout::name::Kind;
use crate::{Client, Error};

/// A mutex on the one ephemeral node `<path>/naive`.
///
/// It excludes other `NaiveMutex`es and warns a disconnected holder in time, as
/// [`ZkMutex`](crate::ZkMutex) does. Unlike a `ZkMutex`, it has no order, does not exclude any
/// other kind of lock, and is lost when its connection fails; its node then stays until that
/// session ends.
pub struct NaiveMutex<T: ?Sized> {
    raw: RawLock,
    value: Mutex<T>,
}

/// Holds a [`NaiveMutex`], and deletes its node when dropped.
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct NaiveMutexGuard<'a, T: ?Sized> {
    value: MutexGuard<'a, T>,
    raw: RawGuard,
    _held_entry: HeldLockEntry<'a>,
}

impl<T> NaiveMutex<T> {
    /// A naive mutex at `path`, around a local `value`. Does no I/O.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path.
    pub fn new(client: &Client, path: impl AsRef<str>, value: T) -> Result<Self, Error> {
        Ok(Self {
            raw: RawLock::new(client, path.as_ref(), Kind::Naive)?,
            value: Mutex::new(value),
        })
    }
}

impl<T: ?Sized> NaiveMutex<T> {
    locking_methods!("the lock", NaiveMutexGuard<'_, T>, self.acquire_guard => lock, try_lock, try_lock_for, try_lock_until);
    forward!(path => self.raw);
    forward!(get_mut, into_inner => self.value);

    fn acquire_guard(&self, call: Call) -> TryLockResult<NaiveMutexGuard<'_, T>> {
        let (raw, _held_entry) = held_locks::acquire(&self.raw, Kind::Naive, call)?;
        Ok(NaiveMutexGuard { value: self.value.lock(), raw, _held_entry })
    }
}

forward_trait!(Debug for NaiveMutex<T> => self.raw);
guard_methods!(NaiveMutexGuard<'_, T> where T, self.raw);
forward_trait!(Debug for NaiveMutexGuard<'_, T> => self.raw);
forward_trait!(Display for NaiveMutexGuard<'_, T>);
forward_trait!(Deref for NaiveMutexGuard<'_, T> => self.value);
forward_trait!(DerefMut for NaiveMutexGuard<'_, T> => self.value);
