//! The phrases for contenders and times that several subcommands print.

use std::time::{Duration, SystemTime};

use zk_mutex::{Contender, Mode};

const MAX_FOREIGN_DATA_CHARS: usize = 200;

/// One indented line with all that is known of `contender`.
pub fn format_contender(contender: &Contender) -> String {
    let role = if contender.holds { "holds" } else { "waits" };
    let mode = match describe_mode(contender) {
        (_, Some(permits)) => format!("1 of {permits}"),
        (mode, None) => mode.to_owned(),
    };
    let age = contender.queued_at.map_or("?".to_owned(), format_age);
    format!("  {role}  {mode:9}  queued {age:>7} ago  {contender}")
}

/// Names the process of `contender` in a few words.
pub fn summarize_contender(contender: &Contender) -> String {
    match (&contender.owner, &contender.data) {
        (Some(owner), _) => {
            let name = owner.label.as_ref().or(owner.program.as_ref());
            let prefix = name.map_or_default(|name| format!("{name} on "));
            format!("{prefix}{} pid {}", owner.host, owner.pid)
        }
        (None, Some(data)) if !data.is_empty() => {
            data.chars().take(MAX_FOREIGN_DATA_CHARS).collect()
        }
        (None, _) => contender.name.clone(),
    }
}

/// The name of the mode, and the count of a semaphore.
pub fn describe_mode(contender: &Contender) -> (&'static str, Option<u32>) {
    match contender.mode {
        Mode::Exclusive => ("exclusive", None),
        Mode::Shared => ("shared", None),
        Mode::Permit(permits) => ("permit", Some(permits)),
        _ => ("other", None),
    }
}

pub fn format_age(time: SystemTime) -> String {
    // The other machine's clock may be ahead of the local clock.
    format_seconds(time.elapsed().unwrap_or_default().as_secs())
}

/// Rounds up, so that a wait that has not ended never shows as zero.
pub fn format_time_left(duration: Duration) -> String {
    format_seconds(duration.as_secs().saturating_add((duration.subsec_nanos() > 0).into()))
}

fn format_seconds(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
