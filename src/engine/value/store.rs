//! One store of a holder's value, from its write until its outcome is known.
//!
//! Three rules make that outcome certain:
//!
//! 1. The write is conditional on the version that the holder knows.
//! 2. It is sent on the session that owns the holder's node, and until the store has finished the
//!    client neither deletes nor migrates that node. A server applies no write of a session that
//!    has ended, so the write is applied while the node exists, or never.
//! 3. If its reply is lost, a *fence* writes the known data again, on the same condition. Whichever
//!    is applied first increments the version, so after the fence's reply the write cannot be applied.
//!
//! A fence changes no data, so it is harmless under a later holder, who reads and writes again.
//!
//! A store can span several locks. Its writes then share one `multi`, and rule 2 covers every holder.
//! The fence needs only the first value, since it makes the whole `multi` fail.

use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use crate::clock::Time;
use crate::connection::{CreateMode, ErrorCode, Reply, Response, ServerRequest};
use crate::engine::ids::AcquisitionId;
use crate::engine::io::Io;
use crate::engine::reply_target::ReplyTarget;
use crate::engine::session::Priority;

/// On the wire this version means "any", so a write cannot be conditional on it.
const LAST_VERSION: i32 = -1;

/// How long after its write a fence may be sent. `Client::prune` can delete the node after twice
/// this time, and versions then repeat, so a later fence could overwrite a newer value.
const MAX_FENCE_DELAY: Duration = Duration::from_mins(30);

/// The content of a value's node at some time.
#[derive(Clone, Debug)]
pub struct VersionedValue {
    /// Empty if there is no node.
    pub data: Arc<[u8]>,
    version: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StoreOutcome {
    /// It was applied once. If `released`, the same transaction deleted the holder's node.
    Applied { released: bool },
    /// It was not applied, and never will be.
    Refused(Error),
    /// The holder is lost, and a later holder has written this data. Only that data can tell
    /// whether the store was applied first.
    Overtaken(Arc<[u8]>),
    /// It may have been applied. The text says why that cannot be determined.
    Unknown(String),
}

/// How a write is tied to the holder's node, which the current session owns.
pub enum WriteCondition {
    /// By the session alone, because the backend has no `multi`.
    SessionAlive,
    /// The write fails if somebody has deleted the node at this path.
    NodeExists(String),
    /// The same, and the client has no other acquisition on the lock. So the last store of a hold
    /// can delete the node too, which saves the next holder a round trip.
    OnlyNodeExists(String),
}

/// What a store has found out about its holder or its server.
pub enum StoreEvent {
    LockLost(&'static str),
    /// The write has deleted the holder's node.
    NodeDeleted,
    /// The server and the quorum disagree on the version of the node at this path.
    InconsistentReplica(String),
}

/// The change of one value.
pub struct ValueWrite {
    pub path: String,
    /// The value that it replaces or, for an applied store's first write, the value that it wrote.
    pub known: VersionedValue,
    /// No other store has the same data.
    pub data: Arc<[u8]>,
}

pub struct Store {
    /// The first holder owns the store and `writes[0]`. Neither list is empty.
    holders: Vec<AcquisitionId>,
    writes: Vec<ValueWrite>,
    /// The holders release their locks after this store.
    is_last: bool,
    /// Its latest write also deletes the holders' nodes.
    deletes_node: bool,
    /// When its latest write was submitted.
    written_at: Time,
    state: StoreState,
}

enum StoreState {
    /// No write of it can be applied, and it waits for a [`WriteCondition`].
    Ready,
    Writing,
    /// The write found another version, so it reads the node of the `ValueWrite` at this index.
    ReadingAfterWrite(usize),
    /// The write's reply was lost.
    Fencing,
    /// The fence found another version, which may be the write's.
    ReadingAfterFence,
    Finished(StoreOutcome),
}

impl StoreOutcome {
    /// The result for the caller that stored the value at `path`. `contains_store` tells whether a
    /// later holder's data shows that the store was applied.
    pub fn into_result(
        self,
        path: &str,
        contains_store: impl FnOnce(&[u8]) -> Result<bool, String>,
    ) -> Result<(), Error> {
        let was_applied = match self {
            Self::Applied { .. } => Ok(true),
            Self::Refused(error) => return Err(error),
            Self::Overtaken(found) => contains_store(&found),
            Self::Unknown(reason) => Err(reason),
        };
        match was_applied {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::Lost),
            Err(reason) => Err(Error::OutcomeUnknown(format!(
                "{path} may or may not have been stored: {reason}"
            ))),
        }
    }
}

impl VersionedValue {
    /// Parses the reply to a `getData`.
    pub fn parse(reply: Reply) -> Result<Self, ErrorCode> {
        match reply {
            Ok(Response::Data(data, stat)) => {
                Ok(Self { data: data.into(), version: Some(stat.version) })
            }
            Err(ErrorCode::NoNode) => Ok(Self { data: Arc::default(), version: None }),
            Err(code) => Err(code),
            Ok(response) => Err(ErrorCode::unexpected("getData", &response)),
        }
    }

    /// A write of `data` that succeeds only if the node is unchanged.
    fn build_write(&self, path: &str, data: &[u8]) -> ServerRequest {
        let (path, data) = (path.to_owned(), data.to_vec());
        match self.version {
            Some(version) => ServerRequest::Set { path, data, version: Some(version) },
            None => ServerRequest::Create { path, data, mode: CreateMode::Persistent },
        }
    }

    /// The node after a write of `data` that had this `response`.
    fn from_write(data: Arc<[u8]>, response: &Response) -> Self {
        let response = match response {
            Response::Many(replies) => replies.first().and_then(|reply| reply.as_ref().ok()),
            single => Some(single),
        };
        let version = if let Some(Response::Set(stat)) = response { stat.version } else { 0 };
        Self { data, version: Some(version) }
    }
}

impl Store {
    pub fn new(holders: Vec<AcquisitionId>, writes: Vec<ValueWrite>, is_last: bool) -> Self {
        let (written_at, state) = (Time::ZERO, StoreState::Ready);
        Self { holders, writes, is_last, deletes_node: false, written_at, state }
    }

    pub fn holders(&self) -> &[AcquisitionId] {
        &self.holders
    }

    pub fn known(&self) -> &VersionedValue {
        &self.writes[0].known
    }

    pub fn outcome(&self) -> Option<&StoreOutcome> {
        let StoreState::Finished(outcome) = &self.state else { return None };
        Some(outcome)
    }

    /// Whether a write may still be applied, so that by rule 2 the holder's node must stay.
    pub fn pins_node(&self) -> bool {
        matches!(
            self.state,
            StoreState::Writing | StoreState::Fencing | StoreState::ReadingAfterFence
        )
    }

    /// Whether a write whose result is unknown may have deleted the holder's node.
    pub fn may_have_deleted_node(&self) -> bool {
        self.deletes_node && self.pins_node()
    }

    /// Sends the write, if that is the next step and there are `conditions`, one for each holder.
    pub fn send_write(
        &mut self,
        is_held: bool,
        conditions: Option<Vec<WriteCondition>>,
        io: &mut Io,
    ) {
        if !is_held && matches!(self.state, StoreState::Ready | StoreState::ReadingAfterWrite(_)) {
            return self.finish(StoreOutcome::Refused(Error::Lost), io);
        }
        let (StoreState::Ready, Some(conditions)) = (&self.state, conditions) else { return };
        let is_exhausted = |write: &&ValueWrite| write.known.version == Some(LAST_VERSION);
        if let Some(ValueWrite { path, .. }) = self.writes.iter().find(is_exhausted) {
            let reason =
                format!("{path} has reached its maximum version: move the value to a new path");
            return self.finish(StoreOutcome::Refused(Error::LimitExceeded(reason)), io);
        }

        let mut parts = Vec::new();
        for ValueWrite { path, known, data } in &self.writes {
            io.trace(path, format_args!("writing {} bytes", data.len()));
            parts.push(known.build_write(path, data));
        }
        let is_only_node = |found: &_| matches!(found, WriteCondition::OnlyNodeExists(_));
        self.deletes_node = self.is_last && conditions.iter().all(is_only_node);
        parts.extend(conditions.into_iter().filter_map(|condition| match condition {
            WriteCondition::SessionAlive => None,
            WriteCondition::OnlyNodeExists(path) if self.deletes_node => {
                Some(ServerRequest::Delete { path, version: None })
            }
            WriteCondition::NodeExists(path) | WriteCondition::OnlyNodeExists(path) => {
                Some(ServerRequest::Check { path })
            }
        }));
        let request = if parts.len() == 1 { parts.remove(0) } else { ServerRequest::Multi(parts) };
        io.send(request, ReplyTarget::Value(self.owner()), Priority::Call(self.owner().into()));
        self.written_at = io.now();
        self.state = StoreState::Writing;
    }

    pub fn handle_reply(&mut self, reply: Reply, io: &mut Io) -> Option<StoreEvent> {
        match self.state {
            StoreState::Writing => self.handle_write_reply(reply, io),
            StoreState::Fencing => self.handle_fence_reply(reply, io),
            StoreState::ReadingAfterWrite(index) => self.handle_read_reply(index, reply, io),
            StoreState::ReadingAfterFence => self.handle_read_reply(0, reply, io),
            // A lost holder does not wait for its read.
            StoreState::Ready | StoreState::Finished(_) => None,
        }
    }

    pub fn on_connected(&mut self, io: &mut Io) -> Option<StoreEvent> {
        if self.pins_node() {
            if io.now() > self.written_at + MAX_FENCE_DELAY {
                let reason = format!("its write was unanswered for more than {MAX_FENCE_DELAY:?}");
                return self.finish_unknown(reason, io);
            }
            io.trace(self.path(), format_args!("fencing a write that has no reply"));
            let fence = self.known().build_write(self.path(), &self.known().data);
            io.send(fence, ReplyTarget::Value(self.owner()), Priority::Urgent);
            self.state = StoreState::Fencing;
        } else if let StoreState::ReadingAfterWrite(_) = self.state {
            self.state = StoreState::Ready;
        }
        None
    }

    fn handle_write_reply(&mut self, reply: Reply, io: &mut Io) -> Option<StoreEvent> {
        match reply {
            Ok(response) => {
                let written = VersionedValue::from_write(self.writes[0].data.clone(), &response);
                return self.finish_applied(written, io);
            }
            Err(ErrorCode::NoNode) => {
                self.finish(StoreOutcome::Refused(Error::Lost), io);
                return Some(StoreEvent::LockLost("its node or its value is gone"));
            }
            Err(ErrorCode::BadVersion | ErrorCode::NodeExists) => {
                self.send_read(0, StoreState::ReadingAfterWrite(0), io)
            }
            Err(ErrorCode::Cancelled) => self.finish(StoreOutcome::Refused(Error::Lost), io),
            Err(code) => {
                // The reply does not say which part of a `multi` has failed.
                let paths: Vec<_> = self.writes.iter().map(|write| &*write.path).collect();
                self.finish(StoreOutcome::Refused(code.to_error("write", &paths.join(" or "))), io)
            }
        }
        None
    }

    fn handle_fence_reply(&mut self, reply: Reply, io: &mut Io) -> Option<StoreEvent> {
        let is_create = self.known().version.is_none();
        match reply {
            Ok(response) => {
                self.writes[0].known =
                    VersionedValue::from_write(self.known().data.clone(), &response);
                self.state = StoreState::Ready;
            }
            Err(ErrorCode::BadVersion | ErrorCode::NodeExists) => {
                self.send_read(0, StoreState::ReadingAfterFence, io)
            }
            // The parent is deleted, which neither the holder's node nor a value would have allowed.
            Err(ErrorCode::NoNode) if is_create => {
                self.finish(StoreOutcome::Refused(Error::Lost), io);
                return Some(StoreEvent::LockLost("its node is gone"));
            }
            // A quota refuses only the create of a missing node, so the holder still knows the
            // value. If the write is applied later, the next store detects that.
            Err(code @ ErrorCode::Other(_)) if is_create => {
                self.finish(
                    StoreOutcome::Unknown(code.to_error("write", self.path()).to_string()),
                    io,
                );
            }
            Err(code) => {
                return self.finish_unknown(code.to_error("write", self.path()).to_string(), io);
            }
        }
        None
    }

    /// Handles the read of the node of `writes[index]`.
    fn handle_read_reply(&mut self, index: usize, reply: Reply, io: &mut Io) -> Option<StoreEvent> {
        let may_be_applied = matches!(self.state, StoreState::ReadingAfterFence);
        let has_unread_write = !may_be_applied && index + 1 < self.writes.len();
        let ValueWrite { path, known, data } = &mut self.writes[index];
        match VersionedValue::parse(reply) {
            // The quorum has rejected the version of a later write.
            Ok(found) if found.version == known.version && has_unread_write => {
                self.send_read(index + 1, StoreState::ReadingAfterWrite(index + 1), io);
                None
            }
            // The quorum has just rejected that version. The next connection repeats this step.
            Ok(found) if found.version == known.version => {
                Some(StoreEvent::InconsistentReplica(path.clone()))
            }
            Ok(found) if found.data == *data && index == 0 => self.finish_applied(found, io),
            // Only a fence has changed the version.
            Ok(found) if found.data == known.data && found.version.is_some() => {
                *known = found;
                self.state = StoreState::Ready;
                None
            }
            // The write has released the lock, and a later holder has stored since.
            #[cfg(feature = "serde")]
            Ok(found)
                if may_be_applied
                    && self.deletes_node
                    && crate::layout::value::includes_store(&found.data, data) == Some(true) =>
            {
                self.finish_applied(found, io)
            }
            Ok(found) => {
                let outcome = if may_be_applied {
                    StoreOutcome::Overtaken(found.data)
                } else {
                    StoreOutcome::Refused(Error::Lost)
                };
                self.finish(outcome, io);
                Some(StoreEvent::LockLost("somebody else has written its value"))
            }
            Err(code) => {
                let error = code.to_error("read", path);
                if may_be_applied {
                    return self.finish_unknown(error.to_string(), io);
                }
                self.finish(StoreOutcome::Refused(error), io);
                None
            }
        }
    }

    fn send_read(&mut self, index: usize, state: StoreState, io: &mut Io) {
        let request = ServerRequest::Get { path: self.writes[index].path.clone(), watch: false };
        io.send(request, ReplyTarget::Value(self.owner()), Priority::Urgent);
        self.state = state;
    }

    fn owner(&self) -> AcquisitionId {
        self.holders[0]
    }

    /// The path of the first value.
    fn path(&self) -> &str {
        &self.writes[0].path
    }

    fn finish_applied(&mut self, written: VersionedValue, io: &mut Io) -> Option<StoreEvent> {
        self.writes[0].known = written;
        self.finish(StoreOutcome::Applied { released: self.deletes_node }, io);
        self.deletes_node.then_some(StoreEvent::NodeDeleted)
    }

    fn finish_unknown(&mut self, reason: String, io: &mut Io) -> Option<StoreEvent> {
        self.finish(StoreOutcome::Unknown(reason), io);
        Some(StoreEvent::LockLost("the outcome of its store is unknown"))
    }

    fn finish(&mut self, outcome: StoreOutcome, io: &mut Io) {
        let is_applied = matches!(outcome, StoreOutcome::Applied { .. });
        io.trace(
            self.path(),
            format_args!("the store has finished; known to be applied: {is_applied}"),
        );
        self.state = StoreState::Finished(outcome);
        io.wake(self.owner());
    }
}
