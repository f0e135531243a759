//! Passes the connection attempts of all clients in the process through one [`AttemptQueue`].
//!
//! One thread starts the attempts. A resume bypasses it: its lease is already shortened, and it
//! follows a connection that worked.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{io, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::attempt_queue::{AttemptQueue, ClientId, Permit};
use super::{ConnectAttempt, Connector, OnResult};
use crate::Error;
use crate::process_shared::ProcessShared;

static LIMITER_THREAD: ProcessShared<LimiterThread> = ProcessShared::new();

/// Returns a connector whose attempts wait for a permit before `backend` gets them.
pub(super) fn limit_attempts(backend: Arc<dyn Connector>) -> Result<Arc<dyn Connector>, Error> {
    static NEXT_CLIENT_ID: AtomicU64 = AtomicU64::new(0);
    let client = ClientId(NEXT_CLIENT_ID.fetch_add(1, Ordering::Relaxed));
    let thread = LIMITER_THREAD.get_or_start(LimiterThread::start)?;
    Ok(Arc::new(LimitedConnector { servers: backend.servers(), backend, client, thread }))
}

struct LimitedConnector {
    backend: Arc<dyn Connector>,
    servers: Vec<String>,
    client: ClientId,
    thread: Arc<LimiterThread>,
}

/// The thread exits when this handle is dropped.
struct LimiterThread(Arc<Limiter>);

struct Limiter {
    state: Mutex<LimiterState>,
    changed: Condvar,
}

struct LimiterState {
    queue: AttemptQueue<QueuedAttempt>,
    is_stopped: bool,
}

struct QueuedAttempt {
    backend: Arc<dyn Connector>,
    attempt: ConnectAttempt,
    queued_at: Instant,
}

impl Connector for LimitedConnector {
    fn servers(&self) -> Vec<String> {
        self.servers.clone()
    }

    #[cfg(feature = "serde")]
    fn has_multi(&self) -> bool {
        self.backend.has_multi()
    }

    #[cfg(feature = "serde")]
    fn acl_bytes(&self) -> usize {
        self.backend.acl_bytes()
    }

    fn connect(self: Arc<Self>, attempt: ConnectAttempt) {
        let backend = self.backend.clone();
        if attempt.resume.is_some() {
            return backend.connect(attempt);
        }
        let (server, lease) = (&self.servers[attempt.target.server], attempt.lease_remaining);
        let queued = QueuedAttempt { backend, attempt, queued_at: Instant::now() };
        self.thread.0.update_queue(|queue| {
            queue.push(queued, server, self.client, lease, Instant::now());
        });
    }
}

impl LimiterThread {
    fn start() -> io::Result<Self> {
        let state = LimiterState { queue: AttemptQueue::new(), is_stopped: false };
        let limiter = Arc::new(Limiter { state: Mutex::new(state), changed: Condvar::new() });
        let handle = Self(limiter.clone());
        thread::Builder::new().name("zk-mutex-limiter".to_owned()).spawn(move || limiter.run())?;
        Ok(handle)
    }
}

impl Drop for LimiterThread {
    fn drop(&mut self) {
        self.0.state.lock().is_stopped = true;
        self.0.changed.notify_one();
    }
}

impl Limiter {
    fn run(self: Arc<Self>) {
        let mut state = self.state.lock();
        while !state.is_stopped {
            let ready = state.queue.take_ready(Instant::now());
            if !ready.is_empty() {
                MutexGuard::unlocked(&mut state, || {
                    for (queued, permit) in ready {
                        self.start_attempt(queued, permit);
                    }
                });
            } else if let Some(expiry) = state.queue.next_expiry() {
                self.changed.wait_until(&mut state, expiry);
            } else {
                self.changed.wait(&mut state);
            }
        }
    }

    fn start_attempt(self: &Arc<Self>, queued: QueuedAttempt, permit: Permit) {
        let QueuedAttempt { backend, attempt, queued_at } = queued;
        if !(attempt.is_needed)() {
            return self.update_queue(|queue| queue.release(&permit));
        }
        let (limiter, report_result) = (self.clone(), attempt.on_result);
        let start_delay = queued_at.elapsed();
        let on_result: OnResult = Box::new(move |mut result| {
            if let Ok(opened) = &mut result {
                opened.info.start_delay = start_delay;
            }
            limiter.update_queue(|queue| match result {
                Ok(_) => queue.record_success(&permit, Instant::now()),
                Err(_) => queue.record_failure(&permit),
            });
            report_result(result);
        });
        backend.connect(ConnectAttempt { on_result, ..attempt });
    }

    fn update_queue(&self, update: impl FnOnce(&mut AttemptQueue<QueuedAttempt>)) {
        update(&mut self.state.lock().queue);
        self.changed.notify_one();
    }
}
