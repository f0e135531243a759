//! Reconnects at the limits of a process: no thread left, many clients, and other libraries'
//! sockets. Each test that measures or limits its process runs in one of its own.
//!
//! `ZK_MUTEX_SCALE` multiplies the number of clients: 5 gives 1,000, on default settings.

// The counts come from /proc.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod many_clients;
mod sockets;
mod threads;

use std::io;

use support::process;

/// Runs the `body` of `test` in a subprocess.
fn run_in_subprocess(test: &str, body: impl FnOnce()) {
    if process::rerun_task().is_some() {
        return body();
    }
    let mut child = process::rerun(test, "").spawn().unwrap();
    let output = io::read_to_string(child.stdout.take().unwrap()).unwrap();
    print!("{output}");
    assert!(child.wait().unwrap().success() && output.contains("1 passed"));
}
