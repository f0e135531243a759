//! The syntax of the duration options.

use crate::harness::{Launch, run};
use crate::support::unique_path;

const DURATION_OPTIONS: [&str; 4] =
    ["--timeout", "--min-interval", "--session-timeout", "--connect-timeout"];

#[test]
fn ambiguous_duration_is_refused_with_the_cause() {
    let path = unique_path("ambiguous");
    for option in DURATION_OPTIONS {
        for (duration, cause) in [
            ("4M", "m for minutes"),
            ("4 M", "m for minutes"),
            ("1h30M", "m for minutes"),
            ("1 30m", "1 has no unit"),
            ("1. 5h", "1. has no unit"),
            ("1h30", "unit needed"),
            ("4H", "unknown time unit"),
        ] {
            let outcome =
                run(&[option, duration], &path, "true").finish().assert_exit_code(64, cause);
            assert!(outcome.stderr.contains(option), "{outcome:?}");
        }
    }
}

#[test]
fn connection_timeout_that_could_be_milliseconds_is_refused() {
    let path = unique_path("milliseconds");
    for option in ["--session-timeout", "--connect-timeout"] {
        run(&[option, "30000"], &path, "true").finish().assert_exit_code(64, "30000ms or 30000s");
        run(&[option, "30000ms"], &path, "true").finish().assert_success();
        run(&[option, "30"], &path, "true").finish().assert_success();
    }
}

#[test]
fn unambiguous_duration_has_its_usual_value() {
    let path = unique_path("units");
    run(&["--min-interval", "1h"], &path, "true").finish().assert_success();
    for (duration, expected) in [
        ("4m", "4m"),
        ("4 min", "4m"),
        (" 3600\r", "1h"),
        ("1.5h", "1h 30m"),
        ("1h 30m", "1h 30m"),
        ("7d", "7days"),
        ("1month", "1month"),
    ] {
        let outcome = run(&["-n", "--min-interval", duration], &path, "true").finish();
        outcome.assert_exit_code(75, &format!("less than {expected} ago"));
    }
}
