//! Mutations: injected bugs that show that the checks can fail.
//!
//! The engine has no switches for them. Most mutations alter requests or replies at the connection,
//! which makes the engine behave as it would with the bug.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::fault_kind::FaultKind;
use super::ids::SimConnectionId;
use super::quorum::Quorum;
use super::scenario::Scenario;
use crate::connection::batch::{self, WireRequest};
use crate::connection::{CreateMode, ErrorCode, Reply, RequestId, Response, ServerRequest};
use crate::layout::data::{ADMITTED, MARK};
use crate::layout::directory::DIRECTORY_MARK;
use crate::layout::name::{Kind, Name};
use crate::layout::path::is_record;
use crate::testing::ensemble::SessionId;
use crate::testing::tree::split;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mutation {
    /// A deleted node counts as released even if its version shows that it may have migrated.
    DeletionIgnoresVersion,
    /// A migration does not verify the old node by rewriting its data.
    MigrationSkipsVerification,
    /// A deleted write node counts as released, though another library may have downgraded it.
    ForeignWriterIsTrusted,
    LeaseOutlastsSession,
    /// A heartbeat renews the lease without having passed through the quorum.
    LeaseIsRenewedByReads,
    MigrationChangesToken,
    /// A granted permit does not mark its lock node.
    PermitIsNotMarked,
    /// A migration does not delete the old node.
    MigrationKeepsOldNode,
    /// A resumed connection is read from before a write has passed through its server.
    ResumeReadsAtOnce,
    /// While a resume is unanswered, the lease ignores the shorter timeout that it may have set.
    ResumeKeepsFullLease,
    /// The lease uses the old timeout after a resume has set a shorter one.
    ResumeKeepsFormerTimeout,
    /// The client does not search for a create that was applied, unanswered, before the resume.
    LostCreateIsIgnored,
    /// The client does not search for a create that is applied after the resume.
    LateCreateIsIgnored,
    /// Two lock nodes of one lock are created in one `multi`.
    SiblingsShareAMulti,
    /// A directory's second node is granted without a listing, as only its first may be.
    SecondNodeCountsAsFirst,
    /// A directory that an operator created counts as created by a client.
    DirectoryOwnerIsIgnored,
    /// `lock_all` keeps its acquisitions on later paths while it waits for an earlier one.
    LockAllKeepsLaterLocks,
    /// A read sets no watch on a holder's node.
    HolderIsNotWatched,
    StoreHasNoCondition,
    /// A new session is used regardless of its server's zxid.
    ZxidIsNotChecked,
    /// The engine does not receive the id of the thread that made a request.
    RequestOrderIsIgnored,
    /// A connection is replaced while a large reply makes progress, and the attempt is not counted.
    TransferIsAlwaysRestarted,
    /// A value that was read before the listing that granted the lock counts as current.
    PrefetchIsStale,
    /// A closure runs on the stored value, and not on the result of the one before.
    TurnIgnoresEarlierTurns,
    /// A call that has changed nothing does not wait for the store of the value that it has seen.
    UnchangedTurnReturnsAtOnce,
    /// A read sets no watch on a stored value.
    ValueIsNotWatched,
    /// No watch is set on a value whose node is missing.
    MissingValueIsNotWatched,
    /// As `ResumeReadsAtOnce`, for the read of a watched value.
    ValueWatchReadsAtOnce,
    /// The transaction of `update_all` writes only its first value.
    TransactionIsPartial,
}

/// Alters requests and replies to apply one mutation.
pub struct Mutator {
    mutation: Mutation,
    /// The connections whose first write got a forged reply, so that their server still lags.
    forged_connections: BTreeSet<SimConnectionId>,
    /// Nodes that other connections' listings omit unless they are in use, each with the connection
    /// that created it.
    hidden_nodes: Vec<(SimConnectionId, String)>,
    /// The value that the previous prefetch has read, by its path.
    prefetched_values: BTreeMap<String, Reply>,
}

impl Mutation {
    /// Whether `scenario` has the features needed to detect this mutation. This only saves time.
    pub fn is_detectable_in(self, scenario: &Scenario) -> bool {
        let has_fault = |fault_kind| scenario.fault_kinds.contains(&fault_kind);
        match self {
            Self::ForeignWriterIsTrusted => {
                scenario.foreign_client_count > 0 && scenario.kinds.contains(&Kind::Write)
            }
            Self::LeaseOutlastsSession => has_fault(FaultKind::Partition),
            Self::LeaseIsRenewedByReads => has_fault(FaultKind::FollowerLosesQuorum),
            Self::PermitIsNotMarked => matches!(scenario.kinds, [Kind::Permit(2..)]),
            Self::MigrationKeepsOldNode => scenario.kinds.contains(&Kind::Write),
            Self::ResumeReadsAtOnce | Self::LostCreateIsIgnored => {
                scenario.may_resume_first() && has_fault(FaultKind::Reset)
            }
            Self::ResumeKeepsFullLease | Self::ResumeKeepsFormerTimeout => {
                scenario.may_resume_first()
                    && scenario.has_uneven_timeouts
                    && scenario.fault_kinds == [FaultKind::Reset, FaultKind::Partition]
            }
            Self::LateCreateIsIgnored => {
                scenario.may_resume_first() && has_fault(FaultKind::LateRequests)
            }
            Self::SiblingsShareAMulti => scenario.max_multi_size.is_some(),
            Self::SecondNodeCountsAsFirst => scenario.fault_kinds.is_empty(),
            Self::DirectoryOwnerIsIgnored => has_fault(FaultKind::Overflow),
            Self::LockAllKeepsLaterLocks => scenario.has_groups && scenario.dirs.len() > 1,
            Self::ZxidIsNotChecked => has_fault(FaultKind::OtherEnsemble),
            Self::RequestOrderIsIgnored => scenario.has_requests,
            Self::TransferIsAlwaysRestarted => {
                scenario.slow_link.is_some() && !scenario.may_fail_transfers()
            }
            Self::HolderIsNotWatched => scenario.has_watchers,
            Self::PrefetchIsStale | Self::TransactionIsPartial => {
                scenario.has_updates && scenario.max_multi_size.is_some()
            }
            Self::TurnIgnoresEarlierTurns
            | Self::UnchangedTurnReturnsAtOnce
            | Self::ValueIsNotWatched
            | Self::MissingValueIsNotWatched => scenario.has_updates,
            Self::ValueWatchReadsAtOnce => {
                scenario.has_updates && scenario.has_watchers && scenario.can_resume
            }
            Self::StoreHasNoCondition => scenario.has_stores && scenario.kinds == [Kind::Lock],
            _ => {
                !scenario.can_resume
                    && has_fault(FaultKind::Reset)
                    && scenario.kinds.contains(&Kind::Lock)
            }
        }
    }
}

/// Packs `requests` as the backend does, but puts all sequential creates in one `multi`.
pub fn pack_siblings(requests: Vec<(RequestId, ServerRequest)>, max: usize) -> Vec<WireRequest> {
    let (creates, others): (Vec<_>, Vec<_>) = requests.into_iter().partition(|(_, request)| {
        matches!(request, ServerRequest::Create { mode: CreateMode::EphemeralSequential, .. })
    });
    let mut wire_requests = batch::pack(others, max);
    if !creates.is_empty() {
        wire_requests.push(WireRequest::new(creates, ServerRequest::Multi));
    }
    wire_requests
}

impl Mutator {
    pub fn new(mutation: Mutation) -> Self {
        Self {
            mutation,
            forged_connections: BTreeSet::new(),
            hidden_nodes: Vec::new(),
            prefetched_values: BTreeMap::new(),
        }
    }

    pub fn reported_timeout(&self, granted: Duration) -> Duration {
        if self.mutation == Mutation::LeaseOutlastsSession { granted * 2 } else { granted }
    }

    /// Returns the timeout that a resume sets, and the one reported to the client.
    pub fn resumed_timeouts(&self, granted: Duration, former: Duration) -> (Duration, Duration) {
        match self.mutation {
            // A quarter is as far below the shortened lease as a half is below the full lease.
            Mutation::ResumeKeepsFullLease => (granted / 4, granted / 4),
            Mutation::ResumeKeepsFormerTimeout => (granted, former),
            _ => (granted, self.reported_timeout(granted)),
        }
    }

    /// Returns a forged reply if the mutation keeps `request` from being applied.
    pub fn forge_reply(
        &mut self,
        connection: SimConnectionId,
        request: &ServerRequest,
        is_lagging: bool,
        quorum: &Quorum,
    ) -> Option<Reply> {
        let get_stat = |path: &str| quorum.ensemble().tree.get(path).map(|node| node.stat());
        match (self.mutation, request) {
            (Mutation::MigrationSkipsVerification, ServerRequest::Set { path, data, .. })
                if !data.ends_with(ADMITTED.as_bytes()) && get_stat(path).is_ok() =>
            {
                Some(get_stat(path).map(Response::Set))
            }
            (Mutation::PermitIsNotMarked, ServerRequest::Set { path, data, .. })
                if data.ends_with(ADMITTED.as_bytes()) =>
            {
                Some(get_stat(path).map(Response::Set))
            }
            (Mutation::LeaseIsRenewedByReads, ServerRequest::Set { path, .. })
                if Name::parse(split(path).1).is_none() =>
            {
                Some(Err(ErrorCode::NoNode))
            }
            (Mutation::MigrationKeepsOldNode, ServerRequest::Delete { path, .. })
                if get_stat(path).is_ok_and(|stat| stat.version > 0) =>
            {
                Some(Ok(Response::Deleted))
            }
            (
                Mutation::ResumeReadsAtOnce | Mutation::ValueWatchReadsAtOnce,
                ServerRequest::Set { .. },
            ) if is_lagging && self.forged_connections.insert(connection) => {
                Some(Err(ErrorCode::NoNode))
            }
            (Mutation::MissingValueIsNotWatched, ServerRequest::WatchExists { path }) => {
                Some(Ok(get_stat(path).map_or(Response::Missing, Response::Stat)))
            }
            (Mutation::PrefetchIsStale, ServerRequest::MultiRead(parts)) => {
                self.forge_prefetch_reply(parts, quorum)
            }
            _ => None,
        }
    }

    /// Answers a prefetch with the current listing, and the value of the previous prefetch.
    fn forge_prefetch_reply(&mut self, parts: &[ServerRequest], quorum: &Quorum) -> Option<Reply> {
        let [ServerRequest::List { path: dir, .. }, ServerRequest::Get { path, .. }] = parts else {
            return None;
        };
        let (directory, node) = (quorum.get_node(dir)?, quorum.get_node(path)?);
        let listing = Response::Children(directory.children.iter().cloned().collect());
        let current = Ok(Response::Data(node.data.clone(), node.stat()));
        let previous = self.prefetched_values.insert(path.clone(), current)?;
        Some(Ok(Response::Many(vec![Ok(listing), previous])))
    }

    /// Returns the request to apply instead of `request`.
    pub fn rewrite_request(&self, request: ServerRequest) -> ServerRequest {
        match (self.mutation, request) {
            (Mutation::TransactionIsPartial, ServerRequest::Multi(mut parts)) => {
                let writes_value = |part: &mut ServerRequest| matches!(part, ServerRequest::Set { path, .. } if is_record(path));
                parts.extract_if(1.., writes_value).for_each(drop);
                ServerRequest::Multi(parts)
            }
            (Mutation::ValueIsNotWatched, ServerRequest::Get { path, .. }) if is_record(&path) => {
                ServerRequest::Get { path, watch: false }
            }
            (_, ServerRequest::Multi(parts)) => ServerRequest::Multi(
                parts.into_iter().map(|part| self.rewrite_request(part)).collect(),
            ),
            (Mutation::StoreHasNoCondition, ServerRequest::Set { path, data, .. })
                if is_record(&path) =>
            {
                ServerRequest::Set { path, data, version: None }
            }
            (Mutation::HolderIsNotWatched, ServerRequest::Get { path, .. }) => {
                ServerRequest::Get { path, watch: false }
            }
            (_, request) => request,
        }
    }

    /// Records the node that `reply` reports as created. `is_late` means that the session has been
    /// resumed on another connection.
    pub fn record_reply(&mut self, connection: SimConnectionId, reply: &Reply, is_late: bool) {
        let hiding_mutation =
            if is_late { Mutation::LateCreateIsIgnored } else { Mutation::LostCreateIsIgnored };
        if let Ok(Response::Created(path, _)) = reply
            && self.mutation == hiding_mutation
        {
            self.hidden_nodes.push((connection, path.clone()));
        }
    }

    /// Returns the reply that the client receives instead of `reply`.
    pub fn alter_reply(
        &self,
        connection: SimConnectionId,
        session: SessionId,
        mut reply: Reply,
        quorum: &Quorum,
    ) -> Reply {
        match (self.mutation, &mut reply) {
            (Mutation::DeletionIgnoresVersion, Ok(Response::Data(_, stat))) => stat.version = 0,
            (Mutation::ForeignWriterIsTrusted, Ok(Response::Data(data, _)))
                if !data.starts_with(MARK.as_bytes()) =>
            {
                *data = MARK.into();
            }
            (Mutation::ZxidIsNotChecked, Ok(Response::Stat(stat))) => stat.pzxid = i64::MAX,
            (Mutation::MigrationChangesToken, Ok(Response::Set(stat))) => stat.czxid += 1,
            (Mutation::DirectoryOwnerIsIgnored, Ok(Response::Data(data, _))) if data.is_empty() => {
                *data = DIRECTORY_MARK.into();
            }
            (Mutation::SecondNodeCountsAsFirst, Ok(Response::Children(children))) => {
                let has_number =
                    |child: &str, n| Name::parse(child).is_some_and(|c| c.sequence == n);
                if children.iter().any(|child| has_number(child, 1)) {
                    children.retain(|child| !has_number(child, 0));
                }
            }
            (_, Ok(Response::Children(children))) => {
                for (_, path) in
                    self.hidden_nodes.iter().filter(|(creator, _)| *creator != connection)
                {
                    let is_own = quorum
                        .get_node(path)
                        .is_some_and(|node| node.stat().ephemeral_owner == session);
                    if is_own && !quorum.is_current_node(path) {
                        children.retain(|child| child != split(path).1);
                    }
                }
            }
            _ => {}
        }
        reply
    }
}
