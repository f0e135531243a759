//! The quorum's tree and sessions, and which acquisition each lock node belongs to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use uuid::Uuid;

use super::acquisition::{SimAcquisition, parse_acquisition_id};
use super::context::Context;
use super::ids::SimAcquisitionId;
use super::multi::{split_reply, split_request};
use crate::clock::Time;
use crate::connection::{ConnectionEvent, CreateMode, Reply, Response, ServerRequest};
use crate::layout::name::{NAIVE, Name};
use crate::layout::path::ancestors_and_self;
use crate::testing::ensemble::{Ensemble, SessionId};
use crate::testing::tree::{Znode, split};

/// The first sequence number that no client may hold.
pub const FIRST_UNUSABLE_SEQUENCE: i32 = i32::MAX - (1 << 20);

pub struct Quorum {
    ensemble: Ensemble,
    /// The session of foreign clients and operators, which never expires.
    external_session: SessionId,
    histories: BTreeMap<SimAcquisitionId, NodeHistory>,
    /// Every directory that a client has ever removed.
    removed_directories: BTreeSet<String>,
    has_seen_tampering: bool,
    last_delete_time: Time,
}

#[derive(Default)]
struct NodeHistory {
    /// Every lock node created for the acquisition.
    nodes: Vec<LockNode>,
    /// The lock node that the client last relied on.
    current_node: Option<LockNode>,
    /// The rank of the acquisition's first lock node.
    first_rank: Option<i64>,
    /// A server rejected a step of its migration, so the acquisition may lose its queue position.
    was_rejected: bool,
    /// An operator deleted one of the acquisition's lock nodes.
    is_tampered: bool,
}

/// A lock node that was created for an acquisition.
#[derive(Clone, Debug)]
pub struct LockNode {
    pub path: String,
    pub sequence: i32,
    /// The czxid of the sequential node that this node is or replaces. That is its rank in the
    /// queue and its expected fencing token.
    pub rank: i64,
    uuid: Option<Uuid>,
    czxid: i64,
}

/// Sessions.
impl Quorum {
    pub fn new(cx: &mut Context) -> Self {
        let mut ensemble = Ensemble::new();
        let external_session = ensemble.open(Duration::MAX, Time::ZERO);
        let (histories, removed_directories) = Default::default();
        let mut quorum = Self {
            ensemble,
            external_session,
            histories,
            removed_directories,
            has_seen_tampering: false,
            last_delete_time: Time::ZERO,
        };
        ancestors_and_self(cx.scenario().operator_dir)
            .for_each(|dir| quorum.create_directory(dir, cx));
        quorum
    }

    pub fn ensemble(&self) -> &Ensemble {
        &self.ensemble
    }

    pub fn open_session(&mut self, timeout: Duration, now: Time) -> SessionId {
        self.ensemble.open(timeout, now)
    }

    pub fn resume_session(&mut self, session: SessionId, timeout: Duration, now: Time) -> bool {
        self.ensemble.resume(session, timeout, now)
    }

    pub fn touch_session(&mut self, session: SessionId, now: Time) {
        self.ensemble.touch(session, now);
    }

    pub fn close_session(&mut self, session: SessionId) {
        self.ensemble.close(session);
    }

    pub fn expire_sessions(&mut self, now: Time) {
        self.ensemble.expire(now);
    }

    pub fn take_events(&mut self) -> Vec<(SessionId, ConnectionEvent)> {
        self.ensemble.take_events()
    }

    pub fn is_external_session(&self, session: SessionId) -> bool {
        session == self.external_session
    }
}

/// The tree.
impl Quorum {
    pub fn last_delete_time(&self) -> Time {
        self.last_delete_time
    }

    /// Applies `request`, and records each new lock node for its acquisition.
    pub fn apply_request(
        &mut self,
        session: SessionId,
        request: ServerRequest,
        cx: &mut Context,
    ) -> Option<Reply> {
        if !request.is_write() {
            return self.ensemble.apply(session, request, cx.now());
        }
        let mut reply = self.ensemble.apply(session, request.clone(), cx.now())?;
        for (part, reply) in split_request(&request).iter().zip(split_reply(&reply)) {
            if let Ok(Response::Deleted) = reply {
                self.last_delete_time = cx.now();
            }
            match (part, reply) {
                (ServerRequest::Create { mode, .. }, Ok(Response::Created(path, _)))
                    if mode.is_ephemeral() =>
                {
                    self.record_node(path, *mode == CreateMode::EphemeralSequential, cx);
                }
                (ServerRequest::Delete { path, .. }, Ok(_))
                    if session != self.external_session && is_directory(path) =>
                {
                    cx.count_event("removed directories");
                    self.removed_directories.insert(path.clone());
                }
                _ => {}
            }
        }
        if let Ok(Response::Created(path, czxid)) = &mut reply
            && cx.scenario().reports_czxid
        {
            *czxid = self.get_node(path).map(|node| node.stat().czxid);
        }
        Some(reply)
    }

    /// Creates `dir` as an operator does, without the clients' directory mark.
    pub fn create_directory(&mut self, dir: &str, cx: &mut Context) {
        let (path, mode) = (dir.to_owned(), CreateMode::Persistent);
        self.apply_external_request(ServerRequest::Create { path, data: Vec::new(), mode }, cx);
    }

    pub fn removed_directories(&self) -> impl Iterator<Item = &str> {
        self.removed_directories.iter().map(String::as_str)
    }

    pub fn has_seen_tampering(&self) -> bool {
        self.has_seen_tampering
    }

    pub fn apply_external_request(&mut self, request: ServerRequest, cx: &mut Context) {
        self.apply_request(self.external_session, request, cx);
    }

    /// Deletes `path` as an operator, which exempts the node's acquisition from most checks.
    pub fn delete_as_operator(&mut self, path: String, cx: &mut Context) {
        self.has_seen_tampering = true;
        for history in self.histories.values_mut() {
            history.is_tampered |= history.nodes.iter().any(|node| node.path == path);
        }
        self.apply_external_request(ServerRequest::Delete { path, version: None }, cx);
    }

    pub fn set_sequence_counter(&mut self, dir: &str, creates: i32) {
        // A missing directory has no counter.
        _ = self.ensemble.tree.advance_sequence(dir, creates);
    }

    pub fn get_node(&self, path: &str) -> Option<&Znode> {
        self.ensemble.tree.get(path).ok()
    }

    pub fn has_node(&self, node: &LockNode) -> bool {
        self.get_node(&node.path).is_some_and(|found| found.stat().czxid == node.czxid)
    }

    /// Returns the path and parsed name of each lock node in `dir`.
    pub fn list_lock_nodes(&self, dir: &str) -> Vec<(String, Name)> {
        let children = self.get_node(dir).into_iter().flat_map(|node| &node.children);
        children.filter_map(|child| Some((format!("{dir}/{child}"), Name::parse(child)?))).collect()
    }
}

/// The lock nodes of each acquisition.
impl Quorum {
    pub fn add_acquisition(&mut self, id: SimAcquisitionId) {
        self.histories.insert(id, NodeHistory::default());
    }

    pub fn remove_acquisition(&mut self, id: SimAcquisitionId) {
        self.histories.remove(&id);
    }

    /// Records that acquisition `id` relies on its latest node with `uuid`, or on no node.
    pub fn set_current_node(&mut self, id: SimAcquisitionId, uuid: Option<Uuid>) {
        let Some(history) = self.histories.get_mut(&id) else { return };
        let find_node =
            |uuid| history.nodes.iter().rfind(|node| node.uuid.is_none_or(|u| u == uuid));
        history.current_node = uuid.and_then(find_node).cloned();
        // The live session owns the node, or there is none, so no migration is left to fail.
        history.was_rejected = false;
        history.first_rank =
            history.first_rank.or(history.current_node.as_ref().map(|node| node.rank));
    }

    pub fn get_current_node(&self, acquisition: &SimAcquisition) -> Option<&LockNode> {
        self.histories.get(&acquisition.id)?.current_node.as_ref()
    }

    /// Returns the queue rank of `acquisition`, if its current node exists.
    pub fn get_rank(&self, acquisition: &SimAcquisition) -> Option<i64> {
        self.get_current_node(acquisition)
            .filter(|current_node| self.has_node(current_node))
            .map(|current_node| current_node.rank)
    }

    /// Whether the current rank of `acquisition` differs from its first.
    pub fn has_requeued(&self, acquisition: &SimAcquisition) -> bool {
        let first = self.histories.get(&acquisition.id).and_then(|history| history.first_rank);
        self.get_current_node(acquisition)
            .is_some_and(|current_node| Some(current_node.rank) != first)
    }

    /// Whether `path` is the current node of an acquisition.
    pub fn is_current_node(&self, path: &str) -> bool {
        self.histories
            .values()
            .flat_map(|history| &history.current_node)
            .any(|node| node.path == path)
    }

    pub fn record_rejection(&mut self, request: &ServerRequest) {
        let (ServerRequest::Create { data, .. } | ServerRequest::Set { data, .. }) = request else {
            return;
        };
        if let Some(history) = parse_acquisition_id(data).and_then(|id| self.histories.get_mut(&id))
        {
            history.was_rejected = true;
        }
    }

    pub fn was_rejected(&self, acquisition: &SimAcquisition) -> bool {
        self.histories.get(&acquisition.id).is_some_and(|history| history.was_rejected)
    }

    pub fn is_tampered(&self, acquisition: &SimAcquisition) -> bool {
        self.histories.get(&acquisition.id).is_some_and(|history| history.is_tampered)
    }

    fn record_node(&mut self, path: &str, sequential: bool, cx: &mut Context) -> Option<()> {
        let node = self.ensemble.tree.get(path).ok()?;
        let (czxid, name) = (node.stat().czxid, Name::parse(split(path).1));
        let history = self.histories.get_mut(&parse_acquisition_id(&node.data)?)?;
        let (sequence, uuid) = name.map_or((0, None), |name| (name.sequence, name.uuid));
        let is_replacement = name.is_some() && !sequential;
        let original =
            history.current_node.as_ref().filter(|a| is_replacement && a.sequence == sequence);
        let rank = original.map_or(czxid, |current_node| current_node.rank);
        history.nodes.push(LockNode { path: path.to_owned(), sequence, uuid, czxid, rank });
        if is_replacement {
            cx.count_event("replacement nodes");
        } else if sequence < 0 {
            cx.count_event("negative sequence numbers");
        }
        Some(())
    }
}

fn is_directory(path: &str) -> bool {
    let name = split(path).1;
    name != NAIVE && Name::parse(name).is_none()
}
