//! `--key`, for `run`, `status` and `break`.

use nix::sys::signal::Signal;
use zk_mutex::ZkMutex;

use crate::harness::{HOLD, Launch, PROGRAM, admin, read_status, read_status_json, run, zk_mutex};
use crate::support::{
    self, Server, TEST_TIMEOUT, WAIT_TIMEOUT, assert_busy, unique_path, wait_until,
};
use crate::terminal::Shell;

const KEY: &str = "EU/é\x1b[2J\r\nforged\u{202e}";
const ESCAPED_KEY: &str = r#"with key "EU/é\u{1b}[2J\r\nforged\u{202e}""#;

#[test]
fn run_excludes_only_its_own_key() {
    let path = unique_path("key");
    let _holder = run(&["--key", KEY], &path, HOLD).start_holder();
    let expected = format!("{path} {ESCAPED_KEY} is busy");
    run(&["-w", "3s", "--key", KEY], &path, "true").finish().assert_exit_code(75, &expected);
    run(&["--key", "other"], &path, "true").finish().assert_success();
    run(&[], &path, "true").finish().assert_success();

    let client = support::builder(Server::shared().hosts()).connect().unwrap();
    let mutex = ZkMutex::with_key(&client, &path, KEY, ()).unwrap();
    assert_busy(|| mutex.try_lock());
}

#[test]
fn readers_and_permits_take_a_key() {
    for (options, mode) in [(&["--shared"][..], "shared"), (&["--permits", "2"], "permit")] {
        let (path, options) = (unique_path("key"), [options, &["--key", "k"]].concat());
        let _holders = [(); 2].map(|()| run(&options, &path, HOLD).start_holder());
        let lock = &read_status_json(&[&path])[0];
        assert_eq!(lock["key"], "k");
        assert_eq!(lock["contenders"][1]["mode"], mode);
    }
}

#[test]
fn status_shows_each_key_as_text_and_selects_one() {
    let path = unique_path("key");
    let _holders = [&["--key", KEY][..], &["--key", "other"], &[]]
        .map(|options| run(options, &path, HOLD).start_holder());
    let text = read_status(&[&path]);
    let headings: Vec<_> = text.lines().filter(|line| !line.starts_with(' ')).collect();
    let names =
        [path.clone(), format!("{path} {ESCAPED_KEY}"), format!("{path} with key \"other\"")];
    assert_eq!(headings, names.each_ref().map(|name| format!("{name}: 1 holding, 0 waiting")));

    let json_text = read_status(&["--json", &path]);
    assert!(json_text.chars().all(|c| matches!(c, ' '..='~' | '\n' | 'é')), "{json_text:?}");
    let locks = read_status_json(&[&path]);
    assert!(locks[0]["key"].is_null() && locks[1]["key"] == KEY && locks[1]["path"] == path);

    assert_eq!(
        read_status_json(&["--key", KEY, &path]),
        serde_json::json!([{
            "path": path, "key": KEY, "contenders": locks[1]["contenders"], "exists": true,
            "value": null, "last_start": null, "deadlocks": [],
        }])
    );
    let expected = format!("no lock is held at {path} with key \"free\"\n");
    assert_eq!(read_status(&["--key", "free", &path]), expected);
}

#[test]
fn watch_follows_one_key() {
    let path = unique_path("key");
    let _other = run(&["--key", "other"], &path, HOLD).start_holder();
    let watch = zk_mutex(&["status", "--watch", "--key", KEY, &path]).start();
    watch.stdout.wait_for_text("no lock is held");
    let _holder = run(&["--key", KEY], &path, HOLD).start_holder();
    watch.stdout.wait_for_text(&format!("{ESCAPED_KEY}: 1 holding"));
    assert!(!watch.stdout.text().contains("\"other\""));
}

#[test]
fn break_evicts_only_the_given_key() {
    let path = unique_path("key");
    let [holder, other] =
        [KEY, "other"].map(|key| run(&["--key", key], &path, HOLD).start_holder());
    zk_mutex(&["break", "-y", &path]).finish().assert_exit_code(0, "give --key");
    zk_mutex(&["break", "-y", "--key", KEY, &path]).finish().assert_exit_code(0, ESCAPED_KEY);
    holder.wait().assert_exit_code(76, &format!("lost {path} {ESCAPED_KEY}"));
    other.finish().assert_success();
}

#[test]
fn nested_run_is_refused_only_for_the_same_key() {
    let path = unique_path("key");
    let run_nested = |options: &str| {
        run(&["--key", "a"], &path, &format!("{PROGRAM} run {options} {path} echo ran")).finish()
    };
    run_nested("--key a").assert_exit_code(64, &format!("holds {path} with key \"a\""));
    for options in ["--key b", ""] {
        assert_eq!(run_nested(options).assert_success(), "ran\n");
    }

    // A nested run that took the outer run for a holder of its own key would not wait.
    let holder = run(&["--key", "b"], &path, HOLD).start_holder();
    let outer = run(&["--key", "a"], &path, &format!("{PROGRAM} run --key b {path} true")).start();
    wait_until("the nested run waits", TEST_TIMEOUT, || {
        read_status(&[&path]).contains("1 waiting")
    });
    holder.finish().assert_success();
    outer.finish().assert_success();
}

#[test]
fn watchdog_releases_the_key_of_a_killed_run() {
    let path = unique_path("key");
    let holder = run(&["--session-timeout", "60s", "--key", KEY], &path, HOLD).start_holder();
    holder.signal(Signal::SIGKILL);
    wait_until("the key is free", WAIT_TIMEOUT, || read_status(&[&path]).contains("no lock"));
}

#[test]
fn progress_line_shows_the_holder_of_the_key() {
    let shell = Shell::open("--key k");
    let holder = run(&["--key", "k"], &shell.path, HOLD).start_holder();
    shell.enter("$RUN true");
    shell.screen.wait_for_text("with key \"k\": 1 ahead, held by sh on ");
    holder.finish().assert_success();
    shell.wait_for_prompt(0);
}

#[test]
fn unusable_keys_are_refused_with_the_cause() {
    let (path, long_key) = (unique_path("key"), "x".repeat(1025));
    for (options, cause) in [
        (&["--key", ""][..], "unset variable"),
        (&["--key", "k", "--min-interval", "1h"], "a node for each key"),
        (&["--key", &long_key], "1025 bytes"),
    ] {
        run(options, &path, "true").finish().assert_exit_code(64, cause);
    }
    assert!(!admin().exists(&path));
}
