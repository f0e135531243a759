//! Compares the connected server with the quorum, where that server's replies block this client.
//!
//! Reads and watches come from one server's copy of the tree. A follower that crashes while it
//! synchronizes can keep a node that the quorum has deleted, or lack a directory, and no event ever
//! reports that. The leader decides the result of a write, so a no-op write shows the quorum's state.
//!
//! A check asks the quorum and the server alternately whether a path exists, until two answers in a
//! row agree. A server relays the quorum's answer only after it has caught up with it.

use rustc_hash::FxHashMap;

use super::ids::NodeId;
use super::io::Io;
use super::reply_target::{ExistenceCheck, ReplyTarget};
use super::session::{Priority, SessionTimeout};
use super::timers::Timer;
use crate::connection::{ErrorCode, Reply, ServerRequest};
use crate::layout::contender::ContenderNode;
use crate::layout::path::Dir;
use crate::layout::queue_path::QueuePath;

/// The most locks that are remembered for calls that did not wait.
const MAX_RECORDED_LOCKS: usize = 1024;

/// This many contradictions in a row are no race, even with a client that keeps deleting and
/// creating the path.
const MAX_CONTRADICTIONS: u8 = 24;

#[derive(Default)]
pub struct ConsistencyChecker {
    /// For each lock, the path of one node that has blocked a call since the last round.
    recorded: FxHashMap<QueuePath, String>,
    round_count: usize,
    timeout: SessionTimeout,
}

pub enum ConsistencyFinding {
    /// The path exists.
    NoFault,
    /// This error has ended the check.
    Inconclusive(ErrorCode),
    /// The node at this path is deleted, so its watch event may have been lost.
    NodeDeleted(String),
    /// The server and the quorum disagree on whether this path exists.
    InconsistentReplica(String),
}

impl ConsistencyChecker {
    pub fn on_connected(&mut self, timeout: SessionTimeout, io: &mut Io) {
        self.timeout = timeout;
        self.schedule_round(io);
    }

    /// Keeps one of `nodes` for the next round, for a caller that may try again.
    pub fn record_blocking_nodes(&mut self, dir: &Dir, nodes: &[ContenderNode]) {
        let key_hash = nodes.first().and_then(|node| node.name.key_hash);
        let queue = QueuePath { dir: dir.clone(), key_hash };
        if self.recorded.len() < MAX_RECORDED_LOCKS
            && !self.recorded.contains_key(&queue)
            && let Some(path) = self.choose_path(dir, nodes)
        {
            self.recorded.insert(queue, path);
        }
    }

    /// Checks the recorded nodes, and one of the `blocking_nodes` of each lock that has a waiter.
    pub fn start_round<'a>(
        &mut self,
        blocking_nodes: impl Iterator<Item = (&'a Dir, &'a [ContenderNode])>,
        io: &mut Io,
    ) {
        self.round_count = self.round_count.wrapping_add(1);
        let recorded = std::mem::take(&mut self.recorded).into_values();
        for path in
            recorded.chain(blocking_nodes.filter_map(|(dir, nodes)| self.choose_path(dir, nodes)))
        {
            check_listed_node(path, io);
        }
        self.schedule_round(io);
    }

    /// Each round chooses the next of the `nodes`.
    fn choose_path(&self, dir: &Dir, nodes: &[ContenderNode]) -> Option<String> {
        let node = &nodes[self.round_count.checked_rem(nodes.len())?];
        Some(format!("{dir}/{}", node.text))
    }

    fn schedule_round(&self, io: &mut Io) {
        let deadline = io.now() + self.timeout.consistency_check_interval();
        io.timers().set(Timer::ConsistencyCheck, deadline);
    }
}

/// Checks a node that the server has listed, and that the quorum may have deleted.
pub fn check_listed_node(path: String, io: &mut Io) {
    send_check(ExistenceCheck { asks_quorum: true, ..create_check(path) }, io);
}

/// Checks a directory that the server has reported as missing.
pub fn check_missing_directory(dir: &str, io: &mut Io) {
    send_check(create_check(dir.to_owned()), io);
}

/// Checks `dir` after the create of `node` has failed with `NoNode`. A server that lacks a directory
/// gives that reply to creates that the quorum applies.
pub fn check_failed_create(dir: &str, node: NodeId, io: &mut Io) {
    send_check(ExistenceCheck { unverified_node: Some(node), ..create_check(dir.to_owned()) }, io);
}

/// Returns `None` while the check continues.
pub fn handle_reply(
    mut check: ExistenceCheck,
    reply: Reply,
    io: &mut Io,
) -> Option<ConsistencyFinding> {
    let exists = match reply {
        Ok(_) | Err(ErrorCode::BadVersion | ErrorCode::NoAuth) => true,
        Err(ErrorCode::NoNode) => false,
        Err(code) => return Some(ConsistencyFinding::Inconclusive(code)),
    };
    match (check.existed, exists) {
        (true, true) => return Some(ConsistencyFinding::NoFault),
        (false, false) => return Some(ConsistencyFinding::NodeDeleted(check.path)),
        _ => check.contradiction_count += 1,
    }
    if check.contradiction_count >= MAX_CONTRADICTIONS {
        return Some(ConsistencyFinding::InconsistentReplica(check.path));
    }
    send_check(ExistenceCheck { asks_quorum: !check.asks_quorum, existed: exists, ..check }, io);
    None
}

fn create_check(path: String) -> ExistenceCheck {
    ExistenceCheck {
        path,
        asks_quorum: false,
        existed: true,
        contradiction_count: 0,
        unverified_node: None,
    }
}

fn send_check(check: ExistenceCheck, io: &mut Io) {
    let path = check.path.clone();
    let request = if check.asks_quorum {
        ServerRequest::noop_write(path)
    } else {
        ServerRequest::Get { path, watch: false }
    };
    io.send(request, ReplyTarget::ExistenceCheck(check), Priority::Background);
}
