//! Tracks the locks that the current thread holds, to detect a call that would wait for that
//! thread.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use rustc_hash::FxHashMap;

use super::call::{Call, TryLockResult};
use super::held_calls::HeldCall;
use super::raw::{LockId, RawGuard, RawLock};
use crate::client::ensure_not_forked;
use crate::layout::name::Kind;
use crate::layout::sharing;
use crate::{Error, Mode};

thread_local! {
    /// The mode and number of this thread's guards on each lock.
    static HELD_LOCKS: RefCell<FxHashMap<LockId, (Mode, usize)>> = RefCell::default();
    /// Whether this is a client's update thread, for which the holder of any lock may be waiting.
    static IS_UPDATE_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// A guard's entry in `HELD_LOCKS`. It must be dropped on the thread that created it, so borrowed
/// guards are `!Send`.
pub(super) struct HeldLockEntry<'a> {
    lock: &'a LockId,
    /// Whether the thread already had a guard on this lock.
    is_nested: bool,
    /// The call that created the guard's node, if that node is the guard's alone.
    pub held_call: Option<HeldCall>,
    _sync_but_not_send: PhantomData<std::sync::MutexGuard<'a, ()>>,
}

/// Acquires `lock` for a borrowed guard, or fails if the thread would wait for itself.
pub(super) fn acquire(
    lock: &RawLock,
    kind: Kind,
    call: Call,
) -> TryLockResult<(RawGuard, HeldLockEntry<'_>)> {
    let mut held_entry = HeldLockEntry::new(&lock.id, kind.mode())?;
    let (guard, call_number) = lock.acquire_numbered(kind, held_entry.is_nested, call)?;
    held_entry.held_call = Some(HeldCall::new(call_number));
    Ok((guard, held_entry))
}

/// Makes [`ensure_may_lock`] fail on this thread from now on.
#[cfg(feature = "serde")]
pub(super) fn forbid_locking() {
    IS_UPDATE_THREAD.set(true);
}

pub(super) fn ensure_may_lock(dir: &str) -> Result<(), Error> {
    if !IS_UPDATE_THREAD.get() {
        return Ok(());
    }
    Err(Error::InvalidInput(format!(
        "the closure of a request_update must not wait for the lock {dir}, since all such closures \
         share one thread: use update or update_all"
    )))
}

impl<'a> HeldLockEntry<'a> {
    pub fn new(lock: &'a LockId, mode: Mode) -> Result<Self, Error> {
        ensure_may_lock(&lock.queue.dir)?;
        let is_nested = with_held_locks(|held| {
            let (held_mode, count) = held.entry(lock.clone()).or_insert((mode, 0));
            if let Some(reason) = sharing::find_block_reason(mode, [(*held_mode, *count)]) {
                // A forked child inherits the entries of its parent's thread.
                ensure_not_forked()?;
                return Err(reason.to_error(&lock.queue.dir).unwrap_or(Error::Deadlock));
            }
            *count += 1;
            Ok(*count > 1)
        });
        Ok(Self {
            lock,
            is_nested: is_nested.unwrap_or(Ok(false))?,
            held_call: None,
            _sync_but_not_send: PhantomData,
        })
    }

    pub fn downgrade(&self) {
        with_held_locks(|held| held.get_mut(self.lock).map(|entry| entry.0 = Mode::Shared));
    }
}

impl Drop for HeldLockEntry<'_> {
    fn drop(&mut self) {
        with_held_locks(|held| match held.get_mut(self.lock) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => _ = held.remove(self.lock),
        });
    }
}

/// Returns `None` if the thread is exiting and has already dropped `HELD_LOCKS`.
fn with_held_locks<R>(
    update: impl FnOnce(&mut FxHashMap<LockId, (Mode, usize)>) -> R,
) -> Option<R> {
    HELD_LOCKS.try_with(|held| update(&mut held.borrow_mut())).ok()
}
