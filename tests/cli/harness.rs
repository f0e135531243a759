//! Starts the command, and inspects the processes that it starts.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::support::{Admin, Server, TEST_TIMEOUT, backend, wait_until};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_zk-mutex");

/// A job that prints its pid, then runs until its input ends.
pub const HOLD: &str = "echo pid=$$.; exec cat";

pub fn admin() -> &'static Admin {
    static ADMIN: OnceLock<Admin> = OnceLock::new();
    ADMIN.get_or_init(|| Admin::connect(Server::shared().hosts()))
}

/// Builds a command that is configured for the shared server, and inherits no other environment
/// variable.
pub fn create_isolated_command(program: &str) -> Command {
    // A child inherits ignored and blocked signals, as under `nohup` or after a shell's `&`.
    let mut command = Command::new("env");
    command.args(["--default-signal", program]);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("ZK_HOSTS", Server::shared().hosts());
    command.env("ZK_BACKEND", backend().to_string());
    command
}

pub fn zk_mutex(args: &[&str]) -> Command {
    let mut command = create_isolated_command(PROGRAM);
    command.args(args);
    command
}

/// `zk-mutex run OPTIONS PATH -- sh -c SCRIPT`
pub fn run(options: &[&str], path: &str, script: &str) -> Command {
    let mut command = zk_mutex(&["run"]);
    command.args(options).args([path, "--", "sh", "-c", script]);
    command
}

/// The output of `zk-mutex status ARGS`.
#[track_caller]
pub fn read_status(args: &[&str]) -> String {
    zk_mutex(&["status"]).args(args).finish().assert_success()
}

#[track_caller]
pub fn read_status_json(args: &[&str]) -> serde_json::Value {
    serde_json::from_str(&read_status(&[&["--json"], args].concat())).unwrap()
}

pub trait Launch {
    fn start(&mut self) -> Process;

    #[track_caller]
    fn finish(&mut self) -> Outcome {
        self.start().finish()
    }

    /// Starts a job that prints its pid, and waits until it has.
    #[track_caller]
    fn start_holder(&mut self) -> Process {
        let process = self.start();
        process.stdout.pid("pid");
        process
    }
}

impl Launch for Command {
    fn start(&mut self) -> Process {
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = self.spawn().unwrap();
        let stdout = OutputCapture::of(child.stdout.take().unwrap());
        let stderr = OutputCapture::of(child.stderr.take().unwrap());
        Process { child, stdout, stderr }
    }
}

/// A running command, which is killed with its job when dropped.
pub struct Process {
    child: Child,
    pub stdout: OutputCapture,
    pub stderr: OutputCapture,
}

impl Process {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn children(&self) -> Vec<Pid> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten();
        let lists = threads.flat_map(|thread| fs::read_to_string(thread?.path().join("children")));
        let pids = lists.collect::<Vec<_>>().join(" ");
        pids.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
    }

    /// Queues a run that fails if a process whose pid was printed under one of `labels` is alive
    /// when that run acquires the lock.
    pub fn queue_successor(&self, path: &str, labels: [&str; 2]) -> Process {
        let files = labels.map(|label| format!("/proc/{}/status", self.stdout.pid(label)));
        let script = format!("! grep -qs '^State:.[^ZX]' {}", files.join(" "));
        let successor = run(&[], path, &script).start();
        admin().wait_for_children(path, 2);
        successor
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Closes standard input, and waits for the process to exit.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        self.child.stdin = None;
        self.wait()
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        wait_until("the command exits", TEST_TIMEOUT, || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        Outcome { status, stdout: self.stdout.read_to_end(), stderr: self.stderr.read_to_end() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let children = self.children();
        let _ = self.child.kill();
        let _ = self.child.wait();
        // A watchdog that outlived its server would keep connecting to that port.
        if !thread::panicking() {
            children.into_iter().for_each(wait_for_exit);
        }
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts a successful exit with empty standard error, and returns standard output.
    #[track_caller]
    pub fn assert_success(self) -> String {
        assert!(self.status.success() && self.stderr.is_empty(), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn assert_exit_code(self, status: i32, expected_message: &str) -> Self {
        assert!(
            self.status.code() == Some(status) && self.stderr.contains(expected_message),
            "{self:?}"
        );
        self
    }
}

/// The bytes that have been read from a stream so far.
pub struct OutputCapture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl OutputCapture {
    pub fn of(mut stream: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = stream.read(&mut buffer) {
                sink.lock().extend(&buffer[..count]);
            }
        });
        Self { bytes, reader }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_text(&self, text: &str) {
        wait_until(&format!("{text:?} is printed"), TEST_TIMEOUT, || self.text().contains(text));
    }

    /// Waits for `LABEL=123.` to be printed.
    #[track_caller]
    pub fn pid(&self, label: &str) -> Pid {
        let find = || {
            let text = self.text();
            text.split(&format!("{label}=")).skip(1).find_map(|s| s.split_once('.')?.0.parse().ok())
        };
        wait_until(&format!("{label} is printed"), TEST_TIMEOUT, || find().is_some());
        Pid::from_raw(find().unwrap())
    }

    #[track_caller]
    fn read_to_end(&self) -> String {
        wait_until("no process has the stream open", TEST_TIMEOUT, || self.reader.is_finished());
        self.text()
    }
}

impl Drop for OutputCapture {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("---- printed:\n{}", self.text().replace('\x1b', "^["));
        }
    }
}

/// Returns the state code that `ps` shows, or `None` if the process has ended.
pub fn read_process_state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !"ZX".contains(*state))
}

#[track_caller]
pub fn wait_for_exit(pid: Pid) {
    wait_until(&format!("process {pid} ends"), TEST_TIMEOUT, || read_process_state(pid).is_none());
}
