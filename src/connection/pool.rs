//! Threads for blocking calls: one for each call in flight, so that no call waits behind another.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::threads::{SPAWNER, ThreadSpawner};
use crate::Error;
use crate::process_shared::ProcessShared;

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// This many threads start without a capacity check. One caller needs them for a create, a listing,
/// a delete and a heartbeat.
const UNCHECKED_THREAD_COUNT: usize = 4;

/// A blocking call. It invokes its argument when it has finished blocking.
type BlockingTask = Box<dyn FnOnce(&mut dyn FnMut()) + Send>;

/// Returns the pool for name lookups and certificate files, which all clients share.
pub(super) fn get_shared_pool() -> Result<Arc<Pool>, Error> {
    static SHARED_POOL: ProcessShared<Pool> = ProcessShared::new();
    SHARED_POOL.get_or_start(|| Pool::new(SPAWNER.clone(), UNCHECKED_THREAD_COUNT))
}

pub(super) struct Pool {
    state: Arc<Mutex<PoolState>>,
    spawner: Arc<ThreadSpawner>,
    max_thread_count: usize,
}

#[derive(Default)]
struct PoolState {
    tasks: VecDeque<BlockingTask>,
    /// The number of threads that have finished blocking, and will take a task without being woken.
    unblocked_count: usize,
    /// A stack, so that recently used threads get the tasks and the others time out.
    idle: Vec<Arc<Condvar>>,
    /// The number of threads that are running or starting.
    thread_count: usize,
    is_finished: bool,
}

impl Pool {
    /// Starts one thread. The last thread never times out, so every task eventually runs.
    pub fn new(spawner: Arc<ThreadSpawner>, max_thread_count: usize) -> io::Result<Self> {
        let state = Arc::new(Mutex::new(PoolState { thread_count: 1, ..PoolState::default() }));
        let pool = Self { state, spawner, max_thread_count };
        pool.start_thread()?;
        Ok(pool)
    }

    /// Runs `task` on a thread of the pool. If the pool cannot grow, the task waits for a free
    /// thread.
    pub fn run(&self, task: impl FnOnce(&mut dyn FnMut()) + Send + 'static) {
        let mut state = self.state.lock();
        state.tasks.push_back(Box::new(task));
        if state.tasks.len() <= state.unblocked_count {
            return;
        }
        if let Some(thread) = state.idle.pop() {
            drop(state);
            thread.notify_one();
        } else if state.thread_count < self.max_thread_count {
            state.thread_count += 1;
            let is_small = state.thread_count <= UNCHECKED_THREAD_COUNT;
            drop(state);
            let has_grown =
                (is_small || self.spawner.reserve_capacity()) && self.start_thread().is_ok();
            if !has_grown {
                self.state.lock().thread_count -= 1;
            }
        }
    }

    /// Makes each thread exit once the tasks are done.
    pub fn finish(&self) {
        let mut state = self.state.lock();
        state.is_finished = true;
        for thread in state.idle.drain(..) {
            thread.notify_one();
        }
    }

    fn start_thread(&self) -> io::Result<()> {
        let state = self.state.clone();
        self.spawner.start(Box::new(move || run_worker(&state)))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.finish();
    }
}

fn run_worker(pool_state: &Mutex<PoolState>) {
    let condvar = Arc::new(Condvar::new());
    let mut state = pool_state.lock();
    loop {
        while let Some(task) = state.tasks.pop_front() {
            let mut own_unblocked_count = 0;
            let on_unblocked = &mut || {
                own_unblocked_count += 1;
                pool_state.lock().unblocked_count += 1;
            };
            MutexGuard::unlocked(&mut state, || task(on_unblocked));
            state.unblocked_count -= own_unblocked_count;
        }
        if state.is_finished {
            return;
        }
        state.idle.push(condvar.clone());
        let timed_out = condvar.wait_for(&mut state, IDLE_TIMEOUT).timed_out();
        // The thread is still on the stack after a timeout, or after a signal for an earlier wait.
        if let Some(index) = state.idle.iter().rposition(|other| Arc::ptr_eq(other, &condvar)) {
            state.idle.remove(index);
            if timed_out && !state.idle.is_empty() {
                state.thread_count -= 1;
                return;
            }
        }
    }
}
