//! The servers and the relay of each topology.

use std::slice;

use zookeeper_client::CreateMode;

use crate::common::{ROUND_TRIP, create_production_options, tree};
use crate::plan::{Implementation, Topology};
use crate::support::secure::{SecureServer, Security};
use crate::support::{Admin, Ensemble, Relay, Server};

pub struct Deployment {
    admin: Admin,
    kind: Kind,
}

enum Kind {
    Single(Box<Server>, Relay),
    Ensemble(Box<Ensemble>),
    Netty(Box<SecureServer>),
}

impl Deployment {
    pub fn start(topology: Topology) -> Self {
        let kind = match topology {
            Topology::Loopback | Topology::Relay => {
                let server = Server::with(create_production_options());
                let relay = Relay::opaque(server.addr());
                relay.set_round_trip(ROUND_TRIP);
                Kind::Single(server.into(), relay)
            }
            Topology::Ensemble => {
                Kind::Ensemble(Ensemble::with(create_production_options()).into())
            }
            Topology::Netty => {
                let security =
                    Security { options: create_production_options(), ..Security::default() };
                Kind::Netty(SecureServer::with(security).into())
            }
        };
        Self { admin: Admin::connect(kind.servers()[0].hosts()), kind }
    }

    pub fn servers(&self) -> &[Server] {
        self.kind.servers()
    }

    /// Returns the hosts that the clients of `implementation` use in round-robin order, and the CA
    /// file if they use TLS.
    pub fn get_endpoints(
        &self,
        topology: Topology,
        implementation: Implementation,
    ) -> (String, Option<String>) {
        match &self.kind {
            Kind::Single(_, relay) if topology == Topology::Relay => (relay.hosts(), None),
            Kind::Netty(secure) if implementation == Implementation::OursTls => {
                let ca = secure.write("ca.pem", &secure.authority.pem());
                (secure.tls_hosts(), Some(ca.display().to_string()))
            }
            // The leader answers sooner than a follower, so it is always last in the list.
            Kind::Ensemble(ensemble) => {
                let mut hosts: Vec<_> = self.servers().iter().map(Server::hosts).collect();
                hosts.rotate_left(ensemble.leader() + 1);
                (hosts.join(","), None)
            }
            _ => (self.servers()[0].hosts(), None),
        }
    }

    /// Creates `directory` with `locks` lock directories, the same for all implementations.
    pub fn prepare(&self, directory: &str, locks: usize) {
        if !self.admin.exists(directory) {
            self.admin.create(directory, "");
        }
        // The other children are stored values.
        let is_lock = |name: &&String| name.parse::<usize>().is_ok();
        let existing_count = self.admin.children(directory).iter().filter(is_lock).count();
        let missing: Vec<_> =
            (existing_count..locks).map(|lock| format!("{directory}/{lock}")).collect();
        tree::create(&self.admin, &missing, CreateMode::Persistent);
    }

    pub fn remove(&self, directory: &str) {
        tree::remove(&self.admin, directory);
    }
}

impl Kind {
    fn servers(&self) -> &[Server] {
        match self {
            Self::Single(server, _) => slice::from_ref(server),
            Self::Ensemble(ensemble) => ensemble.servers(),
            Self::Netty(secure) => slice::from_ref(&secure.server),
        }
    }
}
