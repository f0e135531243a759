//! The one record of a caller's use of a lock, from joining the queue until its nodes are deleted.

use std::fmt;
use std::sync::Arc;
use std::thread::ThreadId;

use super::node::LockNode;
use crate::clock::Time;
use crate::connection::{Reply, RequestId};
use crate::engine::ids::{AcquisitionId, NodeId};
use crate::engine::session::{GuardLease, Priority};
use crate::layout::key::{Key, describe_lock};
use crate::layout::name::{Kind, Mode};
use crate::layout::path::Dir;
use crate::layout::queue_path::QueuePath;
use crate::{Error, TryLockError};

/// How a wait has ended.
pub(crate) type Outcome = Result<Arc<GuardLease>, TryLockError>;

/// What a caller asks for.
pub(crate) struct AcquisitionParams {
    /// The directory of its nodes. For a keyed lock, that is the bucket of `key`.
    pub dir: Dir,
    pub key: Option<Key>,
    pub kind: Kind,
    /// The data of its nodes.
    pub data: String,
    /// Fail with `WouldBlock` as soon as another contender is seen to block it.
    pub fail_fast: bool,
    /// The thread already shares this lock, so it would deadlock behind a conflicting contender.
    pub is_nested: bool,
    /// The thread that made it, if it is a request. One thread's requests are granted in order.
    pub requester: Option<ThreadId>,
    /// The holder will read the lock's stored value.
    pub reads_value: bool,
}

pub struct Acquisition {
    pub id: AcquisitionId,
    pub params: AcquisitionParams,
    pub phase: Phase,
    /// When its wait began, or its hold once it is granted.
    pub phase_started_at: Time,
    /// Changed only through `AcquisitionTable::replace_node_state`, which maintains an index.
    pub node_state: NodeState,
    /// The czxid of its sequential node, or why that could not be read.
    pub token: Option<Result<i64, Error>>,
    /// How many of its discarded nodes may still exist.
    pub pending_delete_count: usize,
    /// Another contender has been seen to block it at some time.
    pub was_blocked: bool,
    /// Its thread is woken when `was_blocked` becomes true.
    pub reports_blocks: bool,
    /// It is a request, and its caller has taken the grant.
    pub is_collected: bool,
    pub prefetch: Prefetch,
}

/// The read of the stored value that was sent before the grant; see `prefetch.rs`.
pub enum Prefetch {
    Absent,
    InFlight,
    /// `value` was read after a listing in which this client's `first_node` came first.
    Answered {
        first_node: NodeId,
        value: Reply,
    },
}

/// The caller's view of an acquisition.
pub enum Phase {
    Waiting,
    /// The caller has not released it yet.
    Failed(TryLockError),
    /// The caller has a guard, which may be lost.
    Granted(Hold),
    /// The record remains until its nodes are deleted. The delete can still reveal a loss.
    Released(Option<Hold>),
}

pub struct Hold {
    pub lease: Arc<GuardLease>,
    pub status: HoldStatus,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HoldStatus {
    Active,
    /// It was released, or its last store has deleted its node.
    Ended,
    /// Its loss has been reported.
    Lost,
}

/// ZooKeeper's view of an acquisition.
pub enum NodeState {
    /// It has no node and needs none: its queue holds it back, or it is lost, failed or released.
    Absent,
    /// It needs a node, and waits for a connection or for its directory.
    Requested,
    Creating(LockNode),
    Created(CurrentNode),
    /// The server has refused a migration. It is retried, unless the node's session is resumed.
    MigrationRefused(CurrentNode),
    Migrating {
        current: CurrentNode,
        replacement: LockNode,
    },
}

/// The node that holds an acquisition's queue position.
pub struct CurrentNode {
    pub node: LockNode,
    /// Every listing with a higher request id must contain the node.
    pub listed_after: RequestId,
    pub is_watched: bool,
}

impl AcquisitionParams {
    pub fn queue_path(&self) -> QueuePath {
        QueuePath { dir: self.dir.clone(), key_hash: self.key.as_ref().map(Key::hash) }
    }

    pub fn describe_lock(&self) -> impl fmt::Display {
        describe_lock(&self.dir, self.key.as_ref())
    }
}

impl Acquisition {
    pub fn new(id: AcquisitionId, params: AcquisitionParams, now: Time) -> Self {
        Self {
            id,
            params,
            phase: Phase::Waiting,
            phase_started_at: now,
            node_state: NodeState::Absent,
            token: None,
            pending_delete_count: 0,
            was_blocked: false,
            reports_blocks: false,
            is_collected: false,
            prefetch: Prefetch::Absent,
        }
    }

    pub fn mode(&self) -> Mode {
        self.params.kind.mode()
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting)
    }

    /// Whether the caller has a guard, lost or not.
    pub fn is_granted(&self) -> bool {
        matches!(self.phase, Phase::Granted(_))
    }

    /// Whether the guard would pass `ensure_held`.
    pub fn is_held(&self, now: Time) -> bool {
        matches!(&self.phase, Phase::Granted(hold) if !hold.lease.remaining(now).is_zero())
    }

    /// Whether it is released, and has no node left.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Released(_)) && self.pending_delete_count == 0
    }

    pub fn outcome(&self) -> Option<Outcome> {
        match &self.phase {
            Phase::Granted(hold) => Some(Ok(hold.lease.clone())),
            Phase::Failed(error) => Some(Err(error.clone())),
            Phase::Waiting | Phase::Released(_) => None,
        }
    }

    pub fn hold_mut(&mut self) -> Option<&mut Hold> {
        match &mut self.phase {
            Phase::Granted(hold) | Phase::Released(Some(hold)) => Some(hold),
            _ => None,
        }
    }

    pub fn priority(&self) -> Priority {
        if self.params.fail_fast && self.is_waiting() {
            Priority::FailFastCall(self.id.into())
        } else {
            Priority::Call(self.id.into())
        }
    }
}

impl NodeState {
    pub fn current(&self) -> Option<&CurrentNode> {
        match self {
            Self::Created(current)
            | Self::MigrationRefused(current)
            | Self::Migrating { current, .. } => Some(current),
            _ => None,
        }
    }

    pub fn current_mut(&mut self) -> Option<&mut CurrentNode> {
        match self {
            Self::Created(current)
            | Self::MigrationRefused(current)
            | Self::Migrating { current, .. } => Some(current),
            _ => None,
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &LockNode> {
        let new_node = match self {
            Self::Creating(node) | Self::Migrating { replacement: node, .. } => Some(node),
            _ => None,
        };
        self.current().map(|current| &current.node).into_iter().chain(new_node)
    }
}
