//! A TCP relay on loopback that delays, slows, blocks or closes the connections through it.

mod connection;
mod frame;
mod link;

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Port, TEST_TIMEOUT, wait_until};
use connection::Connection;
pub use connection::Direction;
pub use frame::{Op, Request};
use link::Link;

/// What the relay does with a request and its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelayAction {
    Pass,
    /// Discards the request, and keeps the connection open.
    Drop,
    /// Closes the connection without forwarding the request.
    CutBefore,
    /// Forwards the request, and closes the connection instead of forwarding the reply.
    CutAfter,
    /// Blocks the connection before the request, which [`Relay::heal`] later delivers.
    Stall,
    /// Answers the request in order with `ThrottledOp`, without executing it.
    Throttle,
}

type RequestHandler = Box<dyn FnMut(&Request<'_>) -> RelayAction + Send>;

/// Forwards connections from a free port to one server, until dropped.
pub struct Relay {
    shared: Arc<RelayState>,
    acceptor: Mutex<Option<JoinHandle<()>>>,
    port: Port,
}

struct RelayState {
    /// The upstream servers, which new connections use in round-robin order.
    servers: Mutex<Vec<SocketAddr>>,
    parses_frames: bool,
    connect_retries: usize,
    accepting: AtomicBool,
    drops_events: AtomicBool,
    one_way_nanos: AtomicU64,
    uplink: Link,
    downlink: Link,
    open_connections: Mutex<OpenConnections>,
    request_handler: Mutex<Option<RequestHandler>>,
    rejected_indexes: Mutex<Range<u64>>,
    connection_count: AtomicU64,
    request_count: AtomicU64,
    watch_event_count: AtomicU64,
    fault_count: AtomicU64,
}

#[derive(Default)]
struct OpenConnections {
    entries: Vec<Weak<Connection>>,
    start_blocked: bool,
}

impl RelayState {
    fn get_link(&self, toward: Direction) -> &Link {
        match toward {
            Direction::Server => &self.uplink,
            Direction::Client => &self.downlink,
        }
    }
}

impl OpenConnections {
    fn for_each(&self, action: impl Fn(&Connection)) {
        self.entries.iter().filter_map(Weak::upgrade).for_each(|connection| action(&connection));
    }
}

impl Relay {
    /// Starts a relay that parses ZooKeeper's frames, so that it can count and intercept requests.
    pub fn to(server: SocketAddr) -> Self {
        Self::balancing(&[server])
    }

    /// As [`to`](Self::to), but uses `servers` in round-robin order, as a load balancer does.
    pub fn balancing(servers: &[SocketAddr]) -> Self {
        Self::new(servers, true, 0)
    }

    /// Starts a relay that forwards bytes without parsing them, for TLS.
    pub fn opaque(server: SocketAddr) -> Self {
        Self::new(&[server], false, 0)
    }

    /// Starts an opaque relay that waits up to a second for `server` to listen. A follower retries
    /// a refused connection to a new leader, but not one that is accepted and then closed.
    pub(super) fn to_peer(server: SocketAddr) -> Self {
        Self::new(&[server], false, 50)
    }

    fn new(servers: &[SocketAddr], parses_frames: bool, connect_retries: usize) -> Self {
        let shared = Arc::new(RelayState {
            servers: Mutex::new(servers.to_vec()),
            parses_frames,
            connect_retries,
            accepting: AtomicBool::default(),
            drops_events: AtomicBool::default(),
            one_way_nanos: AtomicU64::default(),
            uplink: Link::default(),
            downlink: Link::default(),
            open_connections: Mutex::default(),
            request_handler: Mutex::default(),
            rejected_indexes: Mutex::default(),
            connection_count: AtomicU64::default(),
            request_count: AtomicU64::default(),
            watch_event_count: AtomicU64::default(),
            fault_count: AtomicU64::default(),
        });
        let relay = Self { shared, acceptor: Mutex::default(), port: Port::reserve() };
        relay.heal();
        relay
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// The connection string.
    pub fn hosts(&self) -> String {
        self.addr().to_string()
    }

    /// Closes the open connections at both ends. New connections are unaffected.
    pub fn cut(&self) {
        self.shared.open_connections.lock().for_each(Connection::cut);
    }

    /// Blocks all traffic on open and new connections, including EOF, until [`heal`](Self::heal).
    pub fn silence(&self) {
        self.set_blocked(true);
    }

    /// Blocks all traffic on the open connections. New connections are unaffected.
    pub fn silence_open_connections(&self) {
        self.shared.open_connections.lock().for_each(|connection| connection.set_blocked(true));
    }

    /// Blocks the direction `toward` of the open connections. New connections are unaffected.
    pub fn silence_open_connections_toward(&self, toward: Direction) {
        self.shared.open_connections.lock().for_each(|connection| connection.block_toward(toward));
    }

    /// Closes the open connections and the port, as a crashed server does, until
    /// [`heal`](Self::heal).
    pub fn refuse(&self) {
        let mut acceptor = self.acceptor.lock();
        if let Some(acceptor) = acceptor.take() {
            self.shared.accepting.store(false, SeqCst);
            let _wakes_the_acceptor = TcpStream::connect(self.addr());
            let _ = acceptor.join();
        }
        self.cut();
    }

    /// Sends new connections to `server`, as when an address is reused.
    pub fn redirect_to(&self, server: SocketAddr) {
        *self.shared.servers.lock() = vec![server];
    }

    /// Accepts and closes the connections whose zero-based indexes are in `connections`, as a
    /// server does during a leader election.
    pub fn hang_up_on(&self, connections: Range<u64>) {
        *self.shared.rejected_indexes.lock() = connections;
    }

    /// Unblocks all connections, delivers their pending bytes, and reopens the port.
    pub fn heal(&self) {
        self.set_blocked(false);
        self.acceptor.lock().get_or_insert_with(|| {
            // A child process that is being spawned holds the previous listener until its exec.
            let mut listener = None;
            wait_until("the relay's port is free", TEST_TIMEOUT, || {
                listener = TcpListener::bind(self.addr()).ok();
                listener.is_some()
            });
            let (listener, shared) = (listener.expect("the wait ended"), self.shared.clone());
            shared.accepting.store(true, SeqCst);
            thread::spawn(move || accept_connections(&listener, &shared))
        });
    }

    fn set_blocked(&self, blocked: bool) {
        let mut open_connections = self.shared.open_connections.lock();
        open_connections.start_blocked = blocked;
        open_connections.for_each(|connection| connection.set_blocked(blocked));
    }

    /// Discards all later watch events.
    pub fn drop_watch_events(&self) {
        self.shared.drops_events.store(true, SeqCst);
    }

    /// Delays each direction by half of `round_trip`, with no limit on the bytes in flight.
    pub fn set_round_trip(&self, round_trip: Duration) {
        self.shared.one_way_nanos.store(round_trip.as_nanos() as u64 / 2, SeqCst);
    }

    /// Limits each direction to `bytes_per_second` over all connections. `None` removes the limit.
    pub fn set_bandwidth(&self, bytes_per_second: Option<u64>) {
        self.set_bandwidth_toward(Direction::Server, bytes_per_second);
        self.set_bandwidth_toward(Direction::Client, bytes_per_second);
    }

    pub fn set_bandwidth_toward(&self, toward: Direction, bytes_per_second: Option<u64>) {
        self.shared.get_link(toward).set_bandwidth(bytes_per_second);
    }

    /// Sets the `handler` that chooses the action for each later request, replacing any other.
    pub fn on_request(&self, handler: impl FnMut(&Request<'_>) -> RelayAction + Send + 'static) {
        assert!(self.shared.parses_frames, "an opaque relay does not parse requests");
        *self.shared.request_handler.lock() = Some(Box::new(handler));
    }

    /// Applies `action` to the `n`th later request that matches `predicate`, counting from 1.
    pub fn on_nth(
        &self,
        n: usize,
        action: RelayAction,
        predicate: impl Fn(&Request<'_>) -> bool + Send + 'static,
    ) {
        let mut match_count = 0;
        self.on_request(move |request| {
            let is_match = predicate(request);
            match_count += usize::from(is_match);
            if is_match && match_count == n { action } else { RelayAction::Pass }
        });
    }

    pub fn cut_before(&self, n: usize) {
        self.on_nth(n, RelayAction::CutBefore, |_| true);
    }

    pub fn cut_after(&self, n: usize) {
        self.on_nth(n, RelayAction::CutAfter, |_| true);
    }

    /// The number of requests that got an action other than `Pass`.
    pub fn faults(&self) -> u64 {
        self.shared.fault_count.load(SeqCst)
    }

    /// The number of accepted connections.
    pub fn connections(&self) -> u64 {
        self.shared.connection_count.load(SeqCst)
    }

    /// The number of requests received, excluding handshakes, authentication and pings.
    pub fn requests(&self) -> u64 {
        self.shared.request_count.load(SeqCst)
    }

    /// The number of bytes forwarded in the direction `toward`.
    pub fn bytes_toward(&self, toward: Direction) -> u64 {
        self.shared.get_link(toward).byte_count()
    }

    pub fn watch_events(&self) -> u64 {
        self.shared.watch_event_count.load(SeqCst)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.refuse();
    }
}

fn accept_connections(listener: &TcpListener, shared: &Arc<RelayState>) {
    for mut client in listener.incoming().take_while(|_| shared.accepting.load(SeqCst)).flatten() {
        let connection_index = shared.connection_count.fetch_add(1, SeqCst);
        if shared.rejected_indexes.lock().contains(&connection_index) {
            // Closing with an unread connect request would send a reset instead of EOF.
            let _ = client.read(&mut [0; 1024]);
            continue;
        }
        let connect = |attempt| {
            if attempt > 0 {
                thread::sleep(Duration::from_millis(20));
            }
            let servers = shared.servers.lock().clone();
            TcpStream::connect(servers[connection_index as usize % servers.len()]).ok()
        };
        let Some(server) = (0..=shared.connect_retries).find_map(connect) else { continue };
        let mut open_connections = shared.open_connections.lock();
        open_connections.entries.retain(|connection| connection.strong_count() > 0);
        let connection = Connection::start(client, server, open_connections.start_blocked, shared);
        open_connections.entries.push(connection);
    }
}
