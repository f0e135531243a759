//! Tests without a server. Needs the feature `testing`, which belongs in `[dev-dependencies]`.

pub(crate) mod ensemble;
mod server;
mod store_fault;
pub(crate) mod tree;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use parking_lot::Mutex;

use self::server::{ClientIndex, FakeConnector, Server};
pub use self::store_fault::StoreFault;
use crate::layout::key::Key;
use crate::layout::path;
use crate::layout::queue_path::QueuePath;
use crate::{Client, ClientBuilder, Error, State};

const MIN_SESSION_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_SESSION_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const STATE_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A ZooKeeper ensemble in memory. Its clients are ordinary ones, and run the real lock code.
///
/// Each ensemble has a tree of its own, so tests can run in parallel on the same paths. Clones share
/// it. It opens no socket, has no ACLs, and no connection string selects it.
///
/// ```
/// use zk_mutex::testing::FakeEnsemble;
/// use zk_mutex::{Error, ZkMutex};
///
/// let ensemble = FakeEnsemble::new();
/// let (first, second) = (ensemble.client(), ensemble.client());
/// let ours = ZkMutex::new(&first, "/locks/job", ())?;
/// let theirs = ZkMutex::new(&second, "/locks/job", ())?;
///
/// let guard = ours.lock()?;
/// assert!(theirs.try_lock().is_err());
///
/// ensemble.expire(&first);
/// assert_eq!(guard.ensure_held(), Err(Error::Lost));
/// assert!(theirs.try_lock().is_ok());
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
/// Like an assertion, a method fails the test if it is given a client that this ensemble did not
/// make or a bad path, or if the system refuses to start a thread.
#[derive(Clone)]
pub struct FakeEnsemble {
    server: Arc<Server>,
    /// The index of each client, by its id.
    client_indexes: Arc<Mutex<BTreeMap<u64, ClientIndex>>>,
}

impl FakeEnsemble {
    /// An empty ensemble that grants the session timeout that a client asks for, but at least 100 ms.
    pub fn new() -> Self {
        Self::with_timeout_range(MIN_SESSION_TIMEOUT..=MAX_SESSION_TIMEOUT)
    }

    /// An empty ensemble that grants every client sessions of `timeout`, clamped to between 100 ms
    /// and a day.
    ///
    /// A short timeout makes [`cut_off`](Self::cut_off) take effect sooner. Leases run on the real
    /// clock, so a machine that stalls for half the timeout loses healthy locks too.
    pub fn with_session_timeout(timeout: Duration) -> Self {
        let timeout = timeout.clamp(MIN_SESSION_TIMEOUT, MAX_SESSION_TIMEOUT);
        Self::with_timeout_range(timeout..=timeout)
    }

    /// A connected client with a session of its own, as another process would have.
    pub fn client(&self) -> Client {
        self.connect(Client::builder("fake")).expect("cannot start a client of the fake ensemble")
    }

    /// As [`client`](Self::client), with these settings.
    ///
    /// The chroot of the connection string applies, but its hosts are never contacted. The backend,
    /// credentials, TLS and ACL have no effect.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad connection string or setting.
    pub fn connect(&self, settings: ClientBuilder) -> Result<Client, Error> {
        let mut client_indexes = self.client_indexes.lock();
        let (server, client_index) = (self.server.clone(), client_indexes.len());
        let client = settings.connect_through(|settings| {
            Ok(Arc::new(FakeConnector { server, client_index, timeout: settings.session_timeout }))
        })?;
        client_indexes.insert(client.id(), client_index);
        Ok(client)
    }

    /// Deletes the nodes with which the client holds the lock at `path`, as an operator might, and
    /// returns whether there were any. Does not block.
    ///
    /// The next waiter acquires at once. The client's guards report [`Error::Lost`] only when it
    /// notices, which takes up to 250 ms after a grant. Its waiters and other locks are untouched.
    #[track_caller]
    pub fn delete_holder(&self, client: &Client, path: &str) -> bool {
        self.delete_queue_holder(client, path, None)
    }

    /// Like [`delete_holder`](Self::delete_holder), for the lock of `key` at `path`.
    #[track_caller]
    pub fn delete_holder_with_key(
        &self,
        client: &Client,
        path: &str,
        key: impl AsRef<str>,
    ) -> bool {
        let key = Key::new(key.as_ref()).expect("the key is too long");
        self.delete_queue_holder(client, path, Some(&key))
    }

    /// Ends the client's session now, with the outcome of an outage longer than the timeout.
    ///
    /// The client's guards report [`Error::Lost`] before its nodes are deleted, so no other client
    /// acquires a lock that a guard still reports as held. Its waiters queue again at the back.
    /// Unless the client is cut off, this blocks until it has a new session.
    #[track_caller]
    pub fn expire(&self, client: &Client) {
        let client_index = self.get_client_index(client);
        let was_reachable = self.server.cut_off(client_index);
        // A real session outlasts its leases, so the leases must end before this session does.
        client.abandon_session();
        self.server.end_sessions(client_index);
        if was_reachable {
            self.heal(client);
        }
    }

    /// Drops the client's connection and refuses new ones until [`heal`](Self::heal). When it
    /// returns, [`Client::state`] is no longer `Connected`.
    ///
    /// The client's guards report [`Error::Lost`] within two thirds of the session timeout. Other
    /// clients acquire its locks once the whole timeout has passed since its last request.
    #[track_caller]
    pub fn cut_off(&self, client: &Client) {
        self.server.cut_off(self.get_client_index(client));
    }

    /// Lets the client connect again, and blocks until [`Client::state`] is no longer
    /// `Reconnecting`, which takes up to a second.
    ///
    /// Guards whose lease has not expired keep their locks, except those of a naive lock.
    #[track_caller]
    pub fn heal(&self, client: &Client) {
        self.server.heal(self.get_client_index(client));
        let deadline = Instant::now() + RECONNECT_TIMEOUT;
        while client.state() == State::Reconnecting {
            assert!(Instant::now() < deadline, "no reconnect within {RECONNECT_TIMEOUT:?}");
            thread::sleep(STATE_POLL_INTERVAL);
        }
    }

    /// Makes the client's next store of a `StoredMutex` fail with [`Error::OutcomeUnknown`]. `fault`
    /// says whether it is applied. Does not block.
    ///
    /// The client's connection drops at that store, and the client reconnects by itself. It loses
    /// the lock of the store, and keeps the others.
    #[track_caller]
    pub fn fail_next_store(&self, client: &Client, fault: StoreFault) {
        self.server.fail_next_store(self.get_client_index(client), fault);
    }

    fn with_timeout_range(timeouts: RangeInclusive<Duration>) -> Self {
        let server = Server::start(timeouts).expect("cannot start the fake ensemble's thread");
        Self { server, client_indexes: Arc::default() }
    }

    #[track_caller]
    fn delete_queue_holder(&self, client: &Client, path: &str, key: Option<&Key>) -> bool {
        let dir = path::resolve_lock(client.chroot(), path).expect("the path is not a lock's");
        self.server.delete_holder(self.get_client_index(client), &QueuePath::new(dir, key))
    }

    #[track_caller]
    fn get_client_index(&self, client: &Client) -> ClientIndex {
        let client_index = self.client_indexes.lock().get(&client.id()).copied();
        client_index.expect("the client does not come from this FakeEnsemble")
    }
}

impl UnwindSafe for FakeEnsemble {}
impl RefUnwindSafe for FakeEnsemble {}

impl Default for FakeEnsemble {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for FakeEnsemble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FakeEnsemble")
            .field("session_timeouts", &self.server.timeouts)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
