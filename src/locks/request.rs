//! A pending call as a value, which can be waited for, awaited, cancelled or dropped.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::call::Call;
use super::held_locks::ensure_may_lock;
use super::owned::{ClientHandle, OnDrop, OwnedRawGuard};
use super::raw::{RawGuard, RawLock};
use crate::client::{Deadlines, Driver, GRACE_PERIOD, ensure_not_forked};
use crate::engine::{AcquisitionId, Engine, WaitKey};
use crate::layout::name::Kind;
use crate::{Error, TryLockError};

/// A position in a lock's queue, which resolves to the owned guard `G`. It needs no thread to wait.
///
/// [`wait`](Self::wait) for it, or `await` it on any executor. Dropping it leaves the queue, and
/// never blocks. The lock is granted in queue order even if no thread or task is waiting, so an
/// unpolled request blocks the queue as a guard would. One thread's requests on a lock are granted
/// in the order in which it made them.
///
/// A request is excluded from the check for [`Error::Deadlock`]: a thread that waits for a request
/// behind its own guard waits forever.
///
/// A request of a `StoredMutex` resolves to the result of its closure instead, and needs no polling
/// to release the lock.
///
/// ```
/// use std::sync::Arc;
/// use std::time::Duration;
/// use zk_mutex::{TryLockError, ZkMutex};
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let client = ensemble.client();
///
/// let mutex = Arc::new(ZkMutex::new(&client, "/locks/report", ())?);
/// let first = mutex.lock_owned()?;
/// let mut second = mutex.request();
/// assert_eq!(second.wait_for(Duration::from_millis(10)).err(), Some(TryLockError::WouldBlock));
///
/// std::thread::spawn(move || drop(first));
/// second.wait()?.ensure_held()?;
/// # Ok::<(), zk_mutex::Error>(())
/// ```
#[must_use = "a request leaves the queue as soon as it is dropped"]
pub struct Request<G> {
    lock: RawLock,
    source: Box<dyn RequestSource<G>>,
    /// This field is dropped after the other references to the client.
    _client: ClientHandle,
}

/// Cancels one [`Request`] from any thread. It keeps neither the request nor the client alive.
#[derive(Clone)]
pub struct Canceller(Arc<dyn Cancel>);

/// What a [`Request`] waits for: an acquisition, or an update call. Dropping it cancels that.
pub(super) trait RequestSource<G>: Send + Sync {
    /// Does not block. `on_drop` applies to a guard that it returns.
    fn poll_output(&mut self, on_drop: OnDrop) -> RequestPoll<G>;

    fn canceller(&self) -> Arc<dyn Cancel>;

    /// Waits up to a second for the deletes of a failed request's nodes.
    fn await_deletes(&self);
}

pub(super) trait Cancel: Send + Sync {
    /// Ends the request with `error`, unless it is too late for that.
    fn fail(&self, error: Error);
}

pub(super) enum RequestPoll<G> {
    /// The engine wakes this key when the request may have its output.
    Pending(WaitKey),
    Ready(Result<G, Error>),
    /// An earlier poll has returned the output.
    Collected,
}

/// The source of a request for an owned guard.
struct LockRequest<G> {
    lock: RawLock,
    call: Call,
    inner: Arc<RequestInner>,
    /// `None` once the guard has been created.
    make_guard: Option<MakeGuard<G>>,
}

type MakeGuard<G> = Box<dyn FnOnce(OwnedRawGuard) -> G + Send + Sync>;

/// The state that a request shares with its cancellers.
struct RequestInner {
    driver: Arc<Driver>,
    stage: Mutex<RequestStage>,
}

enum RequestStage {
    /// The acquisition is waiting, or has an outcome that has not been collected.
    Queued(AcquisitionId),
    /// The request has failed. The id is that of an acquisition whose node may still exist.
    Failed(Error, Option<AcquisitionId>),
    /// A guard owns the acquisition.
    Collected,
}

impl<G> Request<G> {
    #[track_caller]
    pub(super) fn new(
        lock: &RawLock,
        kind: Kind,
        make_guard: impl FnOnce(OwnedRawGuard) -> G + Send + Sync + 'static,
    ) -> Self
    where
        G: 'static,
    {
        let requester = Some(std::thread::current().id());
        let call = Call { requester, ..Call::new(Deadlines::NEVER) };
        let stage = Mutex::new(RequestStage::enqueue(lock, kind, call));
        let source = LockRequest {
            lock: lock.clone(),
            call,
            inner: Arc::new(RequestInner { driver: lock.client.driver().clone(), stage }),
            make_guard: Some(Box::new(make_guard)),
        };
        Self::from_source(lock, Box::new(source))
    }

    pub(super) fn from_source(lock: &RawLock, source: Box<dyn RequestSource<G>>) -> Self {
        let _client = ClientHandle::new(&lock.client, OnDrop::NeverBlock);
        Self { lock: lock.clone(), source, _client }
    }

    /// Blocks until the lock is granted or the update has finished, through outages and expired
    /// sessions.
    ///
    /// # Errors
    /// [`Error::Cancelled`], or as [`ZkMutex::lock`](crate::ZkMutex::lock). A request for a
    /// guard then waits up to a second for its node to be deleted.
    pub fn wait(mut self) -> Result<G, Error> {
        loop {
            if let Some(outcome) = self.wait_until(None) {
                return outcome;
            }
        }
    }

    /// Blocks for up to `timeout`. `Duration::MAX` means forever, and zero polls without blocking.
    ///
    /// An update's store may be in flight at the timeout, and dropping the request then discards its
    /// result. To learn that result, [cancel](Canceller::cancel) the request and [`wait`](Self::wait).
    ///
    /// # Errors
    /// [`TryLockError::WouldBlock`] if the lock is not granted yet, also in an outage. The request
    /// then keeps its queue position. [`Error::InvalidInput`] if it has already returned its guard.
    /// Otherwise as [`Self::wait`], and the same error on every later call.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<G, TryLockError> {
        let outcome = self.wait_until(Instant::now().checked_add(timeout));
        Ok(outcome.ok_or(TryLockError::WouldBlock)??)
    }

    /// A handle with which another thread can end the wait.
    pub fn canceller(&self) -> Canceller {
        Canceller(self.source.canceller())
    }

    fn wait_until(&mut self, deadline: Option<Instant>) -> Option<Result<G, Error>> {
        loop {
            let key = match self.poll_source(OnDrop::Wait) {
                Ok(outcome) => return Some(outcome.inspect_err(|_| self.source.await_deletes())),
                Err(key) => key,
            };
            if let Err(error) = ensure_may_lock(self.lock.dir())
                && deadline.is_none_or(|deadline| deadline > Instant::now())
            {
                self.source.canceller().fail(error);
            }
            let poll_outcome = |engine: &Engine| (!engine.is_pending(key)).then_some(());
            self.lock.client.driver().wait(key, deadline, poll_outcome)?;
        }
    }

    /// Returns the request's outcome, or else the key to wait for. Does not block.
    fn poll_source(&mut self, on_drop: OnDrop) -> Result<Result<G, Error>, WaitKey> {
        if let Err(error) = ensure_not_forked() {
            return Ok(Err(error));
        }
        match self.source.poll_output(on_drop) {
            RequestPoll::Pending(key) => Err(key),
            RequestPoll::Ready(outcome) => Ok(outcome),
            RequestPoll::Collected => Ok(Err(Error::InvalidInput(format!(
                "the request for {} has given its guard or its result: make a new one",
                self.lock.path()
            )))),
        }
    }

    /// Registers `waker`. Returns false if `key` has stopped waiting, so that no wake follows.
    fn register_waker(&self, key: WaitKey, waker: &Waker) -> Result<bool, Error> {
        // A waker is user code, so it is cloned and dropped outside the driver's mutex.
        let mut unused_waker = Some(waker.clone());
        self.lock.client.driver().with_callbacks(|engine, callbacks| {
            if !engine.is_pending(key) {
                return Ok(false);
            }
            callbacks.wakers.start_executor()?;
            unused_waker = unused_waker.take().and_then(|waker| callbacks.wakers.set(key, waker));
            Ok(true)
        })
    }
}

/// The resulting guard never blocks when it is dropped: its delete continues in the background.
impl<G> Future for Request<G> {
    type Output = Result<G, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            match self.poll_source(OnDrop::NeverBlock) {
                Ok(outcome) => return Poll::Ready(outcome),
                Err(key) => match self.register_waker(key, cx.waker()) {
                    Ok(true) => return Poll::Pending,
                    Ok(false) => {}
                    Err(error) => self.source.canceller().fail(error),
                },
            }
        }
    }
}

impl Canceller {
    /// Removes the request from the queue, and makes its waiter fail with [`Error::Cancelled`].
    ///
    /// Does not block. It does nothing once the request has returned its guard or its error, or
    /// once the closure of an update has returned its result.
    pub fn cancel(&self) {
        self.0.fail(Error::Cancelled);
    }
}

impl<G> LockRequest<G> {
    fn poll_raw_guard(&self) -> RequestPoll<RawGuard> {
        let (driver, mut stage) = (&self.inner.driver, self.inner.stage.lock());
        let id = match &*stage {
            RequestStage::Queued(id) => *id,
            RequestStage::Failed(error, _) => return RequestPoll::Ready(Err(error.clone())),
            RequestStage::Collected => return RequestPoll::Collected,
        };
        match driver.update_engine(|engine, now| engine.collect_request(now, id)) {
            None => RequestPoll::Pending(id.into()),
            Some(Ok(guard_lease)) => {
                *stage = RequestStage::Collected;
                RequestPoll::Ready(Ok(self.lock.create_guard(id, guard_lease, self.call)))
            }
            Some(Err(error)) => {
                driver.release(id);
                let error = error.without_deadline();
                *stage = RequestStage::Failed(error.clone(), Some(id));
                RequestPoll::Ready(Err(error))
            }
        }
    }
}

impl<G> RequestSource<G> for LockRequest<G> {
    fn poll_output(&mut self, on_drop: OnDrop) -> RequestPoll<G> {
        let raw = match self.poll_raw_guard() {
            RequestPoll::Ready(Ok(raw)) => OwnedRawGuard::new(raw, &self.lock.client, on_drop),
            RequestPoll::Ready(Err(error)) => return RequestPoll::Ready(Err(error)),
            RequestPoll::Pending(key) => return RequestPoll::Pending(key),
            RequestPoll::Collected => return RequestPoll::Collected,
        };
        match self.make_guard.take() {
            Some(make_guard) => RequestPoll::Ready(Ok(make_guard(raw))),
            None => RequestPoll::Collected,
        }
    }

    fn canceller(&self) -> Arc<dyn Cancel> {
        self.inner.clone()
    }

    fn await_deletes(&self) {
        let id = match &mut *self.inner.stage.lock() {
            RequestStage::Failed(_, id) => id.take(),
            RequestStage::Queued(_) | RequestStage::Collected => None,
        };
        if let Some(id) = id {
            self.inner.driver.await_deletes(id, Instant::now() + GRACE_PERIOD);
        }
    }
}

impl<G> Drop for LockRequest<G> {
    fn drop(&mut self) {
        self.inner.fail(Error::Cancelled);
    }
}

impl Cancel for RequestInner {
    fn fail(&self, error: Error) {
        let mut stage = self.stage.lock();
        if let RequestStage::Queued(id) = *stage {
            *stage = RequestStage::Failed(error, Some(id));
            self.driver.update_engine(|engine, now| engine.cancel(now, id));
        }
    }
}

impl RequestStage {
    fn enqueue(lock: &RawLock, kind: Kind, call: Call) -> Self {
        match lock.enqueue(kind, false, call) {
            Ok((id, _)) => Self::Queued(id),
            Err(error) => Self::Failed(error.without_deadline(), None),
        }
    }
}

impl<G> fmt::Debug for Request<G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lock.format_debug("Request", f)
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}
