//! A blocking mutex across machines, on Apache ZooKeeper.
//!
//! ```
//! use zk_mutex::ZkMutex;
//! # let ensemble = zk_mutex::testing::FakeEnsemble::new();
//! # let client = ensemble.client();
//!
//! // With `let client = Client::connect("zk1:2181,zk2:2181")?`:
//! let ledger = ZkMutex::new(&client, "/locks/ledger", ())?;
//! let guard = ledger.lock()?;
//! // Unlike a local lock, this one can be lost. Check before each step that needs it.
//! guard.ensure_held()?;
//! # Ok::<(), zk_mutex::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | connect | [`Client`] |
//! | let one thread across all machines work at a time | [`ZkMutex`] |
//! | do that millions of times a second | [`BatchedMutex`] |
//! | share a counter, a queue or a checkpoint, and wait for it to change | `StoredMutex`, with the feature `serde` |
//! | let many read, or one write | [`ZkRwLock`] |
//! | allow up to N holders | [`ZkSemaphore`] |
//! | take several mutexes without deadlock | [`lock_all`], [`unlock_all`] |
//! | send a guard to another thread, cancel a wait, or `await` a lock | [`Request`] |
//! | be notified of a lost lock | [`Lease`] |
//! | have one lock for each account or URL | [`ZkMutex::with_key`] |
//! | watch the current leader | [`Client::watch_holders`], [`ClientBuilder::label`] |
//! | find out why a lock is stuck | [`Client::survey`], [`Survey::find_deadlocks`] |
//! | test without a server | `testing::FakeEnsemble`, with the feature `testing` |
//!
//! # Promises
//! 1. **Exclusion.** Guards that exclude each other never pass `ensure_held` at the same time.
//! 2. **Early warning.** A disconnected holder reports [`Error::Lost`] before another client can acquire.
//! 3. **Order.** Grants follow the order of arrival, and a release wakes a constant number of waiters.
//! 4. **No orphans.** No exit path leaves a node on a live session.
//! 5. **Endurance.** Holders keep their locks, and waiters their queue positions, through lost
//!    connections, stalls, elections, and slow or full servers, for as long as the lease lasts.
//! 6. **Progress.** A client that only waits, and dies or is disconnected, leaves the queue one
//!    session timeout after its last contact with its server.
//! 7. **Fencing.** A later holder's token is larger.
//! 8. **Stored values.** A store that returns `Ok` was applied exactly once, and every later holder
//!    sees it. One that returns [`Error::Lost`] was not applied and never will be. No former holder
//!    can overwrite a later one's value.
//!
//! # Assumptions
//! - The session timeout is at least two server ticks, or four through an ObserverMaster, and
//!   servers behind one address grant similar timeouts.
//! - The servers do not use local sessions (`localSessionsEnabled`), with which a write of an ended
//!   session can still be applied.
//! - All addresses lead to one ensemble, which keeps its data.
//! - No other client deletes a holder's node, and no server loses it.
//! - The machine's clock runs. The lease counts suspended time on Linux, Android, OpenBSD, macOS,
//!   iOS and Windows. Other Unix systems use `CLOCK_MONOTONIC`, which may stop during a suspend.

#[cfg(not(any(feature = "zookeeper", feature = "zookeeper-client", feature = "testing")))]
compile_error!("enable the feature `zookeeper-client` (the default), `zookeeper` or `testing`");

// The layers, from the top. Each uses only those below it.
mod locks;

mod client;

// Without `serde`, no lock type stores a value.
#[cfg_attr(not(feature = "serde"), allow(dead_code))]
mod engine;

// With `testing` alone, nothing connects to a real server.
#[cfg_attr(not(any(feature = "zookeeper", feature = "zookeeper-client")), allow(dead_code))]
mod connection;

// The modules that all layers share.
mod acl;
mod clock;
mod error;
mod layout;
mod logging;
mod process_shared;
mod stats;
#[cfg(feature = "tls")]
mod tls;

#[cfg(feature = "testing")]
pub mod testing;

#[cfg(test)]
mod simulation;

pub use acl::{Acl, Permissions};
pub use client::{
    BlockedCall, Client, ClientBuilder, Contender, Deadlock, HolderWatcher, PruneMode, PruneReport,
    Start, State, Survey,
};
#[cfg(feature = "serde")]
pub use client::{LockRecords, StartRecord, ValueRecord};
#[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
pub use connection::Backend;
pub use error::{Error, TryLockError};
pub use layout::data::Owner;
pub use layout::name::Mode;
pub use layout::path::path_segment;
pub use locks::{
    BatchedMutex, BatchedMutexGuard, Canceller, Lease, OwnedZkMutexGuard, OwnedZkRwLockReadGuard,
    OwnedZkRwLockWriteGuard, OwnedZkSemaphorePermit, Request, ZkMutex, ZkMutexGuard, ZkRwLock,
    ZkRwLockReadGuard, ZkRwLockWriteGuard, ZkSemaphore, ZkSemaphorePermit, lock_all, naive,
    try_lock_all, try_lock_all_for, try_lock_all_until, unlock_all,
};
#[cfg(feature = "serde")]
pub use locks::{StoredMutex, StoredMutexGuard, ValueWatcher, update_all};
pub use stats::Stats;
#[cfg(feature = "tls")]
pub use tls::Tls;

/// Compiles and runs the examples in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/promises.md")]
    struct Promises;
    #[doc = include_str!("../docs/locks.md")]
    struct Locks;
    #[doc = include_str!("../docs/setup.md")]
    struct Setup;
    #[doc = include_str!("../docs/connections.md")]
    struct Connections;
    #[doc = include_str!("../docs/fake-ensemble.md")]
    struct FakeEnsemble;
    #[doc = include_str!("../docs/stored-values.md")]
    struct StoredValues;
    #[doc = include_str!("../docs/directories.md")]
    struct Directories;
}
