//! `zk-mutex status`: the holders, waiters and deadlocks at a path and below it.

mod json;
mod report;
mod text;
mod watch;

use zk_mutex::Error;

use self::report::Report;
pub use self::watch::watch_status;
use crate::args::{Connection, StatusArgs};
use crate::connect::Settings;
use crate::exit::{Exit, Failure};
use crate::output::{print_lines, print_message};

pub fn show_status(connection: &Connection, args: &StatusArgs) -> Result<Exit, Failure> {
    let client = Settings::read(connection)?.connect()?;
    let (report, skipped) = Report::read(&client, args)?;
    skipped.iter().for_each(report_skipped);
    let lines = if args.json {
        format!("{:#}", json::convert_report(&report)).lines().map(str::to_owned).collect()
    } else {
        text::format_report(&report)
    };
    print_lines(&lines)?;
    Ok(Exit::Status(0))
}

fn report_skipped((path, error): &(String, Error)) {
    print_message(&format!("skipped {path}: {error}"));
}
