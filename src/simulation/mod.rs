//! A deterministic simulation that searches seeds for violated invariants.
//!
//! Several real [`Engine`](crate::engine::Engine)s run against the in-memory ensemble, on one
//! thread and a simulated clock. The seed determines a scenario and every delay and fault in it, so
//! a run repeats exactly. A run has a fault injection period and then a fault-free period. `oracle`
//! checks safety after each step, and `progress` checks liveness in the fault-free period.
//!
//! | Module | State that it owns |
//! |---|---|
//! | `context` | the `event_queue` with the clock, the random generator, and the counters |
//! | `callers`, `groups`, `updaters`, `watchers`, `value_watchers` | the state of each calling thread |
//! | `hosts`, `foreign_clients` | our clients' engines, and the clients of other libraries |
//! | `network` | the connections, and the packets in flight |
//! | `bandwidth` | until when each direction of a slow connection is busy |
//! | `servers` | each connection's session, and its follower's view of the tree |
//! | `quorum` | the committed tree, and the acquisition that each lock node belongs to |
//! | `faults` | the injected faults, and when they end |
//! | `values` | the applied and the refused stores |
//! | `simulator` | none: it routes messages between the others |
//!
//! | Variable | Effect |
//! |---|---|
//! | `ZK_SIM_SEED=7` | runs that seed alone, and prints its steps |
//! | `ZK_SIM_SEEDS=5000..900000` | runs those seeds instead of the default range |
//! | `ZK_SIM_FILTER='has_updates: true'` | runs only the seeds whose printed scenario has that text |
//! | `ZK_SIM_MUTATION=PrefetchIsStale` | searches for that mutation alone |

mod acquisition;
mod bandwidth;
mod callers;
mod context;
mod directories;
mod endurance;
mod event_queue;
mod fault_kind;
mod faults;
mod foreign_clients;
mod groups;
mod hosts;
mod ids;
mod invariant;
mod multi;
mod mutation;
mod network;
mod oracle;
mod progress;
mod quorum;
mod scenario;
mod servers;
mod simulator;
mod updaters;
mod value_watchers;
mod values;
mod watchers;

use std::env;
use std::ops::Range;
use std::panic::catch_unwind;

use fastrand::Rng;

use self::context::{Context, Counters};
use self::invariant::{Invariant, Violation};
use self::mutation::Mutation;
use self::scenario::Scenario;
use self::simulator::Simulator;

const DEFAULT_SEEDS: Range<u64> = 0..2000;
const MAX_REPORTED_FAILURES: usize = 20;

fn run_seed(seed: u64, mutation: Option<Mutation>, trace: bool) -> Result<Counters, Violation> {
    let mut rng = Rng::with_seed(seed);
    let scenario = Scenario::new(&mut rng);
    catch_unwind(|| Simulator::new(Context::new(&scenario, rng, trace), mutation).run())
        .unwrap_or_else(|_| Err(Invariant::Progress.create_violation("the run panicked")))
}

fn read_seeds_from_environment() -> Option<Range<u64>> {
    let parse_seed =
        |text: &str| text.trim().parse::<u64>().expect("a seed must be an unsigned integer");
    if let Ok(seed) = env::var("ZK_SIM_SEED") {
        return Some(parse_seed(&seed)..parse_seed(&seed) + 1);
    }
    let range = env::var("ZK_SIM_SEEDS").ok()?;
    let (first, end) = range.split_once("..").unwrap_or(("0", &range));
    Some(parse_seed(first)..parse_seed(end))
}

#[test]
fn no_schedule_violates_an_invariant() {
    let seeds = read_seeds_from_environment().unwrap_or(DEFAULT_SEEDS);
    assert!(!seeds.is_empty(), "the seed range {seeds:?} is empty");
    let trace = seeds.end - seeds.start == 1;
    let mut total = Counters::new();
    let filter = env::var("ZK_SIM_FILTER").ok();
    let is_selected = |&seed: &u64| {
        let describe_scenario = || format!("{:?}", Scenario::new(&mut Rng::with_seed(seed)));
        filter.as_ref().is_none_or(|text| describe_scenario().contains(text))
    };
    let outcomes =
        seeds.clone().filter(is_selected).filter_map(|seed| match run_seed(seed, None, trace) {
            Ok(counters) => {
                counters
                    .into_iter()
                    .for_each(|(name, count)| *total.entry(name).or_default() += count);
                None
            }
            Err(Violation { invariant, detail }) => {
                Some(format!("ZK_SIM_SEED={seed} {invariant:?}: {detail}"))
            }
        });
    let failures = outcomes.take(MAX_REPORTED_FAILURES).collect::<Vec<_>>().join("\n");
    assert!(failures.is_empty(), "to replay one, set its seed and run this test:\n{failures}");
    println!("seeds {seeds:?}: {total:#?}");
    if seeds == DEFAULT_SEEDS && filter.is_none() {
        // A search that no longer covers these events would pass vacuously.
        for name in [
            "grants",
            "replacement nodes",
            "losses",
            "downgrades",
            "tokens",
            "negative sequence numbers",
            "resumes",
            "late resumes",
            "late creates",
            "throttled",
            "runs with tolerated faults",
            "multis",
            "multi-reads",
            "failed multis",
            "removed directories",
            "groups",
            "later locks released",
            "lock_all restarts",
            "later requests granted",
            "later requests requeued",
            "cancels",
            "closes",
            "watcher updates",
            "stores",
            "stores that release",
            "lost stores",
            "foreign sessions",
            "large transfers",
            "calls failed by a transfer",
            "updates",
            "conditional updates",
            "lost updates",
            "cancelled updates",
            "rejected values",
            "turns on a pending value",
            "watched values",
            "transactions",
            "keyed acquisitions",
        ] {
            assert!(
                total.get(name).is_some_and(|&count| count > 0),
                "the counter {name:?} is zero"
            );
        }
    }
}

/// Two listings that stall connections in turn, and a fence that overtakes the renewal of its lease.
#[test]
fn rare_slow_link_schedules_violate_no_invariant() {
    for seed in [73_899, 142_855] {
        assert_eq!(run_seed(seed, None, false).err(), None, "seed {seed}");
    }
}

#[test]
fn same_seed_gives_same_run() {
    for seed in 0..20 {
        assert_eq!(run_seed(seed, None, false), run_seed(seed, None, false), "seed {seed}");
    }
}

#[test]
fn each_mutation_is_detected() {
    // Each search starts at a seed that detected the mutation before. A stale seed only costs time.
    for (mutation, invariant, first_seed) in [
        (Mutation::DeletionIgnoresVersion, Invariant::Order, 1090),
        (Mutation::MigrationSkipsVerification, Invariant::Order, 1242),
        (Mutation::ForeignWriterIsTrusted, Invariant::Order, 1729),
        (Mutation::LeaseOutlastsSession, Invariant::EarlyWarning, 119),
        (Mutation::LeaseIsRenewedByReads, Invariant::EarlyWarning, 896),
        (Mutation::MigrationChangesToken, Invariant::Fencing, 103),
        (Mutation::PermitIsNotMarked, Invariant::Progress, 5269),
        (Mutation::MigrationKeepsOldNode, Invariant::NoOrphans, 10),
        (Mutation::ResumeReadsAtOnce, Invariant::Endurance, 965),
        (Mutation::ResumeKeepsFullLease, Invariant::EarlyWarning, 21196),
        (Mutation::ResumeKeepsFormerTimeout, Invariant::EarlyWarning, 11536),
        (Mutation::LostCreateIsIgnored, Invariant::NoOrphans, 922),
        (Mutation::LateCreateIsIgnored, Invariant::NoOrphans, 2558),
        (Mutation::SiblingsShareAMulti, Invariant::Fencing, 53),
        (Mutation::SecondNodeCountsAsFirst, Invariant::Order, 94),
        (Mutation::DirectoryOwnerIsIgnored, Invariant::Directories, 255),
        (Mutation::LockAllKeepsLaterLocks, Invariant::Progress, 16),
        (Mutation::HolderIsNotWatched, Invariant::Watching, 3),
        (Mutation::StoreHasNoCondition, Invariant::StoredValue, 1222),
        (Mutation::ZxidIsNotChecked, Invariant::EarlyWarning, 43),
        (Mutation::TransferIsAlwaysRestarted, Invariant::Progress, 144),
        (Mutation::RequestOrderIsIgnored, Invariant::RequestOrder, 14),
        (Mutation::PrefetchIsStale, Invariant::StoredValue, 4),
        (Mutation::TurnIgnoresEarlierTurns, Invariant::StoredValue, 17),
        (Mutation::UnchangedTurnReturnsAtOnce, Invariant::StoredValue, 20),
        (Mutation::ValueIsNotWatched, Invariant::Watching, 4),
        (Mutation::MissingValueIsNotWatched, Invariant::Watching, 4),
        (Mutation::ValueWatchReadsAtOnce, Invariant::Watching, 1711),
        (Mutation::TransactionIsPartial, Invariant::StoredValue, 4),
    ] {
        if env::var("ZK_SIM_MUTATION").is_ok_and(|name| name != format!("{mutation:?}")) {
            continue;
        }
        let is_candidate =
            |&seed: &u64| mutation.is_detectable_in(&Scenario::new(&mut Rng::with_seed(seed)));
        let is_detected = |&seed: &u64| {
            run_seed(seed, Some(mutation), false).is_err_and(|v| v.invariant == invariant)
        };
        let seed = (first_seed..500_000).filter(is_candidate).find(is_detected);
        let seed =
            seed.unwrap_or_else(|| panic!("no seed shows that {mutation:?} breaks {invariant:?}"));
        assert_eq!(
            run_seed(seed, None, false).err(),
            None,
            "seed {seed} fails without {mutation:?}"
        );
        println!("{mutation:?} breaks {invariant:?} at seed {seed}");
    }
}
