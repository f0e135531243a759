//! Keeps the requests that one thread has made on one lock in order.
//!
//! A create can overtake an earlier one that is retried, or on a backend that does not keep order.
//! A thread that then waited for its first request would wait for ever behind its second. So the
//! later requests delete their nodes, and queue again once the first has its sequence number.

use std::collections::BTreeSet;
use std::thread::ThreadId;

use rustc_hash::FxHashMap;

use crate::engine::ids::AcquisitionId;

#[derive(Default)]
pub struct ThreadFifos(FxHashMap<ThreadId, ThreadFifo>);

/// One thread's requests that are still waiting.
#[derive(Default)]
struct ThreadFifo {
    queued: BTreeSet<AcquisitionId>,
    /// The requests that may not have a node yet. They are all later than those in `queued`.
    held_back: BTreeSet<AcquisitionId>,
}

impl ThreadFifos {
    /// Returns whether the request may create its node now.
    pub fn push(&mut self, thread: ThreadId, id: AcquisitionId) -> bool {
        let fifo = self.0.entry(thread).or_default();
        let may_queue = fifo.held_back.is_empty();
        if may_queue {
            fifo.queued.insert(id);
        } else {
            fifo.held_back.insert(id);
        }
        may_queue
    }

    pub fn remove(&mut self, thread: ThreadId, id: AcquisitionId) {
        let Some(fifo) = self.0.get_mut(&thread) else { return };
        fifo.queued.remove(&id);
        fifo.held_back.remove(&id);
        if fifo.queued.is_empty() && fifo.held_back.is_empty() {
            self.0.remove(&thread);
        }
    }

    /// Adds a request that was granted, and now waits again. It may be earlier than the others, so
    /// the caller must then call [`Self::hold_back_later`].
    pub fn insert_again(&mut self, thread: ThreadId, id: AcquisitionId) {
        self.0.entry(thread).or_default().queued.insert(id);
    }

    pub fn get_first(&self, thread: ThreadId) -> Option<AcquisitionId> {
        self.0.get(&thread)?.queued.first().copied()
    }

    /// Holds back all requests but the first, and returns those that must delete their nodes.
    pub fn hold_back_later(&mut self, thread: ThreadId) -> BTreeSet<AcquisitionId> {
        let Some(fifo) = self.0.get_mut(&thread) else { return BTreeSet::new() };
        let mut later = std::mem::take(&mut fifo.queued);
        fifo.queued.extend(later.pop_first());
        fifo.held_back.extend(&later);
        later
    }

    /// Returns up to `max_count` held-back requests that may create their nodes, which they may
    /// once the request before them `has_sequence`.
    pub fn release_held_back(
        &mut self,
        thread: ThreadId,
        max_count: usize,
        has_sequence: impl Fn(AcquisitionId) -> bool,
    ) -> Vec<AcquisitionId> {
        let Some(fifo) = self.0.get_mut(&thread) else { return Vec::new() };
        if fifo.queued.last().is_some_and(|&last| !has_sequence(last)) {
            return Vec::new();
        }
        let released: Vec<_> =
            std::iter::from_fn(|| fifo.held_back.pop_first()).take(max_count).collect();
        fifo.queued.extend(&released);
        released
    }
}
