//! The common fixture: a lock path, a client behind a relay, a direct client and an admin session.

use std::time::{Duration, Instant};

use zk_mutex::{Client, Error, ZkMutex, ZkMutexGuard};

use crate::support::{
    self, Admin, Relay, Server, TEST_TIMEOUT, Task, WAIT_TIMEOUT, get_sequence_suffix, round_trip,
    unique_path, wait_until,
};

pub const SECOND: Duration = Duration::from_secs(1);
/// A session timeout longer than any test waits, so a node that disappears was deleted explicitly.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(60);
/// The library's default session timeout.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
/// A session timeout short enough for a test to wait for its expiry.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(4);

pub fn connect(hosts: &str, session_timeout: Duration) -> Client {
    let builder = support::builder(hosts).session_timeout(session_timeout);
    builder.connect_timeout(TEST_TIMEOUT).connect().unwrap()
}

/// Returns a client that is connected to `first`, and the relay through which it can reach
/// `second`.
pub fn connect_first_to(first: &str, second: &Server, timeout: Duration) -> (Client, Relay) {
    let relay = Relay::to(second.addr());
    relay.refuse();
    let client = connect(&format!("{first},{}", relay.hosts()), timeout);
    relay.heal();
    (client, relay)
}

pub fn create_mutex(client: &Client, path: &str) -> ZkMutex<()> {
    ZkMutex::new(client, path, ()).unwrap()
}

/// Locks `mutex`, and panics after `WAIT_TIMEOUT`.
#[track_caller]
pub fn acquire(mutex: &ZkMutex<()>) -> ZkMutexGuard<'_, ()> {
    mutex.try_lock_for(WAIT_TIMEOUT).unwrap()
}

#[derive(Debug)]
pub struct Grant {
    pub at: Instant,
    pub token: i64,
}

/// Acquires and releases the lock at `path` once, on another thread.
pub fn spawn_lock_once(client: &Client, path: &str) -> Task<Grant> {
    let mutex = create_mutex(client, path);
    Task::spawn(move || {
        let guard = mutex.lock().unwrap();
        Grant { at: Instant::now(), token: guard.fencing_token().unwrap() }
    })
}

/// Polls the lease of `guard` until `other_waiter` is granted, and asserts that the grant came
/// after the end of every lease that `guard` reported.
#[track_caller]
pub fn assert_lease_ends_before_grant(
    guard: &ZkMutexGuard<'_, ()>,
    other_waiter: Task<Grant>,
) -> Grant {
    let mut latest_lease_end = None;
    wait_until("the other client holds the lock", TEST_TIMEOUT, || {
        let (granted, now, lease) =
            (other_waiter.is_done(), Instant::now(), guard.lease_remaining());
        latest_lease_end = latest_lease_end.max((!lease.is_zero()).then(|| now + lease));
        granted
    });
    assert_eq!(guard.ensure_held(), Err(Error::Lost));
    let grant = other_waiter.join();
    assert!(latest_lease_end < Some(grant.at), "granted within the lease of the last holder");
    grant
}

pub struct Fixture {
    pub path: String,
    /// A client that is connected through `relay`.
    pub client: Client,
    /// A client that is connected directly, like `admin`.
    pub other_client: Client,
    pub admin: Admin,
    pub relay: Relay,
}

impl Fixture {
    pub fn new(session_timeout: Duration) -> Self {
        Self::on(Server::shared(), session_timeout)
    }

    pub fn on(server: &Server, session_timeout: Duration) -> Self {
        let relay = Relay::to(server.addr());
        Self {
            path: unique_path("faults"),
            client: connect(&relay.hosts(), session_timeout),
            other_client: connect(&server.hosts(), LONG_TIMEOUT),
            admin: Admin::connect(server.hosts()),
            relay,
        }
    }

    /// Creates a mutex on `path` for `client`.
    pub fn create_mutex(&self) -> ZkMutex<()> {
        create_mutex(&self.client, &self.path)
    }

    /// Returns the names of the lock nodes in queue order.
    pub fn list_nodes(&self) -> Vec<String> {
        self.admin.children(&self.path)
    }

    /// Runs `start`, and waits until a new node appears at the tail of the queue.
    pub fn enqueue<T>(&self, start: impl FnOnce() -> T) -> T {
        let last = || self.list_nodes().last().map(|node| get_sequence_suffix(node).to_owned());
        let (before, started) = (last(), start());
        wait_until("the contender has a node", WAIT_TIMEOUT, || last() > before);
        started
    }

    /// Spawns a thread that acquires the lock once through `client`, and waits until it has queued.
    pub fn spawn_waiter(&self, client: &Client) -> Task<Grant> {
        self.enqueue(|| spawn_lock_once(client, &self.path))
    }

    /// Waits until `client` has reconnected and its live session owns the acquisition of `node`.
    /// Returns the name of the acquisition's current node.
    #[track_caller]
    pub fn wait_until_reconnected(&self, node: &str) -> String {
        support::wait_until_reconnected(&self.admin, &self.path, node, || round_trip(&self.client))
    }

    /// Waits until a replacement node has superseded `node`, and returns its name.
    #[track_caller]
    pub fn wait_for_replacement_node(&self, node: &str) -> String {
        support::wait_for_replacement_node(&self.admin, &self.path, node)
    }

    #[track_caller]
    pub fn wait_until_empty(&self) {
        wait_until("no node is left", WAIT_TIMEOUT, || self.list_nodes().is_empty());
    }

    /// Waits until `client` has processed all replies and watch events so far.
    ///
    /// A server sends replies and events in order. If the client sends no other request during a
    /// round trip, nothing is in flight after it. The extra round trips let the client's threads
    /// catch up.
    #[track_caller]
    pub fn wait_until_settled(&self) {
        const ROUND_TRIPS: u64 = 3;
        wait_until("the client is idle", WAIT_TIMEOUT, || {
            let before = self.relay.requests();
            (0..ROUND_TRIPS).all(|_| round_trip(&self.client))
                && self.relay.requests() == before + ROUND_TRIPS
        });
    }

    #[track_caller]
    pub fn wait_for_fault(&self) {
        wait_until("the relay has injected a fault", WAIT_TIMEOUT, || self.relay.faults() > 0);
    }
}
