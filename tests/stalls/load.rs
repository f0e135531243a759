//! Threads that each acquire a lock in a loop, and count the results.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zk_mutex::{Error, TryLockError, ZkMutex};

use crate::support::{TEST_TIMEOUT, wait_until};

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Lock,
    TryLock { pause_after_failure: Duration },
}

#[derive(Default)]
pub struct LoadResults {
    pub grants: Vec<Instant>,
    /// The number of `try_lock` calls that returned `WouldBlock` or `Unavailable`.
    pub failures: usize,
    pub errors: Vec<Error>,
}

pub struct Load {
    results: Arc<Mutex<LoadResults>>,
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Load {
    /// Starts a thread for each mutex.
    pub fn start(mutexes: impl IntoIterator<Item = ZkMutex<()>>, call: Call) -> Self {
        let (results, stop) = (Arc::<Mutex<LoadResults>>::default(), Arc::<AtomicBool>::default());
        let spawn = |mutex| {
            let (results, stop) = (results.clone(), stop.clone());
            thread::spawn(move || {
                while !stop.load(Relaxed) {
                    acquire_once(&mutex, call, &results);
                }
            })
        };
        let threads = mutexes.into_iter().map(spawn).collect();
        Self { results, stop, threads }
    }

    pub fn grants(&self) -> usize {
        self.results.lock().grants.len()
    }

    pub fn failures(&self) -> usize {
        self.results.lock().failures
    }

    /// Measures the grants per second during the next `window`.
    pub fn rate(&self, window: Duration) -> f64 {
        let (before, start) = (self.grants(), Instant::now());
        thread::sleep(window);
        (self.grants() - before) as f64 / start.elapsed().as_secs_f64()
    }

    #[track_caller]
    pub fn finish(self) -> LoadResults {
        self.stop.store(true, Relaxed);
        wait_until("the load ends", TEST_TIMEOUT, || {
            self.threads.iter().all(JoinHandle::is_finished)
        });
        let results = std::mem::take(&mut *self.results.lock());
        assert_eq!(results.errors.first(), None, "{} calls failed", results.errors.len());
        results
    }
}

/// Stops the threads, so that a failed test does not load the other tests.
impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

fn acquire_once(mutex: &ZkMutex<()>, call: Call, results: &Mutex<LoadResults>) {
    let guard = match call {
        Call::Lock => mutex.lock(),
        Call::TryLock { pause_after_failure } => match mutex.try_lock() {
            Ok(guard) => Ok(guard),
            Err(TryLockError::WouldBlock | TryLockError::Error(Error::Unavailable(_))) => {
                results.lock().failures += 1;
                return thread::sleep(pause_after_failure);
            }
            Err(TryLockError::Error(error)) => Err(error),
        },
    };
    match guard {
        Ok(_guard) => results.lock().grants.push(Instant::now()),
        Err(error) => results.lock().errors.push(error),
    }
}
