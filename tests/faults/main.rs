//! The documented guarantees under injected faults, on real servers.

#[path = "../support/mod.rs"]
mod support;

mod fixture;
mod load;

mod access;
mod connecting;
mod connection_cuts;
mod deadlines;
mod elections;
mod inconsistent_replica;
mod lease;
mod limits;
mod migration;
mod mixed_server_configs;
mod operator;
mod other_ensemble;
mod other_locks;
mod overflow;
mod processes;
mod shared_state;
mod stored;
mod stored_counter;
mod updates;
mod watchers;
