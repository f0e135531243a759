//! The threads of a worker process: random lock calls, two watchers and a pause detector.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{io, mem, panic, process, thread};

use fastrand::Rng;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use zk_mutex::{ClientBuilder, Contender, Error};

use crate::history::{HolderObservation, LOCKS, Pause, Report, Thread, ValueObservation, now};
use crate::locks::Locks;
use crate::operations::WorkerThread;
use crate::support::{self, TEST_TIMEOUT};

pub const THREAD_COUNT: u32 = 12;
/// A short session timeout, so that many faults exceed it.
pub const SESSION_TIMEOUT: Duration = Duration::from_secs(2);
/// The `digest_auth` identity of a run with credentials.
pub const USER: &str = "worker";
pub const PASSWORD: &str = "secret";

/// A worker counts as paused when a short sleep takes longer than this.
const MIN_PAUSE: Duration = Duration::from_millis(100);

/// How often a watcher's thread checks whether it must stop.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub struct WorkerConfig {
    pub worker: u32,
    pub hosts: String,
    pub seed: u64,
    pub has_credentials: bool,
}

/// A line of a worker's input.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Keep each guard until it is lost, so that a fault affects a holder.
    ProlongHolds,
    Resume,
    /// Close the client while the threads use it, and continue with a new client.
    Close,
    /// End the threads, and keep the session.
    StopThreads,
}

static PROLONG_HOLDS: AtomicBool = AtomicBool::new(false);

pub fn should_prolong_holds() -> bool {
    PROLONG_HOLDS.load(Relaxed)
}

/// Whether the client has given up a request that stalled several connections in a row.
pub fn is_failed_transfer(error: &Error) -> bool {
    matches!(error, Error::LimitExceeded(reason) if reason.contains("too large"))
}

/// Returns a builder for a client that may use the workers' nodes.
pub fn configure_client(hosts: &str, has_credentials: bool) -> ClientBuilder {
    let builder = support::builder(hosts).connect_timeout(TEST_TIMEOUT);
    if has_credentials { builder.digest_auth(USER, PASSWORD) } else { builder }
}

/// Runs the workload and executes the commands on standard input, until that is closed.
pub fn run_worker(config: &WorkerConfig) {
    support::init_log();
    // A panic on any thread, the library's included, must fail the run.
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        default_hook(info);
        process::exit(1)
    }));

    let worker = config.worker;
    thread::spawn(move || report_pauses(worker));
    let current_locks = Mutex::new(Arc::new(Locks::new(config, 0).unwrap()));
    let locks = || current_locks.lock().clone();
    let (stop, mut rng) = (AtomicBool::new(false), Rng::with_seed(config.seed));
    thread::scope(|scope| {
        for index in 0..THREAD_COUNT {
            let (mut rng, stop) = (rng.fork(), &stop);
            let run_operations = move || {
                while !stop.load(Relaxed) {
                    let thread = Thread { worker, index };
                    WorkerThread { thread, rng: &mut rng, locks: &locks() }.run_operation();
                }
            };
            // The thread name is stored in its lock nodes, where watchers read it.
            thread::Builder::new()
                .name(index.to_string())
                .spawn_scoped(scope, run_operations)
                .unwrap();
        }
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                report_holders(worker, &locks(), &stop);
            }
        });
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                report_values(worker, &locks(), &stop);
            }
        });
        for line in io::stdin().lines() {
            match serde_json::from_str(&line.unwrap()).unwrap() {
                Command::ProlongHolds => PROLONG_HOLDS.store(true, Relaxed),
                Command::Resume => PROLONG_HOLDS.store(false, Relaxed),
                Command::Close => {
                    let new = Arc::new(Locks::new(config, locks().client_index + 1).unwrap());
                    let old = mem::replace(&mut *current_locks.lock(), new);
                    old.close(worker);
                }
                Command::StopThreads => return stop.store(true, Relaxed),
            }
        }
        process::exit(1);
    });
    Report::Idle.send();
    io::stdin().lines().next();
}

fn report_pauses(worker: u32) {
    let mut from = now();
    loop {
        thread::sleep(MIN_PAUSE / 5);
        let until = now();
        if until - from > MIN_PAUSE {
            Report::Pause(Pause { worker, from, until }).send();
        }
        from = until;
    }
}

/// Reports the holders of one lock, until the watcher ends or `stop` is set.
fn report_holders(worker: u32, locks: &Locks, stop: &AtomicBool) {
    let lock = LOCKS[worker as usize % LOCKS.len()];
    let watcher = match lock.key() {
        Some(key) => locks.client.watch_holders_with_key(&lock.path(), key),
        None => locks.client.watch_holders(&lock.path()),
    };
    let mut watcher = watcher.unwrap();
    while !stop.load(Relaxed) {
        let holders = match watcher.next_timeout(POLL_INTERVAL) {
            Ok(update) => update.unwrap_or_default(),
            Err(Error::Shutdown) if locks.is_closed() => return,
            Err(error) if is_failed_transfer(&error) => return,
            Err(error) => panic!("a watcher ended: {error}"),
        };
        for holder in holders.into_iter().filter_map(parse_thread) {
            Report::HolderObservation(HolderObservation { worker, lock, holder, at: now() }).send();
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Reports the values of the counter, until the client is closed or `stop` is set.
fn report_values(worker: u32, locks: &Locks, stop: &AtomicBool) {
    let result = locks.counter.watch().and_then(|mut watcher| {
        while !stop.load(Relaxed) {
            if let Some(padded) = watcher.next_timeout(POLL_INTERVAL)? {
                let value = padded.counter;
                Report::ValueObservation(ValueObservation { worker, value, at: now() }).send();
            }
        }
        Ok(())
    });
    match result {
        Ok(()) => {}
        Err(Error::Shutdown) if locks.is_closed() => {}
        Err(error) if is_failed_transfer(&error) => {}
        Err(error) => panic!("a watcher of the counter ended: {error}"),
    }
}

fn parse_thread(contender: Contender) -> Option<Thread> {
    let owner = contender.owner?;
    Some(Thread { worker: owner.label?.parse().ok()?, index: owner.thread.parse().ok()? })
}
