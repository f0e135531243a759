//! One wrapper for the three lock types.

use std::time::Duration;

use zk_mutex::{
    Client, Error, TryLockError, ZkMutex, ZkMutexGuard, ZkRwLock, ZkRwLockReadGuard, ZkSemaphore,
    ZkSemaphorePermit,
};

use crate::args::RunArgs;

pub enum Lock {
    Exclusive(ZkMutex<()>),
    Shared(ZkRwLock<()>),
    Permit(ZkSemaphore),
}

impl Lock {
    pub fn new(client: &Client, args: &RunArgs) -> Result<Self, Error> {
        let path = &args.path;
        match (args.permits, &args.key) {
            (Some(permits), None) => ZkSemaphore::new(client, path, permits).map(Self::Permit),
            (Some(permits), Some(key)) => {
                ZkSemaphore::with_key(client, path, key, permits).map(Self::Permit)
            }
            (None, None) if args.shared => ZkRwLock::new(client, path, ()).map(Self::Shared),
            (None, Some(key)) if args.shared => {
                ZkRwLock::with_key(client, path, key, ()).map(Self::Shared)
            }
            (None, None) => ZkMutex::new(client, path, ()).map(Self::Exclusive),
            (None, Some(key)) => ZkMutex::with_key(client, path, key, ()).map(Self::Exclusive),
        }
    }

    pub fn try_acquire_for(&self, timeout: Duration) -> Result<Box<dyn Guard + '_>, TryLockError> {
        Ok(match self {
            Self::Exclusive(mutex) => Box::new(mutex.try_lock_for(timeout)?),
            Self::Shared(lock) => Box::new(lock.try_read_for(timeout)?),
            Self::Permit(semaphore) => Box::new(semaphore.try_acquire_for(timeout)?),
        })
    }
}

pub trait Guard {
    /// Returns `None` once the lock is lost.
    fn remaining_lease(&self) -> Option<Duration>;
    fn token(&self) -> Result<i64, Error>;
}

macro_rules! impl_guard {
    ($($guard:ty),*) => {$(
        impl Guard for $guard {
            fn remaining_lease(&self) -> Option<Duration> {
                self.ensure_held().ok().map(|()| self.lease_remaining())
            }

            fn token(&self) -> Result<i64, Error> {
                self.fencing_token()
            }
        }
    )*};
}

impl_guard!(ZkMutexGuard<'_, ()>, ZkRwLockReadGuard<'_, ()>, ZkSemaphorePermit<'_>);
