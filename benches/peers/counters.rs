//! The servers' own counters, which measure every client library in the same way.

use crate::support::Server;

/// Requests received, heartbeats included.
pub const REQUESTS: &[&str] = &["zk_packets_received"];
pub const WATCH_EVENTS: &[&str] = &[
    "zk_sum_node_created_watch_count",
    "zk_sum_node_deleted_watch_count",
    "zk_sum_node_changed_watch_count",
    "zk_sum_node_children_watch_count",
];

/// One `mntr` report from each server.
pub struct Counters(String);

impl Counters {
    pub fn read<'a>(servers: impl IntoIterator<Item = &'a Server>) -> Self {
        Self(servers.into_iter().map(|server| server.command("mntr")).collect())
    }

    pub fn sum(&self, keys: &[&str]) -> u64 {
        let entries = self.0.lines().filter_map(|line| line.split_once('\t'));
        entries
            .filter(|(key, _)| keys.contains(key))
            .map(|(_, value)| value.parse::<u64>().expect("a count"))
            .reduce(|a, b| a + b)
            .unwrap_or_else(|| panic!("the server does not report {keys:?}"))
    }
}
