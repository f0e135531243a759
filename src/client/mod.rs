//! The client: a blocking wrapper around the engine, shared by every kind of lock.

mod builder;
mod callbacks;
mod deadlines;
mod driver;
mod executor;
mod fork;
mod inspect;
mod state;

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Once;

pub use self::builder::ClientBuilder;
use self::callbacks::StateCallback;
pub(crate) use self::deadlines::{Deadlines, GRACE_PERIOD, get_time_left};
pub(crate) use self::driver::Driver;
pub(crate) use self::executor::Callback;
pub(crate) use self::fork::ensure_not_forked;
pub use self::inspect::{
    BlockedCall, Contender, Deadlock, HolderWatcher, PruneMode, PruneReport, Start, Survey,
};
#[cfg(feature = "serde")]
pub use self::inspect::{LockRecords, StartRecord, ValueRecord};
pub use self::state::State;
use crate::connection::Connector;
use crate::engine::{Engine, WaitKey};
use crate::layout::data::ClientInfo;
use crate::layout::directory::DirectoryPolicy;
use crate::{Error, Stats, logging};

/// How long the client waits for `on_lost` callbacks before it closes a session.
const LOSS_CALLBACK_TIMEOUT: Duration = Duration::from_millis(250);
/// How long closing a client waits for a slow logger.
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(250);

/// A connection to a ZooKeeper ensemble, shared by any number of locks and threads.
///
/// It replaces failed connections and expired sessions automatically. Use one client for each
/// process: threads of one client hand a lock over much faster than separate clients can.
///
/// Dropping the last clone, lock and guard [closes](Self::close) it, and blocks for at most a second.
#[derive(Clone)]
pub struct Client(Arc<ClientInner>);

/// Only user-owned handles refer to this value, so neither the timer thread nor a connection's
/// thread drops it.
struct ClientInner {
    id: u64,
    driver: Arc<Driver>,
    connector: Arc<dyn Connector>,
    chroot: String,
    connect_timeout: Duration,
    info: ClientInfo,
    close_once: Once,
}

impl Client {
    /// Makes every waiting and later locking call fail with [`Error::Shutdown`]. Does not block.
    ///
    /// Holders keep their locks until they drop them; their `hold_for` ends early. Work in flight
    /// fails at its next lock too, so a service first stops accepting work and waits for the rest.
    pub fn shutdown(&self) {
        self.0.driver.shutdown();
    }

    /// Ends the session, so that others get this client's locks at once. Blocks for at most a second.
    ///
    /// First every guard becomes [`Error::Lost`], and every waiting and later call fails with
    /// [`Error::Shutdown`]. The [`on_lost`](crate::Lease::on_lost) callbacks then get up to 250 ms to
    /// return, and only then does the session end. If no server can be reached in that second, the
    /// session is left to expire.
    ///
    /// Call it before the process exits if the client is never dropped, as in a `static`.
    pub fn close(&self) {
        self.0.close();
    }

    /// Whether the client can reach ZooKeeper, as for a health check. Does no I/O.
    pub fn state(&self) -> State {
        self.0.driver.read_engine(State::from_engine)
    }

    /// The session timeout that a server last granted, which may differ from the one asked for.
    /// It is zero until a lazy client has connected.
    pub fn session_timeout(&self) -> Duration {
        self.0.driver.read_engine(Engine::session_timeout).and_then(Result::ok).unwrap_or_default()
    }

    /// Counts of this client's traffic and locking. Does no I/O.
    pub fn stats(&self) -> Stats {
        self.0.driver.read_engine(Engine::stats)
    }

    /// Starts to connect through `connector`, and does not block.
    pub(crate) fn start(
        connector: Arc<dyn Connector>,
        chroot: &str,
        keep_directories: bool,
        connect_timeout: Duration,
        info: ClientInfo,
        on_state_change: Option<StateCallback>,
    ) -> Result<Self, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let policy = DirectoryPolicy { chroot_len: chroot.len(), keep: keep_directories };
        let inner = ClientInner {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            connector: connector.clone(),
            driver: Driver::start(connector, policy, on_state_change)?,
            close_once: Once::new(),
            chroot: chroot.to_owned(),
            connect_timeout,
            info,
        };
        Ok(Self(Arc::new(inner)))
    }

    /// Blocks until the first session has opened.
    pub(crate) fn wait_until_connected(self) -> Result<Self, Error> {
        let ClientInner { driver, connect_timeout, .. } = &*self.0;
        let deadline = Instant::now().checked_add(*connect_timeout);
        let outcome = driver.wait(WaitKey::Client, deadline, Engine::session_timeout);
        outcome.unwrap_or_else(|| {
            let subject = format!("no session within {connect_timeout:?}");
            Err(driver.read_engine(|engine| engine.explain_timeout(&subject)))
        })?;
        Ok(self)
    }

    /// Connects another client with the same servers, credentials and chroot, for queries.
    fn open_second_session(&self) -> Result<Self, Error> {
        let ClientInner { connector, chroot, connect_timeout, .. } = &*self.0;
        Self::start(connector.clone(), chroot, true, *connect_timeout, ClientInfo::default(), None)?
            .wait_until_connected()
    }

    /// Returns an id that all clones share, and that is unique in this process.
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// Makes every holder lost and every waiter queue again, on a new session.
    #[cfg(feature = "testing")]
    pub(crate) fn abandon_session(&self) {
        self.0.driver.update_engine(Engine::abandon_session);
        self.0.driver.await_loss_callbacks(Instant::now() + LOSS_CALLBACK_TIMEOUT);
    }

    /// Drops this handle. If it is the last one, another thread closes the client.
    pub(crate) fn drop_in_background(self) {
        if let Some(last) = Arc::into_inner(self.0) {
            // If no thread can be started, the current thread drops `last`.
            _ = executor::spawn_thread("zk-mutex-close", move || drop(last));
        }
    }

    pub(crate) fn chroot(&self) -> &str {
        &self.0.chroot
    }

    pub(crate) fn info(&self) -> &ClientInfo {
        &self.0.info
    }

    #[cfg(feature = "serde")]
    pub(crate) fn connector(&self) -> &dyn Connector {
        &*self.0.connector
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.driver
    }

    /// How long a call that does I/O, other than locking, may take.
    pub(crate) fn connect_timeout(&self) -> Duration {
        self.0.connect_timeout
    }
}

impl ClientInner {
    /// Closes the client. A second call only waits for the first to finish.
    fn close(&self) {
        self.close_once.call_once(|| {
            let (driver, start) = (&self.driver, Instant::now());
            driver.revoke();
            driver.await_loss_callbacks(start + LOSS_CALLBACK_TIMEOUT);
            driver.wait(WaitKey::Client, Some(start + GRACE_PERIOD * 2 / 3), |engine| {
                engine.is_cleanup_done().then_some(())
            });
            driver.update_engine(Engine::close);
            driver.wait(WaitKey::Client, Some(start + GRACE_PERIOD), |engine| {
                engine.is_closed().then_some(())
            });
            // The process may exit next, which would discard the queued log lines.
            logging::flush((start + GRACE_PERIOD).min(Instant::now() + LOG_FLUSH_TIMEOUT));
        });
    }
}

impl Drop for ClientInner {
    fn drop(&mut self) {
        self.close();
    }
}

// No user code runs while the engine's mutex is held, so a user's panic cannot interrupt a change.
impl UnwindSafe for Client {}
impl RefUnwindSafe for Client {}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("servers", &self.0.connector.servers())
            .field("chroot", &self.0.chroot)
            .finish_non_exhaustive()
    }
}
