//! `zk-mutex run --min-interval`.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use nix::sys::signal::Signal;
use zk_mutex::StoredMutex;

use crate::harness::{HOLD, Launch, admin, run, zk_mutex};
use crate::support::{self, Op, Relay, RelayAction, Server, TEST_TIMEOUT, unique_path, wait_until};

const HOURLY_OPTIONS: &[&str] = &["-w", "1m", "--min-interval", "1h"];
const HOUR: Duration = Duration::from_secs(3600);

fn last_start_path(path: &str) -> String {
    format!("{path}%last-start")
}

fn set_last_start(path: &str, at: SystemTime) {
    let millis = at.duration_since(UNIX_EPOCH).unwrap().as_millis();
    admin()
        .set_data(&last_start_path(path), format!("{millis} 67e55044-10b1-426f-9247-bb680e5fe0c8"));
}

#[test]
fn run_is_busy_until_the_interval_has_passed_even_after_directory_deletion() {
    let path = unique_path("interval") + "/job";
    run(HOURLY_OPTIONS, &path, "exit 3").finish().assert_exit_code(3, "");
    admin().delete_all(&path);
    run(HOURLY_OPTIONS, &path, "true").finish().assert_exit_code(75, "less than 1h ago");
    let quiet = ["-n", "-E", "0", "--min-interval", "1h"];
    assert_eq!(run(&quiet, &path, "echo ran").finish().assert_success(), "");
    assert_eq!(run(&["-n"], &path, "echo ran").finish().assert_success(), "ran\n");

    set_last_start(&path, SystemTime::now() - HOUR);
    assert_eq!(run(HOURLY_OPTIONS, &path, "echo ran").finish().assert_success(), "ran\n");
    run(HOURLY_OPTIONS, &path, "true").finish().assert_exit_code(75, "busy");
}

#[test]
fn refused_run_does_not_update_the_last_start() {
    let path = unique_path("refused");
    run(HOURLY_OPTIONS, &path, "true").finish().assert_success();
    let record = admin().data(&last_start_path(&path));
    run(HOURLY_OPTIONS, &path, "true").finish().assert_exit_code(75, "busy");
    assert_eq!(admin().data(&last_start_path(&path)), record);
}

#[test]
fn only_one_of_several_queued_runs_starts() {
    let path = unique_path("together");
    let holder = run(&[], &path, HOLD).start_holder();
    let runs = [(); 3].map(|()| run(&["-w", "5m", "--min-interval", "1h"], &path, "true").start());
    admin().wait_for_children(&path, 4);
    holder.finish().assert_success();
    let mut statuses = runs.map(|run| run.finish().status.code().unwrap());
    statuses.sort();
    assert_eq!(statuses, [0, 75, 75]);
}

#[test]
fn waiting_run_starts_once_the_interval_has_passed() {
    let (path, started) = (unique_path("wait"), Instant::now());
    for _ in 0..2 {
        run(&["--min-interval", "2s"], &path, "true").finish().assert_success();
    }
    assert!(started.elapsed() >= Duration::from_millis(1990));
}

#[test]
fn waiting_run_releases_the_lock_and_exits_on_a_signal() {
    let path = unique_path("free");
    run(HOURLY_OPTIONS, &path, "true").finish().assert_success();
    let version = || admin().stat(&last_start_path(&path)).unwrap().version;
    let (before, waiter) = (version(), run(&["--min-interval", "1h"], &path, "echo ran").start());
    wait_until("the waiter has checked the last start", TEST_TIMEOUT, || version() > before);
    run(&["-w", "30s"], &path, "true").finish().assert_success();
    waiter.signal(Signal::SIGTERM);
    let outcome = waiter.wait();
    assert_eq!((outcome.status.code(), outcome.stdout.as_str()), (None, ""));
}

#[test]
fn unexecutable_program_records_no_start() {
    let path = unique_path("missing");
    for (program, status) in [("no-such-program", 127), ("/etc/passwd", 126), ("/etc", 126)] {
        let args = ["run", "--min-interval", "1h", "-n", &path, program];
        zk_mutex(&args).finish().assert_exit_code(status, "cannot run");
    }
    run(HOURLY_OPTIONS, &path, "true").finish().assert_success();
}

#[test]
fn lost_request_or_reply_neither_skips_the_run_nor_its_record() {
    for action in [RelayAction::CutBefore, RelayAction::CutAfter] {
        for nth in 1..=3 {
            let (path, relay) = (unique_path("cut"), Relay::to(Server::shared().addr()));
            relay.on_nth(nth, action, |request| {
                request.op != Op::GetData && request.path.ends_with("%last-start")
            });
            let mut first = run(HOURLY_OPTIONS, &path, "echo ran");
            assert_eq!(first.env("ZK_HOSTS", relay.hosts()).finish().assert_success(), "ran\n");
            assert_eq!(relay.faults(), 1);
            run(HOURLY_OPTIONS, &path, "true").finish().assert_exit_code(75, "ago");
        }
    }
}

#[test]
fn start_in_the_future_delays_by_one_interval_at_most() {
    let path = unique_path("future");
    run(HOURLY_OPTIONS, &path, "true").finish().assert_success();
    set_last_start(&path, SystemTime::now() + 1000 * HOUR);
    run(HOURLY_OPTIONS, &path, "true").finish().assert_exit_code(75, "busy");
    run(&["-w", "1m", "--min-interval", "1s"], &path, "true").finish().assert_success();
}

#[test]
fn record_is_not_a_lock_and_does_not_modify_a_stored_value() {
    let parent = unique_path("record");
    let path = format!("{parent}/job");
    let client = support::builder(Server::shared().hosts()).connect().unwrap();
    let value = StoredMutex::<u64>::new(&client, &path).unwrap();
    value.update(|n| *n = 7).unwrap();
    run(&["--min-interval", "1h"], &path, "true").finish().assert_success();
    assert_eq!(value.update(|n| *n), Ok(7));
    run(&["-w", "1m", "--min-interval", "1h"], &path, "true").finish().assert_exit_code(75, "ago");
    assert_eq!(zk_mutex(&["status", "--json", &parent]).finish().assert_success().trim(), "[]");
    run(&[], &last_start_path(&path), "true").finish().assert_exit_code(64, "percent-encode");
}

#[test]
fn shared_locks_and_a_malformed_record_are_refused() {
    let path = unique_path("bad");
    run(&["--min-interval", "1h", "-s"], &path, "true").finish().assert_exit_code(64, "--shared");
    run(&["--min-interval", "1h", "--permits", "2"], &path, "true")
        .finish()
        .assert_exit_code(64, "--permits");
    admin().create(&last_start_path(&path), "yesterday");
    run(HOURLY_OPTIONS, &path, "true").finish().assert_exit_code(70, "%last-start");
    assert_eq!(admin().data(&last_start_path(&path)), b"yesterday");
}
