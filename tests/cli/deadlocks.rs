//! The deadlocks of nested runs in `zk-mutex status`.

use serde_json::Value;

use crate::harness::{Launch, PROGRAM, Process, read_status, read_status_json, run, zk_mutex};
use crate::support::{TEST_TIMEOUT, unique_path, wait_until};

/// Starts a run on `root/a` and one on a key of `root/b`, and returns once the job of each waits
/// for the other's lock.
fn start_opposite_runs(root: &str, outer_options: &[&str], inner_options: &str) -> [Process; 2] {
    let (a, b) = (format!("{root}/a"), format!("{root}/b"));
    let format_job = |lock: &str| {
        format!("echo pid=$$.; read -r _; {PROGRAM} run {inner_options} {lock} true; exec cat")
    };
    let key_options = [outer_options, &["--key", "k"]].concat();
    let mut runs = [
        run(outer_options, &a, &format_job(&format!("--key k {b}"))).start_holder(),
        run(&key_options, &b, &format_job(&a)).start_holder(),
    ];
    runs.iter_mut().for_each(|run| run.send("continue\n"));
    wait_until("both inner runs wait", TEST_TIMEOUT, || {
        read_status(&[root]).matches("1 holding, 1 waiting").count() == 2
    });
    runs
}

fn list_deadlocks(args: &[&str]) -> Vec<Value> {
    let locks = read_status_json(args);
    let locks = locks.as_array().unwrap().iter();
    locks.flat_map(|lock| lock["deadlocks"].as_array().unwrap().clone()).collect()
}

#[test]
fn cycle_of_nested_runs_is_shown_until_it_is_broken() {
    let root = unique_path("deadlock");
    let [first, second] = start_opposite_runs(&root, &[], "");
    let (a, b) = (format!("{root}/a"), format!("{root}/b"));

    let text = read_status(&[&root]);
    let lines: Vec<_> = text.lines().skip_while(|line| *line != "deadlock:").skip(1).collect();
    let expected = [
        (format!("  1. holds {b} with key \"k\": "), format!("pid {},", second.pid())),
        (format!("  1. waits for {a}: "), "for true".to_owned()),
        (format!("  2. holds {a}: "), format!("pid {},", first.pid())),
        (format!("  2. waits for {b} with key \"k\": "), "for true".to_owned()),
    ];
    assert_eq!(lines.len(), expected.len(), "{text}");
    for (line, (start, part)) in lines.iter().zip(expected) {
        assert!(line.starts_with(&start) && line.contains(&part), "{text}");
    }

    let [deadlock] = &list_deadlocks(&[&root])[..] else { panic!("expected one deadlock") };
    let call = &deadlock["calls"][1];
    assert_eq!(call["holds"][0]["path"], a);
    assert_eq!(call["holds"][0]["contender"]["owner"]["pid"], first.pid().as_raw());
    assert_eq!(call["waits_for"]["path"], b);
    assert_eq!(call["waits_for"]["key"], "k");

    zk_mutex(&["break", "-y", &a]).finish().assert_exit_code(0, "deleted");
    first.wait().assert_exit_code(76, "lost");
    second.finish().assert_success();
    assert!(list_deadlocks(&[&root]).is_empty());
}

#[test]
fn inner_runs_with_a_timeout_are_no_deadlock() {
    let root = unique_path("timed");
    let _runs = start_opposite_runs(&root, &[], "-w 10m");
    assert!(list_deadlocks(&[&root]).is_empty());
}

#[test]
fn outer_runs_that_may_leave_a_daemon_are_no_deadlock() {
    let root = unique_path("close");
    let _runs = start_opposite_runs(&root, &["--close"], "");
    assert!(list_deadlocks(&[&root]).is_empty());
}
