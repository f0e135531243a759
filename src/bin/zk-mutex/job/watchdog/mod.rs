//! The watchdog: the job's parent process, which kills the job if `zk-mutex` is killed, stopped or
//! blocked.
//!
//! The watchdog is a subreaper, so each process that the job starts remains its descendant, even
//! after `zk-mutex` has died. It kills the job when the latest deadline passes or its socket
//! closes. If the socket closed before the deadline, it also releases the lock. Its name and
//! process group differ from those of `zk-mutex`, so a `pkill` or `killpg` does not reach both.

mod process;
mod protocol;

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use nix::unistd::{Pid, getpid};
use rustix::process::{WaitId, WaitIdOptions, waitid};

use super::deadline::Deadline;
use super::process_table::list_processes;
use super::reexec::{self, WATCHDOG_NAME};
pub use process::run_watchdog;
pub use protocol::{JobEvent, StartRequest};

/// The handle that `zk-mutex` has on its watchdog. Dropping it kills the job and waits for the end.
pub struct Watchdog {
    process: Child,
    socket: UnixStream,
    kill_deadline: Deadline,
    /// Children that this process had before it executed `zk-mutex`. They are not part of the job.
    inherited_children: Vec<Pid>,
}

impl Watchdog {
    /// Spawns a watchdog, which is idle until [`start_job`](Self::start_job).
    pub fn spawn() -> io::Result<Self> {
        let inherited_children = list_children();
        let (socket, watchdog_socket) = UnixStream::pair()?;
        let process = reexec::build_command(WATCHDOG_NAME)?
            .stdin(OwnedFd::from(watchdog_socket))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { process, socket, kill_deadline: Deadline::PAST, inherited_children })
    }

    pub(super) fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    pub(super) fn inherited_children(&self) -> &[Pid] {
        &self.inherited_children
    }

    /// Returns the pid of the launcher, which leads the job's process group and waits for SIGCONT.
    pub(super) fn start_job(&mut self, request: &StartRequest) -> io::Result<Pid> {
        self.kill_deadline = request.kill_deadline;
        request.send(&self.socket)?;
        let event = JobEvent::receive(&self.socket)?;
        self.socket.set_nonblocking(true)?;
        match event {
            JobEvent::Started(pid) => Ok(pid),
            JobEvent::StartFailed { errno } => Err(io::Error::from_raw_os_error(errno)),
            _ => Err(io::Error::other("the launcher was killed")),
        }
    }

    /// Returns the next event without blocking. An error means that the watchdog has exited.
    pub(super) fn poll_event(&self) -> io::Result<Option<JobEvent>> {
        match JobEvent::receive(&self.socket) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            result => result.map(Some),
        }
    }

    pub(super) fn set_kill_deadline(&mut self, deadline: Deadline) {
        // Two computations from the same lease can differ by rounding.
        if deadline.0.abs_diff(self.kill_deadline.0) > 2 {
            self.kill_deadline = deadline;
            // `poll_event` detects a watchdog that has exited.
            let _ = protocol::send_deadline(&self.socket, deadline);
        }
    }

    pub(super) fn is_past_kill_deadline(&self) -> bool {
        self.kill_deadline.remaining_time().is_none()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // A deadline in the past tells the watchdog that `zk-mutex` releases the lock itself.
        self.set_kill_deadline(Deadline::PAST);
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.process.wait();
    }
}

fn list_children() -> Vec<Pid> {
    // Usually there is no child, which one system call shows.
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if waitid(WaitId::All, options).is_err() {
        return Vec::new();
    }
    let children = list_processes().into_iter().filter(|process| process.parent == getpid());
    children.map(|child| child.pid).collect()
}
