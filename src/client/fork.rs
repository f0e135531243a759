//! Detects a process that was forked from one that had started a client.
//!
//! `fork` copies process-wide state, but none of the threads that serve it:
//!
//! - The reactor of `async-io` shares its poller with the parent. A child that used it could
//!   consume the parent's socket events.
//! - The I/O thread and the log thread are recorded as running.
//! - The wait queues of `parking_lot` point into the stacks of the missing threads, which the child
//!   reuses. This affects every backend.
//!
//! That state cannot be reset, so the child must not touch it.

use std::process;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::Error;

/// The id of the process that started the first client, or 0. It is an atomic, since a lock could
/// be held at the time of the fork.
static OWNER_PID: AtomicU32 = AtomicU32::new(0);

/// Records this process as the owner of the library's threads, or fails if an ancestor is.
pub(super) fn claim_process() -> Result<(), Error> {
    _ = OWNER_PID.compare_exchange(0, process::id(), Ordering::Relaxed, Ordering::Relaxed);
    ensure_not_forked()
}

/// Fails if an ancestor of this process owns the library's threads. It makes one system call.
pub(crate) fn ensure_not_forked() -> Result<(), Error> {
    let (pid, owner_pid) = (process::id(), OWNER_PID.load(Ordering::Relaxed));
    if owner_pid == 0 || owner_pid == pid {
        return Ok(());
    }
    Err(Error::InvalidInput(format!(
        "process {pid} was forked after process {owner_pid} had started a client, and the \
         library's threads do not survive a fork: fork before the first client, or exec"
    )))
}
