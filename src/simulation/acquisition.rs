//! An acquisition, and the messages between its calling thread and its client.

use std::sync::Arc;

use super::ids::{GroupId, SimAcquisitionId, SimLockId, StoreId};
use crate::engine::{GuardLease, StoreOutcome};
use crate::layout::data::MARK;
use crate::layout::name::Kind;
use crate::{Error, Mode, TryLockError};

/// The first word of the data in other libraries' lock nodes.
pub const FOREIGN_MARK: &str = "other";
/// The data of the lock nodes that an engine creates for update calls.
pub const UPDATE_NODE_DATA: &str = "zk-mutex update";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Participant {
    Host(usize),
    ForeignClient,
}

/// One acquisition as its caller sees it, from the call to the release.
#[derive(Clone, Copy, Debug)]
pub struct SimAcquisition {
    pub id: SimAcquisitionId,
    pub participant: Participant,
    pub dir: &'static str,
    pub key: Option<&'static str>,
    pub kind: Kind,
    pub fail_fast: bool,
    /// Whether the thread already holds a read lock, so this read must succeed or fail at once.
    pub nested: bool,
    pub group: Option<GroupId>,
    /// Set if the acquisition is a `Request`, of which one thread can have several outstanding.
    pub requester: Option<Requester>,
}

#[derive(Clone, Copy, Debug)]
pub struct Requester {
    /// Identifies the thread among those of its host that have outstanding requests.
    pub thread_index: usize,
    /// The number of requests that the thread has made before this one in the same series.
    pub request_index: usize,
}

/// A scheduled action of a calling thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    FailFast,
    TimeOut,
    /// Cancels or drops the request, whether or not it was granted.
    Cancel,
    /// Makes another request on the same lock, while this one is outstanding.
    RequestAgain,
    Store,
    ReadToken,
    Downgrade,
    Release,
}

/// A call from a thread to its client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    Enqueue,
    FailFast,
    ReadToken,
    ReportBlocks,
    Downgrade,
    ReadValue,
    Store {
        id: StoreId,
        is_last: bool,
    },
    /// The store of `update_all`. It appends `id` to the value of each of `writers`, of which the
    /// caller is the first.
    StoreAll {
        id: StoreId,
        writers: Vec<SimAcquisitionId>,
        readers: Vec<SimAcquisitionId>,
    },
    WithdrawStore,
    Cancel,
    Release,
}

pub enum CallResult {
    /// The lease is `None` for a foreign client, whose session never expires.
    Granted(Option<Arc<GuardLease>>),
    Failed(TryLockError),
    Blocked,
    Lost,
    Token(Result<i64, Error>),
    Value(Result<Arc<[u8]>, Error>),
    Stored(StoreId, StoreOutcome),
    /// A foreign client's lock node was deleted, or has an unusable sequence number.
    Evicted,
}

impl Participant {
    pub fn host(self) -> Option<usize> {
        if let Self::Host(host) = self { Some(host) } else { None }
    }
}

impl SimAcquisition {
    /// Returns a plain blocking call.
    pub fn new(
        id: SimAcquisitionId,
        participant: Participant,
        dir: &'static str,
        kind: Kind,
    ) -> Self {
        Self {
            id,
            participant,
            dir,
            key: None,
            kind,
            fail_fast: false,
            nested: false,
            group: None,
            requester: None,
        }
    }

    /// Returns the lock node's data, from which [`parse_acquisition_id`] recovers the id.
    pub fn format_node_data(&self) -> String {
        match self.participant {
            Participant::ForeignClient => format!("{FOREIGN_MARK} {}", self.id),
            Participant::Host(_) => {
                format!("{MARK} {} host= pid=0 thread= caller= since=0", self.id)
            }
        }
    }

    /// Whether `self` is a request that its thread made while an earlier one was outstanding.
    pub fn is_later_request(&self) -> bool {
        self.requester.is_some_and(|requester| requester.request_index > 0)
    }

    /// Whether both acquisitions are requests of one thread.
    pub fn has_same_requester(&self, other: &Self) -> bool {
        let threads = self.requester.zip(other.requester);
        self.participant == other.participant
            && threads.is_some_and(|(a, b)| a.thread_index == b.thread_index)
    }

    /// Identifies the lock. A naive lock and an ordered lock in one directory are distinct.
    pub fn lock_id(&self) -> SimLockId {
        (self.dir, self.key, self.kind == Kind::Naive)
    }
}

pub fn parse_acquisition_id(data: &[u8]) -> Option<SimAcquisitionId> {
    str::from_utf8(data).ok()?.split(' ').nth(1)?.parse().ok()
}

/// Whether a holder in `mode` is compatible with holders in all the modes of `others`.
pub fn is_compatible_with(mode: Mode, others: impl Iterator<Item = Mode>) -> bool {
    others.enumerate().all(|(index, other)| match (mode, other) {
        (Mode::Shared, Mode::Shared) => true,
        (Mode::Permit(ours), Mode::Permit(theirs)) => ours == theirs && index + 1 < ours as usize,
        _ => false,
    })
}
