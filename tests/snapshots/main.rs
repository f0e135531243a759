//! Lock traffic during a server's snapshot, followed by a restart or a SNAP sync.
//!
//! A snapshot is fuzzy: it can contain the effects of transactions that the server then replays on
//! top of it. ZooKeeper 3.9.4 and later get two sequences wrong in that replay:
//!
//! - A directory that is deleted and created again loses its children from its listing.
//! - A path that is deleted and created again, and is the only user of its ACL, makes the snapshot
//!   unloadable.
//!
//! The library must cause neither.

#[path = "../support/mod.rs"]
mod support;

mod fixture;

mod acls;
mod exclusion;
mod kazoo;
mod transactions;
