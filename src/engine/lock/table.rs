//! All acquisitions of one client, and which of them owns which node.

use std::mem;

use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::acquisition::{Acquisition, AcquisitionParams, NodeState};
use crate::Error;
use crate::clock::Time;
use crate::engine::ids::{AcquisitionId, NodeId, NodeIds, SessionId};
use crate::layout::key::Key;
use crate::layout::name::{Kind, Name};

/// Closing a session is one transaction that names all its nodes, and one above 1 MiB can take the
/// ensemble down.
const MAX_PATH_BYTES: usize = 1_000_000;

pub struct AcquisitionTable {
    /// Each with its share of [`MAX_PATH_BYTES`].
    acquisitions: FxHashMap<AcquisitionId, (Acquisition, usize)>,
    path_bytes: usize,
    index: NodeIndex,
    node_ids: NodeIds,
    /// The ids that had been issued when the current connection opened.
    earlier_node_ids: NodeIds,
}

/// Derived from the acquisitions' node states.
#[derive(Debug, Default, PartialEq)]
struct NodeIndex {
    owners: FxHashMap<NodeId, AcquisitionId>,
    node_counts: FxHashMap<SessionId, usize>,
}

impl AcquisitionTable {
    pub fn new(client_id: Uuid) -> Self {
        let (acquisitions, index) = Default::default();
        let node_ids = NodeIds::new(client_id);
        Self { acquisitions, path_bytes: 0, index, node_ids, earlier_node_ids: node_ids }
    }

    pub fn insert(
        &mut self,
        id: AcquisitionId,
        mut params: AcquisitionParams,
        now: Time,
    ) -> Result<&mut Acquisition, Error> {
        let AcquisitionParams { dir, key, kind, .. } = &params;
        // A writer has two nodes on one session while it downgrades.
        let node_count = if *kind == Kind::Write { 2 } else { 1 };
        let length_prefix = size_of::<i32>();
        let node_path = kind.path(dir, key.as_ref().map(Key::hash), Uuid::nil(), Some(0));
        let path_bytes = node_count * (node_path.len() + length_prefix);
        if self.path_bytes + path_bytes > MAX_PATH_BYTES {
            return Err(Error::LimitExceeded(format!(
                "cannot queue for {}: the node paths of this client's {} holders and waiters \
                 would pass {MAX_PATH_BYTES} bytes; use shorter paths or more clients",
                params.describe_lock(),
                self.acquisitions.len()
            )));
        }
        if *kind == Kind::Naive {
            // All naive nodes have one name, so only the data identifies this acquisition's.
            params.data += &format!(" id={}", self.issue_node_id().0);
        }
        self.path_bytes += path_bytes;
        let entry = (Acquisition::new(id, params, now), path_bytes);
        Ok(&mut self.acquisitions.entry(id).or_insert(entry).0)
    }

    pub fn remove(&mut self, id: AcquisitionId) {
        if let Some((_, path_bytes)) = self.acquisitions.remove(&id) {
            self.path_bytes -= path_bytes;
        }
    }

    pub fn get(&self, id: AcquisitionId) -> Option<&Acquisition> {
        Some(&self.acquisitions.get(&id)?.0)
    }

    pub fn get_mut(&mut self, id: AcquisitionId) -> Option<&mut Acquisition> {
        Some(&mut self.acquisitions.get_mut(&id)?.0)
    }

    /// The acquisition, if it has been neither granted, failed nor released.
    pub fn get_waiter(&self, id: AcquisitionId) -> Option<&Acquisition> {
        self.get(id).filter(|acquisition| acquisition.is_waiting())
    }

    pub fn is_waiting(&self, id: AcquisitionId) -> bool {
        self.get_waiter(id).is_some()
    }

    /// Whether the create of the acquisition's first node is unanswered.
    pub fn is_creating(&self, id: AcquisitionId) -> bool {
        self.get(id).is_some_and(|found| matches!(found.node_state, NodeState::Creating(_)))
    }

    pub fn is_empty(&self) -> bool {
        self.acquisitions.is_empty()
    }

    /// The ids of the matching acquisitions. Holders come first, because their migrations race the
    /// lease, and the rest follow in order of arrival.
    pub fn find_ids(&self, predicate: impl Fn(&Acquisition) -> bool) -> Vec<AcquisitionId> {
        let matching =
            self.acquisitions.values().map(|entry| &entry.0).filter(|found| predicate(found));
        let mut keys: Vec<_> = matching.map(|found| (!found.is_granted(), found.id)).collect();
        keys.sort_unstable();
        keys.into_iter().map(|(_, id)| id).collect()
    }

    /// Sets the acquisition's node state, and returns the previous one.
    pub fn replace_node_state(&mut self, id: AcquisitionId, state: NodeState) -> NodeState {
        let Some((acquisition, _)) = self.acquisitions.get_mut(&id) else {
            return NodeState::Absent;
        };
        self.index.remove(&acquisition.node_state);
        self.index.add(id, &state);
        mem::replace(&mut acquisition.node_state, state)
    }

    pub fn issue_node_id(&mut self) -> NodeId {
        self.node_ids.issue_id()
    }

    /// The id of the create that produced `name`, if this client sent it.
    pub fn find_node_id(&self, name: &Name) -> Option<NodeId> {
        name.uuid.filter(|&uuid| self.node_ids.contains(uuid)).map(NodeId)
    }

    /// `None` once the node is discarded.
    pub fn find_owner(&self, node: NodeId) -> Option<AcquisitionId> {
        self.index.owners.get(&node).copied()
    }

    pub fn count_nodes_on(&self, session: SessionId) -> usize {
        self.index.node_counts.get(&session).copied().unwrap_or(0)
    }

    pub fn on_connected(&mut self) {
        self.earlier_node_ids = self.node_ids;
    }

    pub fn is_from_earlier_connection(&self, node: NodeId) -> bool {
        self.earlier_node_ids.contains(node.0)
    }

    #[cfg(test)]
    pub fn check_invariants(&self, current_session: Option<SessionId>) {
        let mut index = NodeIndex::default();
        for (&id, (acquisition, _)) in &self.acquisitions {
            index.add(id, &acquisition.node_state);
            assert!(!acquisition.is_finished(), "{id:?} is finished, but was not removed");
            for node in acquisition.node_state.nodes() {
                assert!(
                    acquisition.is_waiting() || acquisition.is_granted(),
                    "{id:?} keeps a node"
                );
                let may_get_reply = Some(node.session) == current_session;
                assert!(node.is_created || may_get_reply, "{id:?} waits for a closed connection");
            }
        }
        assert_eq!(index, self.index);
        assert_eq!(self.acquisitions.values().map(|entry| entry.1).sum::<usize>(), self.path_bytes);
    }
}

impl NodeIndex {
    fn add(&mut self, id: AcquisitionId, state: &NodeState) {
        for node in state.nodes() {
            self.owners.insert(node.id, id);
            *self.node_counts.entry(node.session).or_default() += 1;
        }
    }

    fn remove(&mut self, state: &NodeState) {
        for node in state.nodes() {
            self.owners.remove(&node.id);
            match self.node_counts.get_mut(&node.session) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.node_counts.remove(&node.session),
            }
        }
    }
}
