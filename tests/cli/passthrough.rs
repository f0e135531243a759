//! The streams, arguments, signals and exit status that pass between the caller and the job.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::*;

use crate::harness::{HOLD, Launch, PROGRAM, admin, create_isolated_command, run, zk_mutex};
use crate::support::unique_path;

/// Returns the masks of blocked and of ignored signals in a program that `launcher` runs.
fn read_signal_masks(launcher: &mut Command) -> Vec<u64> {
    let text = launcher.args(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).finish();
    let mask = |line: &str| u64::from_str_radix(&line["SigBlk:\t".len()..], 16).unwrap();
    // Signals from 32 up are left out, as the C library sets its own at each spawn.
    text.assert_success().lines().map(|line| mask(line) & 0x7fff_ffff).collect()
}

#[test]
fn streams_and_the_status_pass_through() {
    let path = unique_path("streams");
    let mut job = run(&[], &path, "cat; echo problem >&2; exit 42").start();
    job.send("input\n");
    let outcome = job.finish().assert_exit_code(42, "problem");
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("input\n", "problem\n"));
    assert!(admin().children(&path).is_empty());
}

#[test]
fn no_shell_reads_the_arguments() {
    let path = unique_path("arguments");
    let args = ["run", &path, "--", "printf", "[%s]", "$HOME; *", "", "--help", "--"];
    assert_eq!(zk_mutex(&args).finish().assert_success(), "[$HOME; *][][--help][--]");
}

#[test]
fn each_run_gets_a_larger_token() {
    let path = unique_path("token");
    let token =
        || run(&[], &path, "printf $ZK_MUTEX_TOKEN").finish().assert_success().parse::<i64>();
    assert!(token().unwrap() < token().unwrap());
}

#[test]
fn termination_by_a_signal_is_propagated() {
    let path = unique_path("death");
    for signal in [SIGTERM, SIGKILL, SIGINT, SIGPIPE].map(|signal| signal as i32) {
        let outcome = run(&[], &path, &format!("kill -{signal} $$")).finish();
        assert_eq!(outcome.status.signal(), Some(signal), "{outcome:?}");
        assert!(admin().children(&path).is_empty());
    }
    let real_time = 40;
    run(&[], &path, &format!("kill -{real_time} $$"))
        .finish()
        .assert_exit_code(128 + real_time, "");
}

#[test]
fn command_that_cannot_start_gives_the_shells_statuses() {
    let path = unique_path("exec");
    zk_mutex(&["run", &path, "--", "no-such-program"])
        .finish()
        .assert_exit_code(127, "no-such-program");
    zk_mutex(&["run", &path, "--", "/dev/null"]).finish().assert_exit_code(126, "/dev/null");
    assert!(admin().children(&path).is_empty());
}

#[test]
fn signals_are_forwarded() {
    let script = r#"for s in HUP INT QUIT TERM USR1 USR2 ALRM WINCH; do trap "echo SIG$s" $s; done
        echo pid=$$.
        for _ in 1 2 3 4 5 6 7 8 9; do read -r _; done; true"#;
    let job = run(&[], &unique_path("forward"), script).start_holder();
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH] {
        job.signal(signal);
        job.stdout.wait_for_text(signal.as_str());
    }
    job.finish().assert_success();
}

#[test]
fn forwarded_signal_reaches_grandchildren() {
    let job = run(&[], &unique_path("group"), "sleep 100 & echo pid=$!.; wait").start_holder();
    job.signal(SIGTERM);
    assert_eq!(job.wait().status.signal(), Some(SIGTERM as i32));
}

#[test]
fn job_blocks_and_ignores_what_its_caller_does() {
    let path = unique_path("mask");
    let direct = read_signal_masks(&mut create_isolated_command("nohup"));
    assert_eq!(
        read_signal_masks(create_isolated_command("nohup").args([PROGRAM, "run", &path, "--"])),
        direct
    );
}

#[test]
fn no_signal_that_the_tests_block_or_ignore_reaches_the_command() {
    SigSet::from(SIGUSR1).thread_block().unwrap();
    assert_eq!(read_signal_masks(&mut create_isolated_command("env")), [0, 0]);
}

#[test]
fn status_survives_a_caller_that_ignores_sigchld() {
    let path = unique_path("sigchld");
    let args = ["--ignore-signal=CHLD", PROGRAM, "run", &path, "--", "sh", "-c", "exit 9"];
    create_isolated_command("env").args(args).finish().assert_exit_code(9, "");
}

#[test]
fn sighup_does_not_end_the_wait_under_nohup() {
    let path = unique_path("nohup");
    let holder = run(&[], &path, HOLD).start_holder();
    let waiter =
        create_isolated_command("nohup").args([PROGRAM, "run", &path, "--", "echo", "ran"]).start();
    admin().wait_for_children(&path, 2);
    waiter.signal(SIGHUP);
    holder.finish().assert_success();
    assert_eq!(waiter.finish().assert_success(), "ran\n");
}
