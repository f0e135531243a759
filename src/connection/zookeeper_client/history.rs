//! What a client's earlier connection attempts tell the next ones.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::Error;
use crate::connection::ConnectTarget;

/// Several attempts can succeed together, and a resume follows any one of them.
const MAX_RECENT_ADDRESSES: usize = 8;
/// How long a server fails before it is probed, and the pause between probes.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct AttemptHistory {
    pub has_connected: bool,
    /// The addresses of the last successful attempts, newest first.
    recent_addresses: VecDeque<(ConnectTarget, SocketAddr)>,
    /// The servers that have failed without a cause since the last success.
    failures: FxHashMap<usize, ServerFailure>,
}

struct ServerFailure {
    last_cause: Option<Error>,
    /// `None` while a probe runs.
    next_probe_at: Option<Instant>,
}

impl AttemptHistory {
    pub fn record_success(&mut self) {
        self.has_connected = true;
        self.failures.clear();
    }

    pub fn record_address(&mut self, target: ConnectTarget, address: SocketAddr) {
        self.recent_addresses.push_front((target, address));
        self.recent_addresses.truncate(MAX_RECENT_ADDRESSES);
    }

    pub fn find_address(&self, target: ConnectTarget) -> Option<SocketAddr> {
        let entry = self.recent_addresses.iter().find(|(other, _)| *other == target);
        entry.map(|&(_, address)| address)
    }

    /// Returns what the last probe of `server` found.
    pub fn get_last_cause(&self, server: usize) -> Error {
        let cause = self.failures.get(&server).and_then(|failure| failure.last_cause.clone());
        cause.unwrap_or_else(|| {
            Error::Unavailable("the connection was refused, or ended in the handshake".to_owned())
        })
    }

    /// Records a failure, and returns whether the caller should probe `server` now.
    pub fn start_probe_if_due(&mut self, server: usize) -> bool {
        let now = Instant::now();
        let first_failure =
            ServerFailure { last_cause: None, next_probe_at: Some(now + PROBE_INTERVAL) };
        let failure = self.failures.entry(server).or_insert(first_failure);
        failure.next_probe_at.take_if(|due| *due <= now).is_some()
    }

    pub fn finish_probe(&mut self, server: usize, cause: Error) {
        // An attempt may have succeeded in the meantime.
        if let Some(failure) = self.failures.get_mut(&server) {
            failure.last_cause = Some(cause);
            failure.next_probe_at = Some(Instant::now() + PROBE_INTERVAL);
        }
    }
}
