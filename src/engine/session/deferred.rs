//! Requests that have left the backlog, and wait because they are large or because equal reads are in
//! flight.
//!
//! Equal reads that wait together are sent as one, and share its reply. That reply is as fresh as each
//! of them needs, since it is requested after all of them were submitted. A read never joins one that
//! is already in flight.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::backlog::{PendingRequest, Priority};
use super::sizes::{Read, ReadKind};
use crate::connection::{RequestId, ServerRequest};
use crate::engine::ids::WaitKey;

/// A second listing in flight saves two alternating threads a round trip.
const MAX_EQUAL_SMALL_READS: usize = 2;
const MAX_EQUAL_LARGE_READS: usize = 1;

pub struct DeferredRequests<T> {
    groups: FxHashMap<GroupKey, Group<T>>,
    /// The groups that wait only for room in the window, oldest first.
    ready_small: VecDeque<GroupKey>,
    ready_large: VecDeque<GroupKey>,
    /// For each call, the group of each of its requests.
    call_groups: FxHashMap<WaitKey, Vec<GroupKey>>,
    /// How many requests with each key are in flight.
    in_flight_counts: FxHashMap<GroupKey, usize>,
}

/// Requests with equal keys can share a reply.
#[derive(Clone, PartialEq, Eq, Hash)]
enum GroupKey {
    Read { kind: ReadKind, path: Box<str>, watch: bool },
    Single(RequestId),
}

struct Group<T> {
    /// Empty if all of them were cancelled.
    requests: Vec<PendingRequest<T>>,
    /// Whether its key is in `ready_small` or `ready_large`.
    is_ready: bool,
}

impl<T> DeferredRequests<T> {
    pub fn new() -> Self {
        let (groups, ready_small, ready_large, call_groups, in_flight_counts) = Default::default();
        Self { groups, ready_small, ready_large, call_groups, in_flight_counts }
    }

    /// Returns `pending` if it can be sent at once, and otherwise keeps it.
    pub fn defer_if_needed(
        &mut self,
        pending: PendingRequest<T>,
        is_large: bool,
    ) -> Option<PendingRequest<T>> {
        let key = get_shared_key(&pending.request).unwrap_or(GroupKey::Single(pending.id));
        if !is_large && !self.groups.contains_key(&key) && self.allows_send(&key, is_large) {
            return Some(pending);
        }
        if let Some(call) = pending.call() {
            self.call_groups.entry(call).or_default().push(key.clone());
        }
        let new_group = || Group { requests: Vec::new(), is_ready: false };
        self.groups.entry(key.clone()).or_insert_with(new_group).requests.push(pending);
        self.mark_ready_if_allowed(key, is_large);
        None
    }

    /// The request that [`Self::pop_group`] would return.
    pub fn peek_request(&mut self, is_large: bool) -> Option<&PendingRequest<T>> {
        let ready = if is_large { &mut self.ready_large } else { &mut self.ready_small };
        let is_cancelled = |group: &Group<T>| group.requests.is_empty();
        while let Some(key) =
            ready.pop_front_if(|key| self.groups.get(key).is_none_or(is_cancelled))
        {
            self.groups.remove(&key);
        }
        self.groups.get(ready.front()?)?.requests.first()
    }

    /// Takes the next request to send, and the requests that share its reply.
    pub fn pop_group(
        &mut self,
        is_large: bool,
    ) -> Option<(PendingRequest<T>, Vec<PendingRequest<T>>)> {
        self.peek_request(is_large)?;
        let ready = if is_large { &mut self.ready_large } else { &mut self.ready_small };
        let key = ready.pop_front()?;
        let mut requests = self.groups.remove(&key)?.requests;
        for call in requests.iter().filter_map(PendingRequest::call) {
            if let Entry::Occupied(mut keys) = self.call_groups.entry(call) {
                keys.get_mut().retain(|other| *other != key);
                if keys.get().is_empty() {
                    keys.remove();
                }
            }
        }
        Some((requests.remove(0), requests))
    }

    pub fn record_send(&mut self, request: &ServerRequest) {
        if let Some(key) = get_shared_key(request) {
            *self.in_flight_counts.entry(key).or_default() += 1;
        }
    }

    /// `is_large` applies to the reads that have waited for this reply.
    pub fn record_reply(&mut self, request: &ServerRequest, is_large: impl FnOnce() -> bool) {
        let Some(key) = get_shared_key(request) else { return };
        match self.in_flight_counts.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.in_flight_counts.remove(&key),
        }
        if self.groups.contains_key(&key) {
            self.mark_ready_if_allowed(key, is_large());
        }
    }

    pub fn remove_call(&mut self, call: WaitKey) -> Vec<PendingRequest<T>> {
        let mut removed = Vec::new();
        for key in self.call_groups.remove(&call).into_iter().flatten() {
            if let Some(group) = self.groups.get_mut(&key) {
                removed.extend(group.requests.extract_if(.., |pending| pending.belongs_to(call)));
            }
        }
        removed
    }

    fn allows_send(&self, key: &GroupKey, is_large: bool) -> bool {
        let max_count = if is_large { MAX_EQUAL_LARGE_READS } else { MAX_EQUAL_SMALL_READS };
        self.in_flight_counts.get(key).is_none_or(|&count| count < max_count)
    }

    fn mark_ready_if_allowed(&mut self, key: GroupKey, is_large: bool) {
        if self.allows_send(&key, is_large)
            && let Some(group) = self.groups.get_mut(&key).filter(|group| !group.is_ready)
        {
            group.is_ready = true;
            let ready = if is_large { &mut self.ready_large } else { &mut self.ready_small };
            if group.requests.first().is_some_and(is_fence) {
                ready.push_front(key);
            } else {
                ready.push_back(key);
            }
        }
    }
}

/// Whether `pending`, which is deferred, is a write that a migration waits for: a store's fence, or
/// the rewrite of a large lock node.
pub fn is_fence<T>(pending: &PendingRequest<T>) -> bool {
    pending.priority == Priority::Urgent && pending.request.is_write()
}

/// `None` unless `request` is a listing or the read of a stored value.
fn get_shared_key(request: &ServerRequest) -> Option<GroupKey> {
    let Read { kind, path } = Read::from_request(request)?;
    let watch = matches!(
        request,
        ServerRequest::Get { watch: true, .. } | ServerRequest::List { watch: true, .. }
    );
    (kind != ReadKind::OtherNode).then(|| GroupKey::Read { kind, path: path.into(), watch })
}
