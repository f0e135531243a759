//! The faults that must cost no holder its lock and no waiter its queue position.

use std::time::Duration;

use super::fault_kind::FaultKind;
use super::scenario::{NO_LIMIT, Scenario};

/// How many round trips of the promised outage each reconnect may take.
const ROUND_TRIPS_PER_RECONNECT: u32 = 10;

/// Whether clients must tolerate `faults`. `timeout` is the shortest session timeout granted.
pub fn must_endure(
    faults: &[(FaultKind, Duration)],
    timeout: Duration,
    scenario: &Scenario,
) -> bool {
    let has_no_connection_limit = scenario.connection_limit == NO_LIMIT;
    let max_outage = get_max_outage(faults.len(), timeout, scenario);
    scenario.has_low_latency()
        && match *faults {
            [(FaultKind::UnresponsiveConnection | FaultKind::LostReplies, _)]
                if has_no_connection_limit =>
            {
                true
            }
            [(FaultKind::FullQuotaAndReset, _)] => scenario.always_resumes(),
            [(FaultKind::Refusals | FaultKind::FullQuota, _)] => true,
            [(FaultKind::UnresponsiveAndRefusals, duration)] => duration <= max_outage,
            _ => sum_outages(faults).is_some_and(|total| total <= max_outage),
        }
}

/// The longest outage that clients must tolerate after `faults`.
pub fn get_remaining_outage(faults: &[(FaultKind, Duration)], scenario: &Scenario) -> Duration {
    let timeout = scenario.timeout / if scenario.has_uneven_timeouts { 2 } else { 1 };
    let max_outage = get_max_outage(faults.len() + 1, timeout, scenario);
    max_outage.saturating_sub(sum_outages(faults).unwrap_or_default())
}

/// The figure in `docs/promises.md`, for the total of `fault_count` outages.
fn get_max_outage(fault_count: usize, timeout: Duration, scenario: &Scenario) -> Duration {
    // A second outage can begin while a resume has shortened the lease.
    let outage = if fault_count > 1 && scenario.may_resume_first() {
        Duration::from_secs(4).clamp(timeout / 4, timeout / 2) * 7 / 8
    } else {
        timeout / 2
    };
    let round_trip_count = ROUND_TRIPS_PER_RECONNECT * fault_count as u32;
    outage.saturating_sub(scenario.get_max_round_trip() * round_trip_count)
}

fn sum_outages(faults: &[(FaultKind, Duration)]) -> Option<Duration> {
    faults.iter().map(|&fault| get_outage_duration(fault)).sum()
}

/// Returns how long a fault can disconnect a client from the quorum, or `None` if it has other
/// effects too.
fn get_outage_duration((fault_kind, duration): (FaultKind, Duration)) -> Option<Duration> {
    match fault_kind {
        FaultKind::Reset | FaultKind::LateRequests | FaultKind::Overflow | FaultKind::Shutdown => {
            Some(Duration::ZERO)
        }
        FaultKind::LostReplies
        | FaultKind::UnresponsiveConnection
        | FaultKind::Partition
        | FaultKind::Election
        | FaultKind::Stall
        | FaultKind::Refusals
        | FaultKind::OtherEnsemble
        | FaultKind::Throttling
        | FaultKind::Pause
        | FaultKind::FollowerLosesQuorum => Some(duration),
        FaultKind::FullQuota
        | FaultKind::FullQuotaAndReset
        | FaultKind::UnresponsiveAndRefusals
        | FaultKind::PauseThenOutage
        | FaultKind::Close
        | FaultKind::NodeDeleted
        | FaultKind::DirectoryDeleted => None,
    }
}
