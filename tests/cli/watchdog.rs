//! What the watchdog does when `zk-mutex` is killed.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use nix::sys::signal::{kill, killpg};
use nix::unistd::Pid;

use crate::harness::{
    HOLD, Launch, PROGRAM, Process, admin, create_isolated_command, run, wait_for_exit,
};
use crate::support::process::TemporaryDirectory;
use crate::support::{Relay, Server, unique_path};

/// The session timeout is long enough that expiry cannot be what releases the lock.
const LONG_SESSION_OPTIONS: [&str; 2] = ["--session-timeout", "60s"];

fn find_watchdog(job: &Process) -> Pid {
    job.children()[0]
}

/// Kills `zk-mutex`, and waits for its watchdog to exit.
fn kill_and_wait_for_watchdog(job: &Process) {
    let watchdog = find_watchdog(job);
    job.signal(SIGKILL);
    wait_for_exit(watchdog);
}

/// Spawns a child of the test process in the job's process group.
fn spawn_in_job_group(job: &Process, command: &mut Command) -> Child {
    command.process_group(job.stdout.pid("pid").as_raw()).spawn().unwrap()
}

#[test]
fn sigkill_of_zk_mutex_kills_the_whole_job() {
    let script = "trap '' TERM HUP; sleep 100 & echo grandchild=$!. pid=$$.; wait";
    // The lease is long enough that its end cannot be what kills the job.
    let job = run(&["--session-timeout", "60s"], &unique_path("killed"), script).start_holder();
    let start = Instant::now();
    killpg(job.pid(), SIGKILL).unwrap();
    wait_for_exit(job.stdout.pid("pid"));
    wait_for_exit(job.stdout.pid("grandchild"));
    assert!(start.elapsed() < Duration::from_secs(20));
}

#[test]
fn parent_death_signal_kills_the_command() {
    let job = run(&[], &unique_path("both-killed"), "echo pid=$$.; exec sleep 100").start_holder();
    let command = job.stdout.pid("pid");
    let watchdog = find_watchdog(&job);
    // A stopped `zk-mutex` cannot be what kills the command.
    job.signal(SIGSTOP);
    kill(watchdog, SIGKILL).unwrap();
    wait_for_exit(command);
}

#[test]
fn lock_is_released_despite_an_unreaped_zombie() {
    let path = unique_path("freed");
    let job = run(&["--close", "--session-timeout", "60s"], &path, HOLD).start_holder();
    let mut unreaped = spawn_in_job_group(&job, Command::new("sleep").arg("100"));
    kill_and_wait_for_watchdog(&job);
    run(&["--no-wait"], &path, "true").finish().assert_success();
    unreaped.wait().unwrap();
}

#[test]
#[ignore = "needs root, to start a process that the watchdog may not kill"]
fn lock_is_not_released_while_a_process_of_the_job_is_alive() {
    let path = unique_path("survivor");
    let script = "setsid setpriv --reuid=65534 sh -c 'echo pid=$$.; exec sleep 100' & wait";
    let job = create_isolated_command("setpriv")
        .args(["--bounding-set=-kill", PROGRAM, "run", &path, "-c", script])
        .args(LONG_SESSION_OPTIONS)
        .start_holder();
    job.signal(SIGKILL);
    run(&["--timeout", "2s"], &path, "true").finish().assert_exit_code(75, "busy");
    kill(job.stdout.pid("pid"), SIGKILL).unwrap();
    run(&["--timeout", "20s"], &path, "true").finish().assert_success();
}

#[test]
fn only_the_node_of_the_killed_reader_is_deleted() {
    let path = unique_path("share");
    let [first, second] = [(); 2].map(|()| run(&["--shared"], &path, HOLD).start_holder());
    kill_and_wait_for_watchdog(&second);
    assert_eq!(admin().children(&path).len(), 1);
    first.finish().assert_success();
}

#[test]
fn later_holder_with_the_same_sequence_is_not_evicted() {
    let path = unique_path("successor");
    let job = run(&LONG_SESSION_OPTIONS, &path, HOLD).start_holder();
    let watchdog = find_watchdog(&job);
    // A member whose parent is in the same session keeps the group from being orphaned, so the
    // kernel does not send SIGCONT to the watchdog.
    let mut group_member =
        Command::new("sleep").arg("100").process_group(watchdog.as_raw()).spawn().unwrap();
    kill(watchdog, SIGSTOP).unwrap();
    job.signal(SIGKILL);
    admin().delete_all(&path);
    let successor = run(&[], &path, HOLD).start_holder();
    kill(watchdog, SIGCONT).unwrap();
    wait_for_exit(watchdog);
    assert_eq!(admin().children(&path).len(), 1);
    successor.finish().assert_success();
    group_member.kill().unwrap();
    group_member.wait().unwrap();
}

#[test]
fn watchdog_uses_the_credentials_without_exposing_them() {
    let (path, directory, login) =
        (unique_path("login"), TemporaryDirectory::create(), "app:s3cret");
    let file = directory.path().join("login");
    fs::write(&file, login).unwrap();
    let job = run(&LONG_SESSION_OPTIONS, &path, HOLD)
        .env("ZK_AUTH_FILE", &file)
        .env("ZK_AUTH", login)
        .start_holder();
    fs::remove_file(file).unwrap();
    for pid in [find_watchdog(&job), job.stdout.pid("pid")] {
        for part in ["cmdline", "environ"] {
            let text = fs::read_to_string(format!("/proc/{pid}/{part}")).unwrap();
            assert!(!text.contains("s3cret"), "{text:?}");
        }
    }
    kill_and_wait_for_watchdog(&job);
    run(&["--no-wait"], &path, "true").env("ZK_AUTH", login).finish().assert_success();
}

#[test]
fn watchdog_exits_if_the_server_is_unreachable() {
    let relay = Relay::to(Server::shared().addr());
    let options = ["--hosts", &relay.hosts(), "--session-timeout", "4s"];
    let job = run(&options, &unique_path("unreachable"), HOLD).start_holder();
    relay.silence();
    kill_and_wait_for_watchdog(&job);
}

#[test]
fn watchdog_of_a_successful_run_never_connects() {
    let relay = Relay::to(Server::shared().addr());
    let job = run(&["--hosts", &relay.hosts()], &unique_path("successful"), HOLD).start_holder();
    let connections = relay.connections();
    job.finish().assert_success();
    assert_eq!(relay.connections(), connections);
}
