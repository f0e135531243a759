//! Lock behaviour while ZooKeeper is healthy or completely unreachable.
//!
//! `every_lock` is one suite for all lock types; the other modules cover what is specific to one. A
//! test in an `on_both!` block runs on a real server and on `FakeEnsemble`, which verifies that the
//! fake behaves like the server.

#[path = "../support/mod.rs"]
mod support;

#[macro_use]
mod test_backend;
mod kinds;

mod batched;
mod closing;
mod connecting;
mod deadlocks;
mod directories;
mod every_lock;
mod idle_tree;
mod keys;
mod labels;
mod leases;
mod lock_all;
mod mixed_kinds;
mod outages;
mod prune;
mod queue;
mod requests;
mod round_trips;
mod rw_lock;
mod semaphore;
mod stats;
mod std_traits;
mod stored;
mod tutorial_mistakes;
mod types;
mod update_all;
mod updates;
mod value_watchers;
mod watchers;
