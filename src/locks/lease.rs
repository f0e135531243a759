//! A handle that checks a guard's lease from any thread.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::client::{Callback, Driver};
use crate::engine::{AcquisitionId, GuardLease};
use crate::{Error, clock};

/// Lets any thread check whether one guard still holds its lock.
///
/// It keeps neither the lock nor the client alive, and reports [`Error::Lost`] once its guard is
/// dropped.
///
/// ```
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let client = ensemble.client();
/// let mutex = zk_mutex::ZkMutex::new(&client, "/locks/job", ())?;
/// let guard = mutex.lock()?;
/// let lease = guard.lease();
/// lease.on_lost(|| eprintln!("stop the job"));
/// assert!(lease.ensure_held().is_ok());
/// drop(guard);
/// assert!(lease.ensure_held().is_err());
/// # Ok::<(), zk_mutex::Error>(())
/// ```
#[derive(Clone)]
pub struct Lease(Arc<LeaseInner>);

struct LeaseInner {
    driver: Arc<Driver>,
    id: AcquisitionId,
    guard_lease: Arc<GuardLease>,
    /// The outcome, which is set when the guard is dropped.
    outcome: OnceLock<GuardOutcome>,
}

#[derive(Clone, Copy)]
enum GuardOutcome {
    Released,
    Lost,
}

/// The guard's reference to its [`Lease`], which is allocated on first use.
#[derive(Default)]
pub(super) struct LeaseSlot(OnceLock<Lease>);

impl Lease {
    /// Checks that the guard exists and still holds the lock. Does no I/O.
    ///
    /// # Errors
    /// [`Error::Lost`], from then on.
    pub fn ensure_held(&self) -> Result<(), Error> {
        if self.remaining().is_zero() { Err(Error::Lost) } else { Ok(()) }
    }

    /// How long the lock is certain to last unless it is released, or zero. Does no I/O.
    pub fn remaining(&self) -> Duration {
        match self.0.outcome.get() {
            Some(_) => Duration::ZERO,
            None => self.0.guard_lease.remaining(clock::now()),
        }
    }

    /// Runs `callback` once when the lock is lost, or immediately if it already is. Does not block.
    ///
    /// If this process is disconnected but running, the callback starts before another client can
    /// acquire the lock. It runs on a dedicated thread, so it may block or panic. If the guard is
    /// released while it still holds the lock, the callback is dropped and never runs.
    pub fn on_lost(&self, callback: impl FnOnce() + Send + 'static) {
        let LeaseInner { driver, id, guard_lease, outcome } = &*self.0;
        let callback = Box::new(callback);
        let unused_callback = driver.with_callbacks(|_, callbacks| {
            match outcome.get() {
                Some(GuardOutcome::Released) => return Some(callback),
                None if !guard_lease.remaining(clock::now()).is_zero() => {
                    callbacks.losses.add(*id, callback);
                }
                None | Some(GuardOutcome::Lost) => callbacks.losses.run(callback),
            }
            None
        });
        drop(unused_callback);
    }

    #[cold]
    fn end(&self) -> Vec<Callback> {
        let LeaseInner { driver, id, outcome, .. } = &*self.0;
        driver.with_callbacks(|_, callbacks| {
            // The lease may have expired before the timer thread has reported it.
            let current = if self.remaining().is_zero() {
                GuardOutcome::Lost
            } else {
                GuardOutcome::Released
            };
            if let GuardOutcome::Lost = outcome.get_or_init(|| current) {
                callbacks.losses.report(*id);
            }
            callbacks.losses.remove(*id)
        })
    }
}

impl LeaseSlot {
    pub fn get(
        &self,
        driver: &Arc<Driver>,
        id: AcquisitionId,
        guard_lease: &Arc<GuardLease>,
    ) -> Lease {
        let lease = self.0.get_or_init(|| {
            let (driver, guard_lease) = (driver.clone(), guard_lease.clone());
            Lease(Arc::new(LeaseInner { driver, id, guard_lease, outcome: OnceLock::new() }))
        });
        lease.clone()
    }

    /// Ends the lease, and returns the callbacks that will never run. Call it before the lock is
    /// released.
    #[inline]
    pub fn end(&self) -> Vec<Callback> {
        self.0.get().map_or_default(Lease::end)
    }
}

impl Drop for LeaseSlot {
    #[inline]
    fn drop(&mut self) {
        self.end();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("remaining", &self.remaining()).finish_non_exhaustive()
    }
}
