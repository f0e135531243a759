//! This client's guards on one lock, lost or not, so that a grant needs no scan.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use crate::engine::ids::AcquisitionId;
use crate::layout::name::Mode;

/// All guards that exist together have one mode.
pub struct LocalGuards {
    mode: Mode,
    ids: BTreeSet<AcquisitionId>,
    /// The guards whose node is deleted. They block local waiters only.
    without_node: FxHashSet<AcquisitionId>,
}

impl LocalGuards {
    pub fn new() -> Self {
        Self { mode: Mode::Exclusive, ids: BTreeSet::new(), without_node: FxHashSet::default() }
    }

    pub fn add(&mut self, id: AcquisitionId, mode: Mode) {
        self.mode = mode;
        self.ids.insert(id);
    }

    pub fn remove(&mut self, id: AcquisitionId) {
        self.ids.remove(&id);
        self.without_node.remove(&id);
    }

    pub fn downgrade(&mut self) {
        self.mode = Mode::Shared;
    }

    pub fn on_node_lost(&mut self, id: AcquisitionId) {
        self.without_node.insert(id);
    }

    pub fn list_ids(&self) -> impl Iterator<Item = AcquisitionId> {
        self.ids.iter().copied()
    }

    /// The guards' mode and number.
    pub fn count_all(&self) -> (Mode, usize) {
        (self.mode, self.ids.len())
    }

    /// The guards' mode, and the number of those that other clients can see.
    pub fn count_with_nodes(&self) -> (Mode, usize) {
        (self.mode, self.ids.len() - self.without_node.len())
    }
}
