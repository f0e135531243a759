//! One server whose snapshots a test can pause, with clients behind a relay.

use std::collections::BTreeMap;

use zk_mutex::{Client, ClientBuilder};
use zookeeper_client::Stat;

use crate::support::snapshots::{PausedSnapshot, SnapshotControl};
use crate::support::{self, Admin, Options, Port, Relay, Server, TEST_TIMEOUT};

const USER: &str = "billing";
const PASSWORD: &str = "secret";

/// The data and `Stat` of each node that listings reach, by path.
type Tree = BTreeMap<String, (String, Stat)>;

pub struct Fixture {
    /// Has the identity of [`connect_with_credentials`](Self::connect_with_credentials), and
    /// creates nodes with the open ACL.
    pub admin: Admin,
    pub relay: Relay,
    pub server: Server,
    control: SnapshotControl,
    _peer_ports: [Port; 2],
}

/// Returns a builder whose session outlasts a restart of the server.
pub fn configure_client(hosts: &str) -> ClientBuilder {
    support::builder(hosts).session_timeout(TEST_TIMEOUT).connect_timeout(TEST_TIMEOUT)
}

impl Fixture {
    /// Starts an ensemble of one server.
    pub fn start() -> Self {
        let control = SnapshotControl::reserve();
        let [quorum_port, election_port] = [Port::reserve(), Port::reserve()];
        let options = Options::default().config("standaloneEnabled=false").config(format!(
            "server.1={}:{}",
            quorum_port.addr(),
            election_port.number()
        ));
        let server = Server::with(control.configure_server(options));
        Self {
            admin: Admin::connect_as(server.hosts(), USER, PASSWORD),
            relay: Relay::to(server.addr()),
            server,
            control,
            _peer_ports: [quorum_port, election_port],
        }
    }

    /// Connects through the relay.
    pub fn connect(&self) -> Client {
        configure_client(&self.relay.hosts()).connect().unwrap()
    }

    /// Connects through the relay with `digest_auth`, so that the client's nodes get their own ACL.
    pub fn connect_with_credentials(&self) -> Client {
        configure_client(&self.relay.hosts()).digest_auth(USER, PASSWORD).connect().unwrap()
    }

    pub fn start_snapshot(&self) -> PausedSnapshot {
        self.control.start_snapshot()
    }

    /// Restarts the server, and asserts that every node is as it was before.
    #[track_caller]
    pub fn assert_restart_preserves_tree(&self) {
        // Disconnected clients cannot change the tree between the two reads.
        self.relay.refuse();
        let expected = self.read_tree();
        self.server.restart();
        assert_eq!(self.read_tree(), expected, "the restart changed the tree");
        self.relay.heal();
    }

    fn read_tree(&self) -> Tree {
        let mut tree = Tree::new();
        let mut pending_paths = self.admin.children("/");
        pending_paths.retain(|name| name != "zookeeper");
        pending_paths.iter_mut().for_each(|name| name.insert(0, '/'));
        while let Some(path) = pending_paths.pop() {
            let children = self.admin.children(&path);
            pending_paths.extend(children.iter().map(|name| format!("{path}/{name}")));
            let data = String::from_utf8(self.admin.data(&path)).unwrap();
            let stat = self.admin.stat(&path).unwrap();
            tree.insert(path, (data, stat));
        }
        tree
    }
}
