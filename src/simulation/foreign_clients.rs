//! Clients of other lock libraries. They follow the lock recipe, and access the tree without delay.
//!
//! A foreign client does not mark its node when it gets a permit, so our clients see a stalled
//! waiter.

use std::collections::{BTreeMap, VecDeque};

use uuid::Uuid;

use super::acquisition::{Call, CallResult, SimAcquisition, is_compatible_with};
use super::context::Context;
use super::ids::SimAcquisitionId;
use super::quorum::{LockNode, Quorum};
use crate::connection::{CreateMode, ServerRequest};
use crate::layout::name::Kind;

#[derive(Default)]
pub struct ForeignClients {
    waiting: BTreeMap<SimAcquisitionId, SimAcquisition>,
    woken: VecDeque<SimAcquisitionId>,
}

impl ForeignClients {
    pub fn handle_call(
        &mut self,
        acquisition: SimAcquisition,
        call: Call,
        quorum: &mut Quorum,
        cx: &mut Context,
    ) {
        match call {
            Call::Enqueue => {
                create_lock_node(&acquisition, quorum, cx);
                self.waiting.insert(acquisition.id, acquisition);
                self.wake_waiters();
            }
            Call::Downgrade => downgrade_node(&acquisition, quorum, cx),
            Call::Release => {
                self.waiting.remove(&acquisition.id);
                if let Some(node) = quorum.get_current_node(&acquisition).cloned() {
                    delete_node(node, quorum, cx);
                }
            }
            _ => {}
        }
    }

    pub fn wake_waiters(&mut self) {
        self.woken.extend(self.waiting.keys());
    }

    /// Polls the woken waiters until one has a result.
    pub fn take_result(
        &mut self,
        quorum: &mut Quorum,
        cx: &mut Context,
    ) -> Option<(SimAcquisitionId, CallResult)> {
        while let Some(id) = self.woken.pop_front() {
            if let Some(result) = self.waiting.get(&id).and_then(|a| poll_waiter(a, quorum, cx)) {
                self.waiting.remove(&id);
                return Some((id, result));
            }
        }
        None
    }
}

fn create_lock_node(acquisition: &SimAcquisition, quorum: &mut Quorum, cx: &mut Context) {
    let uuid = Uuid::from_u128(cx.rng().u128(..));
    let path = match acquisition.kind {
        // A name without a UUID can recur after the directory is recreated.
        Kind::Lock if cx.rng().bool() => format!("{}/lock-", acquisition.dir),
        kind => kind.path(acquisition.dir, None, uuid, None),
    };
    let (data, mode) = (acquisition.format_node_data().into(), CreateMode::EphemeralSequential);
    quorum.apply_external_request(ServerRequest::Create { path, data, mode }, cx);
    quorum.set_current_node(acquisition.id, Some(uuid));
}

/// Downgrades as Curator does: creates a read node with the same sequence number, and does not
/// write to the old node.
fn downgrade_node(acquisition: &SimAcquisition, quorum: &mut Quorum, cx: &mut Context) {
    let Some(old) =
        quorum.get_current_node(acquisition).filter(|_| !quorum.is_tampered(acquisition)).cloned()
    else {
        return;
    };
    let uuid = Uuid::from_u128(cx.rng().u128(..));
    let path = Kind::Read.path(acquisition.dir, None, uuid, Some(old.sequence));
    let (data, mode) = (acquisition.format_node_data().into(), CreateMode::Ephemeral);
    quorum.apply_external_request(ServerRequest::Create { path, data, mode }, cx);
    quorum.set_current_node(acquisition.id, Some(uuid));
    delete_node(old, quorum, cx);
}

fn delete_node(node: LockNode, quorum: &mut Quorum, cx: &mut Context) {
    if quorum.has_node(&node) {
        quorum.apply_external_request(ServerRequest::Delete { path: node.path, version: None }, cx);
    }
}

fn poll_waiter(
    acquisition: &SimAcquisition,
    quorum: &mut Quorum,
    cx: &mut Context,
) -> Option<CallResult> {
    // A number from an overflowed counter would make the foreign client itself violate exclusion.
    let is_usable = |own: &&LockNode| quorum.has_node(own) && (0..i32::MAX).contains(&own.sequence);
    let Some(own) = quorum.get_current_node(acquisition).filter(is_usable) else {
        return Some(CallResult::Evicted);
    };
    let mut ahead = quorum.list_lock_nodes(acquisition.dir);
    ahead.retain(|(path, name)| *path != own.path && name.sequence <= own.sequence);
    if is_compatible_with(acquisition.kind.mode(), ahead.iter().map(|(_, name)| name.mode)) {
        return Some(CallResult::Granted(None));
    }
    quorum.apply_external_request(
        ServerRequest::List { path: acquisition.dir.into(), watch: true },
        cx,
    );
    None
}
