//! Descendants that leave the command's process group or session, and `--close`.

use std::mem::DropGuard;

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::kill;

use crate::harness::{
    Launch, PROGRAM, Process, admin, create_isolated_command, read_process_state, run, zk_mutex,
};
use crate::support::process::TemporaryDirectory;
use crate::support::{Relay, Server, unique_path};

/// Prints the pids of a worker in another process group, and of an orphan in another session that
/// has an empty environment.
const DETACHING_SCRIPT: &str = "
    setsid --fork env -i sh -c 'echo daemon=$$.; exec sleep 100'
    timeout 300 sh -c 'echo pid=$$.; exec sleep 100'
    echo done";

/// Starts a daemon that prints its pid, and exits.
const DAEMON_SCRIPT: &str = "setsid --fork sh -c 'echo pid=$$.; exec sleep 100 >&- 2>&-'";

/// Runs [`DETACHING_SCRIPT`], calls `interrupt`, and asserts that neither process is alive when the
/// next holder starts. Returns the interrupted run.
fn assert_no_overlap(options: &[&str], interrupt: impl FnOnce(&Process)) -> Process {
    let path = unique_path("descendants");
    let holder = run(options, &path, DETACHING_SCRIPT).start_holder();
    let successor = holder.queue_successor(&path, ["pid", "daemon"]);
    interrupt(&holder);
    assert_eq!(successor.wait().assert_success(), "");
    holder
}

#[test]
fn sigterm_ends_every_descendant_before_the_next_holder_starts() {
    assert_no_overlap(&[], |holder| holder.signal(SIGTERM));
}

#[test]
fn sigkill_ends_every_descendant_before_the_next_holder_starts() {
    assert_no_overlap(&[], |holder| holder.signal(SIGKILL));
}

#[test]
fn sigstop_ends_every_descendant_before_the_next_holder_starts() {
    let holder = assert_no_overlap(&["--session-timeout", "4s"], |holder| {
        holder.signal(SIGSTOP);
    });
    holder.signal(SIGCONT);
    holder.wait().assert_exit_code(76, "lost");
}

#[test]
fn network_partition_ends_every_descendant_before_the_next_holder_starts() {
    let relay = Relay::to(Server::shared().addr());
    let options = ["--hosts", &relay.hosts(), "--session-timeout", "6s"];
    assert_no_overlap(&options, |_| relay.silence()).wait().assert_exit_code(76, "lost");
}

#[test]
fn killed_watchdog_ends_every_descendant_before_the_next_holder_starts() {
    let holder = assert_no_overlap(&[], |holder| kill(holder.children()[0], SIGKILL).unwrap());
    holder.wait().assert_exit_code(70, "watchdog");
}

#[test]
fn sigkill_ends_descendants_that_are_forked_during_the_kill() {
    let (path, directory) = (unique_path("forking"), TemporaryDirectory::create());
    // Each descendant inherits the file lock, which is therefore free only if none is alive.
    let script = "exec 9>file; flock 9; for index in $(seq 1000); do
            setsid --fork sleep 100; [ $index = 100 ] && echo pid=$$.
        done; exec sleep 100";
    let successor_script = "flock --nonblock file true";
    let holder = run(&[], &path, script).current_dir(directory.path()).start_holder();
    let successor = run(&[], &path, successor_script).current_dir(directory.path()).start();
    holder.signal(SIGKILL);
    successor.wait().assert_success();
}

#[test]
fn break_ends_every_descendant() {
    let path = unique_path("break");
    let holder = run(&[], &path, DETACHING_SCRIPT).start_holder();
    let pids = ["pid", "daemon"].map(|label| holder.stdout.pid(label));
    zk_mutex(&["break", "-y", &path]).finish().assert_exit_code(0, "deleted");
    holder.wait().assert_exit_code(76, "lost");
    assert_eq!(pids.map(read_process_state), [None, None]);
}

#[test]
fn daemon_keeps_the_lock_until_it_ends() {
    let path = unique_path("daemon");
    let holder = run(&[], &path, &format!("{DAEMON_SCRIPT}; exit 3")).start_holder();
    run(&["--timeout", "1s", "--connect-timeout", "30s"], &path, "true")
        .finish()
        .assert_exit_code(75, "busy");
    kill(holder.stdout.pid("pid"), SIGTERM).unwrap();
    holder.wait().assert_exit_code(3, "");
    assert!(admin().children(&path).is_empty());
}

#[test]
fn close_leaves_a_daemon_running_without_the_lock() {
    for option in ["-o", "--close"] {
        let path = unique_path("close");
        let holder = run(&[option], &path, DAEMON_SCRIPT).start_holder();
        let daemon = DropGuard::new(holder.stdout.pid("pid"), |pid| _ = kill(pid, SIGKILL));
        holder.wait().assert_success();
        run(&["--no-wait"], &path, "true").finish().assert_success();
        assert!(read_process_state(*daemon).is_some());
    }
}

#[test]
fn close_still_waits_for_the_process_group() {
    let path = unique_path("close-group");
    let holder = run(&["--close"], &path, "sleep 100 & echo pid=$!.").start_holder();
    run(&["--timeout", "1s", "--connect-timeout", "30s"], &path, "true")
        .finish()
        .assert_exit_code(75, "busy");
    holder.signal(SIGTERM);
    holder.wait().assert_success();
}

#[test]
fn child_inherited_through_exec_is_not_part_of_the_job() {
    let script = r#"sleep 100 >&- 2>&- & echo sibling=$!.; exec "$@""#;
    let job_script = "echo pid=$$. watchdog=$PPID.; exec sleep 100";
    let mut command = create_isolated_command("sh");
    command.args(["-c", script, "-", PROGRAM, "run", &unique_path("sibling"), "-c", job_script]);
    let holder = command.start_holder();
    let sibling = DropGuard::new(holder.stdout.pid("sibling"), |pid| _ = kill(pid, SIGKILL));
    kill(holder.stdout.pid("watchdog"), SIGKILL).unwrap();
    holder.wait().assert_exit_code(70, "watchdog");
    assert!(read_process_state(*sibling).is_some());
}

#[test]
fn job_of_a_nested_run_gets_each_signal_once() {
    let script = "trap 'echo USR1' USR1; trap 'exit 0' USR2; echo pid=$$.
        for _ in 1 2 3 4 5; do read -r _; done";
    let (outer_path, inner_path) = (unique_path("outer"), unique_path("inner"));
    let outer =
        zk_mutex(&["run", &outer_path, PROGRAM, "run", &inner_path, "-c", script]).start_holder();
    outer.signal(SIGUSR1);
    outer.stdout.wait_for_text("USR1");
    outer.signal(SIGUSR2);
    assert_eq!(outer.wait().assert_success().matches("USR1").count(), 1);
}

#[test]
fn killed_run_releases_the_lock_of_a_nested_run() {
    let (outer_path, inner_path) = (unique_path("outer"), unique_path("inner"));
    let inner_args = ["run", "--session-timeout", "60s", &inner_path, "-c", DETACHING_SCRIPT];
    let outer = zk_mutex(&["run", &outer_path, PROGRAM]).args(inner_args).start_holder();
    let successor = outer.queue_successor(&outer_path, ["pid", "daemon"]);
    outer.signal(SIGKILL);
    successor.wait().assert_success();
    assert!(admin().children(&inner_path).is_empty());
}
