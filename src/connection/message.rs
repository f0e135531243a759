//! The requests, replies and events of a connection. Paths are absolute and include the chroot.

use std::fmt;
use std::sync::Arc;

use crate::Error;
use crate::layout::contender::{Children, NodeContent};

/// A later request has a larger id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId(u64);

pub(crate) type Reply = Result<Response, ErrorCode>;

#[derive(Clone, Debug)]
pub(crate) enum ServerRequest {
    /// Creates a node with the client's ACL. Answered by [`Response::Created`].
    Create { path: String, data: Vec<u8>, mode: CreateMode },
    /// Answered by [`Response::Deleted`].
    Delete { path: String, version: Option<i32> },
    /// Answered by [`Response::Set`].
    Set { path: String, data: Vec<u8>, version: Option<i32> },
    /// Answered by [`Response::Data`]. No watch is set on a missing node.
    Get { path: String, watch: bool },
    /// Answered by [`Response::Children`]. No watch is set on a missing node.
    List { path: String, watch: bool },
    /// Answered by [`Response::Stat`]. It sets no watch.
    Exists { path: String },
    /// Sets a data watch, also on a missing node. Answered by [`Response::Stat`] or
    /// [`Response::Missing`].
    WatchExists { path: String },
    /// Makes a [`Self::Multi`] fail unless the node exists, and is valid only inside one. Answered
    /// by [`Response::Checked`].
    Check { path: String },
    /// Writes that take effect atomically, if the backend has `multi`. Answered by
    /// [`Response::Many`], or by the error code of the first write that fails.
    Multi(Vec<ServerRequest>),
    /// Reads without watches, which fail independently. Answered by [`Response::Many`].
    MultiRead(Vec<ServerRequest>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CreateMode {
    Persistent,
    /// A persistent node that is expected to be missing, so its create can be batched.
    NewDirectory,
    Ephemeral,
    /// An ephemeral node whose name is deleted and created again. If it were the only node with its
    /// ACL, that could make a server's snapshot unloadable (ZOOKEEPER-4689). So in place of a
    /// restricted ACL it gets `world:anyone:r`, which `/zookeeper/config` keeps in use.
    EphemeralReusedName,
    EphemeralSequential,
}

#[derive(Clone, Debug)]
pub(crate) enum Response {
    /// The full path of the new node, and its czxid if the backend reports it.
    Created(String, Option<i64>),
    Deleted,
    Set(Stat),
    Data(Vec<u8>, Stat),
    Children(Vec<String>),
    Stat(Stat),
    Missing,
    Checked,
    Many(Vec<Reply>),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stat {
    pub czxid: i64,
    /// The transaction that last wrote the data.
    pub mzxid: i64,
    /// The transaction that last created or deleted a child, or else the `czxid`.
    pub pzxid: i64,
    /// Milliseconds since the Unix epoch.
    pub ctime: i64,
    /// The time of the last write of the data, in milliseconds since the Unix epoch.
    pub mtime: i64,
    pub version: i32,
    /// Twice the number of creates minus the number of remaining children, with wrapping.
    pub cversion: i32,
    pub aversion: i32,
    pub ephemeral_owner: i64,
    pub num_children: i32,
}

impl Stat {
    /// How many children have ever been created, modulo 2^31.
    pub fn get_create_count(&self) -> u32 {
        self.cversion.wrapping_add(self.num_children).cast_unsigned() / 2
    }
}

/// A definite failure: the request had no effect. A request whose outcome is unknown gets no reply,
/// and the connection reports [`ConnectionEvent::Closed`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ErrorCode {
    NoNode,
    NodeExists,
    BadVersion,
    NotEmpty,
    /// An ACL forbids the request, or the client's own ACL is not acceptable.
    NoAuth,
    /// The server is overloaded, and the request may be sent again.
    Throttled,
    /// The client withdrew the request before it could take effect. No server sends this code.
    Cancelled,
    /// The client did not send the request, because it has failed on several connections in a row. No
    /// server sends this code.
    TooLarge,
    Other(String),
}

#[derive(Clone, Debug)]
pub(crate) enum ConnectionEvent {
    Reply(RequestId, Reply),
    /// A one-shot watch on this path fired.
    Watch(String, WatchEvent),
    /// The backend has removed the watch on this path. A part that has begun to depend on it since
    /// it was found unused must read again, as after this event.
    WatchRemoved(String, WatchEvent),
    /// The server skipped the reply to a create in this directory, which only an inconsistent
    /// replica does.
    CreateSkipped(String),
    /// The backend has learned the session's id, which it did not know when it connected.
    SessionIdentified(ServerSessionId),
    /// The connection has ended. Its session may remain open until it expires.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WatchEvent {
    Deleted,
    Data,
    Children,
}

/// A session's id on the servers, if it is known. It is displayed as in the servers' logs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ServerSessionId(pub Option<i64>);

/// Parses the reply to a listing of `dir`. `None` means that the directory does not exist.
pub(crate) fn parse_children(reply: Reply, dir: &str) -> Result<Option<Children>, Error> {
    match reply {
        Ok(Response::Children(names)) => Ok(Some(Children::parse(names))),
        Err(ErrorCode::NoNode) => Ok(None),
        Err(code) => Err(code.to_error("list", dir)),
        Ok(response) => Err(ErrorCode::unexpected("getChildren", &response).to_error("list", dir)),
    }
}

/// Parses the reply to a read of a contender's node.
pub(crate) fn parse_content(reply: Reply) -> Result<Arc<NodeContent>, ErrorCode> {
    match reply? {
        Response::Data(data, Stat { czxid, ctime, ephemeral_owner: session, .. }) => {
            Ok(Arc::new(NodeContent { data, czxid, ctime, session }))
        }
        response => Err(ErrorCode::unexpected("getData", &response)),
    }
}

impl fmt::Display for ServerSessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(id) => write!(f, "{id:#x}"),
            None => f.write_str("unknown"),
        }
    }
}

impl RequestId {
    /// Increments the id, and returns the new value.
    pub fn increment(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

impl CreateMode {
    pub fn is_ephemeral(self) -> bool {
        matches!(self, Self::Ephemeral | Self::EphemeralReusedName | Self::EphemeralSequential)
    }
}

impl ServerRequest {
    /// A write that passes through the quorum and changes nothing, because its version never
    /// matches.
    pub fn noop_write(path: String) -> Self {
        Self::Set { path, data: Vec::new(), version: Some(i32::MAX) }
    }

    /// Whether the request passes through the quorum.
    pub fn is_write(&self) -> bool {
        !matches!(
            self,
            Self::Get { .. }
                | Self::List { .. }
                | Self::Exists { .. }
                | Self::WatchExists { .. }
                | Self::MultiRead(_)
        )
    }
}

impl ErrorCode {
    /// For a `response` whose type does not fit the `operation`.
    pub fn unexpected(operation: &str, response: &Response) -> Self {
        Self::Other(format!("unexpected response to {operation}: {response:?}"))
    }

    /// The error for a caller who tried to `action` the node at `path`.
    pub fn to_error(&self, action: &str, path: &str) -> Error {
        match self {
            Self::NoAuth => Error::PermissionDenied(format!(
                "cannot {action} {path}: check its ACL, and this client's credentials and ACL"
            )),
            Self::TooLarge => Error::LimitExceeded(format!(
                "cannot {action} {path}: it was unanswered on several connections in a row, so it \
                 is probably too large for the network's bandwidth or the server's jute.maxbuffer"
            )),
            Self::Other(reason) => Error::Server(format!("cannot {action} {path}: {reason}")),
            other => Error::Server(format!("cannot {action} {path}: {other:?}")),
        }
    }
}
