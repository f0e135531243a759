//! The connection on the `zookeeper` crate.
//!
//! This module works around the following behaviour of the crate:
//!
//! - Its calls and its `drop` block without a timeout. Only the threads of a [`Pool`] run them,
//!   and the [`SPAWNER`] reserves some threads for reconnecting.
//! - It reconnects without its watches, silently replaces an expired session, busy-loops while the
//!   server is down, and can keep a dropped session alive. Its I/O thread is therefore terminated at
//!   the first disconnect.
//! - It hides the granted timeout, and reports success for a server that is down. A [`probe`] runs
//!   first, and [`server_check`] verifies that the session reached the same server.
//! - It has one error for throttling and a full quota. [`quota`] distinguishes them.
//! - It resolves a name once, and never skips an unresponsive host. It is given a single address.
//! - It matches replies to requests by their order, which `add_auth` and an eager ACL check violate.
//!   Authentication is sent first and alone, and a server with that check gets one call at a time.
//! - Its request ids overflow into those of pings and events. A connection ends after
//!   [`MAX_REQUESTS`].
//! - It leaks per-call watchers, and corrupts paths under a chroot. It is given one default watcher
//!   and full paths.
//! - It panics if the process is out of file descriptors, a reply is malformed, or the logger
//!   panics. The panic is caught, or ends the connection.

mod calls;
mod connect_gate;
mod probe;
mod quota;
mod server_check;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use zookeeper::{WatchedEvent, WatchedEventType, ZkError, ZkState, ZooKeeper};

use self::probe::ServerProperties;
use self::server_check::{ServerCheck, ServerInspector};
use super::nodelay::SocketFinder;
use super::pool::Pool;
use super::resolver::{Resolver, select_address};
use super::threads::SPAWNER;
use super::{ConnectAttempt, ConnectTarget, ConnectionInfo, ServerSessionId, Settings, port};
use super::{
    Connection, ConnectionEvent, Connector, Events, Opened, Reply, RequestId, ServerRequest,
    WatchEvent,
};
use crate::Error;

/// Half of the positive request ids. The other half covers the calls that are not counted.
const MAX_REQUESTS: u32 = 1 << 30;

/// This window lets the server commit in large groups. Each request in flight takes a thread.
const WINDOW: usize = 128;

pub(super) fn create_connector(settings: Settings) -> Result<Arc<dyn Connector>, Error> {
    if settings.has_tls() || settings.sasl.is_some() {
        let reason = "the backend `zookeeper` has neither TLS nor SASL: choose `zookeeper-client`";
        return Err(Error::InvalidInput(reason.to_owned()));
    }
    Ok(Arc::new(ZkConnector::new(settings, MAX_REQUESTS)?))
}

struct ZkConnector {
    inspector: Arc<ServerInspector>,
    resolver: Resolver,
    has_connected: AtomicBool,
    max_requests: u32,
}

struct ZkConnection {
    /// `None` after `close`. Dropping the last handle closes the session.
    client: Mutex<Option<Arc<ZooKeeper>>>,
    pool: Pool,
    context: Arc<ConnectionContext>,
}

struct ConnectionContext {
    events: Events,
    acl: Vec<zookeeper::Acl>,
    server_check: ServerCheck,
    requests_left: AtomicU32,
    /// The crate's threads have been started.
    is_started: AtomicBool,
    is_dead: AtomicBool,
    is_closed: AtomicBool,
}

/// The crate's watcher thread owns this value, so the connection ends when that thread does.
struct Watcher(Arc<ConnectionContext>);

impl Connector for ZkConnector {
    fn servers(&self) -> Vec<String> {
        self.inspector.settings.hosts.iter().map(ToString::to_string).collect()
    }

    #[cfg(feature = "serde")]
    fn has_multi(&self) -> bool {
        false
    }

    fn connect(self: Arc<Self>, attempt: ConnectAttempt) {
        // The attempt is passed to the thread afterwards, so that it can report a failure to start.
        let (sender, receiver) = mpsc::channel();
        let run_attempt = move || {
            if let Ok(ConnectAttempt { target, events, on_result, .. }) = receiver.recv() {
                on_result(self.open_connection(target, events));
            }
        };
        match thread::Builder::new().name("zk-mutex-connect".to_owned()).spawn(run_attempt) {
            Ok(_) => _ = sender.send(attempt),
            Err(error) => (attempt.on_result)(Err(Error::from_spawn_failure(error))),
        }
    }
}

impl ZkConnector {
    fn new(settings: Settings, max_requests: u32) -> Result<Self, Error> {
        Ok(Self {
            resolver: Resolver::new(&settings.hosts)?,
            inspector: Arc::new(ServerInspector::new(settings)),
            has_connected: false.into(),
            max_requests,
        })
    }

    /// Blocks. A client that has had a session knows the port's protocol, and does not diagnose it.
    fn open_connection(&self, target: ConnectTarget, events: Events) -> Result<Opened, Error> {
        let is_reconnect = self.has_connected.load(Ordering::Relaxed);
        let address = self.resolve_address(target, is_reconnect)?;
        match self.open_session(address, events) {
            Ok(opened) => {
                self.has_connected.store(true, Ordering::Relaxed);
                self.resolver.prefetch_addresses();
                Ok(opened)
            }
            Err(error) if !is_reconnect && error == port::handshake_closed_error() => {
                Err(probe::explain_closed_handshake(address, &self.inspector.settings))
            }
            Err(error) => Err(error),
        }
    }

    fn resolve_address(
        &self,
        target: ConnectTarget,
        is_reconnect: bool,
    ) -> Result<SocketAddr, Error> {
        let (sender, receiver) = mpsc::channel();
        let timeout = self.inspector.settings.attempt_timeout();
        let listener = move |result| _ = sender.send(result);
        let lookup = self.resolver.start_lookup(target.server, is_reconnect, timeout, listener);
        let result = receiver.recv_timeout(lookup.timeout).ok();
        select_address(lookup.finish(result)?, target.pass)
    }

    fn open_session(&self, address: SocketAddr, events: Events) -> Result<Opened, Error> {
        let settings = &self.inspector.settings;
        let (server_check, _permit) = self.inspector.inspect_server(address)?;
        let ServerProperties { timeout, has_eager_acl_check } = server_check.properties;
        let max_calls = if has_eager_acl_check { 1 } else { usize::MAX };
        let pool = Pool::new(SPAWNER.clone(), max_calls).map_err(Error::from_spawn_failure)?;
        let context = Arc::new(ConnectionContext {
            events,
            acl: settings.acl.iter().map(calls::translate_acl).collect(),
            server_check,
            requests_left: self.max_requests.into(),
            is_started: false.into(),
            is_dead: false.into(),
            is_closed: false.into(),
        });

        let (watcher, listener_context) = (Watcher(context.clone()), context.clone());
        let mut socket_finder = SocketFinder::default();
        let start =
            || socket_finder.observe(|| ZooKeeper::connect(&address.to_string(), timeout, watcher));
        let Ok(Ok(client)) = catch_unwind(AssertUnwindSafe(start)) else {
            return Err(Error::Unavailable("out of threads or file descriptors".to_owned()));
        };
        context.is_started.store(true, Ordering::SeqCst);
        // `add_listener` fails only if the I/O thread has already exited, which `authenticate`
        // detects.
        let listener = move |state| listener_context.on_state_change(state, timeout);
        _ = catch_unwind(AssertUnwindSafe(|| client.add_listener(listener)));

        let connection = ZkConnection { client: Mutex::new(Some(Arc::new(client))), pool, context };
        connection.authenticate(settings).inspect_err(|_| connection.close())?;
        socket_finder.disable_nagle(|peer| peer == address);
        let info = ConnectionInfo {
            start_delay: Duration::ZERO,
            timeout,
            server_session_id: ServerSessionId(None),
            key: None,
            max_in_flight: WINDOW,
            keeps_order: false,
            has_multi: false,
        };
        Ok(Opened { connection: Arc::new(connection), info })
    }
}

impl ZkConnection {
    /// Sends the digest credentials, or a read if there are none, and waits for the reply.
    fn authenticate(&self, settings: &Settings) -> Result<(), Error> {
        let (done, outcome) = mpsc::channel();
        let digest = settings.digest_token();
        self.spawn_call(
            move |client, _| match digest {
                Some(token) => client.add_auth("digest", token),
                None => client.exists("/", false).map(drop),
            },
            move |result, _| _ = done.send(result),
        );
        match outcome.recv_timeout(settings.attempt_timeout()) {
            Ok(Ok(()) | Err(ZkError::NoAuth)) => Ok(()),
            Ok(Err(ZkError::AuthFailed)) => {
                Err(Error::PermissionDenied("the server refused digest authentication".to_owned()))
            }
            Ok(Err(error)) => Err(Error::Unavailable(format!("the new session failed: {error:?}"))),
            Err(_) => Err(Error::Unavailable("the new session did not answer".to_owned())),
        }
    }

    /// Makes a blocking `call` on a thread of the pool, and gives its result to `report` there.
    fn spawn_call<R>(
        &self,
        call: impl FnOnce(&ZooKeeper, &ConnectionContext) -> R + Send + 'static,
        report: impl FnOnce(R, &ConnectionContext) + Send + 'static,
    ) {
        let Some(client) = self.client.lock().clone() else { return };
        let context = self.context.clone();
        self.pool.run(move |on_unblocked| {
            if context.has_ended() {
                return;
            }
            let result = catch_unwind(AssertUnwindSafe(|| call(&client, &context)));
            // If this is the last handle, dropping it closes the session, which blocks.
            drop(client);
            on_unblocked();
            match result {
                Ok(result) => report(result, &context),
                Err(_) => context.mark_dead(),
            }
        });
    }
}

impl Connection for ZkConnection {
    fn send(&self, id: RequestId, request: ServerRequest) {
        self.spawn_call(
            |client, context| context.send_request(client, request),
            move |reply, context| match reply {
                Some(reply) => {
                    if let session @ Some(_) = context.server_check.take_session_id() {
                        context.report_event(ConnectionEvent::SessionIdentified(ServerSessionId(
                            session,
                        )));
                    }
                    context.report_event(ConnectionEvent::Reply(id, reply));
                }
                None => context.mark_dead(),
            },
        );
    }

    fn close(&self) {
        self.context.is_closed.store(true, Ordering::SeqCst);
        let client = self.client.lock().take();
        self.pool.run(move |_| drop(client));
        self.pool.finish();
    }
}

impl ConnectionContext {
    /// Sends `request` and blocks until the reply. `None` means that the connection must end.
    fn send_request(&self, client: &ZooKeeper, request: ServerRequest) -> Option<Reply> {
        let decrement = |left: u32| left.checked_sub(1);
        self.requests_left.try_update(Ordering::Relaxed, Ordering::Relaxed, decrement).ok()?;
        self.server_check
            .run_request(client, request, |request| calls::send_request(client, request, &self.acl))
    }

    fn has_ended(&self) -> bool {
        self.is_dead.load(Ordering::SeqCst) || self.is_closed.load(Ordering::SeqCst)
    }

    fn report_event(&self, event: ConnectionEvent) {
        if !self.has_ended() {
            (self.events)(event);
        }
    }

    fn mark_dead(&self) {
        if !self.is_dead.swap(true, Ordering::SeqCst) {
            (self.events)(ConnectionEvent::Closed);
        }
    }

    /// Runs on the crate's I/O thread, before that thread acts on the new state.
    fn on_state_change(&self, state: ZkState, timeout: Duration) {
        // Until its first session, the crate retries without a state change, even after it was
        // dropped.
        if state == ZkState::Connected && !self.has_ended() {
            return;
        }
        self.mark_dead();
        if state == ZkState::Closed {
            return;
        }
        if cfg!(panic = "unwind") {
            // This ends the thread without a panic message. Its socket closes, and every pending
            // call fails.
            resume_unwind(Box::new(()));
        }
        // The crate stops reconnecting once it has sent no ping for longer than the timeout.
        thread::sleep(timeout + Duration::from_secs(2));
    }
}

impl zookeeper::Watcher for Watcher {
    fn handle(&self, event: WatchedEvent) {
        let change = match event.event_type {
            WatchedEventType::NodeDeleted => WatchEvent::Deleted,
            WatchedEventType::NodeCreated | WatchedEventType::NodeDataChanged => WatchEvent::Data,
            WatchedEventType::NodeChildrenChanged => WatchEvent::Children,
            _ => return,
        };
        if let Some(path) = event.path {
            self.0.report_event(ConnectionEvent::Watch(path, change));
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // A failure to start is reported by `connect`, with its cause.
        if self.0.is_started.load(Ordering::SeqCst) {
            self.0.mark_dead();
        }
    }
}
