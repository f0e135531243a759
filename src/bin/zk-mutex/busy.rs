//! Says why a run found its lock busy.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use zk_mutex::Client;

use crate::args::RunArgs;
use crate::describe::{format_age, format_time_left, summarize_contender};
use crate::exit::{Exit, Failure};
use crate::lock_name::LockName;

/// The timeout for reading the holder's name, after a run has found its lock busy.
const READ_TIMEOUT: Duration = Duration::from_secs(3);

/// Ends a run whose lock is busy. `find_cause` is called only if a message is printed.
pub fn report_busy(
    args: &RunArgs,
    name: &LockName,
    find_cause: impl FnOnce() -> Option<String>,
) -> Result<Exit, Failure> {
    if args.is_quiet_if_busy() {
        return Ok(Exit::Status(0));
    }
    let cause = find_cause().map_or_default(|cause| format!(": {cause}"));
    Err(Failure::new(args.busy_status, format!("{name} is busy{cause}")))
}

/// Returns `None` if the lock is free by now, or if its queue cannot be read in time.
pub fn describe_holders(client: &Client, name: &LockName) -> Option<String> {
    let (sender, receiver) = mpsc::channel();
    let (client, name) = (client.clone(), name.clone());
    // The thread is never joined, so that an outage cannot delay the exit for the connect timeout.
    let read_queue = move || {
        let queue = name.read_queue(&client);
        // The caller's handle must be the last, so that the session is closed before the exit.
        drop(client);
        _ = sender.send(queue);
    };
    thread::Builder::new().spawn(read_queue).ok()?;
    let queue = receiver.recv_timeout(READ_TIMEOUT).ok()?.ok()?;

    let first = queue.first()?;
    let age = first.queued_at.map_or_default(|time| format!(", queued {} ago", format_age(time)));
    let others = match queue.iter().filter(|contender| contender.holds).count() {
        ..=1 => String::new(),
        holder_count => format!(", and by {} more", holder_count - 1),
    };
    Some(format!("held by {}{age}{others}", summarize_contender(first)))
}

pub fn describe_interval(interval: Duration, time_left: Duration) -> String {
    let interval = humantime::format_duration(interval);
    let time_left = format_time_left(time_left);
    format!("a run started less than {interval} ago, and the next may start in {time_left}")
}
