//! A lock path that a client of this library shares with a peer.

use zk_mutex::{Client, ZkMutex, ZkRwLock};

use crate::peer::{Library, PeerLocks};
use crate::support::{
    Admin, Relay, Server, TEST_TIMEOUT, Task, builder, round_trip, unique_path, wait_until,
    wait_until_reconnected,
};

pub struct Fixture {
    pub peer: PeerLocks,
    pub client: Client,
    pub path: String,
    pub admin: Admin,
    relay: Relay,
}

impl Fixture {
    pub fn with(library: Library) -> Self {
        let (server, path) = (Server::shared(), unique_path("shared"));
        let (relay, admin) = (Relay::to(server.addr()), Admin::connect(server.hosts()));
        let client = builder(relay.hosts()).connect().unwrap();
        if matches!(library, Library::ZookeeperClient) {
            // With default options, that library's `lock` does not create the directory.
            drop(ZkMutex::new(&client, &path, ()).unwrap().lock().unwrap());
        }
        Self { peer: PeerLocks::on(library, &path), client, path, relay, admin }
    }

    pub fn create_mutex(&self) -> ZkMutex<()> {
        ZkMutex::new(&self.client, &self.path, ()).unwrap()
    }

    pub fn create_rw_lock(&self) -> ZkRwLock<()> {
        ZkRwLock::new(&self.client, &self.path, ()).unwrap()
    }

    #[track_caller]
    pub fn wait_for_nodes(&self, count: usize) -> Vec<String> {
        self.admin.wait_for_children(&self.path, count)
    }

    /// Waits until there are two nodes, and the name of the first contains `marker`.
    #[track_caller]
    pub fn wait_until_first_node_is(&self, marker: &str) {
        wait_until(marker, TEST_TIMEOUT, || self.wait_for_nodes(2)[0].contains(marker));
    }

    /// Spawns `work`, and returns once the path has `node_count` nodes.
    #[track_caller]
    pub fn spawn<T: Send + 'static>(
        &self,
        node_count: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Task<T> {
        let task = Task::spawn(work);
        self.wait_for_nodes(node_count);
        task
    }

    /// Cuts the connection of `client`, and waits until its node is restored at `index` in the
    /// queue of two.
    #[track_caller]
    pub fn reconnect(&self, index: usize) {
        let mut nodes = self.wait_for_nodes(2);
        self.relay.cut();
        let is_connected = || round_trip(&self.client);
        nodes[index] = wait_until_reconnected(&self.admin, &self.path, &nodes[index], is_connected);
        assert_eq!(self.wait_for_nodes(2), nodes);
    }
}
