//! Mutual exclusion between runs, and the cleanup of their nodes.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGINT, SIGTERM};
use nix::sys::signal::kill;

use crate::harness::{HOLD, Launch, admin, run, wait_for_exit};
use crate::support::process::TemporaryDirectory;
use crate::support::{Relay, Server, TEST_TIMEOUT, unique_path, wait_until};

#[test]
fn runs_exclude_each_other() {
    let (path, directory) = (unique_path("count"), TemporaryDirectory::create());
    let counter = directory.path().join("counter");
    fs::write(&counter, "0").unwrap();
    let add = "n=$(cat counter); sleep 0.05; echo $((n + 1)) >counter";
    let runs = [(); 8].map(|()| run(&[], &path, add).current_dir(directory.path()).start());
    for run in runs {
        run.finish().assert_success();
    }
    assert_eq!(fs::read_to_string(counter).unwrap(), "8\n");
}

#[test]
fn busy_lock_gives_75_and_runs_nothing() {
    let path = unique_path("busy");
    let holder = run(&[], &path, HOLD).start_holder();
    assert_eq!(
        run(&["--no-wait"], &path, "echo ran").finish().assert_exit_code(75, &path).stdout,
        ""
    );
    for timeout in ["1500ms", "1.5"] {
        let start = Instant::now();
        run(&["--timeout", timeout, "--connect-timeout", "30s"], &path, "true")
            .finish()
            .assert_exit_code(75, "busy");
        assert!(start.elapsed() >= Duration::from_millis(1500));
    }
    assert_eq!(admin().children(&path).len(), 1);
    holder.finish().assert_success();
    run(&["--no-wait"], &path, "true").finish().assert_success();
}

#[test]
fn unreachable_server_gives_69() {
    let relay = Relay::to(Server::shared().addr());
    relay.refuse();
    let options = ["--hosts", &relay.hosts(), "--timeout", "1s"];
    run(&options, "/unreachable", "true").finish().assert_exit_code(69, &relay.hosts());
}

#[test]
fn long_timeout_waits_for_a_late_server() {
    let (path, relay) = (unique_path("late"), Relay::to(Server::shared().addr()));
    relay.refuse();
    let waiter = run(&["--hosts", &relay.hosts(), "-w", "60"], &path, "echo ran").start();
    // Two runs that time out in sequence show that the default connect timeout has elapsed.
    run(&["--hosts", &relay.hosts()], &path, "true").finish().assert_exit_code(69, "10s");
    run(&["--hosts", &relay.hosts(), "-w", "1"], &path, "true").finish().assert_exit_code(69, "1s");
    relay.heal();
    assert_eq!(waiter.wait().assert_success(), "ran\n");
}

#[test]
fn shared_runs_overlap_and_block_an_exclusive_run() {
    let path = unique_path("shared");
    let _readers = [(); 2].map(|()| run(&["--shared"], &path, HOLD).start_holder());
    run(&["--no-wait"], &path, "true").finish().assert_exit_code(75, "busy");
}

#[test]
fn permit_count_limits_the_runs_and_must_match() {
    let path = unique_path("permits");
    let [_first, second] = [(); 2].map(|()| run(&["--permits", "2"], &path, HOLD).start_holder());
    run(&["--permits", "2", "--no-wait"], &path, "true").finish().assert_exit_code(75, "busy");
    run(&["--permits", "3"], &path, "true").finish().assert_exit_code(78, "2 permits");
    second.finish().assert_success();
    run(&["--permits", "2", "--no-wait"], &path, "true").finish().assert_success();
}

#[test]
fn signal_while_waiting_leaves_no_node() {
    let path = unique_path("interrupt");
    let _holder = run(&[], &path, HOLD).start_holder();
    for signal in [SIGINT, SIGTERM] {
        let waiter = run(&[], &path, "echo ran").start();
        admin().wait_for_children(&path, 2);
        waiter.signal(signal);
        let outcome = waiter.wait();
        assert_eq!((outcome.status.signal(), &*outcome.stdout), (Some(signal as i32), ""));
        assert_eq!(admin().children(&path).len(), 1);
    }
}

#[test]
fn signal_interrupts_a_connect_to_an_unresponsive_server() {
    let relay = Relay::to(Server::shared().addr());
    relay.silence();
    let options = ["--hosts", &relay.hosts(), "--connect-timeout", "10m"];
    let connecting = run(&options, "/unresponsive", "true").start();
    wait_until("the client connects", TEST_TIMEOUT, || relay.connections() > 0);
    connecting.signal(SIGINT);
    assert_eq!(connecting.wait().status.signal(), Some(SIGINT as i32));
}

#[test]
fn lock_is_kept_until_the_last_grandchild_ends() {
    let path = unique_path("background");
    let job = run(&[], &path, "sleep 100 & echo child=$!. pid=$$.; exit 3").start_holder();
    wait_for_exit(job.stdout.pid("pid"));
    run(&["--timeout", "1s", "--connect-timeout", "30s"], &path, "true")
        .finish()
        .assert_exit_code(75, "busy");
    kill(job.stdout.pid("child"), SIGTERM).unwrap();
    job.wait().assert_exit_code(3, "");
    assert!(admin().children(&path).is_empty());
}
