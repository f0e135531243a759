//! Rounds of overlapping faults, each followed by a fault-free period in which all work must
//! progress.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{mem, thread};

use fastrand::Rng;
use parking_lot::Mutex;
use zk_mutex::StoredMutex;

use crate::checker;
use crate::history::{
    FaultFreePeriod, History, LOCK_DIRECTORY, LOCKS, Lock, PaddedCounter, Reading,
    list_account_paths, now,
};
use crate::snapshots::{self, SnapshotFaults};
use crate::support::{Admin, Ensemble, Op, Options, Relay, RelayAction, Server, TEST_TIMEOUT};
use crate::worker::Worker;
use crate::workload::{self, Command, SESSION_TIMEOUT};

pub const WORKER_COUNT: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    KillLeader,
    KillFollower,
    StallLeader,
    StallFollower,
    FillServers,
    DropConnections,
    BlockOneServer,
    BlockAllServers,
    StopWorker,
    KillWorker,
    CloseClient,
    StallStore,
    LimitBandwidth,
    RestartFromSnapshot,
    SnapSyncFollower,
}

impl FaultKind {
    /// Whether the fault needs all servers to be serving, and returns when they serve again.
    fn needs_all_servers(self) -> bool {
        matches!(self, Self::RestartFromSnapshot | Self::SnapSyncFollower)
    }
}

const FAULT_KINDS: [FaultKind; 15] = [
    FaultKind::KillLeader,
    FaultKind::KillFollower,
    FaultKind::StallLeader,
    FaultKind::StallFollower,
    FaultKind::FillServers,
    FaultKind::DropConnections,
    FaultKind::BlockOneServer,
    FaultKind::BlockAllServers,
    FaultKind::StopWorker,
    FaultKind::KillWorker,
    FaultKind::CloseClient,
    FaultKind::StallStore,
    FaultKind::LimitBandwidth,
    FaultKind::RestartFromSnapshot,
    FaultKind::SnapSyncFollower,
];

/// The `maxClientCnxns` of each server, which all workers share.
const CONNECTION_LIMIT: usize = 4 * WORKER_COUNT;

pub struct Run {
    pub faults: BTreeMap<FaultKind, u32>,
    pub snapshot_faults: SnapshotFaults,
    /// Whether the workers authenticate.
    has_credentials: bool,
    rng: Rng,
    /// The remainder of a shuffled list of all fault kinds, so that a short run injects every kind.
    pending_faults: Vec<FaultKind>,
    history: Arc<Mutex<History>>,
    workers: Vec<Worker>,
    workers_started: u32,
    /// Idle connections that keep the servers at their limit.
    idle_connections: Vec<TcpStream>,
    ensemble: Ensemble,
}

impl Run {
    pub fn start(seed: u64, has_credentials: bool) -> Self {
        let options = Options::default().config(format!("maxClientCnxns={CONNECTION_LIMIT}"));
        let snapshot_faults = SnapshotFaults::new();
        let ensemble =
            Ensemble::with_each(|index| snapshot_faults.configure_server(index, options.clone()));
        let operator = Admin::connect(ensemble.hosts());
        operator.create(LOCK_DIRECTORY, "");
        snapshots::populate_tree(&operator);
        let mut run = Self {
            faults: BTreeMap::new(),
            snapshot_faults,
            has_credentials,
            rng: Rng::with_seed(seed),
            pending_faults: Vec::new(),
            history: Arc::default(),
            workers: Vec::new(),
            workers_started: 0,
            idle_connections: Vec::new(),
            ensemble,
        };
        run.workers = (0..WORKER_COUNT).map(|_| run.start_worker()).collect();
        run
    }

    /// Runs for at least `duration` and until every fault kind was injected, or until work is
    /// stuck.
    pub fn run_rounds(&mut self, duration: Duration) {
        let start = Instant::now();
        while self.wait_for_progress() {
            if start.elapsed() >= duration && self.faults.len() == FAULT_KINDS.len() {
                return;
            }
            self.run_round();
        }
    }

    /// Stops the threads, and lists the remaining nodes while the workers' sessions are still open.
    pub fn finish(mut self) -> History {
        self.workers.iter().for_each(|worker| worker.send_command(Command::StopThreads));
        let operator = Admin::connect_as(self.ensemble.hosts(), workload::USER, workload::PASSWORD);
        let paths: Vec<_> =
            LOCKS.iter().map(|lock| lock.directory()).chain(list_account_paths()).collect();
        let nodes = || paths.iter().flat_map(|path| operator.children(path)).collect();
        let idle = self.poll_until(|history| history.idle_workers == WORKER_COUNT);
        let mut orphan_nodes = Vec::new();
        self.poll_until(|_| {
            orphan_nodes = nodes();
            orphan_nodes.is_empty() || !idle
        });
        self.workers.clear();
        let mut history = mem::take(&mut *self.history.lock());
        history.orphan_nodes = orphan_nodes;
        history.readings.push(self.read_counter());
        history
    }

    fn read_counter(&self) -> Reading {
        let client =
            workload::configure_client(&self.ensemble.hosts(), self.has_credentials).connect();
        let counter = StoredMutex::<PaddedCounter>::new(&client.unwrap(), Lock::Counter.path());
        Reading { requested_at: now(), value: counter.unwrap().load().unwrap().counter }
    }

    fn start_worker(&mut self) -> Worker {
        self.workers_started += 1;
        let (id, seed) = (self.workers_started, self.rng.u64(..));
        Worker::start(id, seed, self.has_credentials, &self.ensemble, self.history.clone())
    }

    fn run_round(&mut self) {
        // The first rounds have three faults each, so that a short run injects every kind.
        let min_fault_count = if self.faults.len() < FAULT_KINDS.len() { 3 } else { 1 };
        let mut faults: Vec<_> =
            (0..self.rng.u8(min_fault_count..=3)).map(|_| self.choose_fault()).collect();
        faults.sort_by_key(|fault| !fault.needs_all_servers());
        let mut leader = self.ensemble.leader();
        for fault in faults {
            self.inject_fault(fault, leader);
            *self.faults.entry(fault).or_default() += 1;
            if fault.needs_all_servers() {
                leader = self.ensemble.leader();
            }
        }
        self.sleep_random(SESSION_TIMEOUT * 2);
        for worker in &self.workers {
            worker.relays.iter().for_each(Relay::heal);
            worker.relays.iter().for_each(|relay| relay.set_bandwidth(None));
            worker.send_signal("CONT");
            worker.send_command(Command::Resume);
        }
        self.idle_connections.clear();
        let servers = self.ensemble.servers();
        servers.iter().filter(|server| server.is_running()).for_each(Server::resume);
        servers.iter().filter(|server| !server.is_running()).for_each(|server| server.launch());
        servers.iter().for_each(|server| server.wait_until_serving());
    }

    fn choose_fault(&mut self) -> FaultKind {
        if self.pending_faults.is_empty() {
            self.pending_faults = FAULT_KINDS.to_vec();
            self.rng.shuffle(&mut self.pending_faults);
        }
        self.pending_faults.remove(0)
    }

    fn inject_fault(&mut self, fault: FaultKind, leader: usize) {
        let (worker_index, offset) = (self.rng.usize(..WORKER_COUNT), self.rng.usize(1..3));
        if self.rng.bool() {
            self.workers[worker_index].send_command(Command::ProlongHolds);
        }
        self.sleep_random(SESSION_TIMEOUT / 4);
        let worker = &self.workers[worker_index];
        match fault {
            FaultKind::KillLeader => self.ensemble.kill(leader),
            FaultKind::KillFollower => self.ensemble.kill((leader + offset) % 3),
            FaultKind::StallLeader => self.suspend_server(leader),
            FaultKind::StallFollower => self.suspend_server((leader + offset) % 3),
            FaultKind::FillServers => self.fill_servers(),
            FaultKind::DropConnections => {
                // The disconnects are frequent, so that some interrupt the previous migration.
                for _ in 0..4 {
                    worker.relays.iter().for_each(Relay::cut);
                    thread::sleep(Duration::from_millis(self.rng.u64(..60)));
                }
            }
            FaultKind::BlockOneServer => {
                self.workers.iter().for_each(|worker| worker.relays[worker_index % 3].silence());
            }
            FaultKind::BlockAllServers => worker.relays.iter().for_each(Relay::silence),
            FaultKind::StopWorker => worker.send_signal("STOP"),
            FaultKind::CloseClient => worker.send_command(Command::Close),
            FaultKind::StallStore => stall_store(worker),
            FaultKind::LimitBandwidth => {
                // A padded counter then takes from an eighth of the session timeout to twice that timeout.
                let bandwidth = Some(10_000 << self.rng.u8(..=4));
                worker.relays.iter().for_each(|relay| relay.set_bandwidth(bandwidth));
                self.sleep_random(SESSION_TIMEOUT * 2);
            }
            FaultKind::RestartFromSnapshot => {
                self.snapshot_faults.restart_from_snapshot(&self.ensemble, self.rng.usize(..3));
            }
            FaultKind::SnapSyncFollower => {
                self.snapshot_faults.snap_sync_follower(&self.ensemble, offset)
            }
            FaultKind::KillWorker => {
                self.workers[worker_index].assert_alive();
                self.workers[worker_index] = self.start_worker();
            }
        }
    }

    /// Suspends the server at `index` until the round ends.
    fn suspend_server(&self, index: usize) {
        let server = &self.ensemble.servers()[index];
        if server.is_running() {
            server.pause();
        }
    }

    /// Occupies the servers' free connection slots until the round ends.
    fn fill_servers(&mut self) {
        for server in self.ensemble.servers() {
            let connect = |_| TcpStream::connect(server.addr()).ok();
            self.idle_connections.extend((0..CONNECTION_LIMIT).filter_map(connect));
        }
    }

    fn sleep_random(&mut self, max_duration: Duration) {
        thread::sleep(max_duration.mul_f64(self.rng.f64()));
    }

    /// Waits until every thread, lock and watcher has made progress, and returns whether they did.
    fn wait_for_progress(&mut self) -> bool {
        let earlier_hold_count = self.history.lock().holds.len();
        let threads = self.workers.iter().flat_map(Worker::threads).collect();
        let period = FaultFreePeriod { from: now(), until: Duration::MAX, threads };
        let has_progressed = self.poll_until(|history| {
            checker::find_stuck(
                &period,
                &history.holds[earlier_hold_count..],
                &history.observations,
            )
            .is_empty()
                && checker::find_stuck_value_watchers(&period, &history.value_observations)
                    .is_empty()
        });
        self.history.lock().fault_free_periods.push(FaultFreePeriod { until: now(), ..period });
        if !has_progressed {
            self.print_server_states();
        }
        has_progressed
    }

    /// Prints each server's state, sessions and log, to show the blocking nodes and any
    /// inconsistency.
    fn print_server_states(&self) {
        for server in self.ensemble.servers() {
            let [state, sessions] = ["srvr", "dump"].map(|word| server.command(word));
            println!("==== {}\n{state}{sessions}{}", server.hosts(), server.log());
        }
    }

    /// As `wait_until`, but returns `false` on timeout, so that the checker reports the cause.
    fn poll_until(&mut self, mut condition: impl FnMut(&History) -> bool) -> bool {
        let start = Instant::now();
        // On an overloaded machine, short sessions expire repeatedly before work resumes.
        while start.elapsed() < 2 * TEST_TIMEOUT {
            self.workers.iter_mut().for_each(Worker::assert_alive);
            if condition(&self.history.lock()) {
                return true;
            }
            thread::sleep(Duration::from_millis(50));
        }
        false
    }
}

/// Blocks the connections of `worker` with a store in flight, for about one session timeout, so
/// that other workers store in the meantime.
fn stall_store(worker: &Worker) {
    let (sender, stalled) = mpsc::channel();
    for relay in &worker.relays {
        let sender = sender.clone();
        // After this function returns, the channel is closed and all requests pass.
        relay.on_request(move |request| {
            let is_store = request.op == Op::SetData && request.path.ends_with("%stored-value");
            if is_store && sender.send(()).is_ok() { RelayAction::Stall } else { RelayAction::Pass }
        });
    }
    // Another fault may prevent the worker from storing.
    if stalled.recv_timeout(SESSION_TIMEOUT).is_ok() {
        worker.relays.iter().for_each(Relay::silence);
        thread::sleep(SESSION_TIMEOUT);
    }
}
