//! Formats a status for programs.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use zk_mutex::{Contender, Deadlock};

use super::report::Report;
use crate::describe::describe_mode;

pub fn convert_report(report: &Report) -> Value {
    let locks = report.locks.iter().map(|lock| {
        let value = lock.records.value.map(
            |value| json!({ "size": value.size, "modified_at": format_time(value.modified_at) }),
        );
        let last_start = lock.records.last_start.map(|start| {
            let next_at = start.min_interval.and_then(|time| start.started_at.checked_add(time));
            json!({
                "started_at": format_time(start.started_at),
                "next_at": next_at.and_then(format_time),
            })
        });
        let mut entry = json!({
            "path": lock.name.path,
            "key": lock.name.key,
            "contenders": lock.contenders.iter().map(convert_contender).collect::<Value>(),
            "value": value,
            "last_start": last_start,
            "deadlocks": lock.deadlocks.iter().map(convert_deadlock).collect::<Value>(),
        });
        if lock.name == report.root {
            entry["exists"] = report.root_exists.into();
        }
        entry
    });
    locks.collect()
}

fn convert_deadlock(deadlock: &Deadlock) -> Value {
    let convert_edge = |path: &str, contender: &Contender| json!({ "path": path, "key": contender.key, "contender": convert_contender(contender) });
    let calls = deadlock.calls.iter().map(|call| {
        let holds = call.held.iter().map(|(path, holder)| convert_edge(path, holder));
        json!({
            "holds": holds.collect::<Value>(),
            "waits_for": convert_edge(&call.path, &call.waiter),
        })
    });
    json!({ "calls": calls.collect::<Value>() })
}

fn convert_contender(contender: &Contender) -> Value {
    let (mode, permits) = describe_mode(contender);
    let owner = contender.owner.as_ref().map(|owner| {
        json!({
            "host": owner.host,
            "pid": owner.pid,
            "thread": owner.thread,
            "caller": owner.caller,
            "label": owner.label,
            "program": owner.program,
        })
    });
    json!({
        "name": contender.name,
        "sequence": contender.sequence,
        "holds": contender.holds,
        "mode": mode,
        "permits": permits,
        // A hexadecimal string, as in ZooKeeper's logs. Many JSON parsers would round a number.
        "session": contender.session.map(|session| format!("{session:#x}")),
        "queued_at": contender.queued_at.and_then(format_time),
        "owner": owner,
        "data": contender.data,
    })
}

/// Returns `None` for a time that is out of the formatter's range.
fn format_time(time: SystemTime) -> Option<String> {
    if time < UNIX_EPOCH {
        return None;
    }
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_millis(time)).ok().map(|()| text)
}
