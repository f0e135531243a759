//! `zk-mutex status --watch`: prints the status whenever it changes.
//!
//! The command polls, because watches on a whole tree and on every waiter would cost the servers
//! more.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use zk_mutex::Error;

use super::report::Report;
use super::{json, report_skipped, text};
use crate::args::{Connection, StatusArgs};
use crate::connect::Settings;
use crate::exit::{Exit, Failure};
use crate::output::{PrintOutcome, print_lines, print_message};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The poll interval is this multiple of the previous survey's duration, so a large tree is read
/// less often.
const POLL_INTERVAL_FACTOR: u32 = 4;
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);

/// Returns only on an error that a retry cannot fix, or when standard output is closed.
pub fn watch_status(connection: &Connection, args: &StatusArgs) -> Result<Exit, Failure> {
    let client = Settings::read(connection)?.connect()?;
    let mut printed_report = None;
    let mut last_skipped = Vec::new();
    let mut is_unreachable = false;
    loop {
        let start_time = Instant::now();
        let (report, skipped) = match Report::read(&client, args) {
            Ok(read) => read,
            Err(error @ Error::Unavailable(_)) => {
                if !is_unreachable {
                    print_message(&format!("still trying: {error}"));
                }
                // The printed status may be stale now, so the next one is printed even if it is
                // unchanged.
                (printed_report, is_unreachable) = (None, true);
                thread::sleep(MIN_POLL_INTERVAL);
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        is_unreachable = false;
        let interval = (start_time.elapsed() * POLL_INTERVAL_FACTOR)
            .clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        if skipped != last_skipped {
            skipped.iter().for_each(report_skipped);
            last_skipped = skipped;
        }
        if printed_report.as_ref() != Some(&report) {
            if print_lines(&format_update(&report, args))? == PrintOutcome::BrokenPipe {
                return Ok(Exit::Status(0));
            }
            printed_report = Some(report);
        }
        thread::sleep(interval);
    }
}

fn format_update(report: &Report, args: &StatusArgs) -> Vec<String> {
    if args.json {
        return vec![json::convert_report(report).to_string()];
    }
    let heading = format!("--- {}", humantime::format_rfc3339_seconds(SystemTime::now()));
    [vec![heading], text::format_report(report)].concat()
}
