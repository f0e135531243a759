//! The id by which a run's watchdog and nested runs identify its lock node.
//!
//! A run acquires its lock on a thread named after the id, and the library writes the thread name
//! into the node. A host name and a pid are not unique: containers can share both.

use std::{env, io, panic, thread};

use uuid::Uuid;
use zk_mutex::Contender;

/// The environment variable with the space-separated ids of all runs that enclose a job.
pub const VARIABLE: &str = "ZK_MUTEX_RUNS";

/// The ending of the id of a run whose job may not include all descendants of its command.
const PROCESS_GROUP_SUFFIX: &str = "-group";

#[derive(Clone)]
pub struct RunId(pub String);

impl RunId {
    pub fn random(waits_for_descendants: bool) -> Self {
        let (_, bits) = Uuid::new_v4().as_u64_pair();
        let suffix = if waits_for_descendants { "" } else { PROCESS_GROUP_SUFFIX };
        Self(format!("run-{bits:016x}{suffix}"))
    }

    /// Returns the ids of the enclosing runs that keep their locks until this process has ended,
    /// innermost first.
    pub fn list_waiting_parents() -> Vec<String> {
        let ids = Self::read_inherited().into_iter().rev().map(|id| id.0);
        ids.filter(|id| !id.ends_with(PROCESS_GROUP_SUFFIX)).collect()
    }

    /// Returns the ids of the enclosing runs, which may have ended or may hold other locks.
    pub fn read_inherited() -> Vec<Self> {
        let ids = env::var(VARIABLE).unwrap_or_default();
        ids.split_whitespace().map(|id| Self(id.to_owned())).collect()
    }

    /// Returns the value of [`VARIABLE`] for this run's job.
    pub fn append_to_inherited(&self) -> String {
        let mut ids: Vec<_> = Self::read_inherited().into_iter().map(|id| id.0).collect();
        ids.push(self.0.clone());
        ids.join(" ")
    }

    /// Calls `work` on a thread named after this id, so that the nodes that it creates carry the
    /// id.
    pub fn run_on_named_thread<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        thread::scope(|scope| {
            let thread = thread::Builder::new().name(self.0.clone()).spawn_scoped(scope, work)?;
            Ok(thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })
    }

    pub fn owns(&self, contender: &Contender) -> bool {
        contender.owner.as_ref().is_some_and(|owner| owner.thread == self.0)
    }
}
