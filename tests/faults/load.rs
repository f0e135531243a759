//! Threads that acquire one lock in a loop, and check mutual exclusion and fencing token order.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use zk_mutex::{Client, Error, ZkMutex};

use crate::fixture::create_mutex;
use crate::support::{TEST_TIMEOUT, Task, wait_until};

const THREADS_PER_CLIENT: usize = 3;
const HOLD: Duration = Duration::from_millis(20);

#[derive(Default)]
struct LoadState {
    /// The token of the latest valid holder.
    token: i64,
    hold_count: usize,
    loss_count: usize,
    stop: bool,
}

pub struct Load {
    state: Arc<Mutex<LoadState>>,
    threads: Vec<Task<()>>,
}

impl Load {
    pub fn start(clients: &[Client], path: &str) -> Self {
        let state = Arc::<Mutex<LoadState>>::default();
        let spawn = |client| {
            let (mutex, state) = (create_mutex(client, path), state.clone());
            Task::spawn(move || {
                while !state.lock().stop {
                    match hold_and_check(&mutex, &state) {
                        Ok(()) => state.lock().hold_count += 1,
                        Err(Error::Lost) => state.lock().loss_count += 1,
                        Err(error) => panic!("{error}"),
                    }
                }
            })
        };
        let threads = clients.iter().flat_map(|c| [c; THREADS_PER_CLIENT]).map(spawn).collect();
        Self { state, threads }
    }

    /// Waits until the number of completed holds has grown by twice the thread count.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let target_holds = self.state.lock().hold_count + 2 * self.threads.len();
        wait_until("the load makes progress", TEST_TIMEOUT, || {
            assert!(!self.threads.iter().any(Task::is_done), "a thread of the load failed");
            self.state.lock().hold_count >= target_holds
        });
    }

    /// Stops the threads, and returns the number of holds that were lost.
    #[track_caller]
    pub fn finish(self) -> usize {
        self.wait_for_progress();
        self.state.lock().stop = true;
        self.threads.into_iter().for_each(Task::join);
        self.state.lock().loss_count
    }
}

// The checks run with `state` locked, and loss is permanent, so a second holder is always detected.
fn hold_and_check(mutex: &ZkMutex<()>, state: &Mutex<LoadState>) -> Result<(), Error> {
    let guard = mutex.lock().expect("lock must block through every fault");
    let token = guard.fencing_token()?;
    {
        let mut state = state.lock();
        guard.ensure_held()?;
        assert!(token > state.token, "token {token} follows {}", state.token);
        state.token = token;
    }
    thread::sleep(HOLD);
    let state = state.lock();
    guard.ensure_held()?;
    assert_eq!(state.token, token, "two holders at once");
    Ok(())
}
