//! `zk-mutex run --label`, and where the label shows.

use serde_json::Value;

use crate::harness::{HOLD, Launch, run, zk_mutex};
use crate::support::unique_path;
use crate::terminal::Shell;

const LABEL: &str = "deploy é\x1b[2J\r\nforged\u{202e}";

#[track_caller]
fn assert_shown_as_text(output: &str) {
    assert!(output.contains("deploy é") && output.contains("forged"), "{output:?}");
    assert!(!output.contains("\nforged"), "{output:?}");
    assert!(output.chars().all(|c| matches!(c, ' '..='~' | '\n' | 'é')), "{output:?}");
}

#[test]
fn status_and_break_escape_the_label() {
    let path = unique_path("label");
    let holder = run(&["--label", LABEL], &path, HOLD).start_holder();
    assert_shown_as_text(&zk_mutex(&["status", &path]).finish().assert_success());

    let json = zk_mutex(&["status", "--json", &path]).finish().assert_success();
    assert_shown_as_text(&json);
    let locks: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(locks[0]["contenders"][0]["owner"]["label"], LABEL);

    assert_shown_as_text(
        &zk_mutex(&["break", "-y", &path]).finish().assert_exit_code(0, "deleted").stderr,
    );
    holder.wait().assert_exit_code(76, "lost");
}

#[test]
fn progress_line_escapes_the_label() {
    let shell = Shell::open("");
    let holder = run(&["--label", LABEL], &shell.path, HOLD).start_holder();
    shell.enter("$RUN true");
    shell.screen.wait_for_text(r"1 ahead, held by deploy é\u001b[2J\u000d\u000aforged\u202e on ");
    holder.finish().assert_success();
    shell.wait_for_prompt(0);
}

#[test]
fn oversized_label_is_refused() {
    let label = "x".repeat(1025);
    run(&["--label", &label], &unique_path("label"), "true")
        .finish()
        .assert_exit_code(64, "at most 1024");
}
