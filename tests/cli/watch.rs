//! `zk-mutex status --watch`.

use serde_json::Value;

use crate::harness::{HOLD, Launch, PROGRAM, admin, create_isolated_command, run, zk_mutex};
use crate::support::{Relay, Server, TEST_TIMEOUT, unique_path, wait_until};

#[test]
fn watch_shows_each_change_of_holders_and_waiters_below_the_path() {
    let root_path = unique_path("watch");
    let path = format!("{root_path}/lock");
    let watch = zk_mutex(&["status", "--watch", &root_path]).start();
    watch.stdout.wait_for_text("no lock is held");
    let holder = run(&["--label", "first"], &path, HOLD).start_holder();
    watch.stdout.wait_for_text("1 holding, 0 waiting");
    let waiter = run(&["--label", "second"], &path, HOLD).start();
    watch.stdout.wait_for_text("1 holding, 1 waiting");
    holder.finish().assert_success();
    wait_until("the successor is shown", TEST_TIMEOUT, || {
        let text = watch.stdout.text();
        text.lines().any(|line| line.contains("holds") && line.contains("\"second\""))
    });
    waiter.finish().assert_success();
}

#[test]
fn json_is_one_line_for_each_change_and_none_otherwise() {
    let (path, relay) = (unique_path("watch"), Relay::to(Server::shared().addr()));
    let watch =
        zk_mutex(&["--hosts", &relay.hosts(), "status", "--watch", "--json", &path]).start();
    watch.stdout.wait_for_text("[]\n");
    let before = relay.requests();
    wait_until("the command has polled again", TEST_TIMEOUT, || relay.requests() >= before + 5);
    admin().create_sequential(&format!("{path}/lock-"), "other");
    watch.stdout.wait_for_text("}]\n");

    let text = watch.stdout.text();
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.len(), 2, "{text}");
    assert_eq!(lines[1][0]["contenders"][0]["data"], "other");
}

#[test]
fn watch_reports_an_outage_and_continues() {
    let (path, relay) = (unique_path("watch"), Relay::to(Server::shared().addr()));
    let mut command = zk_mutex(&["--hosts", &relay.hosts(), "--connect-timeout", "3s"]);
    let watch = command.args(["status", "--watch", &path]).start();
    watch.stdout.wait_for_text("no lock is held");
    relay.refuse();
    watch.stderr.wait_for_text("still trying");
    admin().create_sequential(&format!("{path}/lock-"), "");
    relay.heal();
    watch.stdout.wait_for_text("1 holding");
}

#[test]
fn watch_exits_at_the_first_change_after_stdout_is_closed() {
    let path = unique_path("watch");
    let script = format!("{PROGRAM} status --watch {path} | (head -n 1; exec <&-; echo closed)");
    let pipeline = create_isolated_command("sh").args(["-c", &script]).start();
    pipeline.stdout.wait_for_text("closed");
    admin().create_sequential(&format!("{path}/lock-"), "");
    pipeline.finish().assert_success();
}
