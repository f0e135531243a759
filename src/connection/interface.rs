//! The traits that each backend and the fake ensemble implement.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::message::{ConnectionEvent, RequestId, ServerRequest, ServerSessionId};
use crate::Error;

/// Opens connections to the servers of one ensemble.
pub(crate) trait Connector: Send + Sync {
    /// The servers' names, for messages. The list is never empty.
    fn servers(&self) -> Vec<String>;

    /// What [`ConnectionInfo::has_multi`] will be.
    #[cfg(feature = "serde")]
    fn has_multi(&self) -> bool {
        true
    }

    /// What the client's ACL adds to the size of each create in a `multi`.
    #[cfg(feature = "serde")]
    fn acl_bytes(&self) -> usize {
        0
    }

    /// Starts `attempt`, and does not block. The result may be reported on the calling thread.
    fn connect(self: Arc<Self>, attempt: ConnectAttempt);
}

/// Opens and authenticates a new session, or resumes one.
pub(crate) struct ConnectAttempt {
    pub target: ConnectTarget,
    pub resume: Option<SessionKey>,
    /// The remaining lease of the client's holders. Where attempts must wait, the shortest goes first.
    pub lease_remaining: Option<Duration>,
    /// An attempt at a new session that is no longer needed may be dropped without a result.
    pub is_needed: Box<dyn Fn() -> bool + Send>,
    pub events: Events,
    pub on_result: OnResult,
}

/// The callback for an attempt's result. It runs on any thread, and must return quickly.
///
/// [`Error::Unavailable`] means that a retry may succeed; any other error is a refusal. The error's
/// text gives the cause without the server's name.
pub(crate) type OnResult = Box<dyn FnOnce(Result<Opened, Error>) + Send>;

/// An open connection. The backend never reconnects it or replaces its session.
///
/// No method blocks or reports an event on the calling thread. There are no timeouts here: the
/// caller detects an unresponsive connection.
pub(crate) trait Connection: Send + Sync {
    /// Sends a request. See [`ConnectionInfo::keeps_order`] for the order. One
    /// [`ConnectionEvent::Reply`] follows unless the connection ends. The caller limits the number
    /// of requests in flight.
    fn send(&self, id: RequestId, request: ServerRequest);

    /// Sends requests that are ready together, as a batch if the backend supports that.
    fn send_together(&self, requests: Vec<(RequestId, ServerRequest)>) {
        requests.into_iter().for_each(|(id, request)| self.send(id, request));
    }

    /// Marks a request as no longer needed. If the backend would have to send it again, it may
    /// reply with `ErrorCode::Cancelled` instead.
    fn withdraw(&self, _id: RequestId) {}

    /// Removes the watches outside `scope`, if the backend can, and reports a
    /// [`ConnectionEvent::WatchRemoved`] for each.
    fn retain_watches(&self, _scope: WatchScope) {}

    /// Closes the session if the connection still works, and otherwise lets it expire. Frees the
    /// connection's threads, and reports [`ConnectionEvent::Closed`] unless that was reported
    /// before. Only this method may close the session, because live guards may depend on its nodes.
    fn close(&self);
}

/// The callback for a connection's events. It runs on any thread, and must return quickly. Watch
/// events for one path keep their order; replies can overtake them and each other.
pub(crate) type Events = Arc<dyn Fn(ConnectionEvent) + Send + Sync>;

/// Which server to try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConnectTarget {
    /// An index into [`Connector::servers`].
    pub server: usize,
    /// The number of the pass over the servers, which selects among the addresses of one name.
    pub pass: usize,
}

pub(crate) struct Opened {
    pub connection: Arc<dyn Connection>,
    pub info: ConnectionInfo,
}

/// The properties of a connection that the engine depends on.
#[derive(Debug)]
pub(crate) struct ConnectionInfo {
    /// The session timeout that the server granted.
    pub timeout: Duration,
    pub server_session_id: ServerSessionId,
    /// How long the attempt waited in this process before it sent anything.
    pub start_delay: Duration,
    /// `None` if the backend cannot resume a session. If it can, the connection may also be dropped
    /// without a `close`, which frees its threads and leaves the session open.
    pub key: Option<SessionKey>,
    pub max_in_flight: usize,
    /// Whether requests reach the server in the order of the calls, unless they are sent again.
    pub keeps_order: bool,
    /// Whether the backend can send a [`ServerRequest::Multi`].
    pub has_multi: bool,
}

/// What a backend needs to resume a session.
pub(crate) type SessionKey = Arc<dyn Any + Send + Sync>;

/// The paths that are in use. A watch is needed on each of them, and on their children's data.
#[derive(Debug)]
#[cfg_attr(not(feature = "zookeeper-client"), expect(dead_code))]
pub(crate) struct WatchScope(pub FxHashSet<Arc<str>>);

#[cfg(feature = "zookeeper-client")]
impl WatchScope {
    pub fn needs_child_watch(&self, path: &str) -> bool {
        self.0.contains(path)
    }

    pub fn needs_data_watch(&self, path: &str) -> bool {
        self.0.contains(path)
            || path.rsplit_once('/').is_some_and(|(parent, _)| self.0.contains(parent))
    }
}
