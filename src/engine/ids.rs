//! The engine's identifiers. A client never reuses one.

use uuid::Uuid;

/// One caller's use of a lock, from joining the queue to the release. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct AcquisitionId(pub(super) u64);

/// One request that a caller makes outside any queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueryId(pub(super) u64);

/// One watcher of a lock's holders, or of its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WatcherId(pub(super) u64);

/// One call that changes a stored value through a closure. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UpdateId(pub(super) u64);

/// What a thread can wait for. The driver has one condvar for each key that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum WaitKey {
    /// The client as a whole: its first session, or its close.
    Client,
    Acquisition(AcquisitionId),
    Query(QueryId),
    Watcher(WatcherId),
    /// An update call must run its closure, or has ended.
    UpdateTurn(UpdateId),
    /// An update call has ended.
    UpdateOutcome(UpdateId),
}

/// One connection attempt, and the TCP connection that results from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ConnectionId {
    pub(super) number: u64,
    /// It resumes a session instead of opening one.
    pub(super) is_resume: bool,
}

/// A ZooKeeper session, identified by the connection that opened it. The server's own id cannot
/// serve, because the `zookeeper` backend learns it only with the session's first node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SessionId(pub ConnectionId);

/// One create of a lock node: the uuid in that node's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct NodeId(pub Uuid);

/// Node ids count up from a random base, so a name alone shows whether a node is this client's.
#[derive(Clone, Copy)]
pub(super) struct NodeIds {
    base: u128,
    issued_count: u128,
}

impl NodeIds {
    pub fn new(base: Uuid) -> Self {
        Self { base: base.as_u128(), issued_count: 0 }
    }

    pub fn issue_id(&mut self) -> NodeId {
        self.issued_count += 1;
        NodeId(Uuid::from_u128(self.base.wrapping_add(self.issued_count)))
    }

    pub fn contains(&self, uuid: Uuid) -> bool {
        uuid.as_u128().wrapping_sub(self.base) <= self.issued_count
    }
}

impl From<AcquisitionId> for WaitKey {
    fn from(id: AcquisitionId) -> Self {
        Self::Acquisition(id)
    }
}

impl From<QueryId> for WaitKey {
    fn from(id: QueryId) -> Self {
        Self::Query(id)
    }
}

impl From<WatcherId> for WaitKey {
    fn from(id: WatcherId) -> Self {
        Self::Watcher(id)
    }
}
