//! One client-side watcher for each watch on the server, until it fires or nobody needs it.
//!
//! A server keeps one watch however often it is set, but the crate creates a watcher each time.
//! Those watchers would accumulate on a node that does not change, and then repeat its event.

use std::collections::hash_map::Entry;
use std::task::{Context, Poll};

use futures::future::{self, AbortHandle, Aborted, LocalBoxFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;
use zookeeper_client as zk;

use crate::connection::{ConnectionEvent, WatchEvent, WatchScope};

/// Each removal is a request outside the engine's window, and a heartbeat waits behind it.
const MAX_REMOVALS_PER_ROUND_TRIP: usize = 64;

pub(super) struct Watch {
    pub path: String,
    pub observed_zxid: ObservedZxid,
    pub watcher: zk::OneshotWatcher,
}

/// The zxid of the last change that the watching read saw. Two reads that saw the same one had no
/// event between them, so they share a watch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ObservedZxid {
    Data(i64),
    /// `None` if the node was missing.
    Existence(Option<i64>),
    Children(i64),
}

type WatchKey = (String, ObservedZxid);
type WatchResult = Result<zk::WatchedEvent, Aborted>;

#[derive(Default)]
pub(super) struct Watches {
    /// Aborting a watcher drops it, which makes the crate remove the server's watch.
    set: FxHashMap<WatchKey, AbortHandle>,
    /// This stream yields the watchers in the order in which they fire.
    watchers: FuturesUnordered<LocalBoxFuture<'static, (WatchKey, WatchResult)>>,
    /// The watches that are still to be removed.
    unused: Vec<WatchKey>,
    /// A read that was sent with the last removals, whose own replies the crate does not report.
    round_trip: Option<LocalBoxFuture<'static, ()>>,
}

impl Watches {
    /// Drops a duplicate watcher. That costs no request, because the crate still has the first.
    pub fn add(&mut self, Watch { path, observed_zxid, watcher }: Watch) {
        if let Entry::Vacant(entry) = self.set.entry((path, observed_zxid)) {
            let (event, abort_handle) = future::abortable(watcher.changed());
            let key = entry.key().clone();
            entry.insert(abort_handle);
            self.watchers.push(event.map(|result| (key, result)).boxed_local());
        }
    }

    /// Marks the watches outside `scope` for [`Self::remove_unused`].
    pub fn mark_unused(&mut self, scope: &WatchScope) {
        let is_unused = |(path, observed_zxid): &&WatchKey| match observed_zxid {
            ObservedZxid::Data(_) | ObservedZxid::Existence(_) => !scope.needs_data_watch(path),
            ObservedZxid::Children(_) => !scope.needs_child_watch(path),
        };
        self.unused = self.set.keys().filter(is_unused).cloned().collect();
    }

    /// Removes the next of the marked watches, unless earlier removals are in flight.
    pub fn remove_unused(&mut self, client: &zk::Client, cx: &mut Context<'_>) {
        // A completed future is cleared, so that it is not polled again.
        self.round_trip.take_if(|round_trip| round_trip.poll_unpin(cx).is_ready());
        if self.round_trip.is_some() || self.unused.is_empty() {
            return;
        }
        let remaining_count = self.unused.len().saturating_sub(MAX_REMOVALS_PER_ROUND_TRIP);
        for key in self.unused.drain(remaining_count..) {
            self.set.get(&key).inspect(|abort_handle| abort_handle.abort());
        }
        // Queueing the read wakes the session's task, and so leads to the first poll of this future.
        self.round_trip = Some(client.check_stat("/").map(drop).boxed_local());
    }

    /// Must not be called once the session's task has ended: the crate's watchers would panic.
    pub fn poll_event(&mut self, cx: &mut Context<'_>) -> Option<ConnectionEvent> {
        while let Poll::Ready(Some((key, result))) = self.watchers.poll_next_unpin(cx) {
            self.set.remove(&key);
            let (path, observed_zxid) = key;
            let Ok(event) = result else {
                let change = match observed_zxid {
                    ObservedZxid::Data(_) | ObservedZxid::Existence(_) => WatchEvent::Data,
                    ObservedZxid::Children(_) => WatchEvent::Children,
                };
                return Some(ConnectionEvent::WatchRemoved(path, change));
            };
            let change = match event.event_type {
                zk::EventType::NodeDeleted => WatchEvent::Deleted,
                zk::EventType::NodeChildrenChanged => WatchEvent::Children,
                zk::EventType::NodeCreated | zk::EventType::NodeDataChanged => WatchEvent::Data,
                zk::EventType::Session => continue,
            };
            return Some(ConnectionEvent::Watch(path, change));
        }
        None
    }
}
