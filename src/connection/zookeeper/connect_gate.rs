//! Allows one connection attempt at a time for each address.
//!
//! An attempt costs the server three consecutive fsyncs, and the `ConnectScheduler` starts further
//! attempts in the meantime. On a slow disk, each attempt would wait for the fsyncs of the others
//! until the lease had expired.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use crate::Error;

#[derive(Default)]
pub(super) struct ConnectGate {
    /// When the permit for each address expires.
    deadlines: Mutex<FxHashMap<SocketAddr, Instant>>,
    released: Condvar,
}

/// Gives one attempt exclusive use of an address, until it is dropped or expires.
pub(super) struct ConnectPermit<'a> {
    gate: &'a ConnectGate,
    address: SocketAddr,
    deadline: Instant,
}

impl ConnectGate {
    /// Fails like [`Self::acquire`] if another attempt has the permit for `address`.
    pub fn ensure_free(&self, address: SocketAddr) -> Result<(), Error> {
        self.acquire(address, Duration::ZERO).map(drop)
    }

    /// Fails if another attempt has the permit, but only after that permit has ended. An earlier
    /// failure would make the `ConnectScheduler` skip a server that is about to respond.
    pub fn acquire(
        &self,
        address: SocketAddr,
        duration: Duration,
    ) -> Result<ConnectPermit<'_>, Error> {
        let (mut deadlines, now) = (self.deadlines.lock(), Instant::now());
        if let Some(deadline) = deadlines.get(&address).copied().filter(|deadline| now < *deadline)
        {
            self.released.wait_while_until(
                &mut deadlines,
                |deadlines| deadlines.get(&address) == Some(&deadline),
                deadline,
            );
            return Err(Error::Unavailable("it is slow to open a session".to_owned()));
        }
        let deadline = now + duration;
        deadlines.insert(address, deadline);
        Ok(ConnectPermit { gate: self, address, deadline })
    }
}

impl Drop for ConnectPermit<'_> {
    fn drop(&mut self) {
        let mut deadlines = self.gate.deadlines.lock();
        if deadlines.get(&self.address) == Some(&self.deadline) {
            deadlines.remove(&self.address);
        }
        self.gate.released.notify_all();
    }
}
