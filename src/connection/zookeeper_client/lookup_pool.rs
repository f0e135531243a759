//! Keeps the name lookups that the crate makes under TLS from hanging at the thread limit.
//!
//! They run on the process-wide pool of `blocking` 1.7. If that pool needs a thread and none can
//! start, it retries in a loop until one does, and blocks the I/O thread meanwhile
//! (<https://github.com/smol-rs/blocking/issues/79>). So each lookup has one of two protections:
//!
//! - A placeholder thread has started, and exits soon. That frees a thread for the loop, if there is one.
//! - No thread could start, so the pool is capped until it has taken the lookup. The cap is one
//!   thread, plus one for each placeholder that has started since.

use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use parking_lot::Mutex;
use zookeeper_client as zk;

use crate::Error;

const PLACEHOLDER_LIFETIME: Duration = Duration::from_millis(200);
/// The pool's maximum cannot be read. It starts as this variable's value, or else as the default.
const MAX_THREADS_VARIABLE: &str = "BLOCKING_MAX_THREADS";
const DEFAULT_MAX_THREADS: NonZeroUsize = NonZeroUsize::new(500).unwrap();

static PROTECTION: Mutex<Protection> = Mutex::new(Protection {
    placeholder_started_at: None,
    capped_lookup_count: 0,
    thread_cap: NonZeroUsize::MIN,
});

struct Protection {
    placeholder_started_at: Option<Instant>,
    /// The pool is capped while this is above zero.
    capped_lookup_count: usize,
    thread_cap: NonZeroUsize,
}

/// Protects a lookup that is submitted between this guard's creation and its drop.
pub(super) struct LookupGuard {
    is_capped: bool,
}

/// Starts the pool's first thread, which a capped pool needs, and which never exits. Later calls do
/// nothing.
pub(super) fn start_pool() -> Result<(), Error> {
    let mut protection = PROTECTION.lock();
    if protection.placeholder_started_at.is_none() {
        protection.start_placeholder().map_err(Error::from_spawn_failure)?;
        blocking::unblock(|| ()).detach();
    }
    Ok(())
}

/// Runs `session`, and protects the lookup with which the crate's task begins to reconnect.
///
/// The task makes that lookup in the poll that finds the connection closed. The only code that
/// can run before it is a waker for the change of `state`.
pub(super) async fn protect_reconnect(mut state: zk::StateWatcher, session: impl Future) {
    let guard_slot = Arc::new(GuardOnWake::default());
    let mut state_change = pin!(state.changed());
    _ = state_change.as_mut().poll(&mut Context::from_waker(&Waker::from(guard_slot.clone())));
    session.await;
}

#[derive(Default)]
struct GuardOnWake(OnceLock<LookupGuard>);

impl Wake for GuardOnWake {
    fn wake(self: Arc<Self>) {
        self.0.get_or_init(LookupGuard::new);
    }
}

impl LookupGuard {
    pub fn new() -> Self {
        let mut protection = PROTECTION.lock();
        let has_placeholder = protection.start_placeholder().is_ok();
        // A lookup that waits in a capped pool could outlast its placeholder.
        let is_capped = !has_placeholder || protection.capped_lookup_count > 0;
        if is_capped {
            protection.capped_lookup_count += 1;
            blocking::set_max_blocking_threads(protection.thread_cap);
        }
        Self { is_capped }
    }
}

impl Drop for LookupGuard {
    fn drop(&mut self) {
        if self.is_capped {
            // The pool takes its tasks in order, so this one runs when the lookup has been taken.
            blocking::unblock(|| PROTECTION.lock().finish_capped_lookup()).detach();
        }
    }
}

impl Protection {
    /// Does nothing if a placeholder has at least half of its lifetime left.
    fn start_placeholder(&mut self) -> io::Result<()> {
        let age = self.placeholder_started_at.map(|started_at| started_at.elapsed());
        if age.is_none_or(|age| age > PLACEHOLDER_LIFETIME / 2) {
            let started_at = Instant::now();
            let builder = thread::Builder::new().name("zk-mutex-spare".to_owned());
            if let Err(error) = builder.spawn(|| thread::sleep(PLACEHOLDER_LIFETIME)) {
                self.thread_cap = NonZeroUsize::MIN;
                return Err(error);
            }
            self.thread_cap = self.thread_cap.saturating_add(1);
            self.placeholder_started_at = Some(started_at);
        }
        Ok(())
    }

    fn finish_capped_lookup(&mut self) {
        self.capped_lookup_count -= 1;
        if self.capped_lookup_count == 0 {
            let configured = env::var(MAX_THREADS_VARIABLE).ok().and_then(|text| text.parse().ok());
            blocking::set_max_blocking_threads(configured.unwrap_or(DEFAULT_MAX_THREADS));
        }
    }
}
