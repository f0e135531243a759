//! Acquires and releases several mutexes in one call.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::all_round::{LockAllRound, ProbeResult, RoundOutcome, RoundStep};
use super::call::{self, Call, TryLockResult};
use super::held_calls::HeldCall;
use super::held_locks::HeldLockEntry;
use super::raw::{self, RawGuard, RawLock};
use crate::engine::{AcquisitionId, Engine};
use crate::layout::name::Kind;
use crate::{Error, Mode, TryLockError, ZkMutex, ZkMutexGuard};

/// Blocks until this thread holds all the `mutexes`, and returns their guards in the given order.
///
/// Free locks take one round trip together. It waits for a busy one only while it holds none on a
/// later path, so callers cannot deadlock each other. On an error it holds none.
///
/// The mutexes may belong to several clients. Equal paths on different ensembles have no order, so
/// it releases all of those before it waits for one.
///
/// ```
/// use zk_mutex::{ZkMutex, lock_all};
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let client = ensemble.client();
///
/// let from = ZkMutex::new(&client, "/accounts/7", ())?;
/// let to = ZkMutex::new(&client, "/accounts/3", ())?;
/// let _guards = lock_all([&from, &to])?;
/// # Ok::<(), zk_mutex::Error>(())
/// ```
///
/// # Errors
/// [`Error::InvalidInput`] names a path that is given twice for one ensemble, also through two
/// clients. Otherwise as [`ZkMutex::lock`].
#[track_caller]
pub fn lock_all<'a, T: ?Sized + 'a>(
    mutexes: impl IntoIterator<Item = &'a ZkMutex<T>>,
) -> Result<Vec<ZkMutexGuard<'a, T>>, Error> {
    call::run_blocking(|call| acquire_all(mutexes, call))
}

/// Acquires all the `mutexes` if all are free, and otherwise none. Blocks for at most a second.
///
/// # Errors
/// As [`try_lock_all_for`].
#[track_caller]
pub fn try_lock_all<'a, T: ?Sized + 'a>(
    mutexes: impl IntoIterator<Item = &'a ZkMutex<T>>,
) -> Result<Vec<ZkMutexGuard<'a, T>>, TryLockError> {
    try_lock_all_for(mutexes, Duration::ZERO)
}

/// Like [`lock_all`], with one `timeout` for all the `mutexes` together.
///
/// # Errors
/// As [`lock_all`] and [`ZkMutex::try_lock_for`], which also says how long it blocks.
#[track_caller]
pub fn try_lock_all_for<'a, T: ?Sized + 'a>(
    mutexes: impl IntoIterator<Item = &'a ZkMutex<T>>,
    timeout: Duration,
) -> Result<Vec<ZkMutexGuard<'a, T>>, TryLockError> {
    call::run_with_timeout(timeout, |call| acquire_all(mutexes, call))
}

/// Like [`lock_all`], with one `deadline` for all the `mutexes` together.
///
/// # Errors
/// As [`try_lock_all_for`].
#[track_caller]
pub fn try_lock_all_until<'a, T: ?Sized + 'a>(
    mutexes: impl IntoIterator<Item = &'a ZkMutex<T>>,
    deadline: Instant,
) -> Result<Vec<ZkMutexGuard<'a, T>>, TryLockError> {
    call::run_with_deadline(deadline, |call| acquire_all(mutexes, call))
}

/// Releases all `guards`, such as those of [`lock_all`], and returns whether every lock was held until then.
///
/// It blocks for one round trip, where dropping the guards takes one for each. After a second it leaves
/// the deletes to be retried in the background.
///
/// ```
/// use zk_mutex::{ZkMutex, lock_all, unlock_all};
/// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
/// # let client = ensemble.client();
///
/// let from = ZkMutex::with_key(&client, "/accounts", "7", ())?;
/// let to = ZkMutex::with_key(&client, "/accounts", "3", ())?;
/// let guards = lock_all([&from, &to])?;
/// unlock_all(guards)?;
/// # Ok::<(), zk_mutex::Error>(())
/// ```
///
/// # Errors
/// [`Error::Lost`] if any lock was lost. All are released in either case.
pub fn unlock_all<'a, T: ?Sized + 'a>(
    guards: impl IntoIterator<Item = ZkMutexGuard<'a, T>>,
) -> Result<(), Error> {
    raw::unlock_together(guards.into_iter().map(ZkMutexGuard::into_raw).collect())
}

fn acquire_all<'a, T: ?Sized + 'a>(
    mutexes: impl IntoIterator<Item = &'a ZkMutex<T>>,
    call: Call,
) -> TryLockResult<Vec<ZkMutexGuard<'a, T>>> {
    let mutexes = Vec::from_iter(mutexes);
    let locks: Vec<_> = mutexes.iter().map(|&mutex| &mutex.raw).collect();
    let guards = mutexes.into_iter().zip(acquire_raw_guards(&locks, call)?);
    Ok(guards.map(|(mutex, (raw, held_entry))| mutex.create_guard(raw, held_entry)).collect())
}

/// Acquires all `locks` exclusively, and returns their guards in the given order.
pub(super) fn acquire_raw_guards<'a>(
    locks: &[&'a RawLock],
    call: Call,
) -> TryLockResult<Vec<(RawGuard, HeldLockEntry<'a>)>> {
    // The sort key includes the chroot, so that callers with different chroots agree on the order.
    let mut sorted: Vec<_> = locks.iter().copied().enumerate().collect();
    sorted.sort_by_key(|&(_, lock)| (&lock.id.queue, lock.client.id()));
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0].1.id == pair[1].1.id) {
        return Err(create_duplicate_error(pair[0].1).into());
    }
    let held_entries =
        sorted.iter().map(|&(_, lock)| HeldLockEntry::new(&lock.id, Mode::Exclusive));
    let mut held_entries: Vec<_> = held_entries.collect::<Result<_, _>>()?;
    let held = loop {
        let locks: Vec<_> = sorted.iter().map(|&(_, lock)| lock).collect();
        let mut executor = RoundExecutor::new(&locks, call);
        let outcome = executor.run_round();
        if outcome == Ok(RoundOutcome::AllGranted) {
            for (held_entry, held_call) in held_entries.iter_mut().zip(executor.held_calls) {
                held_entry.held_call = Some(held_call);
            }
            break executor.guards;
        }
        executor.release_all();
        if let RoundOutcome::EqualPathBusy { first_index, busy_index } = outcome? {
            if call.deadlines.has_queue_timed_out() {
                return Err(TryLockError::WouldBlock);
            }
            sorted.swap(first_index, busy_index);
            held_entries.swap(first_index, busy_index);
        }
    };
    let indexes = sorted.into_iter().map(|(index, _)| index);
    let mut guards: Vec<_> = indexes.zip(held.into_iter().zip(held_entries)).collect();
    guards.sort_by_key(|&(index, _)| index);
    Ok(guards.into_iter().map(|(_, guard)| guard).collect())
}

/// Executes the steps of one [`LockAllRound`].
struct RoundExecutor<'a> {
    /// The locks, sorted by path.
    locks: &'a [&'a RawLock],
    call: Call,
    /// The current acquisition of each lock, for a prefix of `locks`.
    acquisition_ids: Vec<AcquisitionId>,
    /// The call of each of `acquisition_ids`, which is kept while the round waits for a later lock.
    held_calls: Vec<HeldCall>,
    /// Every acquisition of the round, including those already released.
    enqueued: Vec<(&'a RawLock, AcquisitionId)>,
    guards: Vec<RawGuard>,
}

impl<'a> RoundExecutor<'a> {
    fn new(locks: &'a [&'a RawLock], call: Call) -> Self {
        let (acquisition_ids, held_calls, enqueued, guards) = Default::default();
        Self { locks, call, acquisition_ids, held_calls, enqueued, guards }
    }

    fn run_round(&mut self) -> TryLockResult<RoundOutcome> {
        let locks = self.locks;
        let paths: Vec<_> = locks.iter().map(|lock| &lock.id.queue).collect();
        let mut round = LockAllRound::new(&paths);
        let deadline = self.call.deadlines.reply;
        loop {
            match round.step() {
                RoundStep::Enqueue(index) => {
                    let (id, call_number) = locks[index].enqueue(Kind::Lock, false, self.call)?;
                    self.held_calls.push(HeldCall::new(call_number));
                    self.acquisition_ids.push(id);
                    self.enqueued.push((locks[index], id));
                    round.on_enqueued(index);
                }
                RoundStep::Probe(index) => {
                    let result =
                        probe_acquisition(locks[index], self.acquisition_ids[index], deadline);
                    round.on_probed(index, result);
                }
                RoundStep::Release(indexes) => {
                    self.held_calls.truncate(indexes.start);
                    let acquisition_ids = self.acquisition_ids.drain(indexes.clone());
                    for (lock, id) in locks[indexes].iter().zip(acquisition_ids) {
                        lock.client.driver().release(id);
                    }
                    round.on_released();
                }
                RoundStep::AwaitGrant(index) => {
                    let guard = locks[index].await_grant(self.acquisition_ids[index], self.call)?;
                    round.on_granted(index, guard.is_some());
                    self.call.was_contended |= guard.as_ref().is_some_and(RawGuard::was_contended);
                    self.guards.extend(guard);
                }
                RoundStep::VerifyLeases => {
                    round.on_verified(self.guards.iter().all(|guard| guard.ensure_held().is_ok()));
                }
                RoundStep::Finish(outcome) => {
                    if let RoundOutcome::EqualPathBusy { first_index, busy_index } = outcome {
                        let (held_locks, busy) =
                            (&locks[first_index..busy_index], locks[busy_index]);
                        if held_locks.iter().any(|held| is_same_ensemble(held, busy, deadline)) {
                            return Err(create_duplicate_error(busy).into());
                        }
                    }
                    return Ok(outcome);
                }
            }
        }
    }

    /// Releases every acquisition, and then waits for all their deletes together.
    fn release_all(self) {
        let deadline = self.call.deadlines.get_cleanup_deadline(Instant::now());
        self.guards.iter().for_each(|guard| guard.release(Duration::ZERO));
        self.enqueued.iter().for_each(|(lock, id)| lock.client.driver().release(*id));
        for (lock, id) in self.enqueued {
            lock.client.driver().await_deletes(id, deadline);
        }
    }
}

/// Waits until the acquisition is granted, fails or is known to be blocked, or until `deadline`.
fn probe_acquisition(lock: &RawLock, id: AcquisitionId, deadline: Option<Instant>) -> ProbeResult {
    let poll_result = |engine: &Engine| match engine.outcome(id) {
        Some(Ok(_)) => Some(ProbeResult::Granted),
        _ if engine.was_blocked(id) => Some(ProbeResult::Blocked),
        Some(Err(_)) => Some(ProbeResult::Inconclusive),
        None => None,
    };
    let driver = lock.client.driver();
    driver.update_engine(|engine, now| engine.report_blocks(now, id));
    driver.wait(id, deadline, poll_result).unwrap_or(ProbeResult::Inconclusive)
}

/// Whether both clients list the same lock node, whose uuid is unique to one ensemble. Host names
/// cannot identify an ensemble, since a server can have several. Returns false if either listing
/// misses `deadline`.
fn is_same_ensemble(held: &RawLock, blocked: &RawLock, deadline: Option<Instant>) -> bool {
    let list_uuids = |lock: &RawLock| {
        let children = lock.client.list_children(lock.dir(), deadline).unwrap_or_default();
        children.contenders.into_iter().filter_map(|node| node.name.uuid)
    };
    let held_uuids: HashSet<_> = list_uuids(held).collect();
    list_uuids(blocked).any(|uuid| held_uuids.contains(&uuid))
}

fn create_duplicate_error(lock: &RawLock) -> Error {
    Error::InvalidInput(format!("{} is given twice among the locks to take", lock.describe()))
}
