//! The requests that wait for room in the window, in order of priority.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use crate::connection::{RequestId, ServerRequest};
use crate::engine::ids::WaitKey;

/// A request that has no reply yet. `T` says who gets the reply.
pub struct PendingRequest<T> {
    pub id: RequestId,
    pub request: ServerRequest,
    /// `None` if nothing depends on the reply.
    pub target: Option<T>,
    pub priority: Priority,
    /// How often the server has throttled it.
    pub retry_count: u32,
    /// Its reply counts only after a write with this id, or a later one, has been acknowledged.
    pub barrier: Option<RequestId>,
}

/// When a request is sent while the window is full.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// At once, so that no backlog can expire the lease.
    Heartbeat,
    /// Ahead of the rest, because it finishes work that others wait for.
    Urgent,
    Background,
    /// Together with the other requests of one acquisition, query or watcher. If that ends first, the
    /// reply is `Cancelled`.
    Call(WaitKey),
    /// As `Call`, but newest first: under overload the oldest would time out before their reply.
    FailFastCall(WaitKey),
}

pub struct Backlog<T> {
    urgent: VecDeque<PendingRequest<T>>,
    in_order: VecDeque<BacklogEntry<T>>,
    fail_fast_calls: BTreeSet<WaitKey>,
    /// The requests of each call, which are sent together or cancelled together.
    calls: FxHashMap<WaitKey, Vec<PendingRequest<T>>>,
    /// `in_order` and `fail_fast_calls` alternate, so that neither starves.
    is_fail_fast_next: bool,
}

enum BacklogEntry<T> {
    Request(PendingRequest<T>),
    /// Skipped if the call was cancelled.
    Call(WaitKey),
}

impl<T> PendingRequest<T> {
    pub fn call(&self) -> Option<WaitKey> {
        match self.priority {
            Priority::Call(call) | Priority::FailFastCall(call) => Some(call),
            Priority::Heartbeat | Priority::Urgent | Priority::Background => None,
        }
    }

    pub fn belongs_to(&self, call: WaitKey) -> bool {
        self.call() == Some(call)
    }
}

impl<T> Backlog<T> {
    pub fn new() -> Self {
        let (urgent, in_order, fail_fast_calls, calls) = Default::default();
        Self { urgent, in_order, fail_fast_calls, calls, is_fail_fast_next: false }
    }

    pub fn push(&mut self, pending: PendingRequest<T>) {
        match pending.priority {
            Priority::Heartbeat | Priority::Urgent => self.urgent.push_back(pending),
            Priority::Background => self.in_order.push_back(BacklogEntry::Request(pending)),
            Priority::Call(call) => {
                self.in_order.push_back(BacklogEntry::Call(call));
                self.calls.entry(call).or_default().push(pending);
            }
            Priority::FailFastCall(call) => {
                self.fail_fast_calls.insert(call);
                self.calls.entry(call).or_default().push(pending);
            }
        }
    }

    pub fn pop(&mut self) -> Option<PendingRequest<T>> {
        if self.urgent.is_empty() {
            self.promote_next_entry();
        }
        self.urgent.pop_front()
    }

    pub fn remove_call(&mut self, call: WaitKey) -> Vec<PendingRequest<T>> {
        self.fail_fast_calls.remove(&call);
        let mut removed = Vec::new();
        // The call may have been promoted when the window had room for only a part of it.
        while let Some(pending) = self.urgent.pop_front_if(|pending| pending.belongs_to(call)) {
            removed.push(pending);
        }
        removed.extend(self.calls.remove(&call).into_iter().flatten());
        removed
    }

    /// Moves the next request, or all requests of the next call, to `urgent`.
    fn promote_next_entry(&mut self) {
        self.is_fail_fast_next = !self.is_fail_fast_next;
        while self.urgent.is_empty() {
            let prefers_fail_fast = self.is_fail_fast_next || self.in_order.is_empty();
            let fail_fast = if prefers_fail_fast { self.fail_fast_calls.pop_last() } else { None };
            match fail_fast.map(BacklogEntry::Call).or_else(|| self.in_order.pop_front()) {
                Some(BacklogEntry::Request(pending)) => self.urgent.push_back(pending),
                Some(BacklogEntry::Call(call)) => {
                    self.urgent.extend(self.calls.remove(&call).into_iter().flatten());
                }
                None => return,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partly_sent_call_can_be_cancelled() {
        let mut backlog = Backlog::<()>::new();
        for _ in 0..3 {
            backlog.push(PendingRequest {
                id: RequestId::default(),
                request: ServerRequest::noop_write("/a".to_owned()),
                target: None,
                priority: Priority::Call(WaitKey::Client),
                retry_count: 0,
                barrier: None,
            });
        }
        assert!(backlog.pop().is_some());
        assert_eq!(backlog.remove_call(WaitKey::Client).len(), 2);
        assert!(backlog.pop().is_none());
    }
}
