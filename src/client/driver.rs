//! Runs the [`Engine`] on real threads: one mutex around it, a timer, and a condvar for each waiter.
//!
//! Each thread that has an input (a caller, the timer thread or a connection's thread) passes it to
//! the engine, and then executes the engine's outputs with the mutex released.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use log::Level;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::State;
use super::callbacks::{Callbacks, StateCallback};
use super::deadlines::{GRACE_PERIOD, get_time_left};
use super::executor::spawn_thread;
use crate::clock::{self, Time};
use crate::connection::{
    ConnectAttempt, ConnectTarget, Connection, Connector, Events, OnResult, Opened, RequestId,
    ServerRequest, SessionKey, WatchScope,
};
use crate::engine::{AcquisitionId, ConnectionId, Engine, Input, Output, WaitKey};
use crate::layout::directory::DirectoryPolicy;
use crate::{Error, logging};

pub(crate) struct Driver {
    state: Mutex<DriverState>,
    timer_condvar: Condvar,
    /// A copy of [`Engine::is_shut_down`] that can be read without the mutex.
    is_shut_down: AtomicBool,
    connector: Arc<dyn Connector>,
}

struct DriverState {
    engine: Engine,
    connections: FxHashMap<ConnectionId, Arc<dyn Connection>>,
    callbacks: Callbacks,
    /// Each key's condvar, and how many threads wait on it.
    waiters: FxHashMap<WaitKey, (Arc<Condvar>, usize)>,
    timer_callbacks: BTreeMap<(Time, AcquisitionId), Box<dyn FnOnce() + Send>>,
    /// When the timer thread's current wait times out.
    timer_due: Time,
}

/// An output of the engine that is executed after the mutex has been released.
enum IoAction {
    Connect(ConnectionId, ConnectTarget, Option<SessionKey>),
    Send(Arc<dyn Connection>, Vec<(RequestId, ServerRequest)>),
    Withdraw(Arc<dyn Connection>, RequestId),
    RetainWatches(Arc<dyn Connection>, WatchScope),
    Close(Arc<dyn Connection>),
    Detach(Arc<dyn Connection>),
    Log(Level, String),
}

impl Driver {
    /// Starts the timer thread, which starts to connect and runs until the session is closed.
    pub fn start(
        connector: Arc<dyn Connector>,
        policy: DirectoryPolicy,
        on_state_change: Option<StateCallback>,
    ) -> Result<Arc<Self>, Error> {
        let state = DriverState {
            engine: Engine::new(connector.servers(), uuid::Uuid::new_v4(), policy),
            connections: FxHashMap::default(),
            callbacks: Callbacks::new(on_state_change)?,
            waiters: FxHashMap::default(),
            timer_callbacks: BTreeMap::new(),
            timer_due: Time::ZERO,
        };
        let (state, timer_condvar, is_shut_down) =
            (Mutex::new(state), Condvar::new(), false.into());
        let driver = Arc::new(Self { state, timer_condvar, is_shut_down, connector });
        let timer_driver = driver.clone();
        spawn_thread("zk-mutex-timer", move || timer_driver.run_timer_thread())?;
        Ok(driver)
    }

    /// Calls the engine, and executes its outputs.
    pub fn update_engine<R>(self: &Arc<Self>, update: impl FnOnce(&mut Engine, Time) -> R) -> R {
        self.update_state(|state, now| update(&mut state.engine, now))
    }

    fn update_state<R>(self: &Arc<Self>, update: impl FnOnce(&mut DriverState, Time) -> R) -> R {
        let mut state = self.state.lock();
        let result = update(&mut state, clock::now());
        let (condvars, actions) = state.resolve_outputs();
        self.unlock(state);

        // A local successor is woken first, because the hand-over cannot overlap with anything.
        for condvar in condvars {
            condvar.notify_all();
        }
        for action in actions {
            match action {
                IoAction::Send(connection, requests) => connection.send_together(requests),
                IoAction::Withdraw(connection, id) => connection.withdraw(id),
                IoAction::RetainWatches(connection, scope) => connection.retain_watches(scope),
                IoAction::Close(connection) => connection.close(),
                IoAction::Detach(connection) => drop(connection),
                IoAction::Connect(id, target, key) => self.connect(id, target, key),
                IoAction::Log(level, text) => logging::log(level, &text),
            }
        }
        result
    }

    pub fn read_engine<R>(&self, read: impl FnOnce(&Engine) -> R) -> R {
        read(&self.state.lock().engine)
    }

    /// Runs `update` under the engine's mutex. `update` must not run or drop user code.
    pub fn with_callbacks<R>(&self, update: impl FnOnce(&Engine, &mut Callbacks) -> R) -> R {
        let state = &mut *self.state.lock();
        update(&state.engine, &mut state.callbacks)
    }

    /// Waits until the `on_lost` callbacks that are due have returned, or until `deadline`.
    pub fn await_loss_callbacks(&self, deadline: Instant) {
        self.with_callbacks(|_, callbacks| callbacks.losses.pending()).wait(deadline);
    }

    /// Blocks until `check` returns `Some`, or until `deadline`. `check` runs each time that the
    /// engine wakes `key`. On a closed client only [`WaitKey::Client`] can still be woken, so a
    /// wait for any other key returns at once.
    pub fn wait<R>(
        &self,
        key: impl Into<WaitKey>,
        deadline: Option<Instant>,
        check: impl FnMut(&Engine) -> Option<R>,
    ) -> Option<R> {
        self.wait_with_timeout(key, || get_time_left(deadline), check)
    }

    /// Like [`Self::wait`], for a deadline that can change. Returns `None` once `get_timeout`
    /// returns zero.
    pub fn wait_with_timeout<R>(
        &self,
        key: impl Into<WaitKey>,
        get_timeout: impl Fn() -> Duration,
        mut check: impl FnMut(&Engine) -> Option<R>,
    ) -> Option<R> {
        let mut state = self.state.lock();
        let key = key.into();
        let waiter = state.waiters.entry(key).or_default();
        waiter.1 += 1;
        let condvar = waiter.0.clone();
        let result = loop {
            if let Some(result) = check(&state.engine) {
                break Some(result);
            }
            if !state.engine.is_open() && key != WaitKey::Client {
                break None;
            }
            match get_timeout() {
                Duration::ZERO => break None,
                Duration::MAX => condvar.wait(&mut state),
                remaining => _ = condvar.wait_for(&mut state, remaining),
            }
        };
        if let Some((_, thread_count)) = state.waiters.get_mut(&key) {
            *thread_count -= 1;
            if *thread_count == 0 {
                state.waiters.remove(&key);
            }
        }
        result
    }

    /// Like [`Self::wait`], for a read that may be queued behind large transfers. The `timeout` starts
    /// again whenever one of those ends.
    pub fn wait_for_query<R>(
        &self,
        key: impl Into<WaitKey> + Copy,
        timeout: Duration,
        mut check: impl FnMut(&Engine) -> Option<R>,
    ) -> Option<R> {
        let mut started_at = clock::now();
        loop {
            let deadline = started_at + timeout;
            if let Some(result) =
                self.wait_with_timeout(key, || deadline - clock::now(), &mut check)
            {
                return Some(result);
            }
            let last_transfer_at = self.read_engine(Engine::last_transfer_at);
            if last_transfer_at <= started_at {
                return None;
            }
            started_at = last_transfer_at;
        }
    }

    /// Releases the acquisition `id`, whether it is granted or waiting. A second call does nothing.
    pub fn release(self: &Arc<Self>, id: AcquisitionId) {
        self.update_engine(|engine, now| engine.release(now, id));
    }

    /// Waits until the nodes of the released acquisition `id` are deleted, or until `deadline`. The
    /// wait also ends once the servers have been unresponsive for [`GRACE_PERIOD`], so that
    /// dropping many guards in one outage does not take that long for each guard.
    pub fn await_deletes(&self, id: AcquisitionId, deadline: Instant) {
        let poll_deleted = |engine: &Engine| engine.is_deleted(id).then_some(());
        while let Some(since) =
            self.read_engine(|engine| engine.unanswered_since().filter(|_| !engine.is_deleted(id)))
        {
            let (now, remaining) = (Instant::now(), since + GRACE_PERIOD - clock::now());
            let until = deadline.min(now + remaining);
            if until <= now || self.wait(id, Some(until), poll_deleted).is_some() {
                return;
            }
        }
    }

    /// Runs `callback` on the timer thread at `due`, or at shutdown. `callback` must not block.
    pub fn set_timer_callback(
        &self,
        due: Time,
        id: AcquisitionId,
        callback: impl FnOnce() + Send + 'static,
    ) {
        let mut state = self.state.lock();
        if !state.engine.is_open() {
            // The timer thread has exited.
            drop(state);
            return callback();
        }
        state.timer_callbacks.insert((due, id), Box::new(callback));
        self.unlock(state);
    }

    pub fn shutdown(self: &Arc<Self>) {
        self.is_shut_down.store(true, Ordering::Release);
        self.update_engine(Engine::shutdown);
    }

    /// Shuts down and makes every holder lost, in one step.
    pub fn revoke(self: &Arc<Self>) {
        self.is_shut_down.store(true, Ordering::Release);
        self.update_engine(Engine::revoke);
    }

    pub fn is_shut_down(&self) -> bool {
        self.is_shut_down.load(Ordering::Acquire)
    }

    /// Releases the mutex, and wakes the timer thread if a timer is due before `timer_due`.
    fn unlock(&self, mut state: MutexGuard<'_, DriverState>) {
        let due = state.next_due();
        let must_wake_timer = due < state.timer_due || !state.engine.is_open();
        state.timer_due = state.timer_due.min(due);
        drop(state);
        if must_wake_timer {
            self.timer_condvar.notify_one();
        }
    }

    fn run_timer_thread(self: Arc<Self>) {
        let mut state = self.state.lock();
        while state.engine.is_open() {
            let now = clock::now();
            state.timer_due = state.next_due();
            if state.next_callback_due() <= now
                && let Some((_, callback)) = state.timer_callbacks.pop_first()
            {
                MutexGuard::unlocked(&mut state, callback);
            }
            // This check also follows a callback, so that many callbacks cannot starve the
            // heartbeat.
            if state.engine.poll_timeout() <= now {
                MutexGuard::unlocked(&mut state, || self.handle_input(Input::Timeout));
            } else if state.timer_due > now {
                let timeout = state.timer_due - now;
                self.timer_condvar.wait_for(&mut state, timeout);
            }
        }
        // A callback may own a guard, whose drop locks `state`.
        let timer_callbacks = std::mem::take(&mut state.timer_callbacks);
        drop(state);
        drop(timer_callbacks);
    }

    fn handle_input(self: &Arc<Self>, input: Input) {
        self.update_engine(|engine, now| engine.handle_input(now, input));
    }

    /// Starts one connection attempt.
    fn connect(self: &Arc<Self>, id: ConnectionId, target: ConnectTarget, key: Option<SessionKey>) {
        let weak = Arc::downgrade(self);
        let events: Events = Arc::new(move |event| {
            Weak::upgrade(&weak).inspect(|driver| driver.handle_input(Input::Event(id, event)));
        });
        let driver = self.clone();
        let is_needed =
            Box::new(move || driver.read_engine(|engine| engine.is_attempt_pending(id)));
        let driver = self.clone();
        let on_result: OnResult = Box::new(move |result| {
            driver.update_state(|state, now| {
                let info = result.map(|Opened { connection, info }| {
                    state.connections.insert(id, connection);
                    info
                });
                state.engine.handle_input(now, Input::ConnectResult(id, info));
            });
        });
        let lease_remaining = self.read_engine(|engine| engine.get_holder_lease(clock::now()));
        let attempt =
            ConnectAttempt { target, resume: key, lease_remaining, is_needed, events, on_result };
        self.connector.clone().connect(attempt);
    }
}

impl DriverState {
    /// Takes the engine's outputs, and returns the condvars to notify and the I/O to perform.
    fn resolve_outputs(&mut self) -> (Vec<Arc<Condvar>>, Vec<IoAction>) {
        let (mut condvars, mut actions) = (Vec::new(), Vec::new());
        let mut outputs = self.engine.poll_outputs().into_iter().peekable();
        while let Some(output) = outputs.next() {
            match output {
                Output::Send(id, request_id, request) => {
                    // Requests that are sent together can share a `multi`.
                    let mut requests = vec![(request_id, request)];
                    let is_same_connection =
                        |next: &Output| matches!(next, Output::Send(other, ..) if *other == id);
                    while let Some(Output::Send(_, request_id, request)) =
                        outputs.next_if(is_same_connection)
                    {
                        requests.push((request_id, request));
                    }
                    let connection = self.connections.get(&id).cloned();
                    actions
                        .extend(connection.map(|connection| IoAction::Send(connection, requests)));
                }
                Output::Withdraw(id, request_id) => {
                    let connection = self.connections.get(&id).cloned();
                    actions.extend(
                        connection.map(|connection| IoAction::Withdraw(connection, request_id)),
                    );
                }
                Output::RetainWatches(id, scope) => {
                    let connection = self.connections.get(&id).cloned();
                    actions.extend(
                        connection.map(|connection| IoAction::RetainWatches(connection, scope)),
                    );
                }
                Output::Close(id) => {
                    actions.extend(self.connections.remove(&id).map(IoAction::Close))
                }
                Output::Detach(id) => {
                    actions.extend(self.connections.remove(&id).map(IoAction::Detach))
                }
                Output::Connect(id, target, key) => {
                    actions.push(IoAction::Connect(id, target, key))
                }
                Output::Log(level, text) => actions.push(IoAction::Log(level, text)),
                Output::Wake(key) => {
                    condvars.extend(self.waiters.get(&key).map(|(condvar, _)| condvar.clone()));
                    self.callbacks.wake(key);
                }
                Output::WakeAll => {
                    condvars.extend(self.waiters.values().map(|(condvar, _)| condvar.clone()))
                }
                Output::Lost(id) => self.callbacks.losses.report(id),
            }
        }
        self.callbacks.states.observe(State::from_engine(&self.engine));
        (condvars, actions)
    }

    fn next_due(&self) -> Time {
        self.engine.poll_timeout().min(self.next_callback_due())
    }

    fn next_callback_due(&self) -> Time {
        match self.timer_callbacks.first_key_value() {
            // After a shutdown no thread can use a `BatchedMutex`, so its lock is released now.
            Some(_) if self.engine.is_shut_down() => Time::ZERO,
            first => first.map_or(Time::MAX, |(key, _)| key.0),
        }
    }
}
