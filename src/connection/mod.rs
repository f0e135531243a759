//! The bottom layer: one session on one TCP connection, which never reconnects by itself.
//!
//! Only this module uses the ZooKeeper client crates and works around their defects.

#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
mod attempt_limiter;
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
mod attempt_queue;
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
mod backend;
#[cfg(any(test, feature = "zookeeper-client"))]
pub(crate) mod batch;
mod hosts;
mod interface;
// Each backend uses only a part of this module.
#[cfg_attr(
    not(all(
        feature = "zookeeper",
        feature = "zookeeper-client",
        feature = "testing",
        feature = "serde"
    )),
    allow(dead_code)
)]
mod message;
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
mod nodelay;
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
mod pool;
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
mod port;
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
mod resolver;
mod settings;
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
mod threads;
#[cfg(feature = "zookeeper")]
mod zookeeper;
#[cfg(feature = "zookeeper-client")]
mod zookeeper_client;

use std::sync::Arc;

#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
pub use backend::Backend;
pub(crate) use hosts::{Host, parse_connection_string};
pub(crate) use interface::{
    ConnectAttempt, ConnectTarget, Connection, ConnectionInfo, Connector, Events, OnResult, Opened,
    SessionKey, WatchScope,
};
pub(crate) use message::{
    ConnectionEvent, CreateMode, ErrorCode, Reply, RequestId, Response, ServerRequest,
    ServerSessionId, Stat, WatchEvent, parse_children, parse_content,
};
pub(crate) use settings::{Credentials, Settings};

use crate::Error;

/// Creates the connector for `settings.backend`.
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
pub(crate) fn create_connector(settings: Settings) -> Result<Arc<dyn Connector>, Error> {
    let backend = match settings.backend {
        #[cfg(feature = "zookeeper-client")]
        Backend::ZookeeperClient => zookeeper_client::create_connector(settings),
        #[cfg(feature = "zookeeper")]
        Backend::Zookeeper => zookeeper::create_connector(settings),
    };
    attempt_limiter::limit_attempts(backend?)
}

#[cfg(not(any(feature = "zookeeper", feature = "zookeeper-client")))]
pub(crate) fn create_connector(settings: Settings) -> Result<Arc<dyn Connector>, Error> {
    Err(Error::InvalidInput(format!(
        "this build cannot reach {}: enable the feature `zookeeper-client` or `zookeeper`",
        settings.hosts[0]
    )))
}
