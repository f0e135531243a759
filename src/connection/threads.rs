//! Starts the threads of the pools, and keeps a reserve for the `zookeeper` backend to reconnect.
//!
//! A call on an unresponsive connection blocks its thread, and cannot be interrupted. If such calls
//! reached the process's thread limit, the client could not connect to another server. No system
//! reports how many more threads can start, so a capacity check starts some to find out.

use std::io;
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use crate::logging;

/// The threads for two new connections. Each needs one to connect, two in the crate and one for
/// calls.
pub(super) const RESERVED_THREAD_COUNT: usize = 8;
/// How many threads may start after one successful capacity check.
const THREADS_PER_CHECK: usize = 8;
/// How long the result of a capacity check is valid.
const CHECK_LIFETIME: Duration = Duration::from_secs(1);
const STACK_BYTES: usize = 256 * 1024;

pub(super) type ThreadBody = Box<dyn FnOnce() + Send>;
type SpawnFn = Box<dyn Fn(ThreadBody) -> io::Result<JoinHandle<()>> + Send + Sync>;

/// All clients share this spawner, because the thread limit applies to the process.
pub(super) static SPAWNER: LazyLock<Arc<ThreadSpawner>> = LazyLock::new(|| {
    Arc::new(ThreadSpawner::new(Box::new(|body| {
        thread::Builder::new().name("zk-mutex-call".into()).stack_size(STACK_BYTES).spawn(body)
    })))
});

pub(super) struct ThreadSpawner {
    start: SpawnFn,
    last_check: Mutex<Option<CapacityCheck>>,
}

struct CapacityCheck {
    checked_at: Instant,
    /// How many more threads may start. `None` if the check failed.
    remaining_count: Option<usize>,
}

impl ThreadSpawner {
    pub fn new(start: SpawnFn) -> Self {
        Self { start, last_check: Mutex::new(None) }
    }

    pub fn start(&self, body: ThreadBody) -> io::Result<()> {
        (self.start)(body).map(drop)
    }

    /// Returns whether one more thread would leave the reserve intact. If so, counts it as started.
    pub fn reserve_capacity(&self) -> bool {
        let mut last = self.last_check.lock();
        last.take_if(|check| {
            check.remaining_count == Some(0) || check.checked_at.elapsed() > CHECK_LIFETIME
        });
        let check = last.get_or_insert_with(|| self.check_capacity());
        check.remaining_count = check.remaining_count.map(|remaining_count| remaining_count - 1);
        check.remaining_count.is_some()
    }

    fn check_capacity(&self) -> CapacityCheck {
        let gate = Arc::new(RwLock::new(()));
        let write_guard = gate.write();
        let start_one = |_| {
            let gate = gate.clone();
            (self.start)(Box::new(move || drop(gate.read()))).ok()
        };
        let started: Vec<_> =
            (0..THREADS_PER_CHECK + RESERVED_THREAD_COUNT).map_while(start_one).collect();
        let has_capacity = started.len() == THREADS_PER_CHECK + RESERVED_THREAD_COUNT;
        drop(write_guard);
        for thread in started {
            _ = thread.join();
        }
        if !has_capacity {
            let text = "the process is near its limit of threads, so requests wait for each other";
            logging::log(log::Level::Warn, text);
        }
        CapacityCheck {
            checked_at: Instant::now(),
            remaining_count: has_capacity.then_some(THREADS_PER_CHECK),
        }
    }
}
