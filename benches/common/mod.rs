//! Code that the benchmarks share.
#![allow(dead_code, reason = "each benchmark uses a part")]

pub mod child;
pub mod shape;
pub mod table;
pub mod tree;

use std::time::Duration;

use crate::support::{self, Options};

/// Text for `--help`. `scripts/bench` accepts this option for every benchmark, including
/// criterion's.
pub const BACKEND_HELP: &str =
    "--backend NAME runs this library on zookeeper-client (the default) or on zookeeper.";

/// The round-trip time that the relay adds.
pub const ROUND_TRIP: Duration = Duration::from_millis(2);

/// Initializes logging, and exits the process if the backend's name is invalid.
pub fn start() {
    support::init_log();
    if let Err(error) = support::chosen_backend() {
        eprintln!("--backend: {error}");
        std::process::exit(2);
    }
}

/// Returns production settings: each write synced to disk, and the sample configuration's tick.
pub fn create_production_options() -> Options {
    Options::default().durable().tick(Duration::from_secs(2))
}
