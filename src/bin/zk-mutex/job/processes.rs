//! Finding and signalling the processes of a job.

use std::collections::{HashMap, HashSet};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::process_table::{ProcessInfo, list_processes};
use super::reexec::WATCHDOG_NAME;

/// Which processes belong to a job.
#[derive(Clone, Copy, PartialEq)]
pub enum JobScope {
    /// Every descendant of the command, in any process group or session.
    Descendants,
    /// The command's process group only.
    ProcessGroup,
}

pub enum JobProcesses {
    /// The descendants of `subreaper`, without the subtrees of `excluded_children`.
    Descendants {
        subreaper: Pid,
        excluded_children: Vec<Pid>,
    },
    ProcessGroup(Pid),
}

impl JobProcesses {
    pub fn new(scope: JobScope, watchdog: Pid, group: Pid) -> Self {
        match scope {
            JobScope::Descendants => {
                Self::Descendants { subreaper: watchdog, excluded_children: Vec::new() }
            }
            JobScope::ProcessGroup => Self::ProcessGroup(group),
        }
    }

    pub fn send_signal(&self, signal: Signal) {
        self.send_signal_except(signal, None);
    }

    /// Sends `signal` to each process that is not in `skipped_group`, parents before children.
    pub fn send_signal_except(&self, signal: Signal, skipped_group: Option<Pid>) {
        if let Self::ProcessGroup(group) = *self {
            if Some(group) != skipped_group {
                let _ = killpg(group, signal);
            }
            return;
        }

        let table = list_processes();
        // A nested run forwards signals to its own job, but cannot forward SIGKILL.
        let members = self.find_members(&table, signal == Signal::SIGKILL);
        let member_pids: HashSet<_> = members.iter().map(|member| member.pid).collect();
        let non_members = table.iter().filter(|process| !member_pids.contains(&process.pid));
        let foreign_groups: HashSet<_> = non_members.map(|process| process.group).collect();
        let mut signalled_groups = HashSet::new();
        for member in members {
            // The watchdog of a nested run is not signalled, so that it can release that lock.
            if member.name == WATCHDOG_NAME || Some(member.group) == skipped_group {
                continue;
            }
            if foreign_groups.contains(&member.group) {
                let _ = kill(member.pid, signal);
            } else if signalled_groups.insert(member.group) {
                // `killpg` also reaches children that were forked after the table was read.
                let _ = killpg(member.group, signal);
            }
        }
    }

    /// Whether no process is left, not even a zombie.
    pub fn is_empty(&self) -> bool {
        match *self {
            Self::Descendants { .. } => self.find_members(&list_processes(), true).is_empty(),
            Self::ProcessGroup(group) => is_group_empty(group),
        }
    }

    /// Returns the job's processes in breadth-first order.
    fn find_members<'a>(
        &self,
        table: &'a [ProcessInfo],
        include_nested_jobs: bool,
    ) -> Vec<&'a ProcessInfo> {
        let Self::Descendants { subreaper, excluded_children } = self else { return Vec::new() };
        let mut children_by_parent: HashMap<Pid, Vec<_>> = HashMap::new();
        for process in table {
            children_by_parent.entry(process.parent).or_default().push(process);
        }
        let mut members = children_by_parent.remove(subreaper).unwrap_or_default();
        members.retain(|child| !excluded_children.contains(&child.pid));
        let mut index = 0;
        while let Some(member) = members.get(index) {
            if include_nested_jobs || member.name != WATCHDOG_NAME {
                members.extend(children_by_parent.remove(&member.pid).unwrap_or_default());
            }
            index += 1;
        }
        members
    }
}

pub fn is_group_empty(group: Pid) -> bool {
    killpg(group, None) == Err(Errno::ESRCH)
}

/// Whether `group` is empty or, on Linux, contains only zombies, which their parent may never reap.
pub fn has_group_terminated(group: Pid) -> bool {
    if is_group_empty(group) {
        return true;
    }
    let mut members = list_processes();
    members.retain(|process| process.group == group);
    !members.is_empty() && members.iter().all(ProcessInfo::is_zombie)
}

/// Makes this process the parent of its orphaned descendants. Returns whether the system can.
pub fn become_subreaper() -> bool {
    cfg_select! {
        target_os = "linux" => nix::sys::prctl::set_child_subreaper(true).is_ok(),
        _ => false,
    }
}
