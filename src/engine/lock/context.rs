//! The state that all queues of one client share.

use std::collections::VecDeque;
use std::fmt;

use uuid::Uuid;

use super::acquisition::CurrentNode;
use super::cleanup::Cleanup;
use super::counters::LockCounters;
use super::precheck::RecentConflicts;
use super::table::AcquisitionTable;
use crate::clock::Time;
use crate::engine::consistency::ConsistencyChecker;
use crate::engine::directory::Directories;
use crate::engine::ids::AcquisitionId;
use crate::engine::io::Io;
use crate::layout::directory::DirectoryPolicy;

pub struct LockContext {
    pub io: Io,
    pub acquisitions: AcquisitionTable,
    pub cleanup: Cleanup,
    pub directories: Directories,
    pub consistency: ConsistencyChecker,
    pub recent_conflicts: RecentConflicts,
    pub counters: LockCounters,
    /// The waiters whose creates are deferred, to be sent together.
    pub deferred_creates: Vec<AcquisitionId>,
    /// The holders that do not watch their own node yet, and since when. Oldest first.
    pub unwatched_holders: VecDeque<(AcquisitionId, Time)>,
}

impl LockContext {
    pub fn new(io: Io, client_id: Uuid, policy: DirectoryPolicy) -> Self {
        Self {
            io,
            acquisitions: AcquisitionTable::new(client_id),
            cleanup: Cleanup::default(),
            directories: Directories::new(policy),
            consistency: ConsistencyChecker::default(),
            recent_conflicts: RecentConflicts::default(),
            counters: LockCounters::default(),
            deferred_creates: Vec::new(),
            unwatched_holders: VecDeque::new(),
        }
    }

    /// The acquisition's current node, if the current session owns it.
    pub fn get_live_node(&self, id: AcquisitionId) -> Option<&CurrentNode> {
        let current = self.acquisitions.get(id)?.node_state.current()?;
        (Some(current.node.session) == self.io.session.id()).then_some(current)
    }

    /// Logs a change of the acquisition's state.
    pub fn trace(&mut self, id: AcquisitionId, text: fmt::Arguments<'_>) {
        if let Some(acquisition) = self.acquisitions.get(id) {
            self.io.trace(
                acquisition.params.describe_lock(),
                format_args!("acquisition {} {text}", id.0),
            );
        }
    }
}
