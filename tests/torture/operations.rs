//! One operation of one thread: a random lock, acquired by a random call.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use zk_mutex::{
    BatchedMutex, Error, OwnedZkRwLockWriteGuard, TryLockError, ZkMutex, ZkRwLock,
    ZkRwLockWriteGuard, ZkSemaphore, lock_all, try_lock_all_for,
};

use crate::history::{Kind, Lock, Report, Thread, now};
use crate::holding::Guard;
use crate::locks::Locks;
use crate::requests::complete_request;
use crate::workload::is_failed_transfer;

pub struct WorkerThread<'a> {
    pub thread: Thread,
    pub rng: &'a mut Rng,
    pub locks: &'a Locks,
}

impl WorkerThread<'_> {
    pub fn run_operation(&mut self) {
        thread::sleep(Duration::from_millis(self.rng.u64(..20)));
        let timeout = self.rng.choice([0, 5, 50, 500]).map(Duration::from_millis);
        let timeout = timeout.filter(|_| self.rng.u8(..4) == 0);
        // Thread 0 uses only the counter, so that faults often affect a store in flight.
        let result = if self.thread.index == 0 {
            self.access_counter(timeout)
        } else if self.rng.u8(..4) == 0 {
            // Several threads update the counter, so that their calls share holds.
            self.update_counter()
        } else if self.rng.u8(..12) == 0 {
            self.transfer_money().map_err(Into::into)
        } else if self.rng.u8(..3) == 0 {
            self.request_and_hold()
        } else {
            self.lock_and_hold(timeout)
        };
        match result {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => Report::Abandoned.send(),
            Err(TryLockError::Error(Error::Unavailable(_))) if timeout.is_some() => {
                Report::Abandoned.send();
            }
            Err(TryLockError::Error(error)) if is_failed_transfer(&error) => {
                Report::Abandoned.send();
            }
            Err(TryLockError::Error(Error::Shutdown)) if self.locks.is_closed() => {}
            Err(error) => panic!("a call with the timeout {timeout:?} failed: {error}"),
        }
    }

    fn lock_and_hold(&mut self, timeout: Option<Duration>) -> Result<(), TryLockError> {
        let Locks { mutexes, batched, table, pool, .. } = self.locks;
        macro_rules! acquire {
            ($lock:expr, $blocking:path, $timed:path) => {
                match timeout {
                    Some(timeout) => $timed($lock, timeout)?,
                    None => $blocking($lock)?,
                }
            };
        }
        match self.rng.u8(..16) {
            0..4 => {
                let mutex = &mutexes[self.rng.usize(..mutexes.len())];
                let guard = acquire!(mutex, ZkMutex::lock, ZkMutex::try_lock_for);
                self.hold_guards(Kind::Mutex, &[(*guard, &guard)], now());
            }
            4..6 => {
                let guard = acquire!(batched, BatchedMutex::lock, BatchedMutex::try_lock_for);
                self.hold_guards(Kind::Batched, &[(Lock::Left, &guard)], now());
            }
            6 => {
                // The counter is excluded, or stores would wait for a prolonged hold of the other
                // lock.
                let mut candidates: Vec<_> = mutexes.iter().map(|mutex| &**mutex).collect();
                candidates.retain(|mutex| mutex.path() != Lock::Counter.path());
                self.rng.shuffle(&mut candidates);
                let guards = acquire!(candidates.into_iter().take(2), lock_all, try_lock_all_for);
                let guards: Vec<_> = guards.iter().map(|guard| (**guard, guard as _)).collect();
                self.hold_guards(Kind::OneOfAll, &guards, now());
            }
            7..9 => {
                let guard = acquire!(table, ZkRwLock::write, ZkRwLock::try_write_for);
                self.write_and_maybe_read(guard, ZkRwLockWriteGuard::downgrade);
            }
            9..12 => {
                let guard = acquire!(table, ZkRwLock::read, ZkRwLock::try_read_for);
                self.hold_guards(Kind::Read, &[(Lock::Table, &guard)], now());
            }
            _ => {
                let permit = acquire!(pool, ZkSemaphore::acquire, ZkSemaphore::try_acquire_for);
                self.hold_guards(Kind::Permit, &[(Lock::Pool, &permit)], now());
            }
        }
        Ok(())
    }

    fn request_and_hold(&mut self) -> Result<(), TryLockError> {
        let Locks { mutexes, table, pool, .. } = self.locks;
        match self.rng.u8(..5) {
            0..2 => {
                let mutex = &mutexes[self.rng.usize(..mutexes.len())];
                let guard = complete_request(mutex.request(), self.rng)?;
                // An owned guard is used and released on a thread that did not request it.
                thread::scope(|scope| {
                    scope.spawn(move || self.hold_guards(Kind::Mutex, &[(*guard, &guard)], now()));
                });
            }
            2 => {
                let guard = complete_request(table.request_write(), self.rng)?;
                self.write_and_maybe_read(guard, OwnedZkRwLockWriteGuard::downgrade);
            }
            3 => {
                let guard = complete_request(table.request_read(), self.rng)?;
                self.hold_guards(Kind::Read, &[(Lock::Table, &guard)], now());
            }
            _ => {
                let permit = complete_request(pool.request(), self.rng)?;
                self.hold_guards(Kind::Permit, &[(Lock::Pool, &permit)], now());
            }
        }
        Ok(())
    }

    fn write_and_maybe_read<W: Guard, R: Guard>(&mut self, guard: W, downgrade: fn(W) -> R) {
        let end = self.hold_guards(Kind::Write, &[(Lock::Table, &guard)], now());
        if self.rng.bool() {
            // The read hold starts when the write hold ends, so a writer between them overlaps one.
            self.hold_guards(Kind::Downgraded, &[(Lock::Table, &downgrade(guard))], end);
        }
    }
}
