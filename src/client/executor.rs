//! Threads for user code, which may block or panic. A thread that renews a lease must neither run
//! nor drop such code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use log::Level;
use parking_lot::Mutex;

use crate::{Error, logging};

pub(crate) type Callback = Box<dyn FnOnce() + Send>;

/// Runs callbacks in order on one thread. The thread starts on demand, and exits after the last
/// callback once the executor is dropped.
pub(super) struct Executor {
    name: &'static str,
    sender: Sender<Callback>,
    /// The receiver is shared, so that queued callbacks survive a failure to start the thread.
    receiver: Arc<Mutex<Receiver<Callback>>>,
    is_started: bool,
}

impl Executor {
    pub fn new(name: &'static str) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { name, sender, receiver: Arc::new(Mutex::new(receiver)), is_started: false }
    }

    /// Starts the thread, unless it is running.
    pub fn start(&mut self) -> Result<(), Error> {
        if !self.is_started {
            let receiver = self.receiver.clone();
            spawn_thread(self.name, move || receiver.lock().iter().for_each(run_catching_panic))?;
            self.is_started = true;
        }
        Ok(())
    }

    /// Queues `callback`, and does not block. If the thread cannot be started, the next call
    /// retries.
    pub fn run(&mut self, callback: impl FnOnce() + Send + 'static) {
        _ = self.sender.send(Box::new(callback));
        if let Err(error) = self.start() {
            logging::log(Level::Error, &format_args!("a callback is delayed: {error}"));
        }
    }
}

/// Runs `callback` and discards any panic, which the panic hook has already reported.
pub(super) fn run_catching_panic(callback: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(callback));
}

pub(super) fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let result = thread::Builder::new().name(name.to_owned()).spawn(body);
    result.map(drop).map_err(Error::from_spawn_failure)
}
