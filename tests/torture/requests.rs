//! The ways in which a request can end.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::{block_on, poll_once};
use zk_mutex::{Error, Request, TryLockError};

/// Waits for, awaits, cancels or drops `request`, at random. Returns `WouldBlock` if the request
/// was abandoned.
pub fn complete_request<G>(mut request: Request<G>, rng: &mut Rng) -> Result<G, TryLockError> {
    // The delays range from before the create to well after the grant.
    let delay = Duration::from_micros(1 << rng.u8(5..17));
    match rng.u8(..6) {
        0 => Ok(request.wait()?),
        1 => Ok(block_on(request)?),
        2 => request.wait_for(delay),
        3 => wait_while_cancelled(request, delay),
        4 => match block_on(poll_once(&mut request)) {
            Some(outcome) => Ok(outcome?),
            None => drop_after(request, delay),
        },
        _ => drop_after(request, delay),
    }
}

fn wait_while_cancelled<G>(request: Request<G>, delay: Duration) -> Result<G, TryLockError> {
    let canceller = request.canceller();
    // A cancellation after the grant must not affect the guard.
    thread::spawn(move || {
        thread::sleep(delay);
        canceller.cancel();
    });
    match request.wait() {
        Err(Error::Cancelled) => Err(TryLockError::WouldBlock),
        outcome => Ok(outcome?),
    }
}

fn drop_after<G>(request: Request<G>, delay: Duration) -> Result<G, TryLockError> {
    thread::sleep(delay);
    drop(request);
    Err(TryLockError::WouldBlock)
}
