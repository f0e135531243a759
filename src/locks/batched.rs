//! The mutex for hot paths, which serves many local holders with one lock node.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::call::{Call, TryLockResult};
use super::held_locks::HeldLockEntry;
use super::lease::LeaseSlot;
use super::macros::{forward, forward_trait, guard_methods, locking_methods};
use super::raw::{RawGuard, RawLock};
use crate::client::{Deadlines, GRACE_PERIOD, ensure_not_forked};
use crate::clock::{self, Time};
use crate::engine::AcquisitionId;
use crate::layout::name::Kind;
use crate::{Client, Error, Mode, TryLockError};

const MAX_SLICE: Duration = Duration::from_secs(60);
/// How long running threads may acquire the value ahead of the first waiter.
const MAX_BARGING_TIME: Duration = Duration::from_micros(200);
/// How often the first waiter checks for a shutdown.
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A mutex that keeps its lock node for a `slice` of time, and passes the lock among local threads
/// with no I/O meanwhile. It and [`ZkMutex`](crate::ZkMutex) exclude each other on one path.
///
/// # Trade-offs
/// - Order is strict between clients only. Local threads may overtake each other, though none starves.
/// - Other clients wait up to a slice and one critical section for each client ahead of them: the
///   lock node is kept to the end of the slice, even if no local thread needs the lock.
/// - All guards of one batch have the same fencing token, and count as one in [`Stats`](crate::Stats).
///
/// Only threads that share one `BatchedMutex` value share a batch. Dropping it ends the batch.
///
/// ```
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let client = ensemble.client();
/// let slice = std::time::Duration::from_millis(5);
/// let hits = zk_mutex::BatchedMutex::new(&client, "/locks/hits", 0, slice)?;
/// for _ in 0..1000 {
///     *hits.lock()? += 1;
/// }
/// assert_eq!(hits.into_inner(), 1000);
/// # Ok::<(), zk_mutex::Error>(())
/// ```
pub struct BatchedMutex<T: ?Sized> {
    // This field is dropped before `raw`, since its drop needs the client.
    batch: Mutex<Batch>,
    raw: RawLock,
    slice: Duration,
    /// Waiters acquire this mutex in FIFO order, and only its owner competes for `value`.
    waiter_queue: Mutex<()>,
    /// Whether the first waiter has waited for `MAX_BARGING_TIME`, so that no thread may overtake
    /// it.
    is_waiter_starving: AtomicBool,
    value: Mutex<T>,
}

/// Holds a [`BatchedMutex`]. Dropping it unblocks the next local thread, and deletes the lock node
/// if the slice has ended.
#[must_use = "the lock is released as soon as the guard is dropped"]
pub struct BatchedMutexGuard<'a, T: ?Sized> {
    // This field is dropped first, so that the lease has ended when the next thread acquires
    // `value`.
    lease: LeaseSlot,
    value: MutexGuard<'a, T>,
    raw: SharedRawGuard,
    _held_entry: HeldLockEntry<'a>,
}

/// A reference to a batch's raw guard. Dropping the last reference releases the lock.
struct SharedRawGuard(Arc<RawGuard>);

/// The current batch. Its raw guard is shared by a timer callback, until `end`, and by the current
/// [`BatchedMutexGuard`]. The last of them to be dropped releases the lock.
#[derive(Default)]
struct Batch {
    guard: Weak<RawGuard>,
    end: Time,
    acquisition_id: Option<AcquisitionId>,
}

impl<T> BatchedMutex<T> {
    /// A mutex at `path`, around a local `value`, that keeps each grant for `slice`. Does no I/O.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path, or a slice of more than 60 s.
    pub fn new(
        client: &Client,
        path: impl AsRef<str>,
        value: T,
        slice: Duration,
    ) -> Result<Self, Error> {
        let raw = RawLock::new(client, path.as_ref(), Kind::Lock)?;
        if slice > MAX_SLICE {
            let reason =
                format!("the slice of {} is {slice:?}: give at most {MAX_SLICE:?}", raw.path());
            return Err(Error::InvalidInput(reason));
        }
        let (batch, waiter_queue, is_waiter_starving) = Default::default();
        Ok(Self { batch, raw, slice, waiter_queue, is_waiter_starving, value: Mutex::new(value) })
    }
}

impl<T: ?Sized> BatchedMutex<T> {
    locking_methods!("the lock", BatchedMutexGuard<'_, T>, self.acquire_guard => lock, try_lock, try_lock_for, try_lock_until);
    forward!(path => self.raw);
    forward!(contenders => self.raw);
    forward!(get_mut, into_inner => self.value);

    fn acquire_guard(&self, mut call: Call) -> TryLockResult<BatchedMutexGuard<'_, T>> {
        let held_entry = HeldLockEntry::new(&self.raw.id, Mode::Exclusive)?;
        let barging_attempt =
            (!self.is_waiter_starving.load(Ordering::Relaxed)).then(|| self.value.try_lock());
        let value = match barging_attempt.flatten() {
            Some(value) => value,
            None => {
                call.was_contended = true;
                self.wait_for_value(call.deadlines)?
            }
        };
        if self.raw.client.driver().is_shut_down() {
            return Err(Error::Shutdown.into());
        }

        let (mut batch, now) = (self.batch.lock(), clock::now());
        let raw = match batch.guard.upgrade() {
            Some(raw) if now < batch.end && !raw.remaining_at(now).is_zero() => raw,
            previous => {
                // The fast path above omits this system call, which would dominate its cost.
                ensure_not_forked()?;
                // No other guard uses the previous batch, since this thread has `value`. If this is
                // the last reference, its drop must not add a wait to this call's time limit.
                previous.inspect(|raw| raw.release(Duration::ZERO));
                self.begin_batch(&mut batch, call)?
            }
        };
        Ok(BatchedMutexGuard {
            lease: LeaseSlot::default(),
            value,
            raw: SharedRawGuard(raw),
            _held_entry: held_entry,
        })
    }

    #[cold]
    fn begin_batch(&self, batch: &mut Batch, call: Call) -> TryLockResult<Arc<RawGuard>> {
        let driver = self.raw.client.driver();
        // The timer thread may be about to release the previous acquisition, but that release must
        // precede the new acquisition.
        let previous =
            batch.acquisition_id.take().inspect(|&acquisition_id| driver.release(acquisition_id));
        let acquired = self.raw.acquire(Kind::Lock, false, call);
        if let (Err(_), Some(previous)) = (&acquired, previous) {
            driver.await_deletes(previous, call.deadlines.get_cleanup_deadline(Instant::now()));
        }
        let raw = Arc::new(acquired?);
        (batch.guard, batch.acquisition_id) = (Arc::downgrade(&raw), Some(raw.acquisition_id()));
        batch.end = clock::now() + self.slice;
        let timer_guard = SharedRawGuard(raw.clone());
        driver.set_timer_callback(batch.end, raw.acquisition_id(), move || {
            timer_guard.release_in_background()
        });
        Ok(raw)
    }

    #[cold]
    fn wait_for_value(&self, deadlines: Deadlines) -> TryLockResult<MutexGuard<'_, T>> {
        ensure_not_forked()?;
        let queue_guard = match deadlines.queue {
            Some(deadline) => {
                self.waiter_queue.try_lock_until(deadline).ok_or(TryLockError::WouldBlock)?
            }
            None => self.waiter_queue.lock(),
        };
        let mut timeout = MAX_BARGING_TIME;
        let outcome = loop {
            let until = Instant::now() + timeout;
            if self.raw.client.driver().is_shut_down() {
                break Err(Error::Shutdown.into());
            } else if let Some(value) =
                self.value.try_lock_until(deadlines.queue.map_or(until, |d| d.min(until)))
            {
                break Ok(value);
            } else if deadlines.has_queue_timed_out() {
                break Err(TryLockError::WouldBlock);
            }
            self.is_waiter_starving.store(true, Ordering::Relaxed);
            timeout = SHUTDOWN_POLL_INTERVAL;
        };
        self.is_waiter_starving.store(false, Ordering::Relaxed);
        MutexGuard::unlock_fair(queue_guard);
        outcome
    }
}

impl SharedRawGuard {
    /// Releases this reference without checking the lease, which the next thread may have ended.
    fn unlock(self) -> Result<(), Error> {
        Arc::into_inner(self.0).map_or(Ok(()), |last| last.release_own_node())
    }

    fn release_in_background(self) {
        if let Some(last) = Arc::into_inner(self.0) {
            last.release_in_background();
        }
    }
}

impl Deref for SharedRawGuard {
    type Target = RawGuard;

    fn deref(&self) -> &RawGuard {
        &self.0
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.guard.upgrade().inspect(|raw| raw.release(GRACE_PERIOD));
    }
}

forward_trait!(Debug for BatchedMutex<T> => self.raw);
guard_methods!(BatchedMutexGuard<'_, T> where T, self.raw, lease: |guard| guard.raw.get_lease_from(&guard.lease));
forward_trait!(Debug for BatchedMutexGuard<'_, T> => self.raw);
forward_trait!(Display for BatchedMutexGuard<'_, T>);
forward_trait!(Deref for BatchedMutexGuard<'_, T> => self.value);
forward_trait!(DerefMut for BatchedMutexGuard<'_, T> => self.value);

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;
    use crate::testing::FakeEnsemble;

    /// How long `try_lock` takes in an outage, if the slice of a lost batch ends during the call.
    fn measure_try_lock() -> Duration {
        let ensemble = FakeEnsemble::with_session_timeout(Duration::from_secs(1));
        let client = ensemble.client();
        let mutex = BatchedMutex::new(&client, "/a", (), Duration::from_millis(1200)).unwrap();
        let guard = mutex.lock().unwrap();
        ensemble.cut_off(&client);
        assert_eq!(guard.hold_for(MAX_SLICE), Err(Error::Lost));
        drop(guard);
        let start = Instant::now();
        assert!(mutex.try_lock().is_err());
        start.elapsed()
    }

    #[test]
    fn lost_batch_does_not_extend_try_lock() {
        // Two waits take at least 1.9 s. A busy machine can prolong a single wait, so one fast
        // result in three tries is enough.
        assert!((0..3).any(|_| measure_try_lock() < Duration::from_millis(1800)));
    }
}
