//! Stalls, slow links, servers at their limits and overload, on real servers.
//!
//! The tests named `kazoo` are controls, which put that client through the same fault:
//!
//! ```sh
//! cargo test --all-features --test stalls kazoo -- --ignored --nocapture
//! ```

#[path = "../support/mod.rs"]
mod support;

mod crowd;
mod load;

mod earlier_releases;
mod full_servers;
mod many_locks;
mod overload;
mod slow_disk;
#[cfg(feature = "serde")]
mod slow_links;
mod stalled_connections;

use std::time::Duration;

use parking_lot::RwLock;
use zk_mutex::{Client, ZkMutex};

/// The library's default session timeout.
const SESSION_TIMEOUT: Duration = Duration::from_secs(15);

/// Long enough for every client to consider its connection unresponsive, and shorter than any
/// lease.
const STALL_DURATION: Duration = Duration::from_millis(5800);

/// The time after a fault by which every earlier lease has expired.
const MAX_LEASE: Duration = Duration::from_secs(11);

/// A test that saturates the CPU locks this for writing, and one that depends on a lease for reading.
/// All clients of the default backend share one I/O thread.
static CPU_LOCK: RwLock<()> = RwLock::new(());

/// Connects with a long session timeout, for a test that may starve the client of CPU.
fn connect_with_long_timeout(hosts: &str) -> Client {
    let builder = support::builder(hosts).session_timeout(4 * SESSION_TIMEOUT);
    builder.connect_timeout(support::TEST_TIMEOUT).connect().unwrap()
}

fn create_mutex(client: &Client, path: &str) -> ZkMutex<()> {
    ZkMutex::new(client, path, ()).unwrap()
}
