//! Stored values, last starts and missing paths in `zk-mutex status`.

use std::time::Duration;

use serde_json::{Value, json};
use zk_mutex::StoredMutex;

use crate::harness::{Launch, admin, read_status, read_status_json, run};
use crate::support::{self, Server, unique_path};
use crate::terminal::Shell;

const DAILY_OPTIONS: &[&str] = &["-w", "1m", "--min-interval", "24h"];

#[test]
fn last_start_and_time_left_are_shown() {
    let parent = unique_path("start");
    let path = format!("{parent}/job");
    run(DAILY_OPTIONS, &path, "true").finish().assert_success();
    run(DAILY_OPTIONS, &path, "true").finish().assert_exit_code(75, "the next may start in ");
    for root in [&parent, &path] {
        let text = read_status(&[root]);
        assert!(text.contains(&format!("{path}: free\n  last start: ")), "{text}");
        let (_, time_left) = text.trim().split_once("the next may start in ").unwrap();
        let time_left = humantime::parse_duration(time_left).unwrap();
        assert!((Duration::from_hours(23)..=Duration::from_hours(24)).contains(&time_left));
        assert_eq!(read_status_json(&[root]), json!([]));
    }

    let start = &read_status_json(&["--all", &path])[0]["last_start"];
    let parse_time = |time: &Value| humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
    assert_eq!(
        parse_time(&start["next_at"]),
        parse_time(&start["started_at"]) + Duration::from_hours(24)
    );
}

#[test]
fn expired_intervals_and_records_without_one_are_shown() {
    const RECORD: &str = "1000 67e55044-10b1-426f-9247-bb680e5fe0c8";
    for (interval, ending) in [("", " ago\n"), (" 5", "the next may start now\n")] {
        let path = unique_path("start");
        admin().create(&format!("{path}%last-start"), format!("{RECORD}{interval}"));
        let text = read_status(&[&path]);
        assert!(text.ends_with(ending), "{text}");
    }
}

#[test]
fn run_that_waits_for_the_interval_shows_the_time_left() {
    let shell = Shell::open("--min-interval 24h");
    run(DAILY_OPTIONS, &shell.path, "true").finish().assert_success();
    shell.enter("$RUN true");
    shell.screen.wait_for_text("less than 1day ago, and the next may start in 23h 5");
    shell.press("\x03");
    shell.wait_for_prompt(130);
}

#[test]
fn stored_value_is_shown_with_its_size_and_age_until_it_is_deleted() {
    let parent = unique_path("value");
    let path = format!("{parent}/name");
    let client = support::builder(Server::shared().hosts()).connect().unwrap();
    let mutex = StoredMutex::<String>::new(&client, &path).unwrap();
    let mut guard = mutex.lock().unwrap();
    guard.store("secret".to_owned()).unwrap();
    let value = &read_status_json(&[&parent])[0]["value"];
    assert!(value["size"] == 8 && value["modified_at"].is_string(), "{value}");

    drop(guard);
    let text = read_status(&[&parent]);
    assert!(text.contains(&format!("{path}: free\n  stored value: 8 bytes, written ")), "{text}");
    assert!(!text.contains("secret"), "{text}");
    assert_eq!(read_status_json(&["--all", &parent])[1]["value"], *value);

    mutex.delete().unwrap();
    assert_eq!(read_status(&[&parent]), format!("no lock is held at or below {parent}\n"));
}

#[test]
fn missing_path_differs_from_a_free_lock() {
    let path = unique_path("missing");
    assert!(read_status(&[&path]).ends_with(": the path does not exist\n"));
    assert_eq!(read_status_json(&["--all", &path])[0]["exists"], false);
    run(&[], &path, "true").finish().assert_success();
    assert_eq!(read_status(&[&path]), format!("no lock is held at or below {path}\n"));
    assert_eq!(read_status_json(&["--all", &path])[0]["exists"], true);
}
