//! The state of a client's connection.

use crate::engine::Engine;

/// Whether a [`Client`](crate::Client) can reach ZooKeeper. It does not imply that any lock is
/// held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    /// The client has a connection that has not been unresponsive for a quarter of the session
    /// timeout.
    Connected,
    /// The client has no responsive connection, and keeps trying to connect.
    Reconnecting,
    /// The client is permanently closed.
    Closed,
}

impl State {
    pub(super) fn from_engine(engine: &Engine) -> Self {
        if !engine.is_open() {
            Self::Closed
        } else if engine.is_connected() {
            Self::Connected
        } else {
            Self::Reconnecting
        }
    }
}
