//! Holds guards for a random time, and reports their leases.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use zk_mutex::{
    BatchedMutexGuard, Error, Lease, OwnedZkMutexGuard, OwnedZkRwLockReadGuard,
    OwnedZkRwLockWriteGuard, OwnedZkSemaphorePermit, StoredMutexGuard, ZkMutexGuard,
    ZkRwLockReadGuard, ZkRwLockWriteGuard, ZkSemaphorePermit,
};

use crate::history::{Hold, Kind, Lock, PaddedCounter, Report, Time, now};
use crate::operations::WorkerThread;
use crate::support::TEST_TIMEOUT;
use crate::workload::should_prolong_holds;

impl WorkerThread<'_> {
    /// Holds `guards` for a random time, and reports their leases. Returns the end time.
    pub fn hold_guards(&mut self, kind: Kind, guards: &[(Lock, &dyn Guard)], from: Time) -> Time {
        // Some holds skip the token, since reading it may take a round trip that hides a race.
        let with_token = self.rng.u8(..4) > 0;
        let with_callback = self.rng.u8(..4) > 0;
        let mut holds = Vec::new();
        for &(lock, guard) in guards {
            let mut hold = Hold::new(self.thread, self.locks.client_index, lock, kind, from);
            hold.token = with_token.then(|| guard.token().ok()).flatten();
            let notification = with_callback.then(|| register_loss_callback(guard));
            if extend_hold(&mut hold, guard) {
                holds.push((hold, guard, notification));
            }
        }
        // Only the storing thread prolongs a hold of the counter, which it does by storing.
        let may_prolong = guards.iter().all(|&(lock, _)| lock != Lock::Counter);
        let mut poll_interval = Duration::from_micros(self.rng.u64(..2_000));
        loop {
            thread::sleep(poll_interval);
            let valid = holds
                .iter_mut()
                .fold(false, |any, (hold, guard, _)| extend_hold(hold, *guard) | any);
            if !valid || !may_prolong || !should_prolong_holds() {
                break;
            }
            poll_interval = Duration::from_millis(20);
        }
        let end = now();
        for (mut hold, _, notification) in holds {
            hold.until = hold.until.min(end);
            // The guard is still held here, since its release could admit another holder first.
            if let Some(notification) = notification.filter(|_| hold.lost) {
                hold.notified_at =
                    Some(notification.recv_timeout(TEST_TIMEOUT).expect("on_lost runs"));
            }
            Report::Hold(hold).send();
        }
        end
    }
}

/// Returns a channel that receives the time at which the `on_lost` callback of `guard` starts.
fn register_loss_callback(guard: &dyn Guard) -> Receiver<Time> {
    let (sender, notification) = mpsc::channel();
    guard.get_lease().on_lost(move || _ = sender.send(now()));
    notification
}

/// Extends `hold` by the remaining lease of `guard`, and returns whether `guard` is still valid.
fn extend_hold(hold: &mut Hold, guard: &dyn Guard) -> bool {
    // The clock is read first, so a pause here can only understate the lease.
    let requested_at = now();
    match guard.check_lease() {
        Ok(lease) => {
            assert!(!hold.lost, "a lost guard became valid again: {hold:?}");
            hold.checked = requested_at;
            hold.until = hold.until.max(requested_at + lease);
            Report::Hold(*hold).send();
        }
        Err(error) => {
            assert_eq!(error, Error::Lost);
            hold.lost = true;
        }
    }
    !hold.lost
}

pub trait Guard {
    fn check_lease(&self) -> Result<Duration, Error>;
    fn get_lease(&self) -> Lease;
    fn token(&self) -> Result<i64, Error>;
}

macro_rules! guards {
    ($($guard:ty),*) => {$(
        impl Guard for $guard {
            fn check_lease(&self) -> Result<Duration, Error> {
                let lease = self.lease_remaining();
                self.ensure_held().map(|()| lease)
            }

            fn get_lease(&self) -> Lease {
                self.lease()
            }

            fn token(&self) -> Result<i64, Error> {
                self.fencing_token()
            }
        }
    )*};
}

guards! {
    ZkMutexGuard<'_, Lock>, BatchedMutexGuard<'_, ()>, ZkRwLockWriteGuard<'_, ()>,
    ZkRwLockReadGuard<'_, ()>, ZkSemaphorePermit<'_>, StoredMutexGuard<'_, PaddedCounter>,
    OwnedZkMutexGuard<Lock>, OwnedZkRwLockWriteGuard<()>, OwnedZkRwLockReadGuard<()>,
    OwnedZkSemaphorePermit
}
