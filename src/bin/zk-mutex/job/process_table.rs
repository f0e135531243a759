//! The processes that Linux lists in `/proc`.

use std::fs;
use std::process;
use std::sync::LazyLock;

use nix::unistd::Pid;

/// The fields of `/proc/PID/stat` that the command uses.
pub struct ProcessInfo {
    pub pid: Pid,
    pub name: String,
    pub parent: Pid,
    pub group: Pid,
    state: char,
    thread_count: u32,
}

impl ProcessInfo {
    /// Returns `None` if there is no such process, or if the table is not [available](is_available).
    pub fn read(pid: Pid) -> Option<Self> {
        if !is_available() {
            return None;
        }
        let stat = String::from_utf8_lossy_owned(fs::read(format!("/proc/{pid}/stat")).ok()?);
        // The name can contain spaces and parentheses.
        let (name, fields) = stat.split_once(" (")?.1.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        Some(Self {
            pid,
            name: name.to_owned(),
            state: fields.first()?.parse().ok()?,
            parent: Pid::from_raw(fields.get(1)?.parse().ok()?),
            group: Pid::from_raw(fields.get(2)?.parse().ok()?),
            thread_count: fields.get(17)?.parse().ok()?,
        })
    }

    pub fn is_zombie(&self) -> bool {
        // `state` describes the main thread, which other threads can outlive.
        self.state == 'Z' && self.thread_count == 1
    }

    /// Whether the main thread is neither stopped nor terminated.
    pub fn is_running(&self) -> bool {
        !matches!(self.state, 'T' | 't' | 'Z')
    }
}

/// Whether `/proc` is Linux's, and was mounted for the PID namespace of this process.
pub fn is_available() -> bool {
    static IS_AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        let own_pid = process::id().to_string();
        cfg!(target_os = "linux")
            && fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == own_pid.as_str())
    });
    *IS_AVAILABLE
}

pub fn list_processes() -> Vec<ProcessInfo> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.map(Pid::from_raw).filter_map(ProcessInfo::read).collect()
}
