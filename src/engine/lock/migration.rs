//! Moves a queue position to a new session, or from a writer's node to a reader's:
//!
//! 1. Create a replacement node with the current node's sequence number.
//! 2. Verify the old node, by rewriting its data. Success proves that the position was never empty,
//!    and makes every client that watches the old node list again.
//! 3. Delete the old node.
//!
//! `Engine::send_due_requests` starts a migration, through [`start_if_needed`].

use std::time::Duration;

use log::Level;

use super::acquisition::{CurrentNode, NodeState};
use super::context::LockContext;
use super::hold;
use super::nodes::{self, NodeEvent};
use crate::connection::{ErrorCode, Reply, Response};
use crate::engine::ids::AcquisitionId;
use crate::engine::reply_target::ReplyTarget;
use crate::engine::session::Priority;
use crate::engine::timers::Timer;

const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Takes step 1, if the current node belongs to another session or is of another kind.
pub fn start_if_needed(cx: &mut LockContext, id: AcquisitionId) {
    let (Some(session), Some(acquisition)) = (cx.io.session.id(), cx.acquisitions.get(id)) else {
        return;
    };
    let (NodeState::Created(current) | NodeState::MigrationRefused(current)) =
        &acquisition.node_state
    else {
        return;
    };
    let node = &current.node;
    let is_outdated = node.session != session || node.kind != acquisition.params.kind;
    if !is_outdated || !node.has_unique_name() {
        return;
    }
    let sequence = node.sequence;
    if let Some(replacement) = nodes::send_create(cx, id, sequence, ReplyTarget::CreateReplacement)
        && let NodeState::Created(current) | NodeState::MigrationRefused(current) =
            cx.acquisitions.replace_node_state(id, NodeState::Absent)
    {
        cx.acquisitions.replace_node_state(id, NodeState::Migrating { current, replacement });
    }
}

/// Takes step 2, after the reply to step 1.
pub fn handle_create_reply(
    cx: &mut LockContext,
    id: AcquisitionId,
    reply: Reply,
) -> Option<NodeEvent> {
    let NodeState::Migrating { current, mut replacement } =
        cx.acquisitions.replace_node_state(id, NodeState::Absent)
    else {
        cx.io.effects.report_bug("a replacement node was created outside a migration");
        return None;
    };
    if let Err(code) = reply {
        if code == ErrorCode::NoNode {
            cx.cleanup.verify_failed_create(replacement, &mut cx.io);
        }
        return on_refused(cx, id, current, &code);
    }
    replacement.is_created = true;
    let request = current.node.build_rewrite(&cx.acquisitions.get(id)?.params.data);
    cx.io.send(request, ReplyTarget::VerifyOldNode(replacement.id), Priority::Urgent);
    cx.acquisitions.replace_node_state(id, NodeState::Migrating { current, replacement });
    None
}

/// Takes step 3, after the reply to step 2.
pub fn handle_verify_reply(
    cx: &mut LockContext,
    id: AcquisitionId,
    reply: Reply,
) -> Option<NodeEvent> {
    let result = match reply {
        Ok(Response::Set(stat)) => Ok(stat),
        Err(code) => Err(code),
        Ok(response) => {
            cx.io.reject_response("setData", &cx.acquisitions.get(id)?.params.dir, &response);
            return None;
        }
    };
    let NodeState::Migrating { current, replacement } =
        cx.acquisitions.replace_node_state(id, NodeState::Absent)
    else {
        cx.io.effects.report_bug("a node was verified outside a migration");
        return None;
    };
    match result {
        Ok(stat) => {
            // Only the first migration can lack the token, and its old node is the sequential one.
            let token = &mut cx.acquisitions.get_mut(id)?.token;
            if !matches!(token, Some(Ok(_))) {
                *token = Some(Ok(stat.czxid));
            }
            nodes::discard_node(cx, id, current.node);
            nodes::set_current_node(cx, id, replacement);
            hold::on_migrated(cx, id);
            Some(NodeEvent::Migrated)
        }
        Err(code) => {
            nodes::discard_node(cx, id, replacement);
            on_refused(cx, id, current, &code)
        }
    }
}

/// Asks for a resume of the node's session. Without one, a waiter queues again. A holder retries,
/// unless its node is gone.
fn on_refused(
    cx: &mut LockContext,
    id: AcquisitionId,
    current: CurrentNode,
    code: &ErrorCode,
) -> Option<NodeEvent> {
    let error = code.to_error("migrate a node in", &current.node.dir);
    let session = current.node.session;
    cx.acquisitions.replace_node_state(id, NodeState::MigrationRefused(current));
    if *code == ErrorCode::NoNode {
        return Some(nodes::on_node_lost(cx, id, "its node is gone"));
    }
    if cx.io.session.request_resume(session) {
        cx.trace(id, format_args!("waits for a resume: {error}"));
    } else if cx.acquisitions.is_waiting(id) {
        return Some(nodes::on_node_lost(cx, id, "the server refused to migrate its node"));
    } else {
        cx.io.log(Level::Warn, format_args!("{error}"));
    }
    let deadline = cx.io.now() + RETRY_DELAY;
    cx.io.timers().set_no_later_than(Timer::MigrationRetry, deadline);
    None
}
