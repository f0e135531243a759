//! All holder watchers of one client, and which of them a watch event concerns.

mod holder_tracker;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::holder_tracker::HolderTracker;
use super::ids::WatcherId;
use super::io::Io;
use super::reply_target::WatcherStep;
use crate::Error;
use crate::connection::Reply;
use crate::layout::contender::ContenderNode;
use crate::layout::path::Dir;
use crate::layout::queue_path::QueuePath;

#[derive(Default)]
pub(super) struct Watchers {
    trackers: BTreeMap<WatcherId, HolderTracker>,
    /// An index in which the watchers at or below one path are adjacent.
    by_dir: BTreeSet<(Dir, WatcherId)>,
}

impl Watchers {
    pub fn add(&mut self, id: WatcherId, path: QueuePath, io: &mut Io) {
        self.by_dir.insert((path.dir.clone(), id));
        self.trackers.insert(id, HolderTracker::start(id, path, io));
    }

    pub fn remove(&mut self, id: WatcherId) {
        if let Some(tracker) = self.trackers.remove(&id) {
            self.by_dir.remove(&(tracker.dir().clone(), id));
        }
    }

    pub fn get_holders(&self, id: WatcherId) -> Option<Result<Arc<[ContenderNode]>, Error>> {
        self.trackers.get(&id)?.outcome().cloned()
    }

    pub fn is_any_active(&self) -> bool {
        self.trackers.values().any(|tracker| !tracker.has_failed())
    }

    /// The paths whose children the active watchers watch.
    pub fn list_watched_paths(&self) -> impl Iterator<Item = Dir> {
        let active = self.trackers.values().filter(|tracker| !tracker.has_failed());
        active.map(HolderTracker::get_watched_path)
    }

    pub fn handle_reply(&mut self, id: WatcherId, step: WatcherStep, reply: Reply, io: &mut Io) {
        // The caller may have dropped the watcher.
        if let Some(tracker) = self.trackers.get_mut(&id) {
            tracker.handle_reply(step, reply, io);
        }
    }

    pub fn handle_watch_event(&mut self, path: &str, io: &mut Io) {
        if self.trackers.is_empty() {
            return;
        }
        self.visit_range(path, |dir| dir == path, |tracker| tracker.on_directory_event(io));
        if let Some((parent, child)) = path.rsplit_once('/') {
            self.visit_range(
                parent,
                |dir| dir == parent,
                |tracker| tracker.on_node_event(child, io),
            );
        }
        let prefix = format!("{}/", path.trim_end_matches('/'));
        self.visit_range(
            &prefix,
            |dir| dir.starts_with(&prefix),
            |tracker| tracker.on_ancestor_event(io),
        );
    }

    pub fn on_connected(&mut self, io: &mut Io) {
        self.trackers.values_mut().for_each(|tracker| tracker.on_connected(io));
    }

    pub fn start_due_rounds(&mut self, io: &mut Io) {
        self.trackers.values_mut().for_each(|tracker| tracker.start_round_if_needed(io));
    }

    pub fn check_consistency(&mut self, io: &mut Io) {
        self.trackers.values_mut().for_each(|tracker| tracker.check_consistency(io));
    }

    pub fn fail_all(&mut self, error: &Error, io: &mut Io) {
        self.trackers.values_mut().for_each(|tracker| tracker.fail(error.clone(), io));
    }

    /// Visits the watchers from the directory `first` on, while their directory meets `predicate`.
    fn visit_range(
        &mut self,
        first: &str,
        predicate: impl Fn(&str) -> bool,
        mut visit: impl FnMut(&mut HolderTracker),
    ) {
        let range = self.by_dir.range((Dir::from(first), WatcherId(0))..);
        for (_, id) in range.take_while(|(dir, _)| predicate(dir)) {
            self.trackers.get_mut(id).map(&mut visit);
        }
    }
}
