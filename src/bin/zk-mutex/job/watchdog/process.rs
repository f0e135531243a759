//! The code that runs in the watchdog process.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, getpid, getppid};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{WaitOptions, wait};

use super::protocol::{self, JobEvent, StartRequest};
use crate::exit::{Exit, Failure};
use crate::job::deadline::Deadline;
use crate::job::launcher;
use crate::job::processes::{self, JobProcesses, JobScope};
use crate::signals::POLL_INTERVAL;

/// The longest interval between two attempts to kill a process that survives SIGKILL.
const MAX_KILL_INTERVAL: Duration = Duration::from_millis(500);

/// The watchdog's main function.
pub fn run_watchdog() -> Result<Exit, Failure> {
    // The default name is "exe". An outer run recognizes a nested run's watchdog by this name.
    #[cfg(target_os = "linux")]
    let _ = std::ffi::CString::new(crate::job::reexec::WATCHDOG_NAME)
        .map(|name| nix::sys::prctl::set_name(&name));
    processes::become_subreaper();

    let socket = io::stdin().as_fd().try_clone_to_owned();
    let socket = UnixStream::from(socket.map_err(Failure::system("duplicate the socket"))?);
    // This fails if the run ends without acquiring the lock.
    let (request, streams) =
        StartRequest::receive(&socket).map_err(Failure::system("receive the start request"))?;
    let job = match SupervisedJob::start(&request, streams, &socket) {
        Ok(job) => job,
        Err(error) => {
            let errno = Errno::from_io_error(&error).unwrap_or(Errno::INVAL).raw_os_error();
            let _ = JobEvent::StartFailed { errno }.send(&socket);
            return Err(Failure::system("start the command")(error));
        }
    };
    let _ = JobEvent::Started(job.group).send(&socket);

    let last_deadline = monitor_deadlines(&socket, request.kill_deadline);
    job.kill_and_wait();
    // The socket closed before the deadline, so `zk-mutex` has died and cannot release the lock.
    if let Some(remaining_time) = last_deadline.remaining_time() {
        request.locator.delete_node(remaining_time)?;
    }
    Ok(Exit::Status(0))
}

struct SupervisedJob {
    group: Pid,
    scope: JobScope,
    /// Disconnects when the watchdog has no child left.
    all_reaped: Receiver<!>,
}

impl SupervisedJob {
    fn start(
        request: &StartRequest,
        streams: [OwnedFd; 3],
        socket: &UnixStream,
    ) -> io::Result<Self> {
        let group =
            launcher::spawn(&request.command, request.token, &request.locator.run_id, streams)?;
        // Blocked after the spawn, because the launcher inherits the signal mask.
        SigSet::all().thread_block()?;
        let (sender, all_reaped) = mpsc::channel();
        let socket = socket.try_clone()?;
        thread::Builder::new().spawn(move || reap_children(group, &socket, sender))?;
        Ok(Self { group, scope: request.scope, all_reaped })
    }

    /// Sends SIGKILL until the job has terminated. One round can miss a process that is forking.
    fn kill_and_wait(&self) {
        let processes = JobProcesses::new(self.scope, getpid(), self.group);
        let mut interval = Duration::ZERO;
        while !self.wait_for_termination(interval) {
            processes.send_signal(Signal::SIGKILL);
            interval = (interval * 2).clamp(POLL_INTERVAL, MAX_KILL_INTERVAL);
        }
    }

    /// Returns whether the job has terminated, after waiting for at most `timeout`.
    fn wait_for_termination(&self, timeout: Duration) -> bool {
        let result = self.all_reaped.recv_timeout(timeout);
        match self.scope {
            JobScope::Descendants => result == Err(RecvTimeoutError::Disconnected),
            JobScope::ProcessGroup => {
                if result == Err(RecvTimeoutError::Disconnected) {
                    // The group can contain processes that are not descendants of the watchdog.
                    thread::sleep(timeout);
                }
                processes::has_group_terminated(self.group)
            }
        }
    }
}

/// Reports the state changes of the watchdog's children until there is no child left.
fn reap_children(command_pid: Pid, socket: &UnixStream, all_reaped: Sender<!>) {
    let report = |event: JobEvent| {
        if event.send(socket).is_ok() {
            // `zk-mutex` waits for signals, not for the socket.
            let _ = kill(getppid(), Signal::SIGCHLD);
        }
    };
    // nix's `wait` would lose the status of a child that a real-time signal has killed.
    while let Ok(Some((pid, status))) = retry_on_intr(|| wait(WaitOptions::UNTRACED)) {
        let pid = Pid::from_raw(pid.as_raw_nonzero().get());
        if let Some(signal) = status.stopping_signal() {
            report(JobEvent::Stopped { pid, signal });
        } else if pid == command_pid {
            report(match status.terminating_signal() {
                Some(signal) => JobEvent::CommandKilled { signal },
                None => JobEvent::CommandExited { status: status.exit_status().unwrap_or(0) },
            });
        }
    }
    drop(all_reaped);
    report(JobEvent::AllReaped);
}

/// Returns the latest deadline, when it has passed or the socket has closed.
fn monitor_deadlines(socket: &UnixStream, mut deadline: Deadline) -> Deadline {
    // The timeout is short because it does not advance during system suspend.
    if socket.set_read_timeout(Some(POLL_INTERVAL)).is_err() {
        return deadline;
    }
    loop {
        match protocol::receive_deadline(socket) {
            Ok(new_deadline) => deadline = new_deadline,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return deadline,
            Err(_) if deadline.remaining_time().is_none() => return deadline,
            Err(_) => {}
        }
    }
}
