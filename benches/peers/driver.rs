//! Starts and warms up servers and workers, and times rounds.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use zk_mutex::Backend;

use crate::common::child::Child;
use crate::counters::{Counters, REQUESTS, WATCH_EVENTS};
use crate::deployment::Deployment;
use crate::load::{Keys, Load};
use crate::plan::{Cell, Implementation, Lock, Topology, name};
use crate::report::Round;
use crate::support::{BACKEND_VARIABLE, java};
use crate::workers::{GREETING, PLAIN_GREETING};

/// A load that exercises both the contended and the uncontended code paths at a high rate.
const WARM_UP_LOAD: Load = Load::locks(4, 16, 16);
/// A load that exercises directory creation.
const NEW_KEYS_WARM_UP_LOAD: Load = Load::keys(4, 16, Keys::New);
/// The delay between the first grant of the last contender and the start of the timed window.
const SETTLE_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Worker {
    Rust,
    /// The same program, with its clients on the backend `zookeeper`.
    RustOnZookeeper,
    /// Another build of this program.
    Baseline,
    Java,
    Python,
}

impl Worker {
    fn of(implementation: Implementation) -> Self {
        use Implementation::*;
        match implementation {
            Ours | Background | BesideHeld | Request | Watch | Batched | OursTls
            | ZookeeperClient | Floor => Self::Rust,
            OursZookeeper => Self::RustOnZookeeper,
            Baseline => Self::Baseline,
            Curator | AtomicLong | SharedValue | DistributedQueue => Self::Java,
            Kazoo => Self::Python,
        }
    }

    fn start(self, baseline: Option<&Path>) -> Process {
        let (mut command, arguments) = match self {
            Self::Rust | Self::RustOnZookeeper => {
                (Command::new(env::current_exe().expect("this program")), "--worker")
            }
            Self::Baseline => (Command::new(baseline.expect("--baseline")), "--worker"),
            Self::Java => {
                let source = "benches/peers/workers/CuratorWorker.java";
                (java::program_with(&[], source, &java::curator_class_path()), "")
            }
            Self::Python => (Command::new(java::PYTHON), "benches/peers/workers/kazoo_worker.py"),
        };
        if self == Self::RustOnZookeeper {
            command.env(BACKEND_VARIABLE, Backend::Zookeeper.to_string());
        }
        command.args(arguments.split_whitespace()).current_dir(env!("CARGO_MANIFEST_DIR"));
        let mut child = Child::spawn(&format!("the {self:?} worker"), &mut command);
        let is_plain = match child.receive_line().as_str() {
            GREETING => false,
            PLAIN_GREETING => true,
            other => panic!("the {self:?} worker began with {other:?}"),
        };
        Process { child, is_plain }
    }
}

struct Process {
    child: Child,
    /// Whether the worker supports only fixed locks, and no pause.
    is_plain: bool,
}

/// An implementation, a lock type, and whether the keys are new.
type WarmUpKey = (Implementation, Lock, bool);

pub struct Driver {
    workers: HashMap<Worker, Process>,
    /// The running deployments, by their topology without a relay.
    deployments: HashMap<Topology, Deployment>,
    warmed_up: HashSet<(WarmUpKey, Topology)>,
    warm_up: Duration,
}

impl Driver {
    pub fn start(
        implementations: impl Iterator<Item = Implementation>,
        baseline: Option<&Path>,
        warm_up: Duration,
    ) -> Self {
        let mut workers = HashMap::new();
        for worker in implementations.map(Worker::of).chain([Worker::Rust]) {
            workers.entry(worker).or_insert_with(|| worker.start(baseline));
        }
        Self { workers, deployments: HashMap::new(), warmed_up: HashSet::new(), warm_up }
    }

    pub fn supports_cell(&self, implementation: Implementation, cell: Cell) -> bool {
        let is_plain = cell.load.keys == Keys::Fixed && cell.pause.is_zero();
        is_plain || !self.workers[&Worker::of(implementation)].is_plain
    }

    /// Starts the servers of `cell` if necessary, and warms up the JIT compilers of servers and
    /// workers on code paths that have not run yet.
    pub fn warm_up(&mut self, implementation: Implementation, cell: Cell) {
        let (lock, topology) = (cell.lock, remove_relay(cell.topology));
        let default_cell = Cell {
            lock,
            topology,
            load: WARM_UP_LOAD,
            hold: Duration::ZERO,
            pause: Duration::ZERO,
        };
        if !self.deployments.contains_key(&topology) {
            let deployment =
                self.deployments.entry(topology).or_insert(Deployment::start(topology));
            let time = self.warm_up.mul_f64(deployment.servers().len() as f64);
            let mutex = Cell { lock: Lock::Mutex, ..default_cell };
            let new_keys = Cell { load: NEW_KEYS_WARM_UP_LOAD, ..mutex };
            // Each new request type makes the server recompile code, so all types run early.
            for duration in [time / 20, time / 5] {
                for implementation in [Implementation::Ours, Implementation::ZookeeperClient] {
                    self.round(implementation, mutex, duration);
                    self.round(implementation, new_keys, duration);
                }
            }
        }
        self.warm_up_worker(implementation, default_cell, self.warm_up);
        if cell.load.has_new_keys() {
            let new_keys = Cell { load: NEW_KEYS_WARM_UP_LOAD, ..default_cell };
            self.warm_up_worker(implementation, new_keys, self.warm_up / 2);
        }
    }

    fn warm_up_worker(
        &mut self,
        implementation: Implementation,
        cell: Cell,
        cold_jvm_time: Duration,
    ) {
        let key = (implementation, cell.lock, cell.load.has_new_keys());
        let is_new = !self.warmed_up.iter().any(|&(done, _)| done == key);
        if self.warmed_up.insert((key, cell.topology)) {
            let is_cold_jvm = is_new && Worker::of(implementation) == Worker::Java;
            let time = if is_cold_jvm { cold_jvm_time } else { self.warm_up / 10 };
            self.round(implementation, cell, time);
        }
    }

    pub fn round(&mut self, implementation: Implementation, cell: Cell, window: Duration) -> Round {
        let deployment = &self.deployments[&remove_relay(cell.topology)];
        let worker =
            &mut self.workers.get_mut(&Worker::of(implementation)).expect("a started worker").child;
        let directory = get_lock_directory(implementation, cell);
        deployment.prepare(&directory, cell.load.known_keys());
        worker.send_line(&format_job(deployment, implementation, cell, &directory));
        worker.expect_line("steady");
        thread::sleep(SETTLE_TIME);
        worker.send_line("open");
        let before = Counters::read(deployment.servers());
        thread::sleep(window);
        worker.send_line("shut");
        let after = Counters::read(deployment.servers());
        worker.send_line("stop");

        let response = worker.receive_line();
        if cell.load.has_new_keys() {
            // Remaining directories would enlarge the snapshots and load the server's container
            // cleanup during the rounds of other implementations.
            deployment.remove(&directory);
        }
        let values: Vec<f64> = response.split(' ').map_while(|word| word.parse().ok()).collect();
        let [grants, seconds, p50, p99] = values[..] else {
            panic!("{} answered {response:?}", name(implementation));
        };
        let per_grant = |keys| (after.sum(keys) - before.sum(keys)) as f64 / grants;
        Round {
            rate: grants / seconds,
            p50,
            p99,
            requests: per_grant(REQUESTS),
            events: per_grant(WATCH_EVENTS),
        }
    }
}

/// Returns the topology that reaches the same servers as `topology` without a relay.
fn remove_relay(topology: Topology) -> Topology {
    if topology == Topology::Relay { Topology::Loopback } else { topology }
}

/// Returns the parent path of a round's locks.
fn get_lock_directory(implementation: Implementation, cell: Cell) -> String {
    match cell.load.keys {
        Keys::Fixed => format!("/peers/{}-{}", implementation as u8, cell.lock as u8),
        // Not shared: kazoo fails if a delayed removal of another client's directory deletes its
        // own.
        Keys::New | Keys::Mixed => format!("/peers/new-{}", implementation as u8),
        // Shared by the implementations, to keep the servers' snapshots small.
        Keys::Zipf => format!("/peers/zipf-{}", cell.lock as u8),
    }
}

/// Formats the line that starts a round.
fn format_job(
    deployment: &Deployment,
    implementation: Implementation,
    cell: Cell,
    directory: &str,
) -> String {
    let recipe = match implementation {
        Implementation::Background
        | Implementation::BesideHeld
        | Implementation::Request
        | Implementation::Watch
        | Implementation::AtomicLong
        | Implementation::SharedValue
        | Implementation::DistributedQueue
        | Implementation::Batched
        | Implementation::ZookeeperClient
        | Implementation::Floor => name(implementation),
        _ => name(cell.lock),
    };
    let (clients, threads) = (cell.load.shape.clients, cell.load.shape.threads);
    let keys = cell.load.keys_word();
    let (hosts, ca) = deployment.get_endpoints(cell.topology, implementation);
    let ca = ca.map_or_default(|file| format!(" {file}"));
    let mut times = cell.hold.as_micros().to_string();
    if !cell.pause.is_zero() {
        times += &format!("/{}", cell.pause.as_micros());
    }
    format!("{recipe} {hosts} {directory} {clients} {threads} {keys} {times}{ca}")
}
