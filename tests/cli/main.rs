//! The `zk-mutex` command, as real processes against real servers.

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod break_lock;
mod busy;
mod deadlocks;
mod descendants;
mod durations;
mod evict;
mod flock_options;
mod generated_files;
mod harness;
mod keys;
mod labels;
mod lease;
mod locking;
mod min_interval;
mod nesting;
mod passthrough;
mod program_check;
mod prune;
mod records;
mod settings;
mod status;
mod terminal;
mod watch;
mod watchdog;
