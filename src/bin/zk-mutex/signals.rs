//! Signals as a queue of events. They are blocked instead of caught, so the job inherits the
//! signals that the caller ignores (as under `nohup`), and no system call of the library is
//! interrupted.

use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, io, thread};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::unistd::{Pid, getpid};

/// The longest interval between two checks of the lease.
pub const POLL_INTERVAL: Duration = Duration::from_millis(25);

const FATAL_SIGNALS: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
const NON_FATAL_SIGNALS: [Signal; 6] = [SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT, SIGWINCH, SIGCHLD];

/// The signals that `zk-mutex` receives on behalf of the job.
pub fn handled_signals() -> SigSet {
    FATAL_SIGNALS.into_iter().chain(NON_FATAL_SIGNALS).collect()
}

pub struct Signals {
    was_continued: Arc<AtomicBool>,
}

impl Signals {
    /// Call before any thread starts, so that all of them inherit the mask.
    pub fn block() -> io::Result<Self> {
        handled_signals().thread_block()?;
        let was_continued = Arc::default();
        signal_hook::flag::register(SIGCONT as i32, Arc::clone(&was_continued))?;
        // If SIGCHLD remained ignored, as the caller may have set it, the kernel would discard the
        // exit statuses of children.
        signal_hook::flag::register(SIGCHLD as i32, Arc::default())?;
        // Not every Unix can wait for a signal with a timeout.
        thread::Builder::new().spawn(|| {
            loop {
                thread::sleep(POLL_INTERVAL);
                signal_self(SIGCHLD);
            }
        })?;
        Ok(Self { was_continued })
    }

    /// Waits for a signal, for a child to change state, or for one [`POLL_INTERVAL`].
    pub fn wait_for_signal(&self) -> Option<Signal> {
        handled_signals().wait().ok().filter(|&signal| signal != SIGCHLD)
    }

    /// Stops this process group with `signal`, and returns after SIGCONT, which remains pending for
    /// [`wait_for_signal`](Self::wait_for_signal). Returns false if the kernel discarded `signal`,
    /// as it does for an orphaned process group.
    pub fn stop_group(&self, signal: Signal) -> bool {
        signal_own_group(signal);
        self.stop_if_pending(signal)
    }

    /// Calls `work` on this thread. If a fatal signal arrives meanwhile, calls `interrupt` on
    /// another thread, and returns that signal with the result.
    pub fn run_interruptible<T>(
        &self,
        work: impl FnOnce() -> T,
        interrupt: impl FnOnce(Signal) + Send,
    ) -> (T, Option<Signal>) {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            let listener = scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    match self.wait_for_signal() {
                        Some(signal) if FATAL_SIGNALS.contains(&signal) && !is_ignored(signal) => {
                            interrupt(signal);
                            return Some(signal);
                        }
                        Some(signal @ (SIGTSTP | SIGTTIN | SIGTTOU)) => {
                            signal_self(signal);
                            self.stop_if_pending(signal);
                        }
                        _ => {}
                    }
                }
                None
            });
            // The scope joins the listener, so the listener must also stop if `work` panics.
            let stop_listener = DropGuard::new(&is_done, |is_done| {
                is_done.store(true, SeqCst);
                signal_self(SIGCHLD);
            });
            let result = work();
            drop(stop_listener);
            (result, listener.join().ok().flatten())
        })
    }

    fn stop_if_pending(&self, signal: Signal) -> bool {
        let unblocked_signals = signal | SIGCONT;
        let _ = unblocked_signals.thread_unblock();
        let _ = unblocked_signals.thread_block();
        let stopped = self.was_continued.swap(false, SeqCst);
        if stopped {
            signal_self(SIGCONT);
        }
        stopped
    }
}

pub fn signal_own_group(signal: Signal) {
    // Pid 0 means this process group. In a container the group's id can be 1, and `kill(-1)` would
    // signal every process.
    let _ = kill(Pid::from_raw(0), signal);
}

fn signal_self(signal: Signal) {
    let _ = kill(getpid(), signal);
}

/// Without `unsafe`, only Linux exposes the disposition. On other systems an ignored signal also
/// ends the wait.
fn is_ignored(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
}
