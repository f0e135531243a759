//! Job control, typed at an interactive shell on a pseudo-terminal.

use std::fs::File;
use std::io::Write;
use std::process::Child;

use nix::unistd::{Pid, tcgetpgrp};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::harness::{HOLD, Launch, OutputCapture, PROGRAM, admin, create_isolated_command, run};
use crate::harness::{read_process_state, wait_for_exit};
use crate::support::{TEST_TIMEOUT, unique_path, wait_until};

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

/// A job that reads one line from the terminal and prints it.
const READ_LINE: &str = "sh -c 'echo pid=$$.; read -r line </dev/tty; echo got:$line'";
const SLEEP: &str = "sh -c 'echo pid=$$.; exec sleep 100'";

/// A shell in which `$RUN` stands for `zk-mutex run PATH --`.
pub struct Shell {
    pub path: String,
    pty_master: File,
    pub screen: OutputCapture,
    process: Child,
}

impl Shell {
    pub fn open(options: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let pty_master = File::from(openpt(flags).unwrap());
        unlockpt(&pty_master).unwrap();
        let device = || ioctl_tiocgptpeer(&pty_master, flags).unwrap();
        let path = unique_path("terminal");
        let process = create_isolated_command("setsid")
            .args(["--ctty", "bash", "--norc", "--noediting", "+o", "history", "-i"])
            .env("RUN", format!("{PROGRAM} run {options} {path} --"))
            .env("PS1", "[$?]> ")
            .stdin(device())
            .stdout(device())
            .stderr(device())
            .spawn()
            .unwrap();
        let screen = OutputCapture::of(pty_master.try_clone().unwrap());
        screen.wait_for_text("[0]> ");
        Self { path, pty_master, screen, process }
    }

    pub fn press(&self, keys: &str) {
        (&self.pty_master).write_all(keys.as_bytes()).unwrap();
    }

    pub fn enter(&self, line: &str) {
        self.press(&format!("{line}\n"));
    }

    /// Enters a line whose job prints its pid.
    #[track_caller]
    fn start(&self, line: &str) -> Pid {
        self.enter(line);
        self.screen.pid("pid")
    }

    /// Enters a line for [`READ_LINE`], and waits for its output.
    #[track_caller]
    fn answer_prompt(&self) {
        self.enter("hello");
        self.screen.wait_for_text("got:hello");
    }

    #[track_caller]
    pub fn wait_for_prompt(&self, status: i32) {
        let prompt = format!("[{status}]> ");
        wait_until(&format!("the prompt is {prompt}"), TEST_TIMEOUT, || {
            self.screen.text().ends_with(&prompt)
        });
    }

    #[track_caller]
    fn wait_for_foreground(&self, job: Pid) {
        wait_until("the job has the terminal", TEST_TIMEOUT, || {
            tcgetpgrp(&self.pty_master) == Ok(job)
        });
    }

    #[track_caller]
    fn suspend(&self, job: Pid) {
        self.press(CTRL_Z);
        self.wait_for_prompt(148);
        assert_eq!(read_process_state(job), Some('T'));
    }

    fn node_count(&self) -> usize {
        admin().children(&self.path).len()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // An interactive shell forwards SIGHUP to its jobs.
        let pid = Pid::from_raw(self.process.id().cast_signed());
        let _ = nix::sys::signal::kill(pid, nix::sys::signal::SIGHUP);
        let _ = self.process.wait();
    }
}

#[test]
fn foreground_passes_to_the_job_and_back_to_the_script() {
    let shell = Shell::open("");
    let job =
        shell.start(&format!(r#"sh -c '$RUN "$@"; read -r x; echo script:$x' - {READ_LINE}"#));
    shell.wait_for_foreground(job);
    shell.answer_prompt();
    shell.enter("again");
    shell.screen.wait_for_text("script:again");
}

#[test]
fn ctrl_c_ends_the_job_and_the_script_around_it() {
    for redirection in ["", "</dev/null"] {
        let shell = Shell::open("");
        shell.start(&format!(r#"bash -c '$RUN "$@" {redirection}; exit 5' - {SLEEP}"#));
        shell.press(CTRL_C);
        shell.wait_for_prompt(130);
        assert_eq!(shell.node_count(), 0);
    }
}

#[test]
fn ctrl_z_stops_the_job_and_fg_resumes_it() {
    for pipeline in ["", "| cat"] {
        let shell = Shell::open("--session-timeout 60s");
        let job = shell.start(&format!("$RUN {READ_LINE} {pipeline}"));
        shell.wait_for_foreground(job);
        shell.suspend(job);
        assert_eq!(shell.node_count(), 1);
        shell.enter("fg");
        shell.wait_for_foreground(job);
        shell.answer_prompt();
        shell.wait_for_prompt(0);
    }
}

#[test]
fn job_without_the_terminal_is_stopped_too_and_can_be_killed() {
    let shell = Shell::open("--session-timeout 60s");
    let job = shell.start(&format!("$RUN {SLEEP} </dev/null"));
    shell.suspend(job);
    shell.enter("kill %1");
    wait_for_exit(job);
    admin().wait_for_children(&shell.path, 0);
}

#[test]
fn job_suspended_past_its_lease_never_resumes() {
    let shell = Shell::open("--session-timeout 4s");
    let job = shell.start(&format!("$RUN {READ_LINE}"));
    shell.suspend(job);
    run(&[], &shell.path, "true").finish().assert_success();
    assert_eq!(read_process_state(job), None);
    shell.enter("fg");
    shell.wait_for_prompt(76);
}

#[test]
fn terminal_echo_is_restored_after_the_job_is_killed() {
    let shell = Shell::open("");
    shell.start("$RUN sh -c 'stty -echo; echo pid=$$.; exec sleep 100'");
    admin().delete_all(&shell.path);
    shell.wait_for_prompt(76);
    shell.enter("stty -a");
    shell.screen.wait_for_text(" iexten echo ");
}

#[test]
fn background_job_that_reads_stops_until_fg() {
    let shell = Shell::open("--session-timeout 60s");
    let job = shell.start(&format!("set -b; $RUN {READ_LINE} &"));
    shell.screen.wait_for_text("Stopped");
    shell.enter("fg");
    shell.wait_for_foreground(job);
    shell.answer_prompt();
}

#[test]
fn pager_and_job_alternate_as_the_foreground_group() {
    let shell = Shell::open("");
    let job = "sh -c 'read -r line; echo got:$line; exec sleep 100'";
    let pager = "sh -c 'head -n 1; read -r key </dev/tty; echo pager:$key'";
    shell.enter(&format!("$RUN {job} | {pager}"));
    shell.answer_prompt();
    shell.enter("q");
    shell.screen.wait_for_text("pager:q");
    shell.press(CTRL_C);
    admin().wait_for_children(&shell.path, 0);
}

#[test]
fn ctrl_z_does_nothing_where_no_shell_could_resume_the_job() {
    let shell = Shell::open("");
    shell.start(&format!("exec $RUN {READ_LINE}"));
    shell.press(CTRL_Z);
    shell.answer_prompt();
}

#[test]
fn wait_shows_the_holder_and_ctrl_c_leaves_no_node() {
    let shell = Shell::open("");
    let holder = run(&[], &shell.path, HOLD).start_holder();
    admin().create_sequential(&format!("{}/lock-", shell.path), "other\x1b[2Jclient");
    shell.enter("$RUN true");
    shell.screen.wait_for_text("2 ahead, held by ");
    shell.screen.wait_for_text(&format!("pid {}", holder.pid()));
    holder.finish().assert_success();
    shell.screen.wait_for_text(r"1 ahead, held by other\u001b[2Jclient");
    shell.press(CTRL_C);
    shell.wait_for_prompt(130);
    assert_eq!(shell.node_count(), 1);
}

#[test]
fn ctrl_z_and_ctrl_c_reach_a_descendant_in_another_process_group() {
    let shell = Shell::open("--session-timeout 60s");
    let script = r#"env --default-signal timeout 300 "$@" & exec sleep 100"#;
    let worker = shell.start(&format!("$RUN sh -c '{script}' - {SLEEP}"));
    shell.press(CTRL_Z);
    shell.wait_for_prompt(148);
    wait_until("the worker is stopped", TEST_TIMEOUT, || read_process_state(worker) == Some('T'));
    shell.enter("fg");
    wait_until("the worker is continued", TEST_TIMEOUT, || read_process_state(worker) != Some('T'));
    shell.press(CTRL_C);
    shell.wait_for_prompt(130);
    assert_eq!((read_process_state(worker), shell.node_count()), (None, 0));
}

#[test]
fn ctrl_c_reaches_a_daemon_that_outlives_the_command() {
    let shell = Shell::open("");
    let daemon = shell.start(&format!("$RUN setsid --fork {SLEEP}"));
    shell.screen.wait_for_text("use --close");
    shell.press(CTRL_C);
    shell.wait_for_prompt(0);
    assert_eq!((read_process_state(daemon), shell.node_count()), (None, 0));
}
