//! `zk-mutex prune`: removing idle directories.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use zk_mutex::{PruneMode, PruneReport};

use crate::args::{Connection, PruneArgs};
use crate::connect::Settings;
use crate::exit::{Exit, Failure};
use crate::output::{print_lines, print_message};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// Moves the cursor to the start of its line, and erases the line.
const CLEAR_LINE: &str = "\r\x1b[K";

pub fn run_prune(connection: &Connection, args: &PruneArgs) -> Result<Exit, Failure> {
    let client = Settings::read(connection)?.connect()?;
    let mode = if args.dry_run { PruneMode::DryRun } else { PruneMode::Remove };
    let is_terminal = io::stderr().is_terminal();
    let mut next_update = Instant::now();
    let result = client.prune_with(&args.path, args.idle, mode, |report| {
        if is_terminal && Instant::now() >= next_update {
            next_update = Instant::now() + PROGRESS_INTERVAL;
            let removed_count = report.directory_count + report.value_count;
            let verb = if args.dry_run { "would remove" } else { "removed" };
            let progress = format!("scanned {}, {verb} {removed_count}", report.scanned_count);
            _ = io::stderr().write_all(format!("{CLEAR_LINE}{progress}").as_bytes());
        }
    });
    if is_terminal {
        _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
    }
    print_report(&result?, args)?;
    Ok(Exit::Status(0))
}

fn print_report(report: &PruneReport, args: &PruneArgs) -> Result<(), Failure> {
    let &PruneReport { scanned_count, directory_count, value_count, undated_count, .. } = report;
    let verb = if args.dry_run { "would remove" } else { "removed" };
    let mut lines = vec![format!(
        "{}: scanned {scanned_count} nodes, {verb} {directory_count} directories and \
         {value_count} deleted values",
        args.path
    )];
    if undated_count > 0 {
        let start = if args.dry_run { "the first prune without --dry-run" } else { "now" };
        lines.push(format!(
            "{undated_count} directories are undated: their idle time counts from {start}"
        ));
    }
    print_lines(&lines)?;
    if report.denied_count > 0 {
        print_message(&format!(
            "skipped {} nodes because of an ACL or a full quota",
            report.denied_count
        ));
    }
    Ok(())
}
