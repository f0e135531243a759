//! Deletes the nodes that no acquisition uses any more, including those whose create got no reply.
//!
//! Such a create is found by listing its directory on the next connection. A server that had already
//! received the create may still apply it later. So the listing is repeated for a while, and any
//! orphan node in it is deleted.
//!
//! A create that has failed with `NoNode` counts as unanswered until the server is known to agree with
//! the quorum on its directory.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::node::LockNode;
use crate::clock::Time;
use crate::connection::{ErrorCode, Reply, ServerRequest};
use crate::engine::consistency;
use crate::engine::directory::Directories;
use crate::engine::ids::{AcquisitionId, NodeId, SessionId};
use crate::engine::io::Io;
use crate::engine::reply_target::ReplyTarget;
use crate::engine::session::{Priority, SessionTimeout};
use crate::engine::timers::Timer;
use crate::layout::path::Dir;

#[derive(Default)]
pub struct Cleanup {
    discarded: FxHashMap<NodeId, DiscardedNode>,
    searches: BTreeMap<Dir, OrphanSearch>,
    /// The longest that any server has granted.
    timeout: SessionTimeout,
}

struct DiscardedNode {
    /// The acquisition that waits for the delete. None does after the create has failed.
    owner: Option<AcquisitionId>,
    node: LockNode,
    priority: Priority,
    /// No connection has ended since it was discarded, so no earlier delete can have removed it.
    is_first_delete: bool,
}

#[derive(Default)]
struct OrphanSearch {
    /// The search ends with the first listing that is requested at this time or later.
    until: Time,
    /// The discarded nodes that count as deleted unless the next listing contains them.
    unconfirmed: Vec<NodeId>,
    /// The sessions that sent the lost creates.
    sessions: FxHashSet<SessionId>,
}

/// A discarded node needs no more work.
pub struct FinishedDelete {
    pub owner: AcquisitionId,
    /// The node was missing before this client deleted it.
    pub was_deleted_by_other: bool,
}

impl Cleanup {
    /// Deletes `node` now, or after the reply to its create, or on the next connection. Returns
    /// whether a [`FinishedDelete`] will follow.
    pub fn discard(
        &mut self,
        owner: AcquisitionId,
        node: LockNode,
        priority: Priority,
        io: &mut Io,
    ) -> bool {
        let is_on_current_session = Some(node.session) == io.session.id();
        if !is_on_current_session && !node.has_unique_name() {
            if node.is_created {
                io.session.delete_on_retired(node.session, node.path(), &mut io.effects);
            }
            return false;
        }
        let is_first_delete = is_on_current_session;
        let discarded = DiscardedNode { owner: Some(owner), node, priority, is_first_delete };
        if discarded.node.is_created {
            discarded.send_delete(io);
        }
        self.discarded.insert(discarded.node.id, discarded);
        true
    }

    /// Handles the reply to the create of a node that was discarded in the meantime.
    pub fn handle_create_reply(
        &mut self,
        id: NodeId,
        reply: &Reply,
        io: &mut Io,
    ) -> Option<FinishedDelete> {
        // A listing can overtake this reply, and the node may even be deleted already.
        let node = &self.discarded.get(&id).filter(|discarded| !discarded.node.is_created)?.node;
        match reply {
            Ok(response) => match node.parse_sequence(response) {
                Some(sequence) => self.on_node_found(id, sequence, io),
                None => io.reject_response("create", &node.dir, response),
            },
            Err(code) => {
                let DiscardedNode { owner, node, .. } = self.discarded.remove(&id)?;
                if *code == ErrorCode::NoNode {
                    self.verify_failed_create(node, io);
                }
                return Some(FinishedDelete { owner: owner?, was_deleted_by_other: false });
            }
        }
        None
    }

    /// The create of `node` has failed with `NoNode`. Keeps it until [`Self::confirm_failed_create`], so
    /// that the next connection searches for it if this one ends first.
    pub fn verify_failed_create(&mut self, node: LockNode, io: &mut Io) {
        consistency::check_failed_create(&node.dir, node.id, io);
        let discarded =
            DiscardedNode { owner: None, node, priority: Priority::Urgent, is_first_delete: false };
        self.discarded.insert(discarded.node.id, discarded);
    }

    /// The server agrees with the quorum, so the node was not created, unless a listing has shown it.
    pub fn confirm_failed_create(&mut self, id: NodeId) {
        if self.discarded.get(&id).is_some_and(|discarded| !discarded.node.is_created) {
            self.discarded.remove(&id);
        }
    }

    /// The check for the node `id` cannot get through, so its session ends. The directory is paused
    /// meanwhile, because another failed create would end the next session too.
    pub fn abandon_verification(&self, id: NodeId, directories: &mut Directories, io: &mut Io) {
        if let Some(DiscardedNode { node, .. }) = self.discarded.get(&id) {
            let reason = ErrorCode::TooLarge.to_error("read", &node.dir).to_string();
            io.session.ensure_session_ends(node.session, &reason, &mut io.effects);
            directories.pause(&node.dir, io.now() + self.timeout.transfer_refusal_period(), io);
        }
    }

    /// The discarded node exists, with this sequence number.
    pub fn on_node_found(&mut self, id: NodeId, sequence: i32, io: &mut Io) {
        if let Some(discarded) = self.discarded.get_mut(&id).filter(|found| !found.node.is_created)
        {
            discarded.node.mark_created(sequence);
            discarded.send_delete(io);
        }
    }

    pub fn handle_delete_reply(
        &mut self,
        id: NodeId,
        reply: &Reply,
        directories: &mut Directories,
        io: &mut Io,
    ) -> Option<FinishedDelete> {
        let Some(DiscardedNode { node, is_first_delete, .. }) = self.discarded.get(&id) else {
            io.effects.report_bug("a node was deleted twice");
            return None;
        };
        let was_missing = matches!(reply, Err(ErrorCode::NoNode));
        if let Err(code) = reply
            && !was_missing
        {
            if *code == ErrorCode::NoAuth {
                directories.record_delete_denial(&node.dir);
            }
            // The node cannot be deleted, so only the end of its session removes it.
            let error = code.to_error("delete a node in", &node.dir);
            io.session.ensure_session_ends(node.session, &error.to_string(), &mut io.effects);
        }
        self.finish_delete(id, was_missing && *is_first_delete)
    }

    /// Gives up the naive nodes, whose name may be the next holder's after the reconnect.
    pub fn on_disconnected(&mut self) -> Vec<FinishedDelete> {
        self.discarded.values_mut().for_each(|discarded| discarded.is_first_delete = false);
        let naive_nodes =
            self.discarded.extract_if(|_, discarded| !discarded.node.has_unique_name());
        naive_nodes
            .filter_map(|(_, discarded)| discarded.owner)
            .map(|owner| FinishedDelete { owner, was_deleted_by_other: false })
            .collect()
    }

    /// Deletes the nodes whose full names are known, and searches for the others.
    pub fn on_connected(&mut self, timeout: SessionTimeout, io: &mut Io) {
        self.timeout = self.timeout.max(timeout);
        for (&id, discarded) in &mut self.discarded {
            let node = &mut discarded.node;
            if !node.is_created {
                self.searches.entry(node.dir.clone()).or_default().sessions.insert(node.session);
            }
            if Some(node.session) == io.session.id() {
                // Nodes may migrate back to a resumed session, whose total path length is limited.
                discarded.priority = Priority::Urgent;
            }
            if node.sequence.is_some() {
                node.is_created = true;
                discarded.send_delete(io);
            } else {
                self.searches.entry(node.dir.clone()).or_default().unconfirmed.push(id);
            }
        }
        // This connection may have resumed the session of any lost create.
        for search in self.searches.values_mut() {
            search.until = io.now() + self.timeout.orphan_search_duration();
        }
        self.search_for_orphans(io);
    }

    /// Lists each directory that is being searched. `listing.rs` acts on the nodes in the replies.
    pub fn search_for_orphans(&mut self, io: &mut Io) {
        for dir in self.searches.keys() {
            let request = ServerRequest::List { path: dir.to_string(), watch: false };
            io.send(request, ReplyTarget::OrphanSearch(dir.clone(), io.now()), Priority::Urgent);
        }
        self.schedule_search(io);
    }

    /// Call it after the nodes in a search's listing have been handled.
    pub fn finish_search_listing(&mut self, dir: &Dir, requested_at: Time) -> Vec<FinishedDelete> {
        let Some(search) = self.searches.get_mut(dir) else { return Vec::new() };
        let mut unconfirmed = std::mem::take(&mut search.unconfirmed);
        if search.until <= requested_at {
            self.searches.remove(dir);
        }
        // A create that is applied later still ends with its session, or is found as an orphan.
        unconfirmed.retain(|id| self.discarded.get(id).is_some_and(|found| !found.node.is_created));
        unconfirmed.into_iter().filter_map(|id| self.finish_delete(id, false)).collect()
    }

    /// The listing of `dir` has failed with `NoNode`. If the server is inconsistent, that hides the orphan
    /// nodes of a resumed session.
    pub fn check_search_directory(&self, dir: &Dir, io: &mut Io) {
        if let (Some(search), Some(session)) = (self.searches.get(dir), io.session.id())
            && search.sessions.contains(&session)
        {
            consistency::check_missing_directory(dir, io);
        }
    }

    /// The listing of `dir` has failed with `code`, so only the end of their session removes its orphan
    /// nodes. The next [`Self::finish_search_listing`] ends the search.
    pub fn abandon_search(&mut self, dir: &Dir, code: &ErrorCode, io: &mut Io) {
        let Some(search) = self.searches.get_mut(dir) else { return };
        search.until = Time::ZERO;
        let reason = code.to_error("list", dir).to_string();
        for &session in &search.sessions {
            io.session.ensure_session_ends(session, &reason, &mut io.effects);
        }
    }

    /// Deletes a node whose create was applied after the search for it. The reply is ignored, so
    /// the search starts again.
    pub fn delete_orphan(&mut self, dir: &Dir, child: &str, io: &mut Io) {
        io.trace(dir, format_args!("deleting the orphan node {child}"));
        io.send_and_ignore_reply(ServerRequest::Delete {
            path: format!("{dir}/{child}"),
            version: None,
        });
        let until = io.now() + self.timeout.orphan_search_duration();
        self.searches.entry(dir.clone()).or_default().until = until;
        self.schedule_search(io);
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.discarded.contains_key(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.discarded.is_empty()
    }

    #[cfg(test)]
    pub fn owners(&self) -> impl Iterator<Item = AcquisitionId> {
        self.discarded.values().filter_map(|discarded| discarded.owner)
    }

    fn schedule_search(&self, io: &mut Io) {
        if !self.searches.is_empty() {
            let deadline = io.now() + self.timeout.orphan_search_interval();
            io.timers().set_no_later_than(Timer::OrphanSearch, deadline);
        }
    }

    fn finish_delete(&mut self, id: NodeId, was_deleted_by_other: bool) -> Option<FinishedDelete> {
        Some(FinishedDelete { owner: self.discarded.remove(&id)?.owner?, was_deleted_by_other })
    }
}

impl DiscardedNode {
    fn send_delete(&self, io: &mut Io) {
        let request = ServerRequest::Delete { path: self.node.path(), version: None };
        io.send(request, ReplyTarget::DeleteNode(self.node.id), self.priority);
    }
}
