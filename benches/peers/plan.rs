//! The implementations, suites and targets of the benchmark.

use std::time::Duration;

use clap::ValueEnum;

use crate::load::{Keys, Load};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Implementation {
    /// This library, on the chosen backend
    Ours,
    /// The same, releasing in the background. The suites run it only on its two shapes
    Background,
    /// This library, while 10,000 other keys are held. The suites run it only on new keys
    BesideHeld,
    /// BatchedMutex with a 5 ms slice, on the chosen backend
    Batched,
    /// This library on the backend zookeeper
    OursZookeeper,
    /// This library over TLS, on the backend zookeeper-client
    OursTls,
    /// Another build of this library, given by --baseline
    Baseline,
    Curator,
    ZookeeperClient,
    Kazoo,
    /// Create and delete with no lock logic
    Floor,
    /// This library, by request().wait() and an owned guard
    Request,
    /// This library, notified through StoredMutex::watch
    Watch,
    /// Curator's DistributedAtomicLong, which retries at once and takes no lock
    AtomicLong,
    /// Curator's SharedValue, with a listener
    SharedValue,
    /// Curator's DistributedQueue, with a consumer
    DistributedQueue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Lock {
    Mutex,
    /// 90% reads, chosen at random
    ReadWrite,
    /// 4 permits
    Semaphore,
    /// A mutex around a read and a write of a counter in ZooKeeper
    Stored,
    #[value(name = "stored-1kb")]
    Stored1Kb,
    #[value(name = "stored-200kb")]
    Stored200Kb,
    /// The counter, with a task on one of two threads for each contender
    StoredTasks,
    /// Two mutexes around two reads and one atomic write
    Transfer,
    /// A store, until a waiter on another client has seen it
    Notification,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Topology {
    Loopback,
    /// The same server behind a relay that adds a 2 ms round trip
    Relay,
    /// Three servers on loopback
    Ensemble,
    /// A server on Netty, which TLS requires, with a plain and a secure port
    Netty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Suite {
    /// The main shapes of mutex and keys, against the two fastest peers. Only on request
    Headline,
    /// The mutex against every peer and the floor
    Mutex,
    /// The same with new, mixed and skewed keys
    Keys,
    /// The time of one acquire after a pause
    Idle,
    /// The mutex on three servers
    Ensemble,
    /// BatchedMutex against the peers' mutexes
    Batched,
    /// The read-write lock against Curator's
    ReadWrite,
    /// The semaphore against Curator's
    Semaphore,
    /// A request against lock()
    Requests,
    /// StoredMutex against Curator's mutex around a read and a write, and its DistributedAtomicLong
    Stored,
    /// The same with many clients, and with many values
    StoredShapes,
    /// A stored value of 1 kB, against Curator's mutex
    #[value(name = "stored-1kb")]
    Stored1Kb,
    /// A stored value of 200 kB, against Curator's mutex
    #[value(name = "stored-200kb")]
    Stored200Kb,
    /// 2,000 tasks that await request_update on two threads
    StoredTasks,
    /// update_all against Curator's InterProcessMultiLock around a transaction
    Transfers,
    /// The time from a store to another client's update_when or watch, against Curator's listeners
    Notifications,
    /// This library's two backends, and TLS
    Connections,
    /// Further shapes, and critical sections that take time. Only on request
    Sweep,
}

/// The parameters of a suite, of which every combination is measured.
pub struct Plan {
    pub lock: Lock,
    pub topologies: Vec<Topology>,
    pub loads: Vec<Load>,
    pub holds: Vec<Duration>,
    pub pause: Duration,
    pub implementations: Vec<Implementation>,
}

/// The conditions under which implementations are compared.
#[derive(Clone, Copy)]
pub struct Cell {
    pub lock: Lock,
    pub topology: Topology,
    pub load: Load,
    /// The length of the critical section.
    pub hold: Duration,
    /// The time that each contender sleeps between acquisitions.
    pub pause: Duration,
}

/// The minimum ratio of the mutex to the best peer, on loopback and through the relay.
const MUTEX_TARGETS: [(Load, f64, f64); 12] = [
    (Load::keys(1, 1, Keys::New), 2.0, 2.2),
    (Load::keys(1, 64, Keys::New), 4.0, 3.5),
    (Load::keys(4, 16, Keys::New), 2.3, 2.3),
    (Load::keys(4, 16, Keys::Zipf), 1.5, 2.0),
    (Load::locks(1, 64, 64), 1.5, 1.2),
    (Load::locks(4, 16, 16), 1.2, 1.7),
    (Load::one_lock(1, 1), 1.1, 1.4),
    (FEW_THREADS, 4.0, 4.0),
    (Load::one_lock(1, 300), 12.0, 60.0),
    (Load::one_lock(4, 16), 6.0, 11.0),
    (Load::one_lock(8, 1), 1.3, 1.9),
    (Load::one_lock(64, 1), 1.3, 1.85),
];
/// The only shape with a target that the headline suite omits.
const FEW_THREADS: Load = Load::one_lock(1, 8);
const BACKGROUND_LOADS: [Load; 2] = [Load::one_lock(1, 1), Load::locks(1, 64, 64)];
const BATCHED_LOADS: [Load; 2] = [Load::one_lock(1, 1), Load::one_lock(4, 16)];
const SHARED_TARGETS: [(Load, f64); 4] = [
    (Load::one_lock(1, 64), 2.0),
    (Load::one_lock(4, 16), 2.0),
    (Load::one_lock(16, 1), 1.0),
    (Load::keys(4, 16, Keys::New), 1.0),
];
/// The minimum ratio of `StoredMutex` to the best peer, on loopback and through the relay.
const STORED_TARGETS: [(Load, f64, f64); 5] = [
    (Load::one_lock(1, 1), 0.6, 0.9),
    (Load::one_lock(1, 8), 5.0, 4.0),
    (Load::one_lock(1, 64), 60.0, 40.0),
    (Load::one_lock(1, 300), 120.0, 150.0),
    (Load::one_lock(4, 16), 15.0, 10.0),
];
/// The maximum cost of a request, as a multiple of the cost of `lock()`.
const REQUEST_COST: f64 = 1.05;
/// The minimum rate on new keys while other keys are held, as a fraction of the rate without them.
const BESIDE_HELD_FRACTION: f64 = 0.8;
/// The loads of the suites that vary the servers or the connection.
const SAMPLE_LOADS: [Load; 6] = [
    Load::one_lock(1, 1),
    Load::one_lock(1, 300),
    Load::one_lock(4, 16),
    Load::one_lock(8, 1),
    Load::keys(1, 1, Keys::New),
    Load::keys(4, 16, Keys::New),
];

impl Suite {
    pub fn is_in_full_run(self) -> bool {
        use Suite::*;
        !matches!(
            self,
            Headline
                | Sweep
                | StoredShapes
                | Stored1Kb
                | Stored200Kb
                | StoredTasks
                | Transfers
                | Notifications
        )
    }

    pub fn plan(self) -> Plan {
        use Implementation::*;
        let targeted = MUTEX_TARGETS.into_iter().map(|(load, ..)| load);
        let mutex = Plan {
            lock: Lock::Mutex,
            topologies: vec![Topology::Loopback, Topology::Relay],
            loads: targeted.clone().filter(|load| load.keys == Keys::Fixed).collect(),
            holds: vec![Duration::ZERO],
            pause: Duration::ZERO,
            implementations: vec![Ours, Curator, ZookeeperClient, Kazoo, Floor],
        };
        match self {
            Self::Headline => Plan {
                loads: targeted.filter(|&load| load != FEW_THREADS).collect(),
                implementations: vec![Ours, Background, Curator, ZookeeperClient],
                ..mutex
            },
            Self::Mutex => Plan {
                implementations: vec![Ours, Background, Curator, ZookeeperClient, Kazoo, Floor],
                ..mutex
            },
            Self::Keys => Plan {
                loads: targeted
                    .filter(|load| load.keys == Keys::New)
                    .chain([Load::keys(4, 16, Keys::Mixed), Load::keys(4, 16, Keys::Zipf)])
                    .collect(),
                implementations: vec![Ours, BesideHeld, Curator, ZookeeperClient, Kazoo, Floor],
                ..mutex
            },
            Self::Idle => Plan {
                loads: vec![Load::one_lock(1, 1), Load::keys(1, 1, Keys::New)],
                pause: Duration::from_millis(20),
                implementations: vec![Ours, Curator, ZookeeperClient],
                ..mutex
            },
            Self::Ensemble => {
                Plan { topologies: vec![Topology::Ensemble], loads: SAMPLE_LOADS.to_vec(), ..mutex }
            }
            Self::Batched => Plan {
                topologies: vec![Topology::Loopback],
                loads: BATCHED_LOADS.to_vec(),
                implementations: vec![Batched, Curator, ZookeeperClient, Kazoo],
                ..mutex
            },
            Self::ReadWrite | Self::Semaphore => Plan {
                lock: if self == Self::ReadWrite { Lock::ReadWrite } else { Lock::Semaphore },
                loads: SHARED_TARGETS.map(|(load, _)| load).to_vec(),
                implementations: vec![Ours, Curator],
                ..mutex
            },
            Self::Requests => Plan {
                topologies: vec![Topology::Loopback],
                loads: vec![Load::one_lock(1, 1), Load::one_lock(1, 64), Load::one_lock(4, 16)],
                implementations: vec![Ours, Request],
                ..mutex
            },
            Self::Stored => Plan {
                lock: Lock::Stored,
                loads: STORED_TARGETS.map(|(load, ..)| load).to_vec(),
                implementations: vec![Ours, Curator, AtomicLong],
                ..mutex
            },
            Self::StoredShapes => Plan {
                loads: vec![Load::one_lock(8, 1), Load::locks(1, 64, 64)],
                ..Self::Stored.plan()
            },
            Self::Stored1Kb | Self::Stored200Kb => Plan {
                lock: if self == Self::Stored1Kb { Lock::Stored1Kb } else { Lock::Stored200Kb },
                loads: vec![Load::one_lock(1, 1), Load::one_lock(1, 64), Load::one_lock(8, 1)],
                implementations: vec![Ours, Curator],
                ..mutex
            },
            Self::StoredTasks => Plan {
                lock: Lock::StoredTasks,
                loads: vec![Load::one_lock(1, 2000)],
                implementations: vec![Ours],
                ..mutex
            },
            Self::Transfers => Plan {
                lock: Lock::Transfer,
                loads: vec![Load::one_lock(1, 1), Load::one_lock(4, 4), Load::locks(1, 16, 16)],
                implementations: vec![Ours, Curator],
                ..mutex
            },
            Self::Notifications => Plan {
                lock: Lock::Notification,
                loads: vec![Load::one_lock(1, 1)],
                pause: Duration::from_millis(20),
                implementations: vec![Ours, Watch, SharedValue, DistributedQueue],
                ..mutex
            },
            Self::Connections => Plan {
                topologies: vec![Topology::Netty],
                loads: SAMPLE_LOADS.to_vec(),
                implementations: vec![Ours, OursZookeeper, OursTls],
                ..mutex
            },
            Self::Sweep => Plan {
                loads: vec![
                    Load::one_lock(1, 2),
                    Load::one_lock(2, 1),
                    Load::one_lock(32, 3),
                    Load::locks(4, 16, 16),
                ],
                holds: [0, 100, 10_000].map(Duration::from_micros).to_vec(),
                implementations: vec![Ours, Curator, ZookeeperClient, Kazoo],
                ..mutex
            },
        }
    }
}

impl Plan {
    pub fn cells(&self, topology: Topology) -> impl Iterator<Item = Cell> {
        let (lock, pause) = (self.lock, self.pause);
        self.loads.iter().flat_map(move |&load| {
            self.holds.iter().map(move |&hold| Cell { lock, topology, load, hold, pause })
        })
    }
}

impl Implementation {
    pub fn is_peer(self) -> bool {
        use Implementation::*;
        matches!(
            self,
            Curator | AtomicLong | SharedValue | DistributedQueue | ZookeeperClient | Kazoo
        )
    }

    /// Whether the suites run this implementation on `load` by default.
    pub fn is_default_for(self, load: Load) -> bool {
        match self {
            Self::Background => BACKGROUND_LOADS.contains(&load),
            Self::BesideHeld => load.keys == Keys::New,
            _ => true,
        }
    }

    pub fn can_run(self, lock: Lock, topology: Topology) -> bool {
        match self {
            Self::Ours | Self::Baseline => true,
            Self::OursZookeeper => lock != Lock::Transfer,
            Self::Curator => !matches!(lock, Lock::StoredTasks | Lock::Notification),
            Self::AtomicLong => lock == Lock::Stored,
            Self::Watch | Self::SharedValue | Self::DistributedQueue => lock == Lock::Notification,
            Self::OursTls => topology == Topology::Netty,
            Self::Background
            | Self::BesideHeld
            | Self::Request
            | Self::Batched
            | Self::ZookeeperClient
            | Self::Kazoo
            | Self::Floor => lock == Lock::Mutex,
        }
    }
}

impl Cell {
    fn has_no_delays(self) -> bool {
        self.hold.is_zero() && self.pause.is_zero()
    }

    /// Each of `targets` has a ratio for loopback, and one for the relay.
    fn find_target(self, targets: &[(Load, f64, f64)]) -> Option<f64> {
        let &(_, loopback, relay) = targets.iter().find(|row| row.0 == self.load)?;
        match self.topology {
            Topology::Loopback => Some(loopback),
            Topology::Relay => Some(relay),
            Topology::Ensemble | Topology::Netty => None,
        }
    }

    /// The target ratio to the best peer. It is 1 for a cell without a stated target.
    pub fn target(self, implementation: Implementation) -> Option<f64> {
        let stated = match (implementation, self.lock) {
            (Implementation::Ours, Lock::Mutex) => self.find_target(&MUTEX_TARGETS),
            (Implementation::Ours, Lock::Stored) => self.find_target(&STORED_TARGETS),
            (Implementation::Ours, Lock::ReadWrite | Lock::Semaphore) => {
                SHARED_TARGETS.into_iter().find(|row| row.0 == self.load).map(|row| row.1)
            }
            (Implementation::Ours, _) => None,
            (Implementation::Background, _) => (self.topology == Topology::Relay
                && BACKGROUND_LOADS.contains(&self.load))
            .then_some(2.0),
            (Implementation::Batched, _) => BATCHED_LOADS.contains(&self.load).then_some(1000.0),
            _ => return None,
        };
        Some(stated.filter(|_| self.has_no_delays()).unwrap_or(1.0))
    }

    /// The target fraction of the speed of `lock()`.
    pub fn lock_target(self, implementation: Implementation) -> Option<f64> {
        match implementation {
            Implementation::Request => Some(REQUEST_COST.recip()),
            Implementation::BesideHeld => Some(BESIDE_HELD_FRACTION),
            _ => None,
        }
    }

    /// The target fraction of the floor.
    pub fn floor_target(self, implementation: Implementation) -> Option<f64> {
        let applies = implementation == Implementation::Ours
            && self.topology == Topology::Loopback
            && self.load == Load::one_lock(1, 300)
            && self.has_no_delays();
        applies.then_some(0.85)
    }
}

/// Returns the command-line spelling of `value`, which workers and tables also use.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().to_owned()
}
