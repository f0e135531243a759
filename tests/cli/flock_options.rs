//! Command lines as they are written for `flock`.

use crate::harness::{HOLD, Launch, create_isolated_command, run, zk_mutex};
use crate::support::process::TemporaryDirectory;
use crate::support::unique_path;

#[test]
fn command_needs_no_dashes_and_keeps_all_that_follows_it() {
    let path = unique_path("no-dashes");
    let args = ["run", &path, "printf", "[%s]", "-n", "--", "--hosts", "-c", "--help"];
    assert_eq!(zk_mutex(&args).finish().assert_success(), "[-n][--][--hosts][-c][--help]");
    assert_eq!(zk_mutex(&["run", &path, "echo", "-n", "a"]).finish().assert_success(), "a");
    assert_eq!(zk_mutex(&["run", &path, "echo", "--", "-v"]).finish().assert_success(), "-- -v\n");
}

#[test]
fn options_between_the_path_and_the_command_apply_to_zk_mutex() {
    let path = unique_path("between");
    let _holder = run(&[], &path, HOLD).start_holder();
    zk_mutex(&["run", &path, "-n", "--", "true"]).finish().assert_exit_code(75, "busy");
    zk_mutex(&["run", &path, "-n", "true"]).finish().assert_exit_code(75, "busy");
    zk_mutex(&["run", &path, "--no-such", "true"]).finish().assert_exit_code(64, "--no-such");
}

#[test]
fn line_is_run_by_the_callers_shell() {
    let (path, line) = (unique_path("line"), "echo $0 | cat");
    assert_eq!(zk_mutex(&["run", &path, "-c", line]).finish().assert_success(), "/bin/sh\n");
    let mut in_bash = zk_mutex(&["run", "--command", line, &path]);
    assert_eq!(in_bash.env("SHELL", "/bin/bash").finish().assert_success(), "/bin/bash\n");
    zk_mutex(&["run", &path, "-c", "echo", "unquoted"]).finish().assert_exit_code(64, "--command");
}

#[test]
fn aliases_of_exclusive_no_wait_and_timeout_are_accepted() {
    let path = unique_path("names");
    let _reader = run(&["-s"], &path, HOLD).start_holder();
    for options in [
        &["-xn"][..],
        &["-e", "--nb"],
        &["--exclusive", "--nonblock"],
        &["--nonblocking"],
        &["--wait", ".1", "--connect-timeout", "30s"],
    ] {
        run(options, &path, "true").finish().assert_exit_code(75, "busy");
    }
}

#[test]
fn last_of_repeated_or_opposed_options_wins() {
    let path = unique_path("repeated");
    let _reader = run(&["-s"], &path, HOLD).start_holder();
    run(&["-n", "-x", "-s"], &path, "true").finish().assert_success();
    run(&["-n", "-s", "-s"], &path, "true").finish().assert_success();
    run(&["-n", "-s", "-x"], &path, "true").finish().assert_exit_code(75, "busy");
    run(&["-n", "-n", "-x", "-s", "-e"], &path, "true").finish().assert_exit_code(75, "busy");
    run(&["-w", "1h", "-w", "0", "-E", "1", "-E", "2"], &path, "true")
        .finish()
        .assert_exit_code(2, "busy");
    run(&["-n", "-s", "-x", "--min-interval", "1h"], &path, "true")
        .finish()
        .assert_exit_code(75, "busy");
}

#[test]
fn no_wait_overrides_a_timeout_in_either_order_as_in_flock() {
    let (path, directory) = (unique_path("no-wait"), TemporaryDirectory::create());
    let file = directory.path().join("lock");
    let _holder = run(&[], &path, HOLD).start_holder();
    let _flock_holder =
        create_isolated_command("flock").arg(&file).args(["-c", HOLD]).start_holder();
    for options in [["-n", "-w", "3600"], ["-w", "3600", "-n"]] {
        create_isolated_command("flock")
            .args(options)
            .arg(&file)
            .arg("true")
            .finish()
            .assert_exit_code(1, "");
        run(&options, &path, "true").finish().assert_exit_code(75, "busy");
    }
}

#[test]
fn status_for_a_busy_lock_can_be_chosen_and_hides_no_other_failure() {
    let path = unique_path("conflict");
    let _holder = run(&[], &path, HOLD).start_holder();
    run(&["-n", "-E", "1"], &path, "true").finish().assert_exit_code(1, "busy");
    let quiet = ["-w", "0", "--conflict-exit-code", "0"];
    assert_eq!(run(&quiet, &path, "echo ran").finish().assert_success(), "");
    run(&quiet, "relative", "true").finish().assert_exit_code(64, "relative");
    run(&["-E", "256"], &path, "true").finish().assert_exit_code(64, "256");
}
