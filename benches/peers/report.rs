//! Formats rounds as the rows of a table.

use std::time::Duration;

use crate::common::table;
use crate::plan::{Cell, Implementation, name};

pub const HEADER: &[&str] = &[
    "Shape",
    "Hold",
    "Pause",
    "Implementation",
    "Locks/s",
    "Range",
    "p50 wait",
    "p99 wait",
    "Requests",
    "Events",
    "Of floor",
    "Of lock()",
    "To baseline",
    "To best peer",
    "Target",
];

/// One timed window. Waits are in seconds; requests and watch events are per acquisition.
pub struct Round {
    pub rate: f64,
    pub p50: f64,
    pub p99: f64,
    pub requests: f64,
    pub events: f64,
}

/// The rounds of one implementation in one cell.
pub struct Entry {
    pub implementation: Implementation,
    pub rounds: Vec<Round>,
}

impl Entry {
    fn sorted(&self, metric: fn(&Round) -> f64) -> Vec<f64> {
        let mut values: Vec<f64> = self.rounds.iter().map(metric).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    fn median(&self, metric: fn(&Round) -> f64) -> f64 {
        let values = self.sorted(metric);
        values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
    }

    fn rate(&self) -> f64 {
        self.median(|round| round.rate)
    }

    /// The value that ratios compare. With a pause it is the inverse of the median wait, since the
    /// pause dominates the rate.
    fn speed(&self, cell: Cell) -> f64 {
        let wait = self.median(|round| round.p50);
        if cell.pause.is_zero() || wait == 0.0 { self.rate() } else { wait.recip() }
    }
}

pub fn rows(cell: Cell, entries: &[Entry]) -> Vec<Vec<String>> {
    let best = |predicate: fn(Implementation) -> bool| {
        let entries = entries.iter().filter(|entry| predicate(entry.implementation));
        // A window without a grant has no speed to compare.
        entries.map(|entry| entry.speed(cell)).filter(|&speed| speed > 0.0).reduce(f64::max)
    };
    let best_peer = best(Implementation::is_peer);
    let floor = best(|implementation| implementation == Implementation::Floor);
    let plain_lock = best(|implementation| implementation == Implementation::Ours);
    let baseline = best(|implementation| implementation == Implementation::Baseline);

    let row = |entry: &Entry| {
        let implementation = entry.implementation;
        let is_ours = !implementation.is_peer() && implementation != Implementation::Floor;
        let ratio_to =
            |other: Option<f64>| other.filter(|_| is_ours).map(|s| entry.speed(cell) / s);
        let (to_peer, to_floor) = (ratio_to(best_peer), ratio_to(floor));
        let to_baseline = ratio_to(baseline).filter(|_| implementation != Implementation::Baseline);
        let to_lock = ratio_to(plain_lock).filter(|_| cell.lock_target(implementation).is_some());
        let target_results = [
            check_target(to_lock, cell.lock_target(implementation), format_percent),
            check_target(to_peer, cell.target(implementation), |target| target.to_string()),
            check_target(to_floor, cell.floor_target(implementation), format_percent),
        ];
        let rates = entry.sorted(|round| round.rate);
        vec![
            cell.load.to_string(),
            format_duration(cell.hold),
            format_duration(cell.pause),
            name(implementation),
            format!("{:.0}", entry.rate()),
            format!("{:.0}–{:.0}", rates[0], rates[rates.len() - 1]),
            table::time(entry.median(|round| round.p50)),
            table::time(entry.median(|round| round.p99)),
            format!("{:.2}", entry.median(|round| round.requests)),
            format!("{:.2}", entry.median(|round| round.events)),
            to_floor.map_or_default(format_percent),
            to_lock.map_or_default(format_percent),
            to_baseline.map_or_default(format_ratio),
            to_peer.map_or_default(format_ratio),
            target_results.into_iter().flatten().collect::<Vec<_>>().join("; "),
        ]
    };
    entries.iter().map(row).collect()
}

fn check_target(
    ratio: Option<f64>,
    target: Option<f64>,
    format_target: fn(f64) -> String,
) -> Option<String> {
    let outcome = if ratio? >= target? { "met" } else { "short" };
    Some(format!("{} {outcome}", format_target(target?)))
}

fn format_duration(time: Duration) -> String {
    if time.is_zero() { "0".into() } else { format!("{time:?}") }
}

fn format_ratio(ratio: f64) -> String {
    format!("{ratio:.2}")
}

fn format_percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
