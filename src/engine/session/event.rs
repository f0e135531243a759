//! What the session reports to the engine.

use super::timing::SessionTimeout;
use crate::Error;
use crate::connection::{Reply, RequestId, WatchEvent};
use crate::engine::ids::SessionId;

/// `T` is the tag that a request was sent with.
pub enum SessionEvent<T> {
    /// A connection is in use, for a new or a resumed session.
    Connected(SessionTimeout),
    /// The connection has ended. Its watches are gone, and its requests will get no reply.
    Disconnected,
    /// The servers reject this client, and retrying cannot help.
    Refused(Error),
    /// The lease may expire earlier than it did before.
    LeaseShortened,
    /// The lease has become long enough for grants.
    GrantsAllowed,
    Reply(T, RequestId, Reply),
    Watch(String, WatchEvent),
    /// The server has skipped the reply to a create in this directory, so it lacks the directory.
    CreateSkipped(String),
    /// A retired connection of this session has reported the create of the node at this path.
    LateCreate(SessionId, String),
}
