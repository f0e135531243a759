//! A closure on its own thread. Unlike a scoped thread, it cannot hang a failing test.

use std::panic::resume_unwind;
use std::thread::{self, JoinHandle};

use super::{WAIT_TIMEOUT, wait_until};

pub struct Task<T>(JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(work: impl FnOnce() -> T + Send + 'static) -> Self {
        let name = format!("task of {}", thread::current().name().unwrap_or("a test"));
        Self(thread::Builder::new().name(name).spawn(work).expect("start a thread"))
    }

    pub fn is_done(&self) -> bool {
        self.0.is_finished()
    }

    /// Returns the result, which must arrive within [`WAIT_TIMEOUT`], or resumes the task's panic.
    #[track_caller]
    pub fn join(self) -> T {
        wait_until("the task ends", WAIT_TIMEOUT, || self.is_done());
        self.0.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}
