//! Several processes of many threads take locks on a three-node ensemble under random faults, and
//! a checker reads the history.
//!
//! ```sh
//! TORTURE_LENGTH=15min TORTURE_SEED=7 cargo test --test torture -- --nocapture
//! ```
//!
//! The seed fixes the faults and each thread's choices, though not how they interleave. With an odd
//! seed the workers authenticate with `digest_auth`.

#[path = "../support/mod.rs"]
mod support;
#[path = "../../benches/common/tree.rs"]
#[expect(dead_code, reason = "only the benchmarks remove a tree")]
mod tree;

mod banking;
mod checker;
mod history;
mod holding;
mod locks;
mod operations;
mod requests;
mod run;
mod snapshots;
mod storing;
mod worker;
mod workload;

use std::collections::BTreeMap;
use std::time::Instant;
use std::{env, mem};

use history::History;
use run::{Run, WORKER_COUNT};
use snapshots::{BACKGROUND_NODE_COUNT, SnapshotSummary};

#[test]
fn promises_hold_under_random_faults() {
    if let Ok(config) = env::var(worker::CONFIG_VARIABLE) {
        return workload::run_worker(&serde_json::from_str(&config).unwrap());
    }
    let duration = env::var("TORTURE_LENGTH").unwrap_or_else(|_| "15s".to_owned());
    let duration =
        humantime::parse_duration(&duration).expect("TORTURE_LENGTH is like 90s or 15min");
    let seed = env::var("TORTURE_SEED").map_or_else(|_| Ok(fastrand::u64(..)), |s| s.parse());
    let seed = seed.expect("TORTURE_SEED is a whole number");
    let has_credentials = seed % 2 == 1;
    println!(
        "TORTURE_SEED={seed}: {WORKER_COUNT} processes of {} threads, {} credentials",
        workload::THREAD_COUNT,
        if has_credentials { "with" } else { "without" },
    );

    let mut run = Run::start(seed, has_credentials);
    let start = Instant::now();
    run.run_rounds(duration);
    let total: u32 = run.faults.values().sum();
    println!("{total} faults in {:.0?}: {:?}", start.elapsed(), run.faults);
    let snapshot_summary = mem::take(&mut run.snapshot_faults.summary);
    print_snapshot_summary(&snapshot_summary);
    let history = run.finish();
    print_statistics(&history);

    let violations = checker::check(&history);
    println!("{} violations", violations.len());
    violations.iter().take(20).for_each(|violation| println!("{violation:?}"));
    assert!(violations.is_empty(), "promises were broken with TORTURE_SEED={seed}");
    let double_grants = snapshot_summary.double_grants;
    assert!(double_grants.is_empty(), "two holders of {double_grants:?} with TORTURE_SEED={seed}");
    assert_eq!(history.idle_workers, WORKER_COUNT, "a thread hung with TORTURE_SEED={seed}");
}

fn print_snapshot_summary(summary: &SnapshotSummary) {
    println!(
        "{} restarts from a snapshot and {} SNAP syncs over {BACKGROUND_NODE_COUNT} nodes, \
         {} of them with credentials: {} locks had two holders",
        summary.restart_count,
        summary.snap_sync_count,
        summary.credentials_count,
        summary.double_grants.len(),
    );
}

fn print_statistics(history: &History) {
    let mut by_kind = BTreeMap::<_, u64>::new();
    history.holds.iter().for_each(|hold| *by_kind.entry(hold.kind).or_default() += 1);
    println!("{} holds: {by_kind:?}", history.holds.len());
    let lost = history.holds.iter().filter(|hold| hold.lost).count();
    println!(
        "{lost} holds were lost, and {} attempts timed out or were cancelled",
        history.abandoned_count
    );
    let notified_count = history.holds.iter().filter(|hold| hold.notified_at.is_some()).count();
    println!(
        "{notified_count} losses were notified, and watchers reported {} holders",
        history.observations.len()
    );
    let mut by_outcome = BTreeMap::<_, u64>::new();
    history.stores.iter().for_each(|store| *by_outcome.entry(store.outcome).or_default() += 1);
    println!("{} stores: {by_outcome:?}", history.stores.len());
    println!(
        "watchers reported {} values, and {} transfers read the accounts",
        history.value_observations.len(),
        history.account_sums.len()
    );
    let slowest = history.fault_free_periods.iter().map(|period| period.until - period.from).max();
    println!("after faults, all work resumed within {:.1?}", slowest.unwrap_or_default());
}
