//! Temporary ZooKeeper servers and fault relays on loopback, for tests, benches and examples.
//!
//! These functions panic with the cause on failure. Each binary that includes this module uses a
//! part of it.

// Each binary that includes this module uses a part of it.
#![allow(dead_code, unused_imports)]

mod admin;
mod classes;
mod ensemble;
pub mod held_locks;
pub mod java;
mod migration;
mod port;
pub mod process;
mod relay;
#[cfg(feature = "tls")]
pub mod secure;
mod server;
pub mod snapshots;
mod task;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use zk_mutex::{Backend, Client, ClientBuilder, Error, TryLockError};

pub use admin::{Admin, block_on};
pub use ensemble::Ensemble;
pub use migration::{
    ROUND_TRIP_PATH, get_sequence_suffix, round_trip, wait_for_replacement_node,
    wait_until_reconnected,
};
pub use port::Port;
pub use relay::{Direction, Op, Relay, RelayAction, Request};
pub use server::{MainClass, Options, Server};
pub use task::Task;

/// The timeout for an event that must occur. It elapses only in a failing test.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
/// A timeout for any event except the expiry of the longest session that a server grants.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(25);

/// The environment variable that selects the backend under test.
pub const BACKEND_VARIABLE: &str = "ZK_MUTEX_TEST_BACKEND";

/// The backend that [`BACKEND_VARIABLE`] names, or else the default.
pub fn chosen_backend() -> Result<Backend, Error> {
    std::env::var(BACKEND_VARIABLE).map_or(Ok(Backend::default()), |name| name.parse())
}

/// The backend under test.
pub fn backend() -> Backend {
    chosen_backend().unwrap_or_else(|error| panic!("{BACKEND_VARIABLE}: {error}"))
}

/// Whether the backend under test is `zookeeper`, which has no `multi` and cannot resume a session.
pub fn uses_zookeeper_crate() -> bool {
    backend().to_string() == "zookeeper"
}

/// Returns a client builder for the backend under test.
pub fn builder(hosts: impl AsRef<str>) -> ClientBuilder {
    Client::builder(hosts).backend(backend())
}

/// Sends `log` output to the test harness. `RUST_LOG` enables it.
pub fn init_log() {
    let filter = env_logger::Env::default().default_filter_or("off");
    let _ =
        env_logger::Builder::from_env(filter).format_timestamp_millis().is_test(true).try_init();
}

/// Polls `condition` until it is true, and panics after `timeout`.
#[track_caller]
pub fn wait_until(description: &str, timeout: Duration, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        let elapsed = start.elapsed();
        assert!(elapsed < timeout, "timed out after {timeout:?} waiting until {description}");
        thread::sleep((elapsed / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// Repeats `attempt` while it uses up its one-second grace period without a reply, because an
/// overloaded machine looks like an outage.
#[track_caller]
pub fn retry_after_timeout<G>(
    mut attempt: impl FnMut() -> Result<G, TryLockError>,
) -> Result<G, TryLockError> {
    // The library returns slightly before the grace period ends, to allow for the thread's wake-up.
    const MIN_ELAPSED: Duration = Duration::from_millis(900);
    for _ in 0..TEST_TIMEOUT.as_secs() {
        let start = Instant::now();
        match attempt() {
            Err(TryLockError::Error(Error::Unavailable(_))) if start.elapsed() >= MIN_ELAPSED => {}
            result => return result,
        }
    }
    panic!("every attempt timed out")
}

#[track_caller]
pub fn assert_busy<G>(attempt: impl FnMut() -> Result<G, TryLockError>) {
    assert_eq!(retry_after_timeout(attempt).err(), Some(TryLockError::WouldBlock));
}

/// Acquires a free lock without waiting.
#[track_caller]
pub fn assert_free<G>(attempt: impl FnMut() -> Result<G, TryLockError>) -> G {
    retry_after_timeout(attempt).expect("a free lock was refused")
}

/// A path directly under the root that no other call in any running process returns.
pub fn unique_path(name: &str) -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("/{name}-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}
