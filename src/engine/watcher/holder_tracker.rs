//! Tracks who holds one lock, without joining its queue.
//!
//! A round lists the directory, and then reads and watches the *deciding* nodes: the holders', and
//! the first waiter's if the holders leave room for more. An event on one of those starts the next
//! round. Other children matter only while a new contender could hold at once.
//!
//! A missing directory is watched through the children of its nearest ancestor. A watch on the
//! missing path itself would stay on the server for as long as the connection.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Error;
use crate::clock::Time;
use crate::connection::{ErrorCode, Reply, Response, ServerRequest, parse_children, parse_content};
use crate::engine::consistency;
use crate::engine::ids::WatcherId;
use crate::engine::io::Io;
use crate::engine::reply_target::{ReplyTarget, WatcherStep};
use crate::engine::session::Priority;
use crate::engine::timers::Timer;
use crate::layout::contender::{ContenderNode, NodeContent, group_positions};
use crate::layout::path::Dir;
use crate::layout::path::to_request_path;
use crate::layout::queue_path::QueuePath;
use crate::layout::sharing;

/// After this many rounds in which a node was deleted before its read, the holders are reported unread.
const MAX_MISSED_ROUNDS: u32 = 4;
/// The least time between listings of an ancestor whose other children keep changing.
const MIN_ANCESTOR_INTERVAL: Duration = Duration::from_millis(100);
/// What each of those children adds to that time.
const INTERVAL_PER_SIBLING: Duration = Duration::from_micros(200);
/// How often to poll a missing directory whose ancestor may not be listed.
const UNREADABLE_ANCESTOR_INTERVAL: Duration = Duration::from_secs(1);

pub struct HolderTracker {
    id: WatcherId,
    path: QueuePath,
    state: RoundState,
    /// The holders, or the error that ended the watcher. `None` until the first round has finished.
    outcome: Option<Result<Arc<[ContenderNode]>, Error>>,
    /// The deciding nodes. Each that has content is watched.
    deciding_nodes: FxHashMap<Box<str>, Option<Arc<NodeContent>>>,
    /// The nodes that have had an event since the round began.
    changed_nodes: FxHashSet<Box<str>>,
    /// The directory has changed since the round began, or an ancestor has while it is missing.
    has_directory_changed: bool,
    /// Whether such a change can add a holder without an event on a deciding node.
    follows_directory: bool,
    /// Set while the directory is missing.
    missing: Option<MissingDirectory>,
    /// The rounds in a row in which a node was deleted before its read.
    missed_round_count: u32,
    consistency_check_count: usize,
}

enum RoundState {
    Listing,
    Reading { holder_nodes: Vec<ContenderNode>, unanswered_count: usize },
    ListingAncestors,
    Idle,
}

#[derive(Default)]
struct MissingDirectory {
    /// The nearest ancestor that existed in the last round.
    ancestor: Option<String>,
    next_round_at: Time,
}

impl HolderTracker {
    pub fn start(id: WatcherId, path: QueuePath, io: &mut Io) -> Self {
        let mut tracker = Self {
            id,
            path,
            state: RoundState::Idle,
            outcome: None,
            deciding_nodes: FxHashMap::default(),
            changed_nodes: FxHashSet::default(),
            has_directory_changed: false,
            follows_directory: true,
            missing: None,
            missed_round_count: 0,
            consistency_check_count: 0,
        };
        tracker.start_round(io);
        tracker
    }

    pub fn dir(&self) -> &Dir {
        &self.path.dir
    }

    /// The directory or, while that is missing, its nearest ancestor.
    pub fn get_watched_path(&self) -> Dir {
        match self.missing.as_ref().and_then(|missing| missing.ancestor.as_deref()) {
            Some("") => Dir::from("/"),
            Some(ancestor) => Dir::from(ancestor),
            None => self.path.dir.clone(),
        }
    }

    pub fn outcome(&self) -> Option<&Result<Arc<[ContenderNode]>, Error>> {
        self.outcome.as_ref()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, Some(Err(_)))
    }

    pub fn fail(&mut self, error: Error, io: &mut Io) {
        if !self.has_failed() {
            self.outcome = Some(Err(error));
            io.wake(self.id);
        }
    }

    /// The watches and the unanswered requests were lost with the previous connection.
    pub fn on_connected(&mut self, io: &mut Io) {
        if !self.has_failed() {
            self.deciding_nodes.clear();
            self.start_round(io);
        }
    }

    pub fn on_node_event(&mut self, child: &str, io: &mut Io) {
        // An event can overtake the reply to the read that set its watch.
        if self.deciding_nodes.contains_key(child) {
            self.changed_nodes.insert(child.into());
            self.start_round_if_needed(io);
        }
    }

    pub fn on_directory_event(&mut self, io: &mut Io) {
        self.has_directory_changed = true;
        self.start_round_if_needed(io);
    }

    pub fn on_ancestor_event(&mut self, io: &mut Io) {
        if self.missing.is_some() {
            self.on_directory_event(io);
        }
    }

    /// Reads everything again in case an event was lost, and compares one path with the quorum.
    pub fn check_consistency(&mut self, io: &mut Io) {
        if self.has_failed() {
            return;
        }
        self.consistency_check_count = self.consistency_check_count.wrapping_add(1);
        let mut children: Vec<_> = self.deciding_nodes.keys().collect();
        children.sort_unstable();
        if let Some(index) = self.consistency_check_count.checked_rem(children.len()) {
            consistency::check_listed_node(format!("{}/{}", self.path.dir, children[index]), io);
        } else if self.missing.is_some() {
            consistency::check_missing_directory(&self.path.dir, io);
        }
        self.changed_nodes.extend(self.deciding_nodes.keys().cloned());
        self.on_directory_event(io);
    }

    pub fn handle_reply(&mut self, step: WatcherStep, reply: Reply, io: &mut Io) {
        match step {
            _ if self.has_failed() => {}
            WatcherStep::List => self.handle_listing(reply, io),
            WatcherStep::ReadChild(child) => self.handle_read(child, reply, io),
            WatcherStep::ListAncestor(ancestor) => {
                self.handle_ancestor_listing(ancestor, reply, io)
            }
        }
    }

    pub fn start_round_if_needed(&mut self, io: &mut Io) {
        let has_changed = !self.changed_nodes.is_empty()
            || (self.follows_directory && self.has_directory_changed);
        if !has_changed || self.has_failed() || !matches!(self.state, RoundState::Idle) {
            return;
        }
        match &self.missing {
            Some(missing) if io.now() < missing.next_round_at => {
                io.timers().set_no_later_than(Timer::Watchers, missing.next_round_at);
            }
            _ => self.start_round(io),
        }
    }

    fn start_round(&mut self, io: &mut Io) {
        for child in self.changed_nodes.drain() {
            self.deciding_nodes.remove(&child);
        }
        self.has_directory_changed = false;
        self.state = RoundState::Listing;
        // Only the reply tells whether the watch is needed. If it is not, it costs one event.
        self.send(
            ServerRequest::List { path: self.path.dir.to_string(), watch: true },
            WatcherStep::List,
            io,
        );
    }

    fn handle_listing(&mut self, reply: Reply, io: &mut Io) {
        let mut nodes = match parse_children(reply, &self.path.dir) {
            Ok(Some(children)) => children.contenders,
            Ok(None) => return self.on_directory_missing(io),
            Err(error) => return self.fail(error, io),
        };
        nodes.retain(|node| self.path.contains(node.name.key_hash));
        self.missing = None;

        let (mut holder_node_count, mut deciding_node_count) = (0, 0);
        self.follows_directory = true;
        for (index, position) in group_positions(&nodes).enumerate() {
            deciding_node_count += position.nodes.len();
            if position.is_holder {
                holder_node_count = deciding_node_count;
            }
            if !position.is_holder || index + 1 >= sharing::get_capacity(position.mode) {
                self.follows_directory = false;
                break;
            }
        }

        let mut previous_nodes = mem::take(&mut self.deciding_nodes);
        let mut unanswered_count = 0;
        for ContenderNode { text: child, .. } in &nodes[..deciding_node_count] {
            let content = previous_nodes.remove(child).flatten();
            if content.is_none() {
                let request =
                    ServerRequest::Get { path: format!("{}/{child}", self.path.dir), watch: true };
                self.send(request, WatcherStep::ReadChild(child.clone()), io);
                unanswered_count += 1;
            }
            self.deciding_nodes.insert(child.clone(), content);
        }
        nodes.truncate(holder_node_count);
        self.state = RoundState::Reading { holder_nodes: nodes, unanswered_count };
        self.finish_round_if_read(io);
    }

    fn handle_read(&mut self, child: Box<str>, reply: Reply, io: &mut Io) {
        let RoundState::Reading { unanswered_count, .. } = &mut self.state else {
            return io.effects.report_bug("a watcher's read outside its round");
        };
        *unanswered_count -= 1;
        match parse_content(reply) {
            Ok(content) => _ = self.deciding_nodes.insert(child, Some(content)),
            Err(ErrorCode::NoNode) => _ = self.changed_nodes.insert(child),
            // The node cannot be watched, so only the directory reports its deletion.
            Err(ErrorCode::NoAuth) => self.follows_directory = true,
            Err(code) => return self.fail(code.to_error("read a node in", &self.path.dir), io),
        }
        self.finish_round_if_read(io);
    }

    fn finish_round_if_read(&mut self, io: &mut Io) {
        let RoundState::Reading { holder_nodes, unanswered_count: 0 } = &mut self.state else {
            return;
        };
        let mut holder_nodes = mem::take(holder_nodes);
        self.state = RoundState::Idle;

        // A deleted node may have migrated, and then only a new listing contains its replacement.
        let is_unread = |child| matches!(self.deciding_nodes.get(child), Some(None));
        let has_missed = self.changed_nodes.iter().any(is_unread);
        self.missed_round_count = if has_missed { self.missed_round_count + 1 } else { 0 };
        if !has_missed || self.missed_round_count >= MAX_MISSED_ROUNDS {
            for node in &mut holder_nodes {
                node.content = self.deciding_nodes.get(&node.text).cloned().flatten();
            }
            let holders = group_positions(&holder_nodes).map(|position| position.to_contender());
            self.publish_holders(holders.collect(), io);
        }
        self.start_round_if_needed(io);
    }

    fn on_directory_missing(&mut self, io: &mut Io) {
        self.deciding_nodes.clear();
        self.follows_directory = true;
        self.missing.get_or_insert_default();
        self.publish_holders(Arc::new([]), io);
        self.list_parent(&self.path.dir.clone(), io);
    }

    fn list_parent(&mut self, path: &str, io: &mut Io) {
        let parent = path.rsplit_once('/').map_or("", |(parent, _)| parent);
        let path = to_request_path(parent).to_owned();
        self.state = RoundState::ListingAncestors;
        self.send(
            ServerRequest::List { path, watch: true },
            WatcherStep::ListAncestor(parent.to_owned()),
            io,
        );
    }

    fn handle_ancestor_listing(&mut self, ancestor: String, reply: Reply, io: &mut Io) {
        let missing = self.missing.get_or_insert_default();
        match reply {
            Err(ErrorCode::NoNode) if !ancestor.is_empty() => {
                return self.list_parent(&ancestor, io);
            }
            Ok(Response::Children(children)) => {
                let next_segment = self.path.dir[ancestor.len()..].split('/').nth(1);
                self.has_directory_changed |=
                    children.iter().any(|child| Some(child.as_str()) == next_segment);
                if missing.ancestor.as_ref() == Some(&ancestor) {
                    let sibling_count = u32::try_from(children.len()).unwrap_or(u32::MAX);
                    missing.next_round_at =
                        io.now() + MIN_ANCESTOR_INTERVAL + INTERVAL_PER_SIBLING * sibling_count;
                }
                missing.ancestor = Some(ancestor);
            }
            Err(code @ ErrorCode::TooLarge) => {
                return self.fail(code.to_error("list an ancestor of", &self.path.dir), io);
            }
            _ => {
                self.has_directory_changed = true;
                missing.next_round_at = io.now() + UNREADABLE_ANCESTOR_INTERVAL;
            }
        }
        self.state = RoundState::Idle;
        self.start_round_if_needed(io);
    }

    fn publish_holders(&mut self, holders: Arc<[ContenderNode]>, io: &mut Io) {
        self.missed_round_count = 0;
        if !matches!(&self.outcome, Some(Ok(previous)) if ContenderNode::are_same(previous, &holders))
        {
            io.trace(
                &self.path.dir,
                format_args!("watcher {} sees {} holders", self.id.0, holders.len()),
            );
            io.wake(self.id);
        }
        self.outcome = Some(Ok(holders));
    }

    fn send(&self, request: ServerRequest, step: WatcherStep, io: &mut Io) {
        io.send(request, ReplyTarget::Watcher(self.id, step), Priority::Call(self.id.into()));
    }
}
