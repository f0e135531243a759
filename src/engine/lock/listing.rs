//! Separates this client's nodes in a listing from other clients'.

use rustc_hash::FxHashSet;

use super::context::LockContext;
use super::nodes::{self, NodeEvent};
use crate::Error;
use crate::connection::{Reply, RequestId, parse_children};
use crate::engine::ids::{AcquisitionId, NodeId};
use crate::layout::contender::ContenderNode;
use crate::layout::queue_path::QueuePath;

#[derive(Default)]
pub struct Listing {
    pub request_id: RequestId,
    /// The nodes that this client's acquisitions own. Its discarded nodes are left out.
    pub own: FxHashSet<NodeId>,
    /// Other clients' contenders, in queue order.
    pub foreign: Vec<ContenderNode>,
    /// Whether the directory has children that are not contenders.
    pub has_other_children: bool,
}

/// Parses the part of a listing that belongs to `queue`. It also returns the events for the own nodes
/// that it reveals: the reply to a create can be lost, or arrive after a listing that contains the node.
pub fn read_listing(
    cx: &mut LockContext,
    queue: &QueuePath,
    request_id: RequestId,
    reply: Reply,
) -> Result<(Listing, Vec<(AcquisitionId, NodeEvent)>), Error> {
    let dir = &queue.dir;
    let children = parse_children(reply, dir)?.unwrap_or_default();
    let has_other_children = !children.others.is_empty();
    let mut listing = Listing { request_id, has_other_children, ..Listing::default() };
    let mut events = Vec::new();
    for node in children.contenders.into_iter().filter(|node| queue.contains(node.name.key_hash)) {
        let Some(node_id) = cx.acquisitions.find_node_id(&node.name) else {
            listing.foreign.push(node);
            continue;
        };
        let sequence = node.name.sequence;
        if let Some(owner) = cx.acquisitions.find_owner(node_id) {
            events.extend(nodes::on_node_found(cx, owner, sequence).map(|event| (owner, event)));
            // A node with an exhausted sequence number has just been discarded.
            listing.own.extend(cx.acquisitions.find_owner(node_id).map(|_| node_id));
        } else if cx.cleanup.contains(node_id) {
            cx.cleanup.on_node_found(node_id, sequence, &mut cx.io);
        } else if cx.acquisitions.is_from_earlier_connection(node_id) {
            cx.cleanup.delete_orphan(dir, &node.text, &mut cx.io);
            cx.consistency.record_blocking_nodes(dir, &[node]);
        }
    }
    Ok((listing, events))
}
