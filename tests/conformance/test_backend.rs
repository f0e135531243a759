//! The two backends that a test runs on, a real server and the fake, and shared wait helpers.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{Client, ClientBuilder, Error};

use crate::kinds::AnyLock;
use crate::support::{self, Admin, Relay, Server, TEST_TIMEOUT, Task, wait_until};

/// The timeout of an attempt on a lock that must stay busy.
pub const BUSY_WAIT_TIMEOUT: Duration = Duration::from_millis(50);
/// The scheduling delay that is tolerated after a deadline.
pub const TOLERANCE: Duration = Duration::from_secs(2);
/// The minimum time that the library gives a timed lock, and the maximum time that a drop blocks.
pub const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// A session timeout short enough for a test to wait for its expiry.
pub const SHORT_SESSION_TIMEOUT: Duration = Duration::from_secs(3);
/// A session timeout longer than any test waits, so a node that disappears was deleted explicitly.
pub const LONG_SESSION_TIMEOUT: Duration = Duration::from_secs(60);

/// Turns each function into two tests, `NAME::real` and `NAME::fake`.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn real() {
                super::$name(&$crate::test_backend::TestBackend::real());
            }

            #[test]
            fn fake() {
                super::$name(&$crate::test_backend::TestBackend::fake());
            }
        }
    )*};
}

pub enum TestBackend {
    Real(&'static Server),
    Fake(FakeEnsemble),
}

/// The network between one client and the ensemble.
pub enum Network<'a> {
    Real(Relay),
    Fake(&'a FakeEnsemble, Client),
}

impl TestBackend {
    pub fn real() -> Self {
        support::init_log();
        Self::Real(Server::shared())
    }

    pub fn fake() -> Self {
        support::init_log();
        Self::Fake(FakeEnsemble::new())
    }

    pub fn client(&self) -> Client {
        self.client_with(|settings| settings).unwrap()
    }

    pub fn client_with(
        &self,
        configure: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Client, Error> {
        match self {
            Self::Real(server) => configure(support::builder(server.hosts())).connect(),
            Self::Fake(ensemble) => ensemble.connect(configure(Client::builder("fake"))),
        }
    }

    /// Returns the backend for a test that calls [`Self::client_with_network`]. The fake has one
    /// session timeout for all its clients.
    pub fn with_session_timeout(&self, timeout: Duration) -> Self {
        match self {
            Self::Real(server) => Self::Real(server),
            Self::Fake(_) => Self::Fake(FakeEnsemble::with_session_timeout(timeout)),
        }
    }

    /// Connects a client, and returns it with the [`Network`] that can disconnect it.
    pub fn client_with_network(&self, timeout: Duration) -> (Client, Network<'_>) {
        match self {
            Self::Real(server) => {
                let relay = Relay::to(server.addr());
                let builder = support::builder(relay.hosts());
                let client = builder.session_timeout(timeout).connect();
                (client.unwrap(), Network::Real(relay))
            }
            Self::Fake(ensemble) => {
                let client = ensemble.client();
                (client.clone(), Network::Fake(ensemble, client))
            }
        }
    }
}

impl Network<'_> {
    pub fn cut_off(&self) {
        match self {
            Self::Real(relay) => relay.silence(),
            Self::Fake(ensemble, client) => ensemble.cut_off(client),
        }
    }

    /// Refuses connections, as a dead server does. The fake has only one kind of outage.
    pub fn refuse(&self) {
        match self {
            Self::Real(relay) => relay.refuse(),
            Self::Fake(..) => self.cut_off(),
        }
    }

    /// Drops the handle of the client, and returns the relay so that its state persists.
    pub fn into_relay(self) -> Option<Relay> {
        match self {
            Self::Real(relay) => Some(relay),
            Self::Fake(..) => None,
        }
    }

    pub fn heal(&self) {
        match self {
            Self::Real(relay) => relay.heal(),
            Self::Fake(ensemble, client) => ensemble.heal(client),
        }
    }
}

/// Connects a client to the real server, for tests that also need [`connect_admin`].
pub fn connect_real_client() -> Client {
    TestBackend::real().client()
}

pub fn connect_admin() -> Admin {
    Admin::connect(Server::shared().hosts())
}

/// Spawns `work`, and returns once it has joined the queue on `path`.
#[track_caller]
pub fn enqueue<T: Send + 'static>(
    observer: &Client,
    path: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Task<T> {
    let last = || observer.contenders(path).unwrap().last().map(|last| last.sequence);
    let before = last();
    let task = Task::spawn(work);
    wait_until("the task queues", TEST_TIMEOUT, || last() > before);
    task
}

#[track_caller]
pub fn wait_for_contenders(observer: &Client, path: &str, count: usize) {
    let what = format!("{path} has {count} contenders");
    wait_until(&what, TEST_TIMEOUT, || observer.contenders(path).unwrap().len() == count);
}

/// Returns the `holds` flag of each contender, in queue order.
pub fn get_hold_flags(observer: &Client, path: &str) -> Vec<bool> {
    observer.contenders(path).unwrap().iter().map(|contender| contender.holds).collect()
}

#[track_caller]
pub fn assert_increasing<T: Debug + Ord>(values: &[T]) {
    assert!(values.is_sorted_by(|a, b| a < b), "{values:?} is not strictly increasing");
}

/// A task that acquires a lock and holds it until [`Self::release`].
pub struct Holder {
    granted: Arc<AtomicBool>,
    release: mpsc::Sender<()>,
    task: Task<()>,
}

impl Holder {
    /// Returns once the task has queued for `lock`, whether or not it is granted yet.
    #[track_caller]
    pub fn enqueue(observer: &Client, lock: Arc<dyn AnyLock>) -> Self {
        let (granted, (release, released)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let (path, flag) = (lock.path().to_owned(), granted.clone());
        let task = enqueue(observer, &path, move || {
            let guard = lock.lock().unwrap();
            flag.store(true, SeqCst);
            _ = released.recv();
            guard.unlock().unwrap();
        });
        Self { granted, release, task }
    }

    #[track_caller]
    pub fn release(self) {
        drop(self.release);
        self.task.join();
    }
}

/// Waits until the first `count` holders are granted, and asserts after `BUSY_WAIT_TIMEOUT` that no
/// other is.
#[track_caller]
pub fn assert_granted(queue: &[Holder], count: usize) {
    let granted = || queue.iter().map(|holder| holder.granted.load(SeqCst)).collect::<Vec<_>>();
    wait_until("the first holders are granted", TEST_TIMEOUT, || {
        !granted()[..count].contains(&false)
    });
    thread::sleep(BUSY_WAIT_TIMEOUT);
    assert!(
        !granted()[count..].contains(&true),
        "granted: {:?}, expected only the first {count}",
        granted()
    );
}
