//! User code that the engine's outputs trigger: wakers, the closures of update requests, `on_lost`
//! and `on_state_change`.
//!
//! Each kind has its own [`Executor`], so a callback that blocks delays no other kind. These types
//! are used under the driver's mutex, so they never run or drop user code themselves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use super::State;
use super::executor::{Callback, Executor, run_catching_panic, spawn_thread};
use crate::Error;
use crate::engine::{AcquisitionId, WaitKey};
use crate::process_shared::ProcessShared;

const LOSS_THREAD_NAME: &str = "zk-mutex-on-lost";

/// Set while a callback runs on the shared executor's own thread, which it may block.
static IS_LOSS_EXECUTOR_OCCUPIED: AtomicBool = AtomicBool::new(false);

pub(crate) type StateCallback = Arc<dyn Fn(State) + Send + Sync>;

pub(crate) struct Callbacks {
    /// The wakers of the tasks that await a `Request`.
    pub wakers: Wakers,
    /// The wakers that run the closures of update requests.
    pub turns: Wakers,
    pub losses: LossCallbacks,
    pub states: StateNotifier,
}

/// Wakers that are each called once, on one thread.
pub(crate) struct Wakers {
    registered: FxHashMap<WaitKey, Waker>,
    executor: Executor,
}

/// The `on_lost` callbacks.
pub(crate) struct LossCallbacks {
    registered: FxHashMap<AcquisitionId, Vec<Callback>>,
    /// Starts a new thread for each callback. All clients share it, and it starts with the first, so
    /// that a callback also runs at the thread limit.
    executor: Arc<Mutex<Executor>>,
    pending: Arc<PendingCallbacks>,
}

/// How many `on_lost` callbacks are due or running.
#[derive(Default)]
pub(super) struct PendingCallbacks {
    count: Mutex<usize>,
    all_finished: Condvar,
}

/// The `on_state_change` callback.
pub(crate) struct StateNotifier {
    callback: Option<StateCallback>,
    last_state: State,
    executor: Executor,
}

impl Callbacks {
    pub fn new(on_state_change: Option<StateCallback>) -> Result<Self, Error> {
        let (wakers, turns) = (Wakers::new("zk-mutex-wake"), Wakers::new("zk-mutex-update"));
        let losses = LossCallbacks::new()?;
        let mut states = StateNotifier {
            callback: on_state_change,
            last_state: State::Reconnecting,
            executor: Executor::new("zk-mutex-state"),
        };
        if states.callback.is_some() {
            states.executor.start()?;
        }
        Ok(Self { wakers, turns, losses, states })
    }

    /// Starts the threads that an update request needs, since it cannot always be failed later.
    #[cfg(feature = "serde")]
    pub fn start_update_executors(&mut self) -> Result<(), Error> {
        self.turns.start_executor().and_then(|()| self.wakers.start_executor())
    }

    pub fn wake(&mut self, key: WaitKey) {
        match key {
            WaitKey::UpdateTurn(_) => self.turns.wake(key),
            _ => self.wakers.wake(key),
        }
    }
}

impl Wakers {
    fn new(thread_name: &'static str) -> Self {
        Self { registered: FxHashMap::default(), executor: Executor::new(thread_name) }
    }

    /// Starts the thread that calls the wakers, unless it is running.
    pub fn start_executor(&mut self) -> Result<(), Error> {
        self.executor.start()
    }

    /// Registers `waker` for `key`, and returns the waker that it replaces.
    pub fn set(&mut self, key: WaitKey, waker: Waker) -> Option<Waker> {
        self.registered.insert(key, waker)
    }

    pub fn wake(&mut self, key: WaitKey) {
        if let Some(waker) = self.registered.remove(&key) {
            self.executor.run(move || waker.wake());
        }
    }
}

impl LossCallbacks {
    fn new() -> Result<Self, Error> {
        static EXECUTOR: ProcessShared<Mutex<Executor>> = ProcessShared::new();
        let executor =
            EXECUTOR.get_or_start(|| Ok(Mutex::new(Executor::new("zk-mutex-losses"))))?;
        executor.lock().start()?;
        Ok(Self { registered: FxHashMap::default(), executor, pending: Arc::default() })
    }

    pub fn add(&mut self, id: AcquisitionId, callback: Callback) {
        self.registered.entry(id).or_default().push(callback);
    }

    pub fn remove(&mut self, id: AcquisitionId) -> Vec<Callback> {
        self.registered.remove(&id).unwrap_or_default()
    }

    pub fn report(&mut self, id: AcquisitionId) {
        for callback in self.remove(id) {
            self.run(callback);
        }
    }

    pub fn run(&mut self, callback: Callback) {
        let pending = self.pending.clone();
        *pending.count.lock() += 1;
        let callback = Arc::new(Mutex::new(Some(callback)));
        // This closure can be cloned, because a thread that fails to start drops its body.
        let run_once = move || {
            callback.lock().take().into_iter().for_each(run_catching_panic);
            pending.finish_one();
        };
        let has_started = IS_LOSS_EXECUTOR_OCCUPIED.load(Ordering::Relaxed)
            && spawn_thread(LOSS_THREAD_NAME, run_once.clone()).is_ok();
        if !has_started {
            self.executor.lock().run(move || run_on_new_thread(run_once));
        }
    }

    pub(super) fn pending(&self) -> Arc<PendingCallbacks> {
        self.pending.clone()
    }
}

impl PendingCallbacks {
    pub fn wait(&self, deadline: Instant) {
        self.all_finished.wait_while_until(&mut self.count.lock(), |count| *count > 0, deadline);
    }

    fn finish_one(&self) {
        let mut count = self.count.lock();
        *count -= 1;
        if *count == 0 {
            self.all_finished.notify_all();
        }
    }
}

impl StateNotifier {
    /// Schedules the callback if `state` differs from `last_state`.
    pub fn observe(&mut self, state: State) {
        if std::mem::replace(&mut self.last_state, state) == state {
            return;
        }
        // After `Closed`, the executor gets the last reference, so that its thread drops the
        // callback.
        let callback =
            if state == State::Closed { self.callback.take() } else { self.callback.clone() };
        if let Some(callback) = callback {
            self.executor.run(move || callback(state));
        }
    }
}

/// Runs `callback` on a new thread, or on the executor's own if none can be started.
fn run_on_new_thread(callback: impl FnOnce() + Clone + Send + 'static) {
    if spawn_thread(LOSS_THREAD_NAME, callback.clone()).is_err() {
        IS_LOSS_EXECUTOR_OCCUPIED.store(true, Ordering::Relaxed);
        callback();
        IS_LOSS_EXECUTOR_OCCUPIED.store(false, Ordering::Relaxed);
    }
}
