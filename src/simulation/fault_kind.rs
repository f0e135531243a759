//! The kinds of fault.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Reset,
    /// A reset, after which the requests in flight are applied with a long delay.
    LateRequests,
    /// Requests are applied, but no packet reaches the client.
    LostReplies,
    UnresponsiveConnection,
    /// No connection of the client works, old or new.
    Partition,
    /// All connections are reset, and no new one is accepted for the fault's duration.
    Election,
    /// The servers are suspended: all connections, old and new, are unresponsive and then recover.
    Stall,
    /// The client's new connections are refused, while its old ones work.
    Refusals,
    /// An unresponsive connection, and refusals that continue long after it has recovered.
    UnresponsiveAndRefusals,
    /// The servers reject requests with a retryable error.
    Throttling,
    /// The servers refuse every new node.
    FullQuota,
    /// A full quota, and a reset.
    FullQuotaAndReset,
    /// The client's process is suspended.
    Pause,
    /// The server continues to answer reads, and has not reported its latest touches.
    FollowerLosesQuorum,
    /// The touches after a pause are never reported, so the session expires earlier than its
    /// replies suggest.
    PauseThenOutage,
    /// An operator deletes a contender's node.
    NodeDeleted,
    /// An operator deletes the directory with its lock nodes, and may recreate it.
    DirectoryDeleted,
    /// The directory's sequence counter is set to near one of its limits.
    Overflow,
    /// The client's connection is reset, and new ones lead to an empty ensemble.
    OtherEnsemble,
    Shutdown,
    /// The client is closed while it has waiters and holders.
    Close,
}

impl FaultKind {
    /// The kinds to draw from. Resets are repeated, since they cause resumes and migrations.
    pub const ALL: &[Self] = &[
        Self::Reset,
        Self::Reset,
        Self::Reset,
        Self::LateRequests,
        Self::LateRequests,
        Self::LostReplies,
        Self::UnresponsiveConnection,
        Self::Partition,
        Self::Election,
        Self::Stall,
        Self::Refusals,
        Self::UnresponsiveAndRefusals,
        Self::Throttling,
        Self::FullQuota,
        Self::FullQuotaAndReset,
        Self::Pause,
        Self::FollowerLosesQuorum,
        Self::PauseThenOutage,
        Self::NodeDeleted,
        Self::DirectoryDeleted,
        Self::Overflow,
        Self::OtherEnsemble,
        Self::Shutdown,
        Self::Close,
    ];
}
