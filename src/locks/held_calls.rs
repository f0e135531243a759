//! Tracks the calls whose borrowed guards the current thread has. A call that blocks lists them in
//! its node, from which any client can find deadlocks.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::layout::data::MAX_LIST_LENGTH;

thread_local! {
    static HELD_CALLS: RefCell<BTreeSet<u64>> = const { RefCell::new(BTreeSet::new()) };
}

/// A call's entry in `HELD_CALLS`. It must be dropped on the thread that created it.
pub(super) struct HeldCall(u64);

/// The numbers of this thread's latest held calls.
pub(super) fn list_numbers() -> Vec<u64> {
    // This fails if the thread is exiting and has already dropped `HELD_CALLS`.
    let numbers = HELD_CALLS
        .try_with(|held| held.borrow().iter().rev().take(MAX_LIST_LENGTH).copied().collect());
    numbers.unwrap_or_default()
}

impl HeldCall {
    pub fn new(number: u64) -> Self {
        _ = HELD_CALLS.try_with(|held| held.borrow_mut().insert(number));
        Self(number)
    }
}

impl Drop for HeldCall {
    fn drop(&mut self) {
        _ = HELD_CALLS.try_with(|held| held.borrow_mut().remove(&self.0));
    }
}
