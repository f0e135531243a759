//! Three processes increment a `StoredMutex` counter to 3,000 times `ZK_MUTEX_SCALE`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{env, thread};

use zk_mutex::{Error, StoredMutex};

use crate::fixture::{DEFAULT_TIMEOUT, connect};
use crate::support::{Ensemble, Op, Relay, RelayAction, TEST_TIMEOUT, process, wait_until};

const PATH: &str = "/count";
const PROCESSES: u64 = 3;
const THREADS: u64 = 10;
const LEADER_KILLS: u64 = 3;
const CUT_INTERVAL: u64 = 20;

fn get_increments_per_thread() -> u64 {
    let scale = env::var("ZK_MUTEX_SCALE").map_or(Ok(1), |scale| scale.parse());
    100 * scale.expect("ZK_MUTEX_SCALE must be an integer")
}

fn create_counter(hosts: &str) -> StoredMutex<u64> {
    StoredMutex::new(&connect(hosts, DEFAULT_TIMEOUT), PATH).unwrap()
}

/// Runs in a child process, and performs the increments of `THREADS` threads.
fn run_increments(hosts: &str) {
    let counter = create_counter(hosts);
    let add_one = || match counter.update(|count| *count += 1) {
        Ok(()) => true,
        Err(Error::Lost) => false,
        Err(error) => panic!("an update failed: {error}"),
    };
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                for _ in 0..get_increments_per_thread() {
                    wait_until("an update is applied", TEST_TIMEOUT, add_one);
                }
            });
        }
    });
}

/// Counts the `stores`, and cuts the connection at each multiple of `interval`, alternately after and
/// before the request reaches the server.
pub fn cut_stores_periodically(relay: &Relay, stores: Arc<AtomicU64>, interval: u64) {
    relay.on_request(move |request| {
        if request.op != Op::SetData || !request.path.ends_with("%stored-value") {
            return RelayAction::Pass;
        }
        match (stores.fetch_add(1, SeqCst) + 1) % (2 * interval) {
            0 => RelayAction::CutBefore,
            index if index == interval => RelayAction::CutAfter,
            _ => RelayAction::Pass,
        }
    });
}

#[test]
fn three_processes_count_exactly_through_leader_kills_and_lost_replies() {
    if let Some(hosts) = process::rerun_task() {
        return run_increments(&hosts);
    }
    let test =
        "stored_counter::three_processes_count_exactly_through_leader_kills_and_lost_replies";
    let (ensemble, stores) = (Ensemble::start(), Arc::new(AtomicU64::new(0)));
    let relays: Vec<_> = ensemble.servers().iter().map(|server| Relay::to(server.addr())).collect();
    relays.iter().for_each(|relay| cut_stores_periodically(relay, stores.clone(), CUT_INTERVAL));
    let hosts = relays.iter().map(Relay::hosts).collect::<Vec<_>>().join(",");
    let mut children: Vec<_> =
        (0..PROCESSES).map(|_| process::rerun(test, &hosts).spawn().unwrap()).collect();

    let expected_count = PROCESSES * THREADS * get_increments_per_thread();
    // One store can carry an increment of each thread of its process.
    let min_store_count = expected_count / THREADS;
    let wait_for_stores = |count| {
        for step in (0..=count).step_by(10) {
            wait_until("the store count increases", TEST_TIMEOUT, || stores.load(SeqCst) >= step);
        }
    };
    for kill in 1..=LEADER_KILLS {
        wait_for_stores(min_store_count * kill / (LEADER_KILLS + 2));
        let leader = ensemble.leader();
        ensemble.kill(leader);
        ensemble.restart(leader);
    }
    wait_for_stores(min_store_count - 1);
    for child in &mut children {
        while child.try_wait().unwrap().is_none() {
            let store_count = stores.load(SeqCst);
            assert!(store_count < 2 * expected_count, "{store_count} stores were sent");
            wait_until("the child process stores or exits", TEST_TIMEOUT, || {
                stores.load(SeqCst) > store_count || child.try_wait().unwrap().is_some()
            });
        }
        assert!(child.wait().unwrap().success());
    }

    assert_eq!(create_counter(&ensemble.hosts()).load(), Ok(expected_count));
    let cuts: u64 = relays.iter().map(Relay::faults).sum();
    assert!(cuts >= min_store_count / CUT_INTERVAL - 1, "only {cuts} stores were cut");
}
