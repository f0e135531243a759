//! Runs inside the jobs of other runs.

use crate::harness::{HOLD, Launch, PROGRAM, admin, run};
use crate::support::{Server, unique_path};

/// Returns a shell line that runs `echo ran` under the lock at `path`.
fn format_nested_run(options: &str, path: &str) -> String {
    format!("{PROGRAM} run {options} {path} echo ran")
}

#[test]
fn run_on_the_same_path_is_refused_with_the_cause() {
    let path = unique_path("nested");
    for options in ["", "--shared", "-w 10m", "-E 0"] {
        let outcome = run(&[], &path, &format_nested_run(options, &path)).finish();
        outcome.assert_exit_code(64, &format!("nested in one that holds {path}"));
    }
    run(&["--shared"], &path, &format_nested_run("", &path))
        .finish()
        .assert_exit_code(64, "nested");
    run(&[], &path, &format_nested_run("--no-wait", &path)).finish().assert_exit_code(75, "busy");
}

#[test]
fn nesting_is_detected_through_another_lock() {
    let (path, other) = (unique_path("outer"), unique_path("between"));
    let script = format!("{PROGRAM} run {other} {}", format_nested_run("", &path));
    run(&[], &path, &script).finish().assert_exit_code(64, "nested");
}

#[test]
fn nesting_is_detected_through_a_chroot() {
    let root_path = unique_path("chroot");
    let in_chroot =
        format_nested_run(&format!("--hosts {}{root_path}", Server::shared().hosts()), "/lock");
    run(&[], &format!("{root_path}/lock"), &in_chroot).finish().assert_exit_code(64, "nested");
}

#[test]
fn same_path_on_another_ensemble_is_waited_for() {
    let (path, other) = (unique_path("elsewhere"), Server::start());
    let _holder = run(&[], &path, HOLD).start_holder();
    let options = format!("--hosts {} -w 1 --connect-timeout 30s", Server::shared().hosts());
    let script = format_nested_run(&options, &path);
    run(&["--hosts", &other.hosts()], &path, &script).finish().assert_exit_code(75, "busy");
}

#[test]
fn nested_shared_run_starts_unless_a_writer_is_queued() {
    let path = unique_path("readers");
    let nested = format_nested_run("--shared", &path);
    let mut outer = run(&["--shared"], &path, &format!("{nested}; read -r _; {nested}")).start();
    outer.stdout.wait_for_text("ran");
    admin().wait_for_children(&path, 1);
    let writer = run(&[], &path, "true").start();
    admin().wait_for_children(&path, 2);
    outer.send("continue\n");
    outer.wait().assert_exit_code(64, "nested");
    writer.wait().assert_success();
}

#[test]
fn run_takes_another_permit_only_if_one_is_free() {
    let path = unique_path("permits");
    let nested =
        || run(&["--permits", "2"], &path, &format_nested_run("--permits 2", &path)).finish();
    assert_eq!(nested().assert_success(), "ran\n");
    let _other = run(&["--permits", "2"], &path, HOLD).start_holder();
    nested().assert_exit_code(64, "nested");
}

#[test]
fn daemon_that_has_outlived_its_run_waits_normally() {
    let path = unique_path("daemon");
    let inherited = run(&[], &path, "printf %s $ZK_MUTEX_RUNS").finish().assert_success();
    let holder = run(&[], &path, HOLD).start_holder();
    let waiter = run(&[], &path, "echo ran").env("ZK_MUTEX_RUNS", inherited).start();
    admin().wait_for_children(&path, 2);
    holder.finish().assert_success();
    assert_eq!(waiter.wait().assert_success(), "ran\n");
}
