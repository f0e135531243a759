//! Starting this executable again as a helper process, whose role is its `argv[0]`.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

use crate::connect::CREDENTIAL_VARIABLES;

pub const LAUNCHER_NAME: &str = "zk-launcher";
pub const WATCHDOG_NAME: &str = "zk-watchdog";

/// Builds a command that runs this executable as `name`, in a new process group and without the
/// credential variables.
pub fn build_command(name: &str) -> io::Result<Command> {
    // The link remains valid if an upgrade replaces the file during the wait for the lock.
    let link = PathBuf::from("/proc/self/exe");
    let mut command = Command::new(if link.exists() { link } else { env::current_exe()? });
    command.arg0(name).process_group(0);
    for variable in CREDENTIAL_VARIABLES {
        command.env_remove(variable);
    }
    Ok(command)
}
