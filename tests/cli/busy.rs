//! What a run says about a busy lock, and about its session timeout.

use crate::harness::{HOLD, Launch, read_status_json, run, zk_mutex};
use crate::support::unique_path;

#[test]
fn busy_message_names_the_holder_and_its_age() {
    let path = unique_path("busy");
    let holders = [(); 2].map(|()| run(&["--shared"], &path, HOLD).start_holder());
    let status = read_status_json(&[&path]);
    let host = status[0]["contenders"][0]["owner"]["host"].as_str().unwrap();
    let expected =
        format!("{path} is busy: held by sh on {host} pid {}, queued ", holders[0].pid());
    let outcome = run(&["-w", "3s"], &path, "true").finish().assert_exit_code(75, &expected);
    assert!(outcome.stderr.ends_with("s ago, and by 1 more\n"), "{outcome:?}");
    assert!(!outcome.stderr.contains("queued 0s"), "{outcome:?}");
}

#[test]
fn granted_session_timeout_is_reported_only_if_it_differs() {
    const MESSAGE: &str = "granted a session timeout of 1m, not the requested 5m";
    let path = unique_path("granted");
    run(&["--session-timeout", "5m"], &path, "true").finish().assert_exit_code(0, MESSAGE);
    zk_mutex(&["status", "--session-timeout", "5m", &path]).finish().assert_exit_code(0, MESSAGE);
    run(&["--session-timeout", "30s"], &path, "true").finish().assert_success();

    let quiet_options = |wait_timeout| ["--session-timeout", "5m", "-w", wait_timeout, "-E", "0"];
    let holder = run(&quiet_options("1m"), &path, HOLD).start_holder();
    run(&quiet_options("3s"), &path, "true").finish().assert_success();
    holder.finish().assert_exit_code(0, MESSAGE);
}
