//! Runs the job while the lock is held, and ends it before the lease expires.

use std::thread;

use zk_mutex::{Client, Error};

use crate::args::RunArgs;
use crate::exit::{self, Exit, Failure};
use crate::job::{Deadline, Job, JobScope, Watchdog};
use crate::lock::Guard;
use crate::lock_node::LockNodeLocator;
use crate::output::print_message;
use crate::signals::{POLL_INTERVAL, Signals};

/// SIGTERM is sent when the session timeout divided by this value remains of the lease. The library
/// abandons an unresponsive server when about a quarter remains, so it has as much time to
/// reconnect as the job has to clean up.
const TERM_DIVISOR: u32 = 8;
/// SIGKILL is sent when the session timeout divided by this value remains of the lease.
const KILL_DIVISOR: u32 = 32;

/// Returns only when every process of the job has ended.
pub fn supervise_job(
    watchdog: Watchdog,
    held_lock: &HeldLock,
    locator: &LockNodeLocator,
    args: &RunArgs,
    signals: &Signals,
) -> Result<Exit, Failure> {
    let token = held_lock.guard.token()?;
    let scope = if args.close { JobScope::ProcessGroup } else { JobScope::Descendants };
    let kill_deadline = held_lock.wait_for_sufficient_lease()?;
    let mut job =
        Job::start(watchdog, args.command(), scope, token, locator.clone(), kill_deadline)?;
    let (mut has_sent_sigterm, mut has_sent_sigkill) = (false, false);
    loop {
        let signal = signals.wait_for_signal();
        let job_result = job.poll_result();
        // The lease is checked after the poll, so an exit status counts only if the job ended while
        // the lock was held.
        match held_lock.check_lease() {
            Some(lease) if !job.is_past_kill_deadline() => {
                job.set_kill_deadline(lease.kill_deadline);
                if lease.is_low && !has_sent_sigterm && job_result.is_none() {
                    has_sent_sigterm = true;
                    job.terminate();
                    print_message(&format!(
                        "the lease on {} is running out: sent SIGTERM",
                        locator.name
                    ));
                }
            }
            _ => {
                has_sent_sigkill = true;
                if job_result.is_none() {
                    job.kill();
                }
            }
        }
        match job_result {
            Some(result) if !has_sent_sigterm && !has_sent_sigkill => return result,
            Some(_) => {
                job.restore_terminal_modes();
                let message = format!("lost {}: the command may not have finished", locator.name);
                return Err(Failure::new(exit::LOST, message));
            }
            None => job.forward_signal(signal, signals),
        }
    }
}

pub struct HeldLock<'a> {
    pub client: &'a Client,
    pub guard: &'a dyn Guard,
}

struct LeaseCheck {
    is_low: bool,
    kill_deadline: Deadline,
}

impl HeldLock<'_> {
    /// Returns `None` once the lock is lost.
    fn check_lease(&self) -> Option<LeaseCheck> {
        // The clock is read first, so that a delay here can only make the deadline earlier.
        let now = Deadline::now();
        let lease = self.guard.remaining_lease()?;
        let session_timeout = self.client.session_timeout();
        Some(LeaseCheck {
            is_low: lease <= session_timeout / TERM_DIVISOR,
            kill_deadline: now.saturating_add(lease.saturating_sub(session_timeout / KILL_DIVISOR)),
        })
    }

    /// Returns the kill deadline once the lease is above the SIGTERM threshold. A job that started
    /// earlier would be terminated at once.
    pub fn wait_for_sufficient_lease(&self) -> Result<Deadline, Error> {
        loop {
            match self.check_lease().ok_or(Error::Lost)? {
                LeaseCheck { is_low: true, .. } => thread::sleep(POLL_INTERVAL),
                LeaseCheck { kill_deadline, .. } => return Ok(kill_deadline),
            }
        }
    }
}
