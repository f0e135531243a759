//! Disables Nagle's algorithm on a socket that a client crate does not expose.
//!
//! With Nagle's algorithm, a request waits for the reply to the previous one, as a listing does
//! after its create. The crates do not set `TCP_NODELAY`. But a new socket gets the lowest free
//! descriptor, so the descriptors that are free just before the crate opens it identify it. A
//! failure affects only latency.

use std::net::SocketAddr;
#[cfg(unix)]
use std::os::{
    fd::{AsRawFd, RawFd},
    unix::net::UnixDatagram,
};

#[cfg(unix)]
use socket2::SockRef;

/// This many free descriptors are observed, since other threads may take the lowest ones first.
#[cfg(unix)]
const OBSERVED_DESCRIPTOR_COUNT: usize = 3;
/// The most descriptors that are searched if another thread has freed a lower one in the meantime.
#[cfg(unix)]
const MAX_SEARCHED_DESCRIPTORS: RawFd = 1024;

/// Finds the socket that a crate opens for one connection.
#[derive(Default)]
pub(super) struct SocketFinder {
    /// The descriptors that became TCP sockets during [`Self::observe`], lowest first.
    #[cfg(unix)]
    new_sockets: Vec<RawFd>,
    #[cfg(unix)]
    highest_observed: RawFd,
}

#[cfg(unix)]
impl SocketFinder {
    /// Runs `action`, which may open the socket.
    pub fn observe<R>(&mut self, action: impl FnOnce() -> R) -> R {
        if !self.new_sockets.is_empty() {
            return action();
        }
        let placeholders = [(); OBSERVED_DESCRIPTOR_COUNT].map(|()| UnixDatagram::unbound());
        let free: Vec<_> = placeholders.iter().flatten().map(AsRawFd::as_raw_fd).collect();
        drop(placeholders);
        let result = action();
        self.highest_observed = free.iter().copied().fold(self.highest_observed, RawFd::max);
        self.new_sockets = free.into_iter().filter(uses_nagle).collect();
        result
    }

    /// Call it once the socket is connected to an address that meets `is_server`.
    pub fn disable_nagle(&self, is_server: impl Fn(SocketAddr) -> bool) {
        let is_match = |descriptor: &RawFd| {
            let peer = SockRef::from(descriptor).peer_addr().ok().and_then(|peer| peer.as_socket());
            peer.is_some_and(&is_server) && uses_nagle(descriptor)
        };
        let observed = self.new_sockets.iter().copied().find(is_match);
        if let Some(descriptor) = observed.or_else(|| self.search_lower_descriptors(is_match)) {
            _ = SockRef::from(&descriptor).set_nodelay(true);
        }
    }

    /// The socket is among the lower descriptors, so a single match cannot be another library's.
    fn search_lower_descriptors(&self, is_match: impl Fn(&RawFd) -> bool) -> Option<RawFd> {
        if self.highest_observed > MAX_SEARCHED_DESCRIPTORS {
            return None;
        }
        let mut matches = (0..self.highest_observed).filter(is_match);
        matches.next().filter(|_| matches.next().is_none())
    }
}

/// False for a descriptor that is closed, or is no TCP socket.
#[cfg(unix)]
fn uses_nagle(descriptor: &RawFd) -> bool {
    SockRef::from(descriptor).nodelay().is_ok_and(|nodelay| !nodelay)
}

#[cfg(not(unix))]
impl SocketFinder {
    pub fn observe<R>(&mut self, action: impl FnOnce() -> R) -> R {
        action()
    }

    pub fn disable_nagle(&self, _is_server: impl Fn(SocketAddr) -> bool) {}
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn unobserved_socket_changes_only_if_it_is_the_single_match() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let [own_socket, other_socket] = [(); 2].map(|()| TcpStream::connect(server).unwrap());
        let finder =
            SocketFinder { new_sockets: Vec::new(), highest_observed: MAX_SEARCHED_DESCRIPTORS };

        finder.disable_nagle(|peer| peer == server);
        assert!(!own_socket.nodelay().unwrap() && !other_socket.nodelay().unwrap());

        other_socket.set_nodelay(true).unwrap();
        finder.disable_nagle(|peer| peer == server);
        assert!(own_socket.nodelay().unwrap());
    }
}
