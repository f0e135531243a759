//! The crate's part of a connection attempt: it opens the socket, and opens or resumes a session.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use spawns_core::{Spawn, Task};
use zookeeper_client as zk;

use super::io_thread::run_with_timeout;
#[cfg(feature = "tls")]
use super::lookup_pool::LookupGuard;
use super::mute::mute_tracing;
use super::session::EstablishedSession;
use crate::connection::nodelay::SocketFinder;

/// Where an attempt connects.
pub(super) enum Endpoint {
    Plain(SocketAddr),
    /// The crate verifies the name that it connects to, so it must resolve that name itself.
    #[cfg(feature = "tls")]
    Tls(Box<super::tls::Config>),
}

/// Makes one attempt. [`zk::Error::NoHosts`] is a failure for which the crate gives no cause.
pub(super) async fn perform_handshake(
    options: zk::Connector,
    endpoint: &Endpoint,
    timeout: Duration,
) -> Result<EstablishedSession, zk::Error> {
    let (options, cluster) = match endpoint {
        Endpoint::Plain(address) => (options, address.to_string()),
        #[cfg(feature = "tls")]
        Endpoint::Tls(config) => {
            (options.with_tls(config.options()), format!("tcp+tls://{}", config.host))
        }
    };
    let (capture, mut socket_finder) = (TaskCapture::default(), SocketFinder::default());
    let mut connect = pin!(mute_tracing(options.connect(&cluster)));
    #[cfg(feature = "tls")]
    let mut is_lookup_next = matches!(endpoint, Endpoint::Tls(_));
    let connect = poll_fn(|cx| {
        // The crate starts its lookup in the first poll.
        #[cfg(feature = "tls")]
        let _guard = std::mem::take(&mut is_lookup_next).then(LookupGuard::new);
        let _scope = spawns_core::enter(&capture);
        socket_finder.observe(|| connect.as_mut().poll(cx))
    });
    // Some malformed replies cause a panic in the crate.
    let client = run_with_timeout(timeout, AssertUnwindSafe(connect).catch_unwind())
        .await
        .ok_or(zk::Error::Timeout)?
        .map_err(|_| zk::Error::UnexpectedError("the zookeeper-client crate panicked".into()))??;

    socket_finder.disable_nagle(|peer| match endpoint {
        Endpoint::Plain(address) => peer == *address,
        #[cfg(feature = "tls")]
        Endpoint::Tls(config) => peer.port() == config.host.port,
    });
    let task = capture.0.into_inner().ok_or(zk::Error::NoHosts)?;
    Ok(EstablishedSession {
        client,
        task,
        #[cfg(feature = "tls")]
        uses_tls: matches!(endpoint, Endpoint::Tls(_)),
    })
}

/// A spawner that keeps the task instead of running it.
#[derive(Default)]
struct TaskCapture(Mutex<Option<Task>>);

impl Spawn for TaskCapture {
    fn spawn(&self, task: Task) {
        *self.0.lock() = Some(task);
    }
}
