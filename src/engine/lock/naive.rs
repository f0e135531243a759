//! The single-node lock: every waiter watches the node, and races to create it when it is deleted.

use std::collections::BTreeSet;
use std::mem;

use rustc_hash::FxHashMap;

use super::context::LockContext;
use super::lifecycle;
use super::nodes::{self, NodeEvent};
use crate::Error;
use crate::connection::{ErrorCode, Reply, RequestId, Response, ServerRequest};
use crate::engine::ids::AcquisitionId;
use crate::engine::reply_target::ReplyTarget;
use crate::engine::session::Priority;
use crate::layout::name::NAIVE;
use crate::layout::path::Dir;
use crate::layout::queue_path::QueuePath;

#[derive(Default)]
pub struct NaiveQueue {
    dir: Dir,
    /// The local guard, lost or not.
    holder: Option<AcquisitionId>,
    /// The waiters that have created the node. There are several only if somebody deleted it.
    creators: BTreeSet<AcquisitionId>,
    /// The waiters that found the node to exist.
    blocked: BTreeSet<AcquisitionId>,
    /// The waiters that have deleted their node, until the local guard is dropped.
    withdrawn: BTreeSet<AcquisitionId>,
    pending_watches: FxHashMap<RequestId, AcquisitionId>,
}

impl NaiveQueue {
    pub fn new(dir: Dir) -> Self {
        Self { dir, ..Self::default() }
    }

    pub fn has_guard(&self) -> bool {
        self.holder.is_some()
    }

    /// Grants the waiter that has created the node. Call it after every change.
    pub fn process_waiters(&mut self, cx: &mut LockContext) {
        self.creators.retain(|&id| cx.acquisitions.is_waiting(id));
        if let (None, Some(&id)) = (self.holder, self.creators.first())
            && cx.get_live_node(id).is_some()
            && lifecycle::is_lease_sufficient(cx)
        {
            lifecycle::grant(cx, id);
            self.holder = self.creators.pop_first();
        }
        if self.has_guard() {
            // The guard's node was deleted, but the guard still blocks local waiters. Other clients may pass.
            for id in mem::take(&mut self.creators) {
                nodes::withdraw_waiter(cx, id);
                self.withdrawn.insert(id);
                lifecycle::mark_blocked_or_fail(cx, id);
            }
        }
    }

    pub fn add_checked_waiter(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        if self.has_guard() || self.blocked.contains(&id) {
            lifecycle::mark_blocked_or_fail(cx, id);
        }
    }

    pub fn remove_acquisition(&mut self, id: AcquisitionId, cx: &mut LockContext) {
        for set in [&mut self.creators, &mut self.blocked, &mut self.withdrawn] {
            set.remove(&id);
        }
        if self.holder.take_if(|holder| *holder == id).is_some() {
            nodes::request_nodes(cx, mem::take(&mut self.withdrawn));
        }
    }

    pub fn handle_node_event(&mut self, id: AcquisitionId, event: NodeEvent, cx: &mut LockContext) {
        match event {
            NodeEvent::Created(_) => _ = self.creators.insert(id),
            NodeEvent::Lost => _ = self.creators.remove(&id),
            NodeEvent::Blocked => {
                lifecycle::mark_blocked_or_fail(cx, id);
                if cx.acquisitions.is_waiting(id) {
                    let request = ServerRequest::Get { path: self.node_path(), watch: true };
                    let target = ReplyTarget::WatchContender(
                        QueuePath::new(self.dir.clone(), None),
                        NAIVE.into(),
                    );
                    self.pending_watches.insert(cx.io.send(request, target, Priority::Urgent), id);
                    self.blocked.insert(id);
                }
            }
            NodeEvent::CreateFailed(error) => lifecycle::fail_waiter(cx, id, error),
            NodeEvent::Migrated => {}
        }
    }

    pub fn handle_watch_reply(
        &mut self,
        request_id: RequestId,
        reply: Reply,
        cx: &mut LockContext,
    ) {
        // An earlier queue on this path may have sent the request.
        let Some(id) = self.pending_watches.remove(&request_id) else { return };
        match reply {
            Ok(Response::Data(_, stat)) if stat.ephemeral_owner == 0 => {
                let path = self.node_path();
                let reason =
                    format!("{path} is a persistent node, where a naive lock needs its own");
                lifecycle::fail_waiter(cx, id, Error::InvalidInput(reason));
            }
            Ok(_) => {}
            Err(ErrorCode::NoNode) => nodes::request_nodes(cx, self.blocked.take(&id)),
            Err(code) => lifecycle::fail_waiter(cx, id, code.to_error("watch", &self.node_path())),
        }
    }

    /// Every waiter tries to create the node. This is the herd effect.
    pub fn on_node_changed(&mut self, cx: &mut LockContext) {
        if let Some(holder) = self.holder {
            nodes::on_own_node_event(cx, holder);
        }
        nodes::request_nodes(cx, mem::take(&mut self.blocked));
    }

    /// The watches are gone, so every waiter tries again on the next connection.
    pub fn on_disconnected(&mut self, cx: &mut LockContext) {
        self.pending_watches.clear();
        nodes::request_nodes(cx, mem::take(&mut self.blocked));
    }

    fn node_path(&self) -> String {
        format!("{}/{NAIVE}", self.dir)
    }
}
