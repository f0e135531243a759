//! Tracks an acquisition's lock node across the loss of its connection.

use std::time::{Duration, Instant};

use zk_mutex::Client;

use super::{Admin, WAIT_TIMEOUT, uses_zookeeper_crate, wait_until};

/// The path that [`round_trip`] reads. No test creates it.
pub const ROUND_TRIP_PATH: &str = "/round-trip";

/// How long an unchanged node takes to count as resumed. A migration starts with the connection.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the sequence number in the name `node`, which a replacement node shares.
pub fn get_sequence_suffix(node: &str) -> &str {
    &node[node.len() - 10..]
}

/// Whether a server answers one read by `client`. After a disconnect, that needs a new connection.
pub fn round_trip(client: &Client) -> bool {
    client.contenders(ROUND_TRIP_PATH).is_ok()
}

/// After a fault, waits until the client has reconnected and its current session owns the queue
/// position of `node`. Returns the name of the current node.
///
/// `is_connected` returns whether the client has connected since the fault.
#[track_caller]
pub fn wait_until_reconnected(
    admin: &Admin,
    directory: &str,
    node: &str,
    mut is_connected: impl FnMut() -> bool,
) -> String {
    let (mut nodes, mut connected_at) = (Vec::new(), None);
    wait_until("the client has reconnected", WAIT_TIMEOUT, || {
        connected_at = connected_at.or_else(|| is_connected().then(Instant::now));
        let Some(connected_at) = connected_at else { return false };
        // A client resumes its session if the migration is slow, as on a busy machine.
        let is_resumed = !uses_zookeeper_crate() && connected_at.elapsed() > MIGRATION_TIMEOUT;
        nodes = list_nodes_at_position(admin, directory, node);
        nodes.len() == 1 && (nodes[0] != node || is_resumed)
    });
    nodes.remove(0)
}

/// Waits until a replacement node has replaced `node`, and returns its name.
#[track_caller]
pub fn wait_for_replacement_node(admin: &Admin, directory: &str, node: &str) -> String {
    let mut nodes = Vec::new();
    wait_until("the node is replaced", WAIT_TIMEOUT, || {
        nodes = list_nodes_at_position(admin, directory, node);
        nodes.len() == 1 && nodes[0] != node
    });
    nodes.remove(0)
}

#[track_caller]
fn list_nodes_at_position(admin: &Admin, directory: &str, node: &str) -> Vec<String> {
    let mut nodes = admin.children(directory);
    nodes.retain(|name| get_sequence_suffix(name) == get_sequence_suffix(node));
    assert!(!nodes.is_empty(), "no node has the sequence number of {node}");
    nodes
}
