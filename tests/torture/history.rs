//! The events that a run records.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A reading of the monotonic clock that all processes of a machine share.
pub type Time = Duration;

pub fn now() -> Time {
    clock_gettime(ClockId::Monotonic).try_into().expect("the clock is not negative")
}

/// The locks that the workers contend for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lock {
    Left,
    Right,
    Table,
    Pool,
    Counter,
}

pub const LOCKS: [Lock; 5] = [Lock::Left, Lock::Right, Lock::Table, Lock::Pool, Lock::Counter];
pub const PERMITS: u32 = 3;
/// An operator's open directory, which is the parent of each lock.
pub const LOCK_DIRECTORY: &str = "/torture";

impl Lock {
    pub fn path(self) -> String {
        match self.key() {
            Some(_) => format!("{LOCK_DIRECTORY}/Keyed"),
            None => format!("{LOCK_DIRECTORY}/{self:?}"),
        }
    }

    /// The keys are chosen so that they share a bucket.
    pub fn key(self) -> Option<&'static str> {
        match self {
            Self::Right => Some("right-3077"),
            Self::Table => Some("table-3461"),
            Self::Pool => Some("pool-1547"),
            Self::Left | Self::Counter => None,
        }
    }

    /// The directory of the lock's nodes.
    pub fn directory(self) -> String {
        self.path() + self.key().map_or("", |_| "/%key-2e1")
    }
}

/// The stored balances between which `update_all` transfers.
pub fn list_account_paths() -> [String; 2] {
    [0, 1].map(|index| format!("{LOCK_DIRECTORY}/Account{index}"))
}

/// The kind of call that acquired a hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Mutex,
    Batched,
    OneOfAll,
    Stored,
    Write,
    Read,
    Downgraded,
    Permit,
}

impl Kind {
    pub fn may_share_with(self, other: Self) -> bool {
        use Kind::{Downgraded, Permit, Read};
        matches!((self, other), (Read | Downgraded, Read | Downgraded) | (Permit, Permit))
    }
}

/// A process, counted from the start of the run, and one of its threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Thread {
    pub worker: u32,
    pub index: u32,
}

/// A guard that passed `ensure_held` at least once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub thread: Thread,
    /// The index of the client among those that the worker has created.
    pub client: u32,
    pub lock: Lock,
    pub kind: Kind,
    pub from: Time,
    /// The last time at which `ensure_held` passed.
    pub checked: Time,
    /// The latest lease expiry that the guard reported, or its release if that came first. For a
    /// stopped or killed worker, the hold therefore lasts until the reported expiry.
    pub until: Time,
    pub token: Option<i64>,
    pub lost: bool,
    /// The start time of the `on_lost` callback, if the guard had one and was found lost.
    pub notified_at: Option<Time>,
}

impl Hold {
    pub fn new(thread: Thread, client: u32, lock: Lock, kind: Kind, from: Time) -> Self {
        let (checked, until) = (from, from);
        Self {
            thread,
            client,
            lock,
            kind,
            from,
            checked,
            until,
            token: None,
            lost: false,
            notified_at: None,
        }
    }
}

/// The time just before a worker closed a client, which revokes the leases of its guards.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Close {
    pub worker: u32,
    pub client: u32,
    pub at: Time,
}

/// An interval in which a worker did not run, because it was stopped or starved of CPU.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pause {
    pub worker: u32,
    pub from: Time,
    pub until: Time,
}

/// A holder that a worker's watcher reported.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HolderObservation {
    pub worker: u32,
    pub lock: Lock,
    pub holder: Thread,
    pub at: Time,
}

/// The stored value. Each store adds 1 to the count that its holder read, with a new random id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    pub count: u64,
    pub id: u64,
}

/// The counter as it is stored. Some have so much padding that they are slow at a low bandwidth.
#[derive(Default, Serialize, Deserialize)]
pub struct PaddedCounter {
    pub counter: Counter,
    pub padding: String,
}

/// The value that a locking call, a `load` or a successful update found.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub requested_at: Time,
    pub value: Counter,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Store {
    pub value: Counter,
    pub outcome: Outcome,
    pub returned: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Outcome {
    Applied,
    /// The call returned `Lost`, was cancelled, or its closure discarded the change.
    Lost,
    Unknown,
}

/// An item of a worker's watcher of the counter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ValueObservation {
    pub worker: u32,
    pub value: Counter,
    pub at: Time,
}

/// A line of a worker's output.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Replaces earlier reports of the same hold.
    Hold(Hold),
    Close(Close),
    Pause(Pause),
    HolderObservation(HolderObservation),
    Reading(Reading),
    Store(Store),
    ValueObservation(ValueObservation),
    /// The sum of the balances that one `update_all` found.
    AccountSum(i64),
    /// A call timed out, or a request was cancelled or dropped.
    Abandoned,
    /// All threads have ended. The client stays open, so any orphan node of its session remains.
    Idle,
}

impl Report {
    /// Prints the report with one write, so that SIGKILL cannot leave a partial line.
    pub fn send(&self) {
        let line = serde_json::to_string(self).unwrap() + "\n";
        io::stdout().write_all(line.as_bytes()).unwrap();
    }
}

/// A period without faults, in which every thread, lock and watcher must make progress.
#[derive(Clone, Debug)]
pub struct FaultFreePeriod {
    pub from: Time,
    pub until: Time,
    pub threads: Vec<Thread>,
}

#[derive(Debug, Default)]
pub struct History {
    pub holds: Vec<Hold>,
    pub closes: Vec<Close>,
    pub pauses: Vec<Pause>,
    pub observations: Vec<HolderObservation>,
    pub readings: Vec<Reading>,
    pub stores: Vec<Store>,
    pub value_observations: Vec<ValueObservation>,
    pub account_sums: Vec<i64>,
    pub fault_free_periods: Vec<FaultFreePeriod>,
    /// The nodes that remained after all threads had ended and all dead sessions had expired.
    pub orphan_nodes: Vec<String>,
    pub abandoned_count: u64,
    pub idle_workers: usize,
    latest_hold_indexes: HashMap<(Thread, Lock), usize>,
}

impl History {
    pub fn record(&mut self, report: Report) {
        match report {
            Report::Hold(hold) => match self.latest_hold_indexes.get(&(hold.thread, hold.lock)) {
                Some(&index) if self.holds[index].from == hold.from => self.holds[index] = hold,
                _ => {
                    self.latest_hold_indexes.insert((hold.thread, hold.lock), self.holds.len());
                    self.holds.push(hold);
                }
            },
            Report::Close(close) => self.closes.push(close),
            Report::Pause(pause) => self.pauses.push(pause),
            Report::HolderObservation(observation) => self.observations.push(observation),
            Report::Reading(reading) => self.readings.push(reading),
            Report::Store(store) => self.stores.push(store),
            Report::ValueObservation(observation) => self.value_observations.push(observation),
            Report::AccountSum(sum) => self.account_sums.push(sum),
            Report::Abandoned => self.abandoned_count += 1,
            Report::Idle => self.idle_workers += 1,
        }
    }
}
