//! The job: the user's command and every process that it starts.
//!
//! ```text
//! zk-mutex ── watchdog ── launcher, which executes the command ── descendants
//! ```
//!
//! The watchdog and the launcher are this executable under other names. Each leads a process group.

mod deadline;
mod launcher;
mod process_table;
mod processes;
mod program;
mod reexec;
mod terminal;
mod watchdog;

use std::env;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, killpg};
use nix::unistd::{Pid, getpgid, getpid};
use rustix::process::{WaitOptions, wait};

use crate::exit::{self, Exit, Failure};
use crate::lock_node::LockNodeLocator;
use crate::output::print_message;
use crate::signals::{Signals, signal_own_group};
pub use deadline::Deadline;
use process_table::ProcessInfo;
pub use process_table::is_available as can_list_descendants;
pub use processes::JobScope;
use processes::{JobProcesses, is_group_empty};
pub use program::{ensure_executable, find_shell_line_program};
use terminal::Terminal;
pub use watchdog::Watchdog;
use watchdog::{JobEvent, StartRequest};

/// How long other processes may outlive the command before the user is told about them.
const NOTICE_DELAY: Duration = Duration::from_secs(1);

/// Runs the launcher or the watchdog, if this process was started as one of them.
pub fn run_subprocess_role() -> Option<Result<Exit, Failure>> {
    let mut args = env::args_os();
    match args.next()?.to_str()? {
        reexec::LAUNCHER_NAME => Some(Err(launcher::exec_command(args))),
        reexec::WATCHDOG_NAME => Some(watchdog::run_watchdog()),
        _ => None,
    }
}

/// Dropping a `Job` kills its remaining processes.
pub struct Job {
    /// The command's process group, whose id is the command's pid.
    group: Pid,
    processes: JobProcesses,
    watchdog: Watchdog,
    watchdog_state: WatchdogState,
    terminal: Option<Terminal>,
    /// How the command terminated. Its descendants can outlive it.
    command_exit: Option<Exit>,
    /// When to tell the user that only such descendants hold the lock.
    notice_time: Option<Instant>,
    stop_state: StopState,
    forwarded_signals: SigSet,
    has_sent_sighup: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum WatchdogState {
    HasChildren,
    AllReaped,
    /// The watchdog exited before it had reaped all of its children.
    Exited,
}

#[derive(Clone, Copy, PartialEq)]
enum StopState {
    Running,
    /// A process of the job was stopped by this signal, and `propagate_stop` has not handled it.
    Unhandled(Signal),
    /// `zk-mutex` has stopped with the job. Further stops are ignored until it handles SIGCONT.
    Propagated,
}

impl Job {
    /// Starts `command`. Where descendants cannot be tracked, the scope is the process group.
    pub fn start(
        mut watchdog: Watchdog,
        command: Vec<OsString>,
        scope: JobScope,
        token: i64,
        locator: LockNodeLocator,
        kill_deadline: Deadline,
    ) -> Result<Self, Failure> {
        // As a subreaper, this process adopts the job if the watchdog is killed.
        let can_track_descendants = processes::become_subreaper() && process_table::is_available();
        let scope = if can_track_descendants { scope } else { JobScope::ProcessGroup };
        let request = StartRequest { command, token, scope, locator, kill_deadline };
        let group = watchdog.start_job(&request).map_err(Failure::system("start the command"))?;

        let mut terminal = Terminal::open(group);
        if let Some(terminal) = &mut terminal {
            terminal.foreground_job_unless_shared();
        }
        let _ = killpg(group, SIGCONT);
        Ok(Self {
            group,
            processes: JobProcesses::new(scope, watchdog.pid(), group),
            watchdog,
            watchdog_state: WatchdogState::HasChildren,
            terminal,
            command_exit: None,
            notice_time: None,
            stop_state: StopState::Running,
            forwarded_signals: SigSet::empty(),
            has_sent_sighup: false,
        })
    }

    /// Sets the time at which the watchdog kills the job.
    pub fn set_kill_deadline(&mut self, deadline: Deadline) {
        self.watchdog.set_kill_deadline(deadline);
    }

    pub fn is_past_kill_deadline(&self) -> bool {
        self.watchdog.is_past_kill_deadline()
    }

    pub fn terminate(&self) {
        self.processes.send_signal(SIGTERM);
        self.processes.send_signal(SIGCONT);
    }

    pub fn kill(&self) {
        self.processes.send_signal(SIGKILL);
    }

    /// A job that was killed may have left the terminal in raw mode or without echo.
    pub fn restore_terminal_modes(&self) {
        if let Some(terminal) = &self.terminal {
            terminal.restore_modes();
        }
    }

    /// Handles the watchdog's events. Returns the result once every process of the job has ended.
    pub fn poll_result(&mut self) -> Option<Result<Exit, Failure>> {
        while self.watchdog_state == WatchdogState::HasChildren {
            match self.watchdog.poll_event() {
                Ok(Some(event)) => self.handle_event(event),
                Ok(None) => break,
                Err(_) => self.adopt_processes(),
            }
        }
        if self.watchdog_state == WatchdogState::Exited {
            // Without a watchdog, the job could outlive the lock.
            self.kill();
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
            let message = "the watchdog process was killed, so the command was killed too";
            return self.processes.is_empty().then(|| Err(Failure::new(exit::OTHER, message)));
        }
        let command_exit = self.command_exit?;
        let has_ended = match self.processes {
            JobProcesses::Descendants { .. } => self.watchdog_state == WatchdogState::AllReaped,
            JobProcesses::ProcessGroup(group) => is_group_empty(group),
        };
        has_ended.then_some(Ok(command_exit))
    }

    /// Forwards `signal` to the job, and propagates a stop of the job to the calling shell.
    pub fn forward_signal(&mut self, signal: Option<Signal>, signals: &Signals) {
        match (signal, &mut self.terminal) {
            (Some(SIGCONT), _) => self.resume(),
            // Another process of the pipeline, such as a pager, needs the terminal.
            (Some(SIGTTIN | SIGTTOU), Some(terminal)) if terminal.is_job_foreground() => {
                terminal.mark_shared();
                signal_own_group(SIGCONT);
            }
            (Some(signal), _) => {
                self.forwarded_signals.add(signal);
                self.processes.send_signal(signal);
            }
            (None, _) => {}
        }
        if let StopState::Unhandled(signal) = self.stop_state {
            self.stop_state = StopState::Running;
            self.propagate_stop(signal, signals);
        }
        self.update_terminal_after_exit();
    }

    fn handle_event(&mut self, event: JobEvent) {
        match event {
            JobEvent::Stopped { pid, signal } => self.record_stop(pid, signal),
            JobEvent::CommandExited { status } => self.record_exit(Exit::Status(status as u8)),
            JobEvent::CommandKilled { signal } => self.record_exit(self.classify_signal(signal)),
            JobEvent::AllReaped => self.watchdog_state = WatchdogState::AllReaped,
            JobEvent::Started(_) | JobEvent::StartFailed { .. } => {}
        }
    }

    fn record_stop(&mut self, pid: Pid, signal: i32) {
        let is_job_control =
            getpgid(Some(pid)) == Ok(self.group) || self.forwarded_signals.contains(SIGTSTP);
        // The process may have been continued since the watchdog sent the event.
        let is_stale = ProcessInfo::read(pid).is_some_and(|process| process.is_running());
        if is_job_control
            && !is_stale
            && self.stop_state != StopState::Propagated
            && let Ok(signal) = Signal::try_from(signal)
        {
            self.stop_state = StopState::Unhandled(signal);
        }
    }

    fn record_exit(&mut self, exit: Exit) {
        // A later process can reuse the command's pid.
        if self.command_exit.is_some() {
            return;
        }
        if let Exit::Keyboard(signal) = exit {
            // The terminal has signalled the foreground process group only.
            self.processes.send_signal_except(signal, Some(self.group));
        }
        self.command_exit = Some(exit);
        self.notice_time = Some(Instant::now() + NOTICE_DELAY);
    }

    fn classify_signal(&self, number: i32) -> Exit {
        let is_foreground = self.terminal.as_ref().is_some_and(Terminal::is_job_foreground);
        match Signal::try_from(number) {
            Ok(signal @ (SIGINT | SIGQUIT))
                if is_foreground && !self.forwarded_signals.contains(signal) =>
            {
                Exit::Keyboard(signal)
            }
            _ => Exit::Signal(number),
        }
    }

    /// Tracks the job through this process, which the kernel makes the parent of its orphans.
    fn adopt_processes(&mut self) {
        self.watchdog_state = WatchdogState::Exited;
        if let JobProcesses::Descendants { subreaper, excluded_children } = &mut self.processes {
            *subreaper = getpid();
            *excluded_children = self.watchdog.inherited_children().to_vec();
        }
    }

    /// Keeps Ctrl-C working, and explains the delay, while descendants outlive the command.
    fn update_terminal_after_exit(&mut self) {
        let (Some(terminal), Some(_)) = (&self.terminal, self.command_exit) else { return };
        if is_group_empty(self.group) {
            terminal.reclaim_foreground();
        }
        if self.notice_time.take_if(|time| *time <= Instant::now()).is_some() {
            print_message(&match self.processes {
                JobProcesses::Descendants { .. } => format!(
                    "keeping the lock until the children of process {} end; \
                     use --close for a command that starts a daemon",
                    self.watchdog.pid()
                ),
                JobProcesses::ProcessGroup(group) => {
                    format!("keeping the lock until the rest of process group {group} ends")
                }
            });
        }
    }

    fn propagate_stop(&mut self, signal: Signal, signals: &Signals) {
        // Without a terminal there is no shell to notify, and the lock remains held.
        let Some(terminal) = &mut self.terminal else { return };
        let needs_terminal = matches!(signal, SIGTTIN | SIGTTOU);
        if needs_terminal && terminal.is_own_group_foreground() {
            terminal.foreground_job();
            let _ = killpg(self.group, SIGCONT);
            return;
        }
        // Some programs handle Ctrl-Z by raising SIGSTOP. Any other SIGSTOP is left to its sender.
        let was_forwarded = self.forwarded_signals.contains(SIGTSTP);
        if signal == SIGSTOP && !terminal.is_job_foreground() && !was_forwarded {
            return;
        }
        if !was_forwarded {
            // The terminal has signalled the foreground process group only.
            self.processes.send_signal_except(SIGTSTP, Some(self.group));
        }
        self.forwarded_signals.remove(SIGTSTP);
        terminal.reclaim_foreground();
        if signals.stop_group(if needs_terminal { signal } else { SIGTSTP }) {
            self.stop_state = StopState::Propagated;
            return;
        }
        if needs_terminal {
            // No shell can move the job to the foreground, so it would hold the lock indefinitely.
            self.processes.send_signal(if self.has_sent_sighup { SIGKILL } else { SIGHUP });
            self.has_sent_sighup = true;
        }
        self.resume();
    }

    fn resume(&mut self) {
        if let Some(terminal) = &mut self.terminal {
            terminal.foreground_job_unless_shared();
        }
        self.stop_state = StopState::Running;
        self.processes.send_signal(SIGCONT);
    }
}
