//! The launcher process, which does the work of a `pre_exec` hook without `unsafe`.
//!
//! The launcher leads a new process group and stops itself. After `zk-mutex` has set up the
//! terminal and sent SIGCONT, the launcher executes the command.

use std::env::ArgsOs;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Command};

use nix::errno::Errno;
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::program::build_exec_failure;
use super::reexec::{self, LAUNCHER_NAME};
use crate::exit::{self, Failure};
use crate::run_id::{self, RunId};
use crate::signals;

/// Returns the pid of a launcher that is waiting for SIGCONT. Call this on a thread that outlives
/// the job: the parent-death signal is sent when the spawning thread ends.
pub fn spawn(
    command: &[OsString],
    token: i64,
    run_id: &RunId,
    [stdin, stdout, stderr]: [OwnedFd; 3],
) -> io::Result<Pid> {
    let mut launcher = reexec::build_command(LAUNCHER_NAME)?;
    launcher.arg(process::id().to_string()).args(command).env("ZK_MUTEX_TOKEN", token.to_string());
    launcher.env(run_id::VARIABLE, run_id.append_to_inherited());
    launcher.stdin(stdin).stdout(stdout).stderr(stderr);
    let pid = Pid::from_raw(launcher.spawn()?.id().cast_signed());
    match waitpid(pid, Some(WaitPidFlag::WUNTRACED))? {
        WaitStatus::Stopped(..) => Ok(pid),
        _ => Err(Errno::ECANCELED.into()),
    }
}

/// The launcher's main function. Returns only if the command cannot be executed.
pub fn exec_command(mut args: ArgsOs) -> Failure {
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);

    let is_parent_alive = args.next().is_some_and(|parent| parent == *parent_id().to_string());
    let Some(program) = args.next().filter(|_| is_parent_alive) else {
        return Failure::new(exit::OTHER, "the watchdog exited before the command started");
    };
    let _ = raise(Signal::SIGSTOP);
    let _ = signals::handled_signals().thread_unblock();

    let error = Command::new(&program).args(args).exec();
    build_exec_failure(&program, &error)
}
