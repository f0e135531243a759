//! The controlling terminal, whose foreground process group is that of `zk-mutex` or of the job.

use std::fs::File;
use std::io::{self, IsTerminal};

use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

use super::processes::is_group_empty;

/// Reclaims the foreground when dropped.
pub struct Terminal {
    device: File,
    job_group: Pid,
    /// Whether another process in the group of `zk-mutex`, such as a pager, may need the terminal.
    /// The job then becomes the foreground group only on SIGTTIN or SIGTTOU.
    is_shared: bool,
    /// The terminal modes from before the job first became the foreground group.
    saved_modes: Option<Termios>,
}

impl Terminal {
    pub fn open(job_group: Pid) -> Option<Self> {
        let device = File::open("/dev/tty").ok()?;
        let is_shared = !(io::stdin().is_terminal() && io::stdout().is_terminal());
        Some(Self { device, job_group, is_shared, saved_modes: None })
    }

    pub fn is_own_group_foreground(&self) -> bool {
        tcgetpgrp(&self.device) == Ok(getpgrp())
    }

    pub fn is_job_foreground(&self) -> bool {
        tcgetpgrp(&self.device) == Ok(self.job_group)
    }

    /// Makes the job the foreground group in advance, if no other process needs the terminal.
    pub fn foreground_job_unless_shared(&mut self) {
        if !self.is_shared && self.is_own_group_foreground() {
            self.foreground_job();
        }
    }

    pub fn foreground_job(&mut self) {
        self.saved_modes = self.saved_modes.take().or_else(|| tcgetattr(&self.device).ok());
        let _ = tcsetpgrp(&self.device, self.job_group);
    }

    pub fn mark_shared(&mut self) {
        self.is_shared = true;
        self.reclaim_foreground();
    }

    /// Reclaims the foreground from the job, or from an empty group that the job has put there, but
    /// never from a shell that has moved `zk-mutex` to the background. This works from the
    /// background because SIGTTOU is blocked.
    pub fn reclaim_foreground(&self) {
        let is_foreground_group_empty =
            || self.saved_modes.is_some() && tcgetpgrp(&self.device).is_ok_and(is_group_empty);
        if self.is_job_foreground() || is_foreground_group_empty() {
            let _ = tcsetpgrp(&self.device, getpgrp());
        }
    }

    pub fn restore_modes(&self) {
        self.reclaim_foreground();
        if let Some(modes) = self.saved_modes.as_ref().filter(|_| self.is_own_group_foreground()) {
            let _ = tcsetattr(&self.device, SetArg::TCSANOW, modes);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.reclaim_foreground();
    }
}
