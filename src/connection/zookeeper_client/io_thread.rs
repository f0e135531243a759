//! The one thread on which all connections and connection attempts of this backend run.
//!
//! The crate's sockets share one reactor, which only one thread can wait on. With a thread for each
//! connection, that thread would have to wake another for nearly every reply. The futures that are
//! ready take turns, and none may block.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use async_io::Timer;
use futures::channel::mpsc::{self, UnboundedSender};
use futures::future::{self, Either, LocalBoxFuture};
use futures::{FutureExt, StreamExt};

use crate::Error;
use crate::process_shared::ProcessShared;

type FutureFactory = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

static IO_THREAD: ProcessShared<IoThread> = ProcessShared::new();

/// Each connector and each future keeps this handle alive, and the thread exits when it is dropped.
pub(super) struct IoThread(UnboundedSender<FutureFactory>);

impl IoThread {
    pub fn get_shared() -> Result<Arc<Self>, Error> {
        IO_THREAD.get_or_start(Self::start)
    }

    /// Runs the future that `create_future` returns. A panic ends only that future.
    pub fn spawn<F>(self: &Arc<Self>, create_future: impl FnOnce() -> F + Send + 'static)
    where
        F: Future<Output = ()> + 'static,
    {
        let keep_alive = self.clone();
        let factory = move || create_future().map(move |()| drop(keep_alive)).boxed_local();
        // The receiver outlives every sender.
        _ = self.0.unbounded_send(Box::new(factory));
    }

    fn start() -> io::Result<Self> {
        // A reactor thread that gets no descriptor dies, and is never started again.
        drop((io::pipe()?, io::pipe()?));
        // The first timer starts the reactor, which panics if it gets no thread or no descriptor.
        catch_unwind(|| Timer::after(Duration::from_secs(1)).now_or_never())
            .map_err(|_| io::Error::other("the process is out of threads or file descriptors"))?;

        let (sender, factories) = mpsc::unbounded::<FutureFactory>();
        let run_future =
            |factory: FutureFactory| AssertUnwindSafe(factory()).catch_unwind().map(drop);
        // This `block_on` waits on the sockets itself, which saves a context switch for each reply.
        let event_loop =
            move || async_io::block_on(factories.for_each_concurrent(None, run_future));
        thread::Builder::new().name("zk-mutex-io".to_owned()).spawn(event_loop)?;
        Ok(Self(sender))
    }
}

/// Returns `None` if `future` has not finished after `timeout`.
pub(super) async fn run_with_timeout<F: Future>(timeout: Duration, future: F) -> Option<F::Output> {
    match future::select(pin!(future), Timer::after(timeout)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
