//! The top layer: typed wrappers around one raw lock. They hold guards, `T` and deadlines, and
//! contain no protocol logic but the acquisition order of `lock_all`, in `all_round`.

mod all;
pub(crate) mod all_round;
mod batched;
mod call;
mod held_calls;
mod held_locks;
mod lease;
mod macros;
mod mutex;
pub mod naive;
mod owned;
mod raw;
mod request;
mod rwlock;
mod semaphore;
#[cfg(feature = "serde")]
mod stored;
mod unwind;

pub use all::{lock_all, try_lock_all, try_lock_all_for, try_lock_all_until, unlock_all};
pub use batched::{BatchedMutex, BatchedMutexGuard};
pub use lease::Lease;
pub use mutex::{OwnedZkMutexGuard, ZkMutex, ZkMutexGuard};
pub use request::{Canceller, Request};
pub use rwlock::{
    OwnedZkRwLockReadGuard, OwnedZkRwLockWriteGuard, ZkRwLock, ZkRwLockReadGuard,
    ZkRwLockWriteGuard,
};
pub use semaphore::{OwnedZkSemaphorePermit, ZkSemaphore, ZkSemaphorePermit};
#[cfg(feature = "serde")]
pub use stored::{StoredMutex, StoredMutexGuard, ValueWatcher, update_all};
