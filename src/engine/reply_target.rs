//! The tag on each request, by which `Engine::dispatch_reply` returns the reply to its sender.

use super::ids::{AcquisitionId, NodeId, QueryId, WatcherId};
use crate::clock::Time;
use crate::connection::RequestId;
use crate::layout::path::Dir;
use crate::layout::queue_path::QueuePath;

pub(super) enum ReplyTarget {
    /// The create of an acquisition's sequential node, or of a naive lock's node.
    CreateNode(NodeId),
    /// Step 1 of a migration.
    CreateReplacement(NodeId),
    /// Step 2 of the migration to this replacement node.
    VerifyOldNode(NodeId),
    /// A holder's read of its own node, for the token or to watch it.
    ReadOwnNode(AcquisitionId, NodeId),
    DeleteNode(NodeId),
    /// A listing that searches for lost creates, and when it was requested.
    OrphanSearch(Dir, Time),
    /// A queue's listing.
    ListQueue(QueuePath),
    /// A queue's listing, and the read of this waiter's stored value.
    Prefetch(QueuePath, AcquisitionId),
    /// The listing that a `try_` call makes before it creates a node.
    Precheck(QueuePath, AcquisitionId),
    /// The read that sets a queue's watch on this child.
    WatchContender(QueuePath, Box<str>),
    /// The create of `dir[..path_length]`: a lock's directory, or an ancestor.
    CreateDirectory {
        dir: Dir,
        path_length: usize,
    },
    /// The delete of a missing child, in a directory that has denied a delete before.
    CheckDeletePermission(Dir),
    RenewDirectory(Dir, RenewalStep),
    ExistenceCheck(ExistenceCheck),
    Query(QueryId),
    /// A holder's read or write of its stored value.
    Value(AcquisitionId),
    ValueWatch(Dir, ValueWatchStep),
    Watcher(WatcherId, WatcherStep),
}

/// A request in the renewal of a directory that has run out of sequence numbers.
pub(super) enum RenewalStep {
    Read,
    List,
    Delete,
}

/// A request in one round of a holder watcher.
pub(super) enum WatcherStep {
    List,
    ReadChild(Box<str>),
    /// The root is the empty path here.
    ListAncestor(String),
}

/// A request that watches a stored value, with a number that is unique to the read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ValueWatchStep {
    Read(RequestId),
    /// It follows a read that has found no node.
    WatchCreation(RequestId),
}

/// The state of one comparison of the connected server with the quorum; see `consistency.rs`.
pub(super) struct ExistenceCheck {
    pub path: String,
    /// Whether this request goes to the quorum, and not to the connected server alone.
    pub asks_quorum: bool,
    /// The previous answer.
    pub existed: bool,
    pub contradiction_count: u8,
    /// The node whose create the server has answered with `NoNode`, if that has started the check.
    pub unverified_node: Option<NodeId>,
}
