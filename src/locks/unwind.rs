//! Lets locks and guards cross `catch_unwind`.
//!
//! A panic releases the lock, and leaves the library's own state consistent. There is no poisoning,
//! so unlike in `std`, a type with a local `T` is unwind safe only if `T` is.

use std::panic::{RefUnwindSafe, UnwindSafe};

use super::naive::{NaiveMutex, NaiveMutexGuard};
use super::{
    BatchedMutex, BatchedMutexGuard, Canceller, Lease, OwnedZkMutexGuard, OwnedZkRwLockReadGuard,
    OwnedZkRwLockWriteGuard, OwnedZkSemaphorePermit, ZkMutex, ZkMutexGuard, ZkRwLock,
    ZkRwLockReadGuard, ZkRwLockWriteGuard, ZkSemaphorePermit,
};

macro_rules! impl_unwind_safe {
    (if T is $bound:ident: $($wrapper:ty),* $(,)?) => {$(
        impl<T: ?Sized + $bound> UnwindSafe for $wrapper {}
        impl<T: ?Sized + RefUnwindSafe> RefUnwindSafe for $wrapper {}
    )*};
    ($($wrapper:ty),*) => {$(
        impl UnwindSafe for $wrapper {}
        impl RefUnwindSafe for $wrapper {}
    )*};
}

// `ZkSemaphore` and `StoredMutex` have no local value, and get both traits from `Client`.
impl_unwind_safe!(Canceller, Lease, ZkSemaphorePermit<'_>, OwnedZkSemaphorePermit);
impl_unwind_safe!(if T is UnwindSafe: ZkMutex<T>, ZkRwLock<T>, BatchedMutex<T>, NaiveMutex<T>);
// A guard is like a reference to its lock.
impl_unwind_safe!(if T is RefUnwindSafe:
    ZkMutexGuard<'_, T>,
    OwnedZkMutexGuard<T>,
    ZkRwLockReadGuard<'_, T>,
    OwnedZkRwLockReadGuard<T>,
    ZkRwLockWriteGuard<'_, T>,
    OwnedZkRwLockWriteGuard<T>,
    BatchedMutexGuard<'_, T>,
    NaiveMutexGuard<'_, T>,
);
#[cfg(feature = "serde")]
impl_unwind_safe!(if T is RefUnwindSafe: super::StoredMutexGuard<'_, T>);
