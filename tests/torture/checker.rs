//! Finds violations of the library's guarantees in a history.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::history::{
    Close, Counter, FaultFreePeriod, History, Hold, HolderObservation, Kind, LOCKS, Lock, Outcome,
    PERMITS, Pause, Reading, Store, Thread, ValueObservation,
};

#[derive(Debug, PartialEq)]
pub enum Violation {
    /// Two holds that exclude each other were valid at once.
    Overlap(Hold, Hold),
    /// This hold began while all permits were taken.
    TooManyPermits(Hold),
    /// The second hold followed the first and conflicts with it, but its token is not larger.
    NonIncreasingToken(Hold, Hold),
    Orphan(String),
    /// This thread acquired no lock in a fault-free period.
    StuckThread(Thread),
    /// This lock had no exclusive holder in a fault-free period, as happens behind an orphan node.
    StuckLock(Lock),
    /// This worker's watcher reported no current holder in a fault-free period.
    StuckWatcher(u32),
    /// The second hold began before the `on_lost` of the first, whose process was running.
    LateNotification(Hold, Hold),
    /// Two stores took effect on top of the same count, so one increment was lost.
    Overwritten(Counter, Counter),
    /// The reading lacks a store that had returned before the read was requested.
    StaleReading(Store, Reading),
    /// A store that returned `Lost` was read.
    LostStoreApplied(Store),
    /// A worker's watcher reported the second value after the first, which is newer.
    WatcherWentBack(ValueObservation, ValueObservation),
    /// This worker's watcher of the counter reported no value in a fault-free period.
    StuckValueWatcher(u32),
    /// The balances had this sum, so a transfer was applied in part.
    UnbalancedAccounts(i64),
}

pub fn check(history: &History) -> Vec<Violation> {
    let mut holds: Vec<_> =
        history.holds.iter().map(|&hold| truncate_at_close(hold, &history.closes)).collect();
    holds.sort_by_key(|hold| hold.from);
    let mut violations = Vec::new();
    for lock in LOCKS {
        let on_lock = || holds.iter().filter(|hold| hold.lock == lock);
        violations.extend(find_overlaps(on_lock()));
        violations.extend(find_non_increasing_tokens(on_lock()));
        violations.extend(find_late_notifications(on_lock(), &history.pauses));
    }
    for period in &history.fault_free_periods {
        let [start, end] =
            [period.from, period.until].map(|t| holds.partition_point(|h| h.from < t));
        violations.extend(find_stuck(period, &holds[start..end], &history.observations));
        violations.extend(find_stuck_value_watchers(period, &history.value_observations));
    }
    violations.extend(find_overwritten_values(history));
    violations.extend(find_stale_readings(history));
    violations.extend(find_applied_lost_stores(history));
    violations.extend(find_watchers_going_back(history));
    let unbalanced = history.account_sums.iter().copied().filter(|&sum| sum != 0);
    violations.extend(unbalanced.map(Violation::UnbalancedAccounts));
    violations.extend(history.orphan_nodes.iter().cloned().map(Violation::Orphan));
    violations
}

/// Truncates `hold` at the `close` of its client, or at its last passed check if that is later.
fn truncate_at_close(hold: Hold, closes: &[Close]) -> Hold {
    let is_same_client =
        |close: &&Close| (close.worker, close.client) == (hold.thread.worker, hold.client);
    let Some(close) = closes.iter().find(is_same_client) else { return hold };
    Hold { until: hold.until.min(close.at.max(hold.checked)), ..hold }
}

fn find_overlaps<'a>(sorted_holds: impl Iterator<Item = &'a Hold>) -> Vec<Violation> {
    let (mut violations, mut valid) = (Vec::new(), Vec::<Hold>::new());
    for &hold in sorted_holds {
        valid.retain(|earlier| earlier.until > hold.from);
        if let Some(&conflicting) = valid.iter().find(|other| !other.kind.may_share_with(hold.kind))
        {
            violations.push(Violation::Overlap(conflicting, hold));
        } else if hold.kind == Kind::Permit && valid.len() >= PERMITS as usize {
            violations.push(Violation::TooManyPermits(hold));
        }
        valid.push(hold);
    }
    violations
}

fn find_non_increasing_tokens<'a>(sorted_holds: impl Iterator<Item = &'a Hold>) -> Vec<Violation> {
    let (mut violations, mut highest) = (Vec::new(), HashMap::<Kind, Hold>::new());
    for &hold in sorted_holds.filter(|hold| hold.token.is_some()) {
        let conflicting =
            highest.values().filter(|earlier| !earlier.kind.may_share_with(hold.kind));
        let violated = conflicting
            .filter(|earlier| earlier.token >= hold.token && !is_same_acquisition(earlier, &hold))
            .max_by_key(|earlier| earlier.token);
        violations.extend(violated.map(|&earlier| Violation::NonIncreasingToken(earlier, hold)));
        if highest.get(&hold.kind).is_none_or(|earlier| earlier.token < hold.token) {
            highest.insert(hold.kind, hold);
        }
    }
    violations
}

/// Whether both holds share one acquisition, and so one token, as in a batch or a downgrade.
fn is_same_acquisition(earlier: &Hold, later: &Hold) -> bool {
    earlier.token == later.token
        && match (earlier.kind, later.kind) {
            (Kind::Batched, Kind::Batched) => earlier.thread.worker == later.thread.worker,
            (Kind::Write, Kind::Downgraded) => earlier.thread == later.thread,
            _ => false,
        }
}

fn find_late_notifications<'a>(
    sorted_holds: impl Iterator<Item = &'a Hold>,
    pauses: &[Pause],
) -> Vec<Violation> {
    let (mut violations, mut unnotified) = (Vec::new(), Vec::<Hold>::new());
    for &hold in sorted_holds {
        unnotified.retain(|earlier| earlier.notified_at > Some(hold.from));
        let excluded = unnotified.extract_if(.., |earlier| !earlier.kind.may_share_with(hold.kind));
        violations.extend(excluded.map(|earlier| Violation::LateNotification(earlier, hold)));
        if hold.notified_at.is_some() && !was_paused_before_notification(&hold, pauses) {
            unnotified.push(hold);
        }
    }
    violations
}

fn was_paused_before_notification(hold: &Hold, pauses: &[Pause]) -> bool {
    let mut pauses = pauses.iter().filter(|pause| pause.worker == hold.thread.worker);
    pauses.any(|pause| pause.until > hold.checked && Some(pause.from) < hold.notified_at)
}

fn filter_stores(history: &History, outcome: Outcome) -> impl Iterator<Item = Store> {
    history.stores.iter().copied().filter(move |store| store.outcome == outcome)
}

fn list_read_values(history: &History) -> impl Iterator<Item = Counter> {
    let watched = history.value_observations.iter().map(|observation| observation.value);
    history.readings.iter().map(|reading| reading.value).chain(watched)
}

/// Finds counts that two stores wrote. A store took effect if it returned `Ok` or its value was
/// read, which covers stores that never returned.
fn find_overwritten_values(history: &History) -> Vec<Violation> {
    let stored = filter_stores(history, Outcome::Applied).map(|store| store.value);
    let (mut violations, mut by_count) = (Vec::new(), HashMap::new());
    for value in stored.chain(list_read_values(history)) {
        let first = *by_count.entry(value.count).or_insert(value);
        if first != value {
            violations.push(Violation::Overwritten(first, value));
        }
    }
    violations
}

fn find_stale_readings(history: &History) -> Vec<Violation> {
    let mut stores: Vec<_> = filter_stores(history, Outcome::Applied).collect();
    stores.sort_by_key(|store| store.returned);
    let mut readings = history.readings.clone();
    readings.sort_by_key(|reading| reading.requested_at);
    let mut stores = stores.into_iter().peekable();
    let (mut violations, mut highest) = (Vec::new(), None);
    for reading in readings {
        while let Some(store) = stores.next_if(|store| store.returned < reading.requested_at) {
            highest = highest.into_iter().chain([store]).max_by_key(|store| store.value.count);
        }
        let missed = highest.filter(|store| store.value.count > reading.value.count);
        violations.extend(missed.map(|store| Violation::StaleReading(store, reading)));
    }
    violations
}

fn find_applied_lost_stores(history: &History) -> Vec<Violation> {
    let read: HashSet<_> = list_read_values(history).map(|value| value.id).collect();
    let applied =
        filter_stores(history, Outcome::Lost).filter(|lost| read.contains(&lost.value.id));
    applied.map(Violation::LostStoreApplied).collect()
}

fn find_watchers_going_back(history: &History) -> Vec<Violation> {
    let (mut violations, mut latest) = (Vec::new(), HashMap::new());
    for &observation in &history.value_observations {
        let previous = latest.insert(observation.worker, observation);
        let newer = previous.filter(|previous| previous.value.count > observation.value.count);
        violations.extend(newer.map(|newer| Violation::WatcherWentBack(newer, observation)));
    }
    violations
}

pub fn find_stuck_value_watchers(
    period: &FaultFreePeriod,
    observations: &[ValueObservation],
) -> Vec<Violation> {
    let mut workers: BTreeSet<_> = period.threads.iter().map(|thread| thread.worker).collect();
    for observation in observations {
        if (period.from..=period.until).contains(&observation.at) {
            workers.remove(&observation.worker);
        }
    }
    workers.into_iter().map(Violation::StuckValueWatcher).collect()
}

/// Finds the threads, locks and watchers without progress in `period`, considering only the `holds`
/// that began after its start.
pub fn find_stuck(
    period: &FaultFreePeriod,
    holds: &[Hold],
    observations: &[HolderObservation],
) -> Vec<Violation> {
    let during = || holds.iter().filter(|hold| hold.from >= period.from);
    let threads: HashSet<_> = during().map(|hold| hold.thread).collect();
    let exclusive = during().filter(|hold| !hold.kind.may_share_with(hold.kind));
    let locks: HashSet<_> = exclusive.map(|hold| hold.lock).collect();
    let threads = period.threads.iter().copied().filter(|thread| !threads.contains(thread));
    let locks = LOCKS.into_iter().filter(|lock| !locks.contains(lock));

    let holders: HashSet<_> = during().map(|hold| (hold.lock, hold.thread)).collect();
    let mut watchers: BTreeSet<_> = period.threads.iter().map(|thread| thread.worker).collect();
    for observation in observations
        .iter()
        .filter(|observation| (period.from..=period.until).contains(&observation.at))
    {
        if holders.contains(&(observation.lock, observation.holder)) {
            watchers.remove(&observation.worker);
        }
    }
    threads
        .map(Violation::StuckThread)
        .chain(locks.map(Violation::StuckLock))
        .chain(watchers.into_iter().map(Violation::StuckWatcher))
        .collect()
}

mod tests {
    use std::ops::Range;

    use super::Violation::*;
    use super::*;
    use crate::history::Kind::*;
    use crate::history::{Report, Time};

    fn create_hold(worker: u32, kind: Kind, seconds: Range<u64>, token: i64) -> Hold {
        let (from, until) = (Time::from_secs(seconds.start), Time::from_secs(seconds.end));
        let thread = Thread { worker, index: 0 };
        Hold { token: Some(token), until, ..Hold::new(thread, 0, Lock::Left, kind, from) }
    }

    fn create_history(holds: &[Hold]) -> History {
        let mut history = History::default();
        holds.iter().for_each(|&hold| history.record(Report::Hold(hold)));
        history
    }

    #[test]
    fn valid_history_has_no_violations() {
        let holds = [
            create_hold(0, Mutex, 0..2, 1),
            Hold { lock: Lock::Right, ..create_hold(1, Mutex, 0..9, 1) },
            create_hold(1, Write, 2..3, 2),
            create_hold(1, Downgraded, 3..6, 2),
            create_hold(2, Read, 4..6, 4),
            create_hold(3, Read, 5..6, 3),
            create_hold(0, Batched, 6..7, 5),
            create_hold(0, Batched, 7..8, 5),
            create_hold(0, Permit, 8..11, 7),
            create_hold(1, Permit, 9..12, 6),
            create_hold(2, Permit, 9..12, 8),
            create_hold(3, Permit, 11..12, 9),
            Hold { token: None, ..create_hold(0, Mutex, 12..13, 0) },
        ];
        assert_eq!(check(&create_history(&holds)), []);
    }

    #[test]
    fn overlap_of_conflicting_holds_is_reported() {
        for (one, other) in [(Mutex, Batched), (Write, Read), (Downgraded, Write), (Read, Permit)] {
            let (first, second) = (create_hold(0, one, 0..5, 1), create_hold(1, other, 4..6, 2));
            assert_eq!(check(&create_history(&[second, first])), [Overlap(first, second)]);
        }
    }

    #[test]
    fn overlap_with_long_reader_is_reported_after_short_reader_ends() {
        let holds = [
            create_hold(0, Read, 0..9, 1),
            create_hold(1, Read, 1..2, 2),
            create_hold(2, Write, 3..4, 3),
        ];
        assert_eq!(check(&create_history(&holds)), [Overlap(holds[0], holds[2])]);
    }

    #[test]
    fn excess_permit_is_reported() {
        let holds = [0, 1, 2, 3].map(|n| create_hold(n, Permit, n.into()..9, n.into()));
        assert_eq!(check(&create_history(&holds)), [TooManyPermits(holds[3])]);
    }

    #[test]
    fn token_must_increase_between_acquisitions() {
        for (first, second) in [
            (create_hold(0, Mutex, 0..1, 5), create_hold(1, Mutex, 1..2, 4)),
            (create_hold(0, Mutex, 0..1, 5), create_hold(0, Mutex, 1..2, 5)),
            (create_hold(0, Read, 0..1, 5), create_hold(1, Write, 1..2, 4)),
            (create_hold(0, Write, 0..1, 5), create_hold(1, Downgraded, 1..2, 5)),
            (create_hold(0, Batched, 0..1, 5), create_hold(1, Batched, 1..2, 5)),
            (create_hold(0, Batched, 0..1, 5), create_hold(0, Batched, 1..2, 4)),
        ] {
            assert_eq!(
                check(&create_history(&[first, second])),
                [NonIncreasingToken(first, second)]
            );
        }
    }

    #[test]
    fn hold_lasts_until_lease_expiry_or_release() {
        let (leased, next) = (create_hold(0, Mutex, 0..9, 1), create_hold(1, Mutex, 5..6, 2));
        assert_eq!(check(&create_history(&[leased, next])), [Overlap(leased, next)]);
        assert_eq!(check(&create_history(&[leased, next, create_hold(0, Mutex, 0..4, 1)])), []);
    }

    #[test]
    fn remaining_node_is_reported_as_orphan() {
        let mut history = create_history(&[]);
        history.orphan_nodes.push("node".to_owned());
        assert_eq!(check(&history), [Orphan("node".to_owned())]);
    }

    #[test]
    fn threads_locks_and_watchers_must_progress_in_fault_free_period() {
        let early = Hold { lock: Lock::Pool, ..create_hold(1, Mutex, 0..1, 1) };
        let late = Hold { lock: Lock::Pool, ..create_hold(1, Mutex, 20..21, 3) };
        let mut during = LOCKS.map(|lock| Hold { lock, ..create_hold(0, Mutex, 5..6, 2) });
        during[3].kind = Permit;
        let mut history = create_history(&[&[early, late], &during[..]].concat());
        let threads = vec![during[0].thread, early.thread];
        history.fault_free_periods.push(FaultFreePeriod {
            from: Time::from_secs(2),
            until: Time::from_secs(9),
            threads,
        });
        // Worker 1 observes one holder that has no hold in the period, and one before the period.
        for (worker, holder, at) in [(0, during[0], 6), (1, early, 6), (1, during[0], 1)] {
            let (holder, at) = (holder.thread, Time::from_secs(at));
            history.observations.push(HolderObservation { worker, lock: Lock::Left, holder, at });
        }
        for (worker, at) in [(0, Time::from_secs(1)), (1, Time::from_secs(6))] {
            let value = Counter::default();
            history.value_observations.push(ValueObservation { worker, value, at });
        }
        let stuck = [
            StuckThread(early.thread),
            StuckLock(Lock::Pool),
            StuckWatcher(1),
            StuckValueWatcher(0),
        ];
        assert_eq!(check(&history), stuck);
    }

    #[test]
    fn close_ends_lease_unless_guard_is_still_valid() {
        let check_closed = |holds: &[Hold]| {
            let mut history = create_history(holds);
            history.closes.push(Close { worker: 0, client: 0, at: Time::from_secs(2) });
            check(&history).len()
        };
        let (closed, next) = (create_hold(0, Mutex, 0..9, 1), create_hold(1, Mutex, 3..4, 2));
        assert_eq!(check_closed(&[closed, next]), 0);
        assert_eq!(check_closed(&[Hold { checked: Time::from_secs(5), ..closed }, next]), 1);
        assert_eq!(check_closed(&[Hold { client: 1, ..closed }, next]), 1);
    }

    #[test]
    fn running_holder_must_be_notified_before_conflicting_grant() {
        let create_notified_hold =
            |at| Hold { notified_at: Some(Time::from_secs(at)), ..create_hold(0, Mutex, 0..2, 1) };
        let conflicting = create_hold(1, Mutex, 4..5, 2);
        assert_eq!(check(&create_history(&[create_notified_hold(3), conflicting])), []);

        let mut history = create_history(&[create_notified_hold(6), conflicting]);
        let pause = Pause { worker: 1, from: Time::from_secs(1), until: Time::from_secs(6) };
        history.pauses.push(pause);
        assert_eq!(check(&history), [LateNotification(create_notified_hold(6), conflicting)]);
        history.pauses.push(Pause { worker: 0, ..pause });
        assert_eq!(check(&history), []);
    }

    fn create_store(count: u64, id: u64, outcome: Outcome, returned: u64) -> Store {
        Store { value: Counter { count, id }, outcome, returned: Time::from_secs(returned) }
    }

    fn create_reading(store: Store, requested_at: u64) -> Reading {
        Reading { requested_at: Time::from_secs(requested_at), value: store.value }
    }

    fn check_values(stores: &[Store], readings: &[Reading]) -> Vec<Violation> {
        let mut history = create_history(&[]);
        history.stores.extend(stores);
        history.readings.extend(readings);
        check(&history)
    }

    #[test]
    fn unknown_store_may_be_applied_but_lost_store_may_not() {
        let first = create_store(1, 1, Outcome::Applied, 1);
        let (unknown, lost) =
            (create_store(2, 2, Outcome::Unknown, 2), create_store(2, 3, Outcome::Lost, 2));
        let stores = [first, unknown, lost];
        assert_eq!(check_values(&stores, &[create_reading(first, 3)]), []);
        assert_eq!(check_values(&stores, &[create_reading(unknown, 3)]), []);
        assert_eq!(check_values(&stores, &[create_reading(lost, 3)]), [LostStoreApplied(lost)]);
    }

    #[test]
    fn watcher_must_not_go_back_and_accounts_must_balance() {
        let observations = [(0, 2), (1, 1), (0, 3), (0, 1)].map(|(worker, count)| {
            ValueObservation { worker, value: Counter { count, id: count }, at: Time::ZERO }
        });
        let mut history = create_history(&[]);
        history.value_observations.extend(observations);
        history.account_sums.extend([0, 7]);
        let expected = [WatcherWentBack(observations[2], observations[3]), UnbalancedAccounts(7)];
        assert_eq!(check(&history), expected);
    }

    #[test]
    fn unconditional_late_store_is_reported() {
        // A former holder's write is applied after two writes of its successor.
        let late = create_store(1, 1, Outcome::Unknown, 3);
        let later =
            [create_store(1, 2, Outcome::Applied, 1), create_store(2, 3, Outcome::Applied, 2)];
        let observation = create_reading(late, 4);
        assert_eq!(
            check_values(&[later[0], later[1], late], &[observation]),
            [Overwritten(later[0].value, late.value), StaleReading(later[1], observation)]
        );
    }
}
