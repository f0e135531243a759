//! Formats a status for people.

use zk_mutex::{Contender, Deadlock, StartRecord};

use super::report::{LockStatus, Report};
use crate::describe::{format_age, format_contender, format_time_left};
use crate::lock_name::LockName;

pub fn format_report(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    if report.locks.iter().all(|lock| lock.contenders.is_empty()) {
        let root = &report.root;
        let scope = if root.key.is_some() { "at" } else { "at or below" };
        let remark = if report.root_exists { "" } else { ": the path does not exist" };
        lines.push(format!("no lock is held {scope} {root}{remark}"));
    }
    lines.extend(report.locks.iter().flat_map(format_lock));
    lines.extend(report.locks.iter().flat_map(|lock| &lock.deadlocks).flat_map(format_deadlock));
    lines
}

fn format_lock(lock: &LockStatus) -> Vec<String> {
    let LockStatus { name, contenders, records, .. } = lock;
    let holder_count = contenders.iter().filter(|contender| contender.holds).count();
    let mut lines = vec![match contenders.len() {
        0 => format!("{name}: free"),
        count => format!("{name}: {holder_count} holding, {} waiting", count - holder_count),
    }];
    lines.extend(contenders.iter().map(format_contender));
    lines.extend(records.value.map(|value| {
        let age = format_age(value.modified_at);
        format!("  stored value: {} bytes, written {age} ago", value.size)
    }));
    lines.extend(records.last_start.map(format_last_start));
    lines
}

fn format_last_start(start: StartRecord) -> String {
    let age = start.started_at.elapsed().unwrap_or_default();
    let remark = match start.min_interval.map(|interval| interval.checked_sub(age)) {
        Some(Some(time_left)) => {
            format!(", and the next may start in {}", format_time_left(time_left))
        }
        Some(None) => ", and the next may start now".to_owned(),
        None => String::new(),
    };
    format!("  last start: {} ago{remark}", format_age(start.started_at))
}

fn format_deadlock(deadlock: &Deadlock) -> Vec<String> {
    let format_edge = |verb: &str, path: &str, contender: &Contender| {
        format!("{verb} {}: {contender}", LockName::new(path, contender.key.as_deref()))
    };
    let mut lines = vec!["deadlock:".to_owned()];
    for (number, call) in (1..).zip(&deadlock.calls) {
        let holds = call.held.iter().map(|(path, holder)| format_edge("holds", path, holder));
        let edges = holds.chain([format_edge("waits for", &call.path, &call.waiter)]);
        lines.extend(edges.map(|edge| format!("  {number}. {edge}")));
    }
    lines
}
