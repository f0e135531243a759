//! Three real servers that form a quorum.

use std::array;

use parking_lot::{Condvar, Mutex};

use super::{Options, Port, Relay, Server, TEST_TIMEOUT, wait_until};

const SERVER_COUNT: usize = 3;

pub struct Ensemble {
    servers: [Server; SERVER_COUNT],
    /// For each server, the relays through which it follows a leader. Empty unless partitionable.
    leader_relays: [Vec<Relay>; SERVER_COUNT],
    _ports: [PeerPorts; SERVER_COUNT],
    _permit: Option<EnsemblePermit>,
}

/// A permit to run an ensemble. With more than two ensembles on two cores, a leader election takes
/// longer than a lease.
struct EnsemblePermit;

static AVAILABLE_PERMITS: Mutex<usize> = Mutex::new(2);
static PERMIT_RELEASED: Condvar = Condvar::new();

impl EnsemblePermit {
    fn acquire() -> Self {
        let mut available = AVAILABLE_PERMITS.lock();
        PERMIT_RELEASED.wait_while(&mut available, |available| *available == 0);
        *available -= 1;
        Self
    }
}

impl Drop for EnsemblePermit {
    fn drop(&mut self) {
        *AVAILABLE_PERMITS.lock() += 1;
        PERMIT_RELEASED.notify_one();
    }
}

struct PeerPorts {
    quorum: Port,
    election: Port,
}

impl Ensemble {
    pub fn start() -> Self {
        Self::with(Options::default())
    }

    /// Waits for an `EnsemblePermit`, starts three servers, and waits until all of them serve.
    pub fn with(options: Options) -> Self {
        Self::build(|_| options.clone(), false, Some(EnsemblePermit::acquire()))
    }

    /// As [`with`](Self::with), with `options` for each server index. The ensemble takes no permit,
    /// so a test may keep it indefinitely.
    pub fn with_each(options: impl Fn(usize) -> Options) -> Self {
        Self::build(options, false, None)
    }

    /// As [`with`](Self::with), for a test that calls [`isolate`](Self::isolate).
    pub fn partitionable(options: Options) -> Self {
        Self::build(|_| options.clone(), true, Some(EnsemblePermit::acquire()))
    }

    fn build(
        options: impl Fn(usize) -> Options,
        partitionable: bool,
        permit: Option<EnsemblePermit>,
    ) -> Self {
        let peers =
            array::from_fn(|_| PeerPorts { quorum: Port::reserve(), election: Port::reserve() });
        let mut leader_relays: [Vec<Relay>; SERVER_COUNT] = Default::default();
        let servers = array::from_fn(|own_index| {
            let mut options = options(own_index);
            for (peer_index, peer) in peers.iter().enumerate() {
                let mut quorum = peer.quorum.addr();
                if partitionable && peer_index != own_index {
                    let relay = Relay::to_peer(quorum);
                    quorum = relay.addr();
                    leader_relays[own_index].push(relay);
                }
                let (id, election) = (peer_index + 1, peer.election.number());
                options = options.config(format!("server.{id}={quorum}:{election}"));
            }
            Server::configure(options, own_index + 1)
        });
        let ensemble = Self { servers, leader_relays, _ports: peers, _permit: permit };
        ensemble.restart_all();
        ensemble
    }

    /// The connection string.
    pub fn hosts(&self) -> String {
        self.servers.each_ref().map(Server::hosts).join(",")
    }

    pub fn servers(&self) -> &[Server] {
        &self.servers
    }

    /// Waits for a leader, and returns its index.
    pub fn leader(&self) -> usize {
        let mut leader = None;
        wait_until("there is a leader", TEST_TIMEOUT, || {
            leader = self.servers.iter().position(|s| s.mode().as_deref() == Some("leader"));
            leader.is_some()
        });
        leader.expect("the wait ended")
    }

    pub fn kill(&self, index: usize) {
        self.servers[index].kill();
    }

    /// Restarts the server at `index`. Waits until it serves, unless too few servers run for a
    /// quorum.
    pub fn restart(&self, index: usize) {
        self.servers[index].launch();
        if self.servers.iter().filter(|server| server.is_running()).count() > SERVER_COUNT / 2 {
            self.servers[index].wait_until_serving();
        }
    }

    /// Restarts all servers, and waits until they serve.
    pub fn restart_all(&self) {
        self.servers.iter().for_each(Server::launch);
        self.servers.iter().for_each(Server::wait_until_serving);
    }

    /// Blocks all traffic between `follower` and its leader. The follower continues to answer reads
    /// for `syncLimit` ticks.
    pub fn isolate(&self, follower: usize) {
        assert!(!self.leader_relays[follower].is_empty(), "use Ensemble::partitionable");
        self.leader_relays[follower].iter().for_each(Relay::silence);
    }

    /// Undoes [`isolate`](Self::isolate).
    pub fn rejoin(&self, follower: usize) {
        self.leader_relays[follower].iter().for_each(Relay::heal);
    }
}
