//! The lock and the guard that every lock type wraps. They have no value, and belong to no thread.

#[cfg(feature = "serde")]
mod value;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use log::Level;

use super::call::{Call, TryLockResult};
use super::held_calls;
use super::lease::{Lease, LeaseSlot};
use crate::client::{Driver, GRACE_PERIOD, ensure_not_forked, get_time_left};
use crate::clock::{self, Time};
use crate::engine::{AcquisitionId, AcquisitionParams, Engine, GuardLease, Outcome};
use crate::layout::data::{self, CallInfo};
use crate::layout::key::{Key, describe_lock, get_lock_path};
use crate::layout::name::Kind;
use crate::layout::path::{self, Dir};
use crate::layout::queue_path::QueuePath;
use crate::{Client, Contender, Error, TryLockError, logging};

#[derive(Clone)]
pub(super) struct RawLock {
    pub client: Client,
    pub id: LockId,
    key: Option<Key>,
}

/// Identifies one lock on one client. All `RawLock`s for that lock have equal ids.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct LockId {
    client: u64,
    pub queue: QueuePath,
    /// A naive lock does not exclude the others on its path.
    is_naive: bool,
}

/// A granted acquisition. Dropping it releases the lock, and waits for the delete.
///
/// It has no [`Client`], since the timer thread may drop it. Its wrapper keeps the session open.
pub(super) struct RawGuard {
    driver: Arc<Driver>,
    dir: Dir,
    key: Option<Key>,
    chroot_len: usize,
    connect_timeout: Duration,
    acquisition_id: AcquisitionId,
    guard_lease: Arc<GuardLease>,
    lease_slot: LeaseSlot,
    is_released: AtomicBool,
}

impl RawLock {
    pub fn new(client: &Client, path: &str, kind: Kind) -> Result<Self, Error> {
        Self::with_optional_key(client, path, None, kind)
    }

    pub fn with_optional_key(
        client: &Client,
        path: &str,
        key: Option<&str>,
        kind: Kind,
    ) -> Result<Self, Error> {
        let path = path::resolve_lock(client.chroot(), path)?;
        let key = key.map(Key::new).transpose()?;
        let queue = QueuePath::new(path, key.as_ref());
        let id = LockId { client: client.id(), queue, is_naive: kind == Kind::Naive };
        Ok(Self { client: client.clone(), id, key })
    }

    /// The directory of the lock's nodes, chroot included.
    pub fn dir(&self) -> &Dir {
        &self.id.queue.dir
    }

    pub fn path(&self) -> &str {
        &get_lock_path(self.dir())[self.client.chroot().len()..]
    }

    pub fn key(&self) -> Option<&str> {
        self.key.as_ref().map(Key::text)
    }

    pub fn read_contenders(&self) -> Result<Vec<Contender>, Error> {
        self.client.read_queue(&self.id.queue)
    }

    /// Names the lock in a message, without the chroot.
    pub fn describe(&self) -> impl fmt::Display {
        describe_lock(self.path(), self.key.as_ref())
    }

    /// Joins the queue, and blocks until the lock is granted. An error leaves no node behind.
    pub fn acquire(&self, kind: Kind, is_nested: bool, call: Call) -> TryLockResult<RawGuard> {
        Ok(self.acquire_numbered(kind, is_nested, call)?.0)
    }

    /// As [`Self::acquire`], and also returns the call number in the guard's node.
    pub fn acquire_numbered(
        &self,
        kind: Kind,
        is_nested: bool,
        call: Call,
    ) -> TryLockResult<(RawGuard, u64)> {
        // This repeats only if the lock is lost between the grant and this thread's wake-up.
        loop {
            let (acquisition_id, call_number) = self.enqueue(kind, is_nested, call)?;
            if let Some(guard) = self.await_grant(acquisition_id, call)? {
                return Ok((guard, call_number));
            }
        }
    }

    /// Joins the queue, and does not block. Returns the acquisition and the call number in its
    /// node. The caller must release the acquisition, or create its guard.
    pub fn enqueue(
        &self,
        kind: Kind,
        is_nested: bool,
        call: Call,
    ) -> TryLockResult<(AcquisitionId, u64)> {
        ensure_not_forked()?;
        // A thread's second read fails where it would have to wait.
        let can_wait_forever = call.blocks_without_timeout() && !(is_nested && kind == Kind::Read);
        let call_info = CallInfo::new(can_wait_forever.then(held_calls::list_numbers));
        let data = match kind {
            // Anybody may read this node, so it does not describe its owner.
            Kind::Naive => data::MARK.to_owned(),
            _ => data::describe(call.caller, &call_info, self.key(), self.client.info()),
        };
        let fail_fast = call.deadlines.has_queue_timed_out();
        let (dir, key) = (self.dir().clone(), self.key.clone());
        let Call { requester, reads_value, .. } = call;
        let params = AcquisitionParams {
            dir,
            key,
            kind,
            data,
            fail_fast,
            is_nested,
            requester,
            reads_value,
        };
        let id = self.client.driver().update_engine(|engine, now| engine.acquire(now, params))?;
        Ok((id, call_info.number))
    }

    /// Blocks for the acquisition's outcome. Unless it returns a guard, it releases the acquisition
    /// and waits for the deletes of its nodes.
    ///
    /// `None` means that the lock was granted and is already lost, as when the thread was stopped
    /// after the grant. A locking call must not return such a guard, so the caller enqueues again.
    pub fn await_grant(
        &self,
        acquisition_id: AcquisitionId,
        call: Call,
    ) -> TryLockResult<Option<RawGuard>> {
        match self.await_outcome(acquisition_id, call) {
            Ok(guard_lease) if !guard_lease.remaining(clock::now()).is_zero() => {
                Ok(Some(self.create_guard(acquisition_id, guard_lease, call)))
            }
            expired_or_failed => {
                let driver = self.client.driver();
                driver.release(acquisition_id);
                let deadline = call.deadlines.get_cleanup_deadline(Instant::now());
                driver.await_deletes(acquisition_id, deadline);
                expired_or_failed.map(|_| None)
            }
        }
    }

    pub fn format_debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        start_debug_struct(f, name, self.path(), self.key.as_ref()).finish_non_exhaustive()
    }

    /// Waits for other contenders until `deadlines.queue`, and then only for the server's replies
    /// until `deadlines.reply`.
    fn await_outcome(&self, acquisition_id: AcquisitionId, call: Call) -> Outcome {
        let driver = self.client.driver();
        let poll_outcome = |engine: &Engine| engine.outcome(acquisition_id);
        if let Some(outcome) = driver.wait(acquisition_id, call.deadlines.queue, poll_outcome) {
            return outcome;
        }
        driver.update_engine(|engine, now| engine.enable_fail_fast(now, acquisition_id));
        if let Some(outcome) = driver.wait(acquisition_id, call.deadlines.reply, poll_outcome) {
            return outcome;
        }
        driver.read_engine(|engine| {
            if (call.was_contended || engine.was_blocked(acquisition_id)) && engine.is_connected() {
                Err(TryLockError::WouldBlock)
            } else {
                let subject = describe_lock(self.dir(), self.key.as_ref()).to_string();
                Err(engine.explain_timeout(&subject).into())
            }
        })
    }

    pub fn create_guard(
        &self,
        acquisition_id: AcquisitionId,
        guard_lease: Arc<GuardLease>,
        call: Call,
    ) -> RawGuard {
        let lock = describe_lock(self.dir(), self.key.as_ref());
        logging::log(Level::Debug, &format_args!("acquired {lock} at {}", call.caller));
        RawGuard {
            driver: self.client.driver().clone(),
            dir: self.dir().clone(),
            key: self.key.clone(),
            chroot_len: self.client.chroot().len(),
            connect_timeout: self.client.connect_timeout(),
            acquisition_id,
            guard_lease,
            lease_slot: LeaseSlot::default(),
            is_released: AtomicBool::new(false),
        }
    }
}

impl RawGuard {
    pub fn lease_remaining(&self) -> Duration {
        self.remaining_at(clock::now())
    }

    pub fn remaining_at(&self, now: Time) -> Duration {
        self.guard_lease.remaining(now)
    }

    pub fn ensure_held(&self) -> Result<(), Error> {
        if self.lease_remaining().is_zero() { Err(Error::Lost) } else { Ok(()) }
    }

    pub fn lease(&self) -> Lease {
        self.get_lease_from(&self.lease_slot)
    }

    /// Returns a lease that ends with `slot`, for a guard that is dropped before this one.
    pub fn get_lease_from(&self, slot: &LeaseSlot) -> Lease {
        slot.get(&self.driver, self.acquisition_id, &self.guard_lease)
    }

    pub fn hold_for(&self, duration: Duration) -> Result<(), Error> {
        let end = clock::now() + duration;
        let shutdown = |engine: &Engine| engine.is_shut_down().then_some(Error::Shutdown);
        let shutdown = self.wait_while_held(|| end - clock::now(), shutdown);
        self.ensure_held()?;
        shutdown.map_or(Ok(()), Err)
    }

    pub fn fencing_token(&self) -> Result<i64, Error> {
        let deadline = Instant::now().checked_add(self.connect_timeout);
        self.driver.update_engine(|engine, now| engine.fetch_token(now, self.acquisition_id));
        let token = self.wait_while_held(
            || get_time_left(deadline),
            |engine| engine.token(self.acquisition_id),
        );
        token.unwrap_or_else(|| {
            self.ensure_held()?;
            Err(self.explain_timeout())
        })
    }

    /// The error of a call on this guard that has had no reply in time.
    pub fn explain_timeout(&self) -> Error {
        self.driver.read_engine(|engine| engine.explain_timeout(self.path()))
    }

    /// Whether another contender blocked this acquisition.
    pub fn was_contended(&self) -> bool {
        self.driver.read_engine(|engine| engine.was_blocked(self.acquisition_id))
    }

    pub fn acquisition_id(&self) -> AcquisitionId {
        self.acquisition_id
    }

    pub fn downgrade(&self) {
        self.driver.update_engine(|engine, now| engine.downgrade(now, self.acquisition_id));
    }

    pub fn unlock(self) -> Result<(), Error> {
        self.release_and_report()
    }

    /// Releases the lock, and fails if it was lost before.
    pub fn release_and_report(&self) -> Result<(), Error> {
        let held = self.ensure_held();
        held.and(self.release_own_node())
    }

    /// Releases the lock, and fails if another client had deleted its node.
    pub fn release_own_node(&self) -> Result<(), Error> {
        self.release(GRACE_PERIOD);
        self.ensure_node_was_kept()
    }

    fn ensure_node_was_kept(&self) -> Result<(), Error> {
        if self.guard_lease.is_node_deleted() { Err(Error::Lost) } else { Ok(()) }
    }

    pub fn release_in_background(self) {
        self.release(Duration::ZERO);
    }

    /// Releases the lock, unless it is already released. Waits up to `timeout` for the delete,
    /// which then continues in the background.
    pub fn release(&self, timeout: Duration) {
        if !self.is_released.swap(true, Ordering::AcqRel) {
            let deadline = Instant::now() + timeout;
            let unused_callbacks = self.lease_slot.end();
            self.driver.release(self.acquisition_id);
            self.log_release();
            self.driver.await_deletes(self.acquisition_id, deadline);
            // The callbacks are dropped last, since the drop of their captures may block or panic.
            drop(unused_callbacks);
        }
    }

    pub fn format_debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        start_debug_struct(f, name, self.path(), self.key.as_ref())
            .field("lease_remaining", &self.lease_remaining())
            .finish_non_exhaustive()
    }

    pub fn path(&self) -> &str {
        &get_lock_path(&self.dir)[self.chroot_len..]
    }

    fn log_release(&self) {
        let lock = describe_lock(&self.dir, self.key.as_ref());
        logging::log(Level::Debug, &format_args!("released {lock}"));
    }

    /// Blocks until `check` returns `Some`, `get_timeout` returns zero or the lease expires. It
    /// checks the lease itself, since the timer thread may report the expiry late.
    fn wait_while_held<R>(
        &self,
        get_timeout: impl Fn() -> Duration,
        check: impl FnMut(&Engine) -> Option<R>,
    ) -> Option<R> {
        self.driver.wait_with_timeout(
            self.acquisition_id,
            || get_timeout().min(self.lease_remaining()),
            check,
        )
    }
}

impl Drop for RawGuard {
    fn drop(&mut self) {
        self.release(GRACE_PERIOD);
    }
}

/// Releases all `guards`, those of one client in one request, and then waits for the deletes. Fails if
/// any was lost before.
pub(super) fn unlock_together(mut guards: Vec<RawGuard>) -> Result<(), Error> {
    let deadline = Instant::now() + GRACE_PERIOD;
    let held = guards.iter().try_for_each(RawGuard::ensure_held);
    let unused_callbacks: Vec<_> = guards.iter().map(|guard| guard.lease_slot.end()).collect();
    guards.sort_by_key(|guard| Arc::as_ptr(&guard.driver));
    for of_client in guards.chunk_by(|first, second| Arc::ptr_eq(&first.driver, &second.driver)) {
        of_client[0].driver.update_engine(|engine, now| {
            for guard in of_client {
                guard.is_released.store(true, Ordering::Release);
                engine.release(now, guard.acquisition_id);
            }
        });
    }
    for guard in &guards {
        guard.log_release();
        guard.driver.await_deletes(guard.acquisition_id, deadline);
    }
    // The callbacks are dropped last, since the drop of their captures may block or panic.
    drop(unused_callbacks);
    held.and(guards.iter().try_for_each(RawGuard::ensure_node_was_kept))
}

fn start_debug_struct<'a, 'b>(
    f: &'a mut fmt::Formatter<'b>,
    name: &str,
    path: &str,
    key: Option<&Key>,
) -> fmt::DebugStruct<'a, 'b> {
    let mut debug_struct = f.debug_struct(name);
    debug_struct.field("path", &path);
    if let Some(key) = key {
        debug_struct.field("key", &key.text());
    }
    debug_struct
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;
    use crate::locks::call;
    use crate::testing::FakeEnsemble;

    #[test]
    fn hold_for_detects_loss_while_timer_thread_is_blocked() {
        let ensemble = FakeEnsemble::with_session_timeout(Duration::from_secs(1));
        let lock = RawLock::new(&ensemble.client(), "/a", Kind::Lock).unwrap();
        let guard = call::run_blocking(|call| lock.acquire(Kind::Lock, false, call)).unwrap();
        let (resume, resume_receiver) = std::sync::mpsc::channel();
        let block = move || _ = resume_receiver.recv_timeout(Duration::from_secs(10));
        guard.driver.set_timer_callback(Time::ZERO, guard.acquisition_id, block);
        let holder = std::thread::spawn(move || guard.hold_for(Duration::from_secs(20)));
        assert_eq!(holder.join().unwrap(), Err(Error::Lost));
        resume.send(()).expect("the timer thread is still blocked");
    }
}
