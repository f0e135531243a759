//! The mutex whose value is kept in ZooKeeper.

mod all;
mod draft;
mod guard;
mod record;
mod request;
mod turn;
mod watcher;

use std::fmt;
use std::marker::PhantomData;
use std::mem::DropGuard;
use std::panic::Location;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::all::update_all;
pub use self::guard::StoredMutexGuard;
use self::turn::Decision;
pub use self::watcher::ValueWatcher;
use super::call::{self, Call, TryLockResult};
use super::held_locks::{self, HeldLockEntry};
use super::macros::forward;
use super::raw::RawLock;
use crate::client::GRACE_PERIOD;
use crate::engine::{Engine, UpdateStatus, WaitKey};
use crate::layout::name::Kind;
use crate::layout::value::Record;
use crate::{Client, Error, Mode, Request, TryLockError};

/// Parses a guard's value from the node's data and the lock's path.
type Parse<V> = fn(&[u8], &str) -> Result<V, Error>;

/// A mutex across machines whose value is shared: it is kept in ZooKeeper, as JSON.
///
/// A store that returns `Ok` was applied exactly once, and every later holder sees it. One that
/// returns [`Error::Lost`] was not applied and never will be. No former holder can overwrite a
/// later one's value.
///
/// The lock is that of a [`ZkMutex`](crate::ZkMutex) on the same path, so the two exclude each
/// other. Until the first store, the value is `T::default()`. Needs the feature `serde`.
///
/// ```
/// use zk_mutex::StoredMutex;
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let (client, another_client) = (ensemble.client(), ensemble.client());
///
/// let hits = StoredMutex::<u64>::new(&client, "/state/hits")?;
/// hits.update(|n| *n += 1)?;
///
/// let elsewhere = StoredMutex::<u64>::new(&another_client, "/state/hits")?;
/// let mut guard = elsewhere.lock()?;
/// assert_eq!(*guard, 1);
/// guard.store(10)?;
///
/// assert_eq!(hits.load()?, 10);
/// # Ok::<(), zk_mutex::Error>(())
/// ```
pub struct StoredMutex<T> {
    raw: RawLock,
    _value: PhantomData<fn(T) -> T>,
}

impl<T: Serialize + DeserializeOwned + Default> StoredMutex<T> {
    /// A mutex at `path`, such as `/state/hits`. Does no I/O.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path; see [`path_segment`](crate::path_segment).
    pub fn new(client: &Client, path: impl AsRef<str>) -> Result<Self, Error> {
        Ok(Self { raw: RawLock::new(client, path.as_ref(), Kind::Lock)?, _value: PhantomData })
    }

    /// Blocks until this thread has the lock, and reads the value.
    ///
    /// # Errors
    /// [`Error::BadValue`] if what is stored is not a `T`, which leaves it as it is. Otherwise as
    /// [`ZkMutex::lock`](crate::ZkMutex::lock).
    #[track_caller]
    pub fn lock(&self) -> Result<StoredMutexGuard<'_, T>, Error> {
        call::run_blocking(|call| self.acquire_guard(call, parse_value))
    }

    /// Acquires the lock if it is free, and reads the value. Blocks for at most a second.
    ///
    /// # Errors
    /// As [`Self::try_lock_for`].
    #[track_caller]
    pub fn try_lock(&self) -> Result<StoredMutexGuard<'_, T>, TryLockError> {
        self.try_lock_for(Duration::ZERO)
    }

    /// Waits up to `timeout` for the lock, reads the value, and returns at most a second later.
    ///
    /// # Errors
    /// As [`ZkMutex::try_lock_for`](crate::ZkMutex::try_lock_for) and [`Self::lock`].
    #[track_caller]
    pub fn try_lock_for(&self, timeout: Duration) -> Result<StoredMutexGuard<'_, T>, TryLockError> {
        call::run_with_timeout(timeout, |call| self.acquire_guard(call, parse_value))
    }

    /// Waits until `deadline` for the lock, reads the value, and returns at most a second later.
    ///
    /// # Errors
    /// As [`Self::try_lock_for`].
    #[track_caller]
    pub fn try_lock_until(
        &self,
        deadline: Instant,
    ) -> Result<StoredMutexGuard<'_, T>, TryLockError> {
        call::run_with_deadline(deadline, |call| self.acquire_guard(call, parse_value))
    }

    /// Locks, calls `change` on the value, stores it and releases. Returns the result of `change`.
    ///
    /// `change` runs at most once, on this thread. If it panics or leaves the value as it is,
    /// nothing is stored. Stored fields that `T` does not know are kept.
    ///
    /// The update calls that are waiting in this client when it gets the lock share that hold and
    /// one store. Their closures run in order, each on the result of the one before, so `change`
    /// must not wait for a later one.
    ///
    /// # Errors
    /// As [`Self::lock`] and [`StoredMutexGuard::store`], which also say how long it blocks. After
    /// [`Error::Lost`] it is safe to call again.
    #[track_caller]
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> Result<R, Error> {
        self.run_update(turn::run_once(|value| Decision::Store(change(value))))
    }

    /// As [`update`](Self::update), but stores nothing if `change` returns `Err`.
    ///
    /// ```
    /// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
    /// let stock = zk_mutex::StoredMutex::<u32>::new(&ensemble.client(), "/state/stock")?;
    /// let sale = stock.try_update(|count| {
    ///     *count = count.checked_sub(1).ok_or("sold out")?;
    ///     Ok(*count)
    /// })?;
    /// assert_eq!(sale, Err("sold out"));
    /// # Ok::<(), zk_mutex::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`update`](Self::update), which also says how long it blocks. The inner result is that of
    /// `change`.
    #[track_caller]
    pub fn try_update<R, E>(
        &self,
        change: impl FnOnce(&mut T) -> Result<R, E>,
    ) -> Result<Result<R, E>, Error> {
        self.run_update(turn::run_once(|value| match change(value) {
            Ok(output) => Decision::Store(Ok(output)),
            Err(error) => Decision::Discard(Err(error)),
        }))
    }

    /// Blocks until `change` returns `Some`, and then acts as [`update`](Self::update). It replaces
    /// a loop around a `Condvar`.
    ///
    /// After `None` it stores nothing, and waits without the lock until any client has changed the
    /// value. Then it calls `change` again. For a timeout, use [`Self::request_update_when`].
    ///
    /// ```
    /// use std::collections::VecDeque;
    /// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
    /// # let client = ensemble.client();
    ///
    /// let jobs = zk_mutex::StoredMutex::<VecDeque<u32>>::new(&client, "/state/jobs")?;
    /// std::thread::scope(|scope| {
    ///     scope.spawn(|| jobs.update(|queue| queue.push_back(7)));
    ///     assert_eq!(jobs.update_when(|queue| queue.pop_front()), Ok(7));
    /// });
    /// # Ok::<(), zk_mutex::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`update`](Self::update). [`Error::Shutdown`] also ends the wait for a change.
    #[track_caller]
    pub fn update_when<R>(&self, mut change: impl FnMut(&mut T) -> Option<R>) -> Result<R, Error> {
        self.run_update(|value| change(value).into())
    }

    /// As [`update`](Self::update), but does not block: wait for the [`Request`], or `await` it.
    ///
    /// `change` runs on the one thread that this client has for all its requests' closures, whether
    /// or not the request is polled. So it must not block, and any locking call in it fails. If it
    /// panics, the panic continues in the caller that collects the result.
    ///
    /// If the request is dropped or cancelled before `change` has returned, nothing is stored. After
    /// that the store continues, and a cancelled request still returns its outcome.
    ///
    /// # Errors
    /// The request fails as [`update`](Self::update) does, or with [`Error::Cancelled`].
    #[track_caller]
    pub fn request_update<R: Send + 'static>(
        &self,
        change: impl FnOnce(&mut T) -> R + Send + 'static,
    ) -> Request<R>
    where
        T: 'static,
    {
        let decide = turn::run_once(|value| Decision::Store(change(value)));
        request::create_request(&self.raw, Location::caller(), decide)
    }

    /// As [`update_when`](Self::update_when), in the form of
    /// [`request_update`](Self::request_update). Does not block.
    ///
    /// To give up without losing a result, cancel the request and then wait for it:
    ///
    /// ```
    /// use std::time::Duration;
    /// use zk_mutex::{Error, StoredMutex, TryLockError};
    /// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
    /// # let client = ensemble.client();
    ///
    /// let jobs = StoredMutex::<Vec<u32>>::new(&client, "/state/jobs")?;
    /// let mut request = jobs.request_update_when(|jobs| jobs.pop());
    /// let job = match request.wait_for(Duration::from_millis(20)) {
    ///     Ok(job) => Ok(job),
    ///     Err(TryLockError::Error(error)) => Err(error),
    ///     Err(TryLockError::WouldBlock) => {
    ///         request.canceller().cancel();
    ///         request.wait()
    ///     }
    /// };
    /// assert_eq!(job, Err(Error::Cancelled));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`request_update`](Self::request_update).
    #[track_caller]
    pub fn request_update_when<R: Send + 'static>(
        &self,
        mut change: impl FnMut(&mut T) -> Option<R> + Send + 'static,
    ) -> Request<R> {
        request::create_request(&self.raw, Location::caller(), move |value| change(value).into())
    }

    /// Follows the value without the lock. Does not block.
    ///
    /// The first item is as new as every store that returned before this call. The watcher may skip
    /// values, but it always reaches the latest, and never returns an earlier one after a later one.
    ///
    /// # Errors
    /// [`Error::Shutdown`] if the client is shut down or closed. The watcher ends with that error
    /// too, with [`Error::PermissionDenied`] if it may not read the value, with
    /// [`Error::LimitExceeded`] if the value is too large for the network, and with the connection
    /// error if the servers reject the client.
    pub fn watch(&self) -> Result<ValueWatcher<T>, Error> {
        ValueWatcher::start(&self.raw)
    }

    /// Reads the value without the lock. It is as new as every store that returned before the call.
    ///
    /// # Errors
    /// [`Error::BadValue`] if what is stored is not a `T`, [`Error::PermissionDenied`] if it may not
    /// be read, and [`Error::Unavailable`] after blocking for the connect timeout. That timeout starts
    /// again whenever one of the client's large transfers ends.
    pub fn load(&self) -> Result<T, Error> {
        parse_value(&self.raw.load_value()?, self.path())
    }

    /// Locks, deletes the value and releases, so that the next holder sees `T::default()`.
    ///
    /// It deletes any data, also if that is damaged or not a `T`. A small node stays, from which
    /// earlier stores can still learn their outcome.
    ///
    /// # Errors
    /// As [`Self::update`].
    #[track_caller]
    pub fn delete(&self) -> Result<(), Error> {
        let mut exists = call::run_blocking(|call| self.acquire_guard(call, parse_for_deletion))?;
        if *exists { exists.write(None, true) } else { Ok(()) }
    }

    /// Runs `decide` in each turn of one update call, and blocks until the call has finished.
    #[track_caller]
    fn run_update<R>(&self, mut decide: impl FnMut(&mut T) -> Decision<R>) -> Result<R, Error> {
        let _held_entry = HeldLockEntry::new(&self.raw.id, Mode::Exclusive)?;
        let (driver, id) =
            (self.raw.client.driver(), turn::start_update(&self.raw, Location::caller())?);
        // After an error or a panic in a turn, this also passes the turn on.
        let _end_update = DropGuard::new((), |()| {
            if let Some(released) = driver.update_engine(|engine, now| engine.end_update(now, id)) {
                driver.await_deletes(released, Instant::now() + GRACE_PERIOD);
            }
        });
        let poll_status = |engine: &Engine| {
            engine.update_status(id).filter(|status| !matches!(status, UpdateStatus::Pending))
        };
        let mut output = None;
        loop {
            match driver.wait(WaitKey::UpdateTurn(id), None, poll_status) {
                Some(UpdateStatus::Turn(turn)) => {
                    let result;
                    (result, output) = turn::run_turn(&turn, self.path(), &mut decide)?;
                    driver.update_engine(|engine, now| engine.finish_turn(now, id, result));
                }
                Some(UpdateStatus::Finished(outcome)) => {
                    // The engine finishes a call with `Ok` only after a turn that had an output.
                    return outcome.and(output.ok_or(Error::Lost));
                }
                // Closing a client finishes every call that has a change in flight.
                Some(UpdateStatus::Pending) | None => return Err(Error::Shutdown),
            }
        }
    }
}

impl<T> StoredMutex<T> {
    forward!(path => self.raw);
    forward!(contenders => self.raw);

    fn acquire_guard<V>(
        &self,
        call: Call,
        parse: Parse<V>,
    ) -> TryLockResult<StoredMutexGuard<'_, V>> {
        let call = Call { reads_value: true, ..call };
        loop {
            let (raw, _held_entry) = held_locks::acquire(&self.raw, Kind::Lock, call)?;
            raw.fetch_value();
            let read = raw.await_value(call.deadlines.end());
            let parsed = read.and_then(|stored| Ok((parse(&stored, self.path())?, stored)));
            let error = match parsed {
                Ok((value, stored)) => {
                    let (value, lock) = (Box::new(value), &self.raw);
                    return Ok(StoredMutexGuard { value, lock, stored, raw, _held_entry });
                }
                Err(error) => error,
            };
            let now = Instant::now();
            raw.release(call.deadlines.get_cleanup_deadline(now).saturating_duration_since(now));
            // `Ok` must mean held, so the call enqueues again if the lock was lost during the read.
            if error != Error::Lost {
                return Err(error.into());
            }
            if call.deadlines.has_queue_timed_out() {
                return Err(raw.explain_timeout().into());
            }
        }
    }
}

impl<T> fmt::Debug for StoredMutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.format_debug("StoredMutex", f)
    }
}

fn parse_value<T: DeserializeOwned + Default>(data: &[u8], path: &str) -> Result<T, Error> {
    draft::decode_value(record::parse_json(data, path)?, path)
}

/// Returns whether `data` has anything to delete. It never fails.
fn parse_for_deletion(data: &[u8], _path: &str) -> Result<bool, Error> {
    Ok(!Record::parse(data).is_ok_and(|record| record.value.is_none()))
}
