//! Decides when a `try_` call lists the directory before it creates a node.
//!
//! Such a call's node is in the queue for two round trips, and blocks every other call that arrives
//! meanwhile. With many pollers there is always one such node, and nobody gets the lock. So after a
//! conflict a client lists first, and creates a node only if no contender blocks it.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::clock::Time;
use crate::layout::queue_path::QueuePath;

const CONFLICT_LIFETIME: Duration = Duration::from_secs(1);
const MAX_CONFLICTS: usize = 1024;

/// For each lock, when another client last made a `try_` call fail.
#[derive(Default)]
pub struct RecentConflicts(FxHashMap<QueuePath, Time>);

impl RecentConflicts {
    pub fn insert(&mut self, queue: &QueuePath, now: Time) {
        if self.0.len() >= MAX_CONFLICTS {
            self.0.clear();
        }
        self.0.insert(queue.clone(), now);
    }

    pub fn remove(&mut self, queue: &QueuePath) {
        self.0.remove(queue);
    }

    pub fn contains(&self, queue: &QueuePath, now: Time) -> bool {
        self.0.get(queue).is_some_and(|&conflict_at| now < conflict_at + CONFLICT_LIFETIME)
    }
}
