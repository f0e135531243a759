//! Creates, reads and discards an acquisition's nodes. A function that changes what a queue must
//! know returns a [`NodeEvent`].

use std::mem;
use std::time::Duration;

use log::Level;

use super::acquisition::{Acquisition, CurrentNode, NodeState, Prefetch};
use super::cleanup::FinishedDelete;
use super::context::LockContext;
use super::hold;
use super::node::LockNode;
use crate::Error;
use crate::connection::{ErrorCode, Reply, Response, ServerRequest};
use crate::engine::directory::is_sequence_exhausted;
use crate::engine::ids::{AcquisitionId, NodeId};
use crate::engine::reply_target::ReplyTarget;
use crate::engine::session::Priority;
use crate::engine::timers::Timer;
use crate::layout::name::Kind;
use crate::layout::queue_path::QueuePath;

/// The longest that a create is deferred, and so the most that this can cost a waiter in order.
const MAX_CREATE_DELAY: Duration = Duration::from_millis(10);

/// What has happened to one acquisition's node.
pub enum NodeEvent {
    /// The node exists, with this sequence number.
    Created(i32),
    /// A node of the current session has replaced it.
    Migrated,
    /// The node is deleted. A holder is lost, and a waiter has requested a new node.
    Lost,
    /// Other contenders prevent its creation: they hold the naive lock, or are in a directory that
    /// must be renewed.
    Blocked,
    CreateFailed(Error),
}

/// Creates the first node of each waiter that has none, as soon as that is possible.
pub fn request_nodes(cx: &mut LockContext, ids: impl IntoIterator<Item = AcquisitionId>) {
    for id in ids {
        if let Some(NodeState::Absent) =
            cx.acquisitions.get_waiter(id).map(|waiter| &waiter.node_state)
        {
            cx.acquisitions.replace_node_state(id, NodeState::Requested);
        }
        send_requested_create(cx, id);
    }
}

/// Sends the create of a requested node, if there is a connection and the directory accepts it.
pub fn send_requested_create(cx: &mut LockContext, id: AcquisitionId) {
    let Some(acquisition) = cx.acquisitions.get(id) else { return };
    if !matches!(acquisition.node_state, NodeState::Requested) || cx.io.session.id().is_none() {
        return;
    }
    let (dir, priority) = (&acquisition.params.dir, acquisition.priority());
    if cx.directories.prepare_create(dir, id, priority, &mut cx.io)
        && let Some(node) = send_create(cx, id, None, ReplyTarget::CreateNode)
    {
        cx.acquisitions.replace_node_state(id, NodeState::Creating(node));
    }
}

/// Sends the create of a node on the current session. Without a `sequence`, the server assigns one.
pub fn send_create(
    cx: &mut LockContext,
    id: AcquisitionId,
    sequence: Option<i32>,
    target: fn(NodeId) -> ReplyTarget,
) -> Option<LockNode> {
    let (session, node_id) = (cx.io.session.id()?, cx.acquisitions.issue_node_id());
    let acquisition = cx.acquisitions.get(id)?;
    let (QueuePath { dir, key_hash }, kind) =
        (acquisition.params.queue_path(), acquisition.params.kind);
    let node = LockNode { id: node_id, session, dir, key_hash, kind, sequence, is_created: false };
    if !node.has_unique_name() {
        // No listing can tell whose a naive node is, so only the end of its session is sure to remove it.
        cx.io.session.forbid_resume();
    }
    cx.io.send(
        node.build_create(&acquisition.params.data),
        target(node_id),
        acquisition.priority(),
    );
    cx.trace(id, format_args!("is creating node {}", node_id.0));
    Some(node)
}

/// Delays the waiter's create for up to [`MAX_CREATE_DELAY`], to send it together with later ones.
pub fn defer_create(cx: &mut LockContext, id: AcquisitionId) {
    if cx.deferred_creates.is_empty() {
        let deadline = cx.io.now() + MAX_CREATE_DELAY;
        cx.io.timers().set(Timer::DeferredCreates, deadline);
    }
    cx.deferred_creates.push(id);
}

pub fn flush_deferred_creates(cx: &mut LockContext) {
    let ids = mem::take(&mut cx.deferred_creates);
    request_nodes(cx, ids);
}

/// The acquisition that still waits for the reply to the create of `node_id`. For a node that was
/// discarded in the meantime, it passes `reply` to the cleanup.
pub fn find_create_owner(
    cx: &mut LockContext,
    node_id: NodeId,
    reply: &Reply,
) -> Option<AcquisitionId> {
    let owner = cx.acquisitions.find_owner(node_id);
    if owner.is_none() {
        let finished = cx.cleanup.handle_create_reply(node_id, reply, &mut cx.io);
        finish_deletes(cx, finished);
    }
    owner
}

pub fn handle_create_reply(
    cx: &mut LockContext,
    id: AcquisitionId,
    reply: Reply,
) -> Option<NodeEvent> {
    let acquisition = cx.acquisitions.get_mut(id)?;
    // A listing can overtake this reply, and has then reported the node already.
    let NodeState::Creating(node) = &acquisition.node_state else { return None };
    let (dir, kind) = (node.dir.clone(), node.kind);
    match reply {
        Ok(response) => {
            let Some(sequence) = node.parse_sequence(&response) else {
                cx.io.reject_response("create", &dir, &response);
                return None;
            };
            if let Response::Created(_, czxid) = response {
                acquisition.token = czxid.map(Ok);
            }
            on_node_found(cx, id, sequence)
        }
        Err(ErrorCode::NoNode) => {
            if let NodeState::Creating(node) =
                cx.acquisitions.replace_node_state(id, NodeState::Requested)
            {
                cx.cleanup.verify_failed_create(node, &mut cx.io);
            }
            if let Err(error) = cx.directories.on_missing(&dir) {
                return Some(NodeEvent::CreateFailed(error));
            }
            if !cx.directories.park_if_creating(&dir, id) {
                send_requested_create(cx, id);
            }
            None
        }
        Err(code) => {
            cx.acquisitions.replace_node_state(id, NodeState::Absent);
            Some(match code {
                ErrorCode::NodeExists if kind == Kind::Naive => NodeEvent::Blocked,
                code => NodeEvent::CreateFailed(code.to_error("create a node in", &dir)),
            })
        }
    }
}

/// The create's reply or a listing has shown the acquisition's first node, with this number.
pub fn on_node_found(cx: &mut LockContext, id: AcquisitionId, sequence: i32) -> Option<NodeEvent> {
    if !cx.acquisitions.is_creating(id) {
        return None;
    }
    let NodeState::Creating(mut node) =
        cx.acquisitions.replace_node_state(id, NodeState::Requested)
    else {
        return None;
    };
    node.mark_created(sequence);
    if is_sequence_exhausted(sequence) {
        cx.acquisitions.get_mut(id)?.token = None;
        cx.directories.start_renewal(&node.dir, id, &mut cx.io);
        discard_node(cx, id, node);
        return None;
    }
    cx.directories.confirm_exists(&node.dir, cx.io.now());
    if !cx.io.session.has_seen_zxid() {
        // The zxid check needs a `Stat`, which neither a listing nor every create returns.
        let read = ServerRequest::Get { path: node.dir.to_string(), watch: false };
        cx.io.send_and_ignore_reply(read);
    }
    set_current_node(cx, id, node);
    Some(NodeEvent::Created(sequence))
}

pub fn set_current_node(cx: &mut LockContext, id: AcquisitionId, node: LockNode) {
    let (uuid, sequence) = (node.id.0, node.sequence.unwrap_or_default());
    cx.trace(id, format_args!("has node {uuid} with sequence number {sequence}"));
    let listed_after = cx.io.session.issue_request_id();
    let current = CurrentNode { node, listed_after, is_watched: false };
    cx.acquisitions.replace_node_state(id, NodeState::Created(current));
}

/// Discards the waiter's nodes. It has none until it is passed to [`request_nodes`] again.
pub fn withdraw_waiter(cx: &mut LockContext, id: AcquisitionId) {
    if let Some(acquisition) = cx.acquisitions.get_mut(id) {
        acquisition.token = None;
    }
    cx.trace(id, format_args!("gives up its queue position"));
    discard_nodes(cx, id);
}

/// The acquisition's node is deleted or unusable: a holder is lost, and a waiter queues again.
pub fn on_node_lost(cx: &mut LockContext, id: AcquisitionId, reason: &str) -> NodeEvent {
    if let Some(waiter) = cx.acquisitions.get_waiter(id) {
        let params = &waiter.params;
        cx.io.log(
            Level::Info,
            format_args!("queueing again for {}: {reason}", params.describe_lock()),
        );
        withdraw_waiter(cx, id);
        request_nodes(cx, [id]);
    } else {
        discard_nodes(cx, id);
        hold::mark_lost(cx, id, reason);
    }
    NodeEvent::Lost
}

/// Keeps only the acquisition's current node, because an unanswered create may or may not exist.
pub fn on_disconnected(cx: &mut LockContext, id: AcquisitionId) -> Option<NodeEvent> {
    cx.acquisitions.get_mut(id)?.prefetch = Prefetch::Absent;
    let state = match cx.acquisitions.replace_node_state(id, NodeState::Absent) {
        NodeState::Creating(node) => {
            discard_node(cx, id, node);
            NodeState::Requested
        }
        NodeState::Migrating { current, replacement } => {
            discard_node(cx, id, replacement);
            NodeState::Created(current)
        }
        state => state,
    };
    let is_naive = state.current().is_some_and(|current| !current.node.has_unique_name());
    cx.acquisitions.replace_node_state(id, state);
    if !is_naive {
        None
    } else if cx.acquisitions.is_waiting(id) {
        Some(on_node_lost(cx, id, "a naive lock's node ends with its connection"))
    } else {
        // The node stays until the release, because the holder may still be working.
        hold::mark_lost(cx, id, "a naive lock ends with its connection");
        None
    }
}

/// Reads the token if it is unknown. Without a node on the current session, a migration reads it.
pub fn fetch_token(cx: &mut LockContext, id: AcquisitionId) {
    if let Some(acquisition) = cx.acquisitions.get_mut(id)
        && !matches!(acquisition.token, Some(Ok(_)))
    {
        acquisition.token = None;
        read_own_node(cx, id, false);
    }
}

pub fn watch_own_node(cx: &mut LockContext, id: AcquisitionId) {
    read_own_node(cx, id, true);
}

/// A watch has fired for the node's name. It may concern an earlier node, so this reads it again.
pub fn on_own_node_event(cx: &mut LockContext, id: AcquisitionId) {
    if cx.get_live_node(id).is_some_and(|current| current.is_watched) {
        watch_own_node(cx, id);
    }
}

pub fn handle_own_node_reply(
    cx: &mut LockContext,
    id: AcquisitionId,
    reply: Reply,
) -> Option<NodeEvent> {
    let acquisition = cx.acquisitions.get_mut(id)?;
    let is_naive = acquisition.params.kind == Kind::Naive;
    let token = match reply {
        Ok(Response::Data(data, stat))
            if !is_naive || data == acquisition.params.data.as_bytes() =>
        {
            Ok(stat.czxid)
        }
        Ok(Response::Data(..)) | Err(ErrorCode::NoNode) => {
            if is_naive {
                // The name may be the next holder's, so it must not be deleted.
                cx.acquisitions.replace_node_state(id, NodeState::Absent);
            }
            return Some(on_node_lost(cx, id, "its node is gone"));
        }
        Ok(_) => return None,
        Err(code) => Err(code.to_error("read the holder's node in", &acquisition.params.dir)),
    };
    // After a migration the token is known, and this node's czxid is not it.
    acquisition.token.get_or_insert(token);
    cx.io.wake(id);
    None
}

/// Hands all of the acquisition's nodes to the cleanup.
pub fn discard_nodes(cx: &mut LockContext, id: AcquisitionId) {
    match cx.acquisitions.replace_node_state(id, NodeState::Absent) {
        NodeState::Creating(node) => discard_node(cx, id, node),
        NodeState::Created(current) | NodeState::MigrationRefused(current) => {
            discard_node(cx, id, current.node);
        }
        NodeState::Migrating { current, replacement } => {
            discard_node(cx, id, replacement);
            discard_node(cx, id, current.node);
        }
        NodeState::Absent | NodeState::Requested => {}
    }
}

pub fn discard_node(cx: &mut LockContext, id: AcquisitionId, node: LockNode) {
    let Some(acquisition) = cx.acquisitions.get_mut(id) else { return };
    // Other contenders may be waiting for the node of an acquisition that has ended.
    let has_ended = !acquisition.is_waiting() && !acquisition.is_granted();
    let priority = if has_ended { Priority::Urgent } else { Priority::Background };
    if cx.cleanup.discard(id, node, priority, &mut cx.io) {
        acquisition.pending_delete_count += 1;
    }
}

pub fn finish_deletes(cx: &mut LockContext, deletes: impl IntoIterator<Item = FinishedDelete>) {
    for FinishedDelete { owner, was_deleted_by_other } in deletes {
        let Some(acquisition) = cx.acquisitions.get_mut(owner) else { continue };
        acquisition.pending_delete_count -= 1;
        if was_deleted_by_other && acquisition.is_finished() {
            hold::mark_lost(cx, owner, "its node is gone");
        }
        remove_if_finished(cx, owner);
    }
}

/// Removes a released acquisition that has no node left, and wakes the thread that waits for that.
pub fn remove_if_finished(cx: &mut LockContext, id: AcquisitionId) {
    if cx.acquisitions.get(id).is_some_and(Acquisition::is_finished) {
        cx.trace(id, format_args!("has no node left"));
        cx.acquisitions.remove(id);
        cx.io.wake(id);
    }
}

fn read_own_node(cx: &mut LockContext, id: AcquisitionId, watch: bool) {
    let Some(acquisition) = cx.acquisitions.get_mut(id) else { return };
    let priority = acquisition.priority();
    if let Some(current) = acquisition.node_state.current_mut()
        && Some(current.node.session) == cx.io.session.id()
    {
        current.is_watched |= watch;
        let request = ServerRequest::Get { path: current.node.path(), watch };
        cx.io.send(request, ReplyTarget::ReadOwnNode(id, current.node.id), priority);
    }
}
