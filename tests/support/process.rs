//! Child processes and directories that do not outlive this process, even after SIGKILL.
//!
//! Each has a supervising shell that reads a pipe from this process, and cleans up when the kernel
//! closes that pipe. The shell has its own process group, so Ctrl-C does not signal it.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

const TASK_VARIABLE: &str = "ZK_MUTEX_TEST_TASK";

/// Returns a command whose process is killed when its `Child` is dropped or waited for, or when
/// this process exits.
///
/// Closing the child's standard input triggers the kill, so the caller must keep that pipe open.
pub fn create_supervised_command(program: impl AsRef<OsStr>) -> Command {
    const SCRIPT: &str = r#"exec 3<&0
        (trap '' HUP; read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 &
        exec "$@" </dev/null 3<&-"#;
    let mut command = create_shell_command(SCRIPT);
    command.arg(program);
    command
}

/// Returns a supervised command that runs `test` of this binary in a subprocess, in which
/// [`rerun_task`] returns `task`.
pub fn rerun(test: &str, task: &str) -> Command {
    let mut command = create_supervised_command(env::current_exe().expect("the path of this test"));
    command.args(["--exact", test, "--nocapture"]).env(TASK_VARIABLE, task).stdout(Stdio::piped());
    command
}

/// Returns the `task` that was passed to [`rerun`], or `None` in the parent process.
pub fn rerun_task() -> Option<String> {
    env::var(TASK_VARIABLE).ok()
}

/// Sends the signal `name`, such as `STOP` or `CONT`, to `child`.
pub fn signal(child: &Child, name: &str) {
    let status =
        create_shell_command(r#"kill -s "$1" "$2""#).args([name, &child.id().to_string()]).status();
    assert!(status.expect("run kill").success(), "cannot send {name} to {}", child.id());
}

fn create_shell_command(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh"]).stdin(Stdio::piped()).process_group(0);
    command
}

/// A temporary directory that is removed even if it is never dropped.
#[derive(Debug)]
pub struct TemporaryDirectory {
    path: PathBuf,
    cleanup_process: Child,
}

impl TemporaryDirectory {
    pub fn create() -> Self {
        let directory = tempfile::Builder::new().prefix("zk-mutex-").tempdir();
        let path = directory.expect("create a temporary directory").keep();
        // The second `rm` handles a server that was still writing during the first.
        let cleanup_process =
            create_shell_command(r#"read -r _; rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#)
                .arg(&path)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .expect("run sh");
        Self { path, cleanup_process }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for TemporaryDirectory {
    fn drop(&mut self) {
        let _ = self.cleanup_process.wait();
    }
}
