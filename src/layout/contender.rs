//! Reads a lock directory's children as a queue. Queues, watchers and inspection all use this.

use std::sync::Arc;

use super::data;
use super::name::{Mode, Name};
use super::sharing;

/// The node of a holder or waiter, from any client.
#[derive(Clone, Debug)]
pub(crate) struct ContenderNode {
    /// The node's name in its directory.
    pub text: Box<str>,
    pub name: Name,
    /// `None` if the node was not read, an ACL hides it, or it was deleted before the read.
    pub content: Option<Arc<NodeContent>>,
}

/// The result of reading a contender's node.
#[derive(Debug)]
pub(crate) struct NodeContent {
    pub data: Vec<u8>,
    pub czxid: i64,
    /// Milliseconds since the Unix epoch.
    pub ctime: i64,
    pub session: i64,
}

/// A directory's children, parsed.
#[derive(Default)]
pub(crate) struct Children {
    /// In queue order.
    pub contenders: Vec<ContenderNode>,
    pub others: Vec<String>,
}

/// The nodes that have one sequence number. There are two during a migration or a downgrade.
pub(crate) struct QueuePosition<'a> {
    pub nodes: &'a [ContenderNode],
    pub mode: Mode,
    /// Whether no earlier position blocks it.
    pub is_holder: bool,
}

impl Children {
    pub fn parse(names: impl IntoIterator<Item = String>) -> Self {
        let mut children = Self::default();
        for text in names {
            match Name::parse(&text) {
                Some(name) => {
                    let node = ContenderNode { text: text.into(), name, content: None };
                    children.contenders.push(node);
                }
                None => children.others.push(text),
            }
        }
        // Of a downgrading writer's two nodes, the exclusive one comes first.
        children
            .contenders
            .sort_unstable_by_key(|node| (node.name.sequence, node.name.mode != Mode::Exclusive));
        children
    }
}

/// Groups `nodes`, which are in queue order, by sequence number.
pub(crate) fn group_positions(nodes: &[ContenderNode]) -> impl Iterator<Item = QueuePosition<'_>> {
    let groups = nodes.chunk_by(|first, second| first.name.sequence == second.name.sequence);
    let mut previous_mode = None;
    let mut is_holder = true;
    groups.enumerate().map(move |(ahead_count, nodes)| {
        // A writer stays exclusive until its downgrade is complete.
        let first_mode = nodes[0].name.mode;
        let has_one_mode = nodes.iter().all(|node| node.name.mode == first_mode);
        let mode = if has_one_mode { first_mode } else { Mode::Exclusive };

        // All holders have one mode, and no position behind a waiter is a holder.
        if let Some(holder_mode) = previous_mode.replace(mode) {
            is_holder &= sharing::find_block_reason(mode, [(holder_mode, ahead_count)]).is_none();
        }
        QueuePosition { nodes, mode, is_holder }
    })
}

impl QueuePosition<'_> {
    /// The first node's name, with the content of whichever node has been read.
    pub fn to_contender(&self) -> ContenderNode {
        let content = self.nodes.iter().find_map(|node| node.content.clone());
        ContenderNode { content, ..self.nodes[0].clone() }
    }
}

impl ContenderNode {
    /// Whether two lists have the same contenders in the same modes, migrated or not.
    pub fn are_same(first: &[Self], second: &[Self]) -> bool {
        first.len() == second.len() && first.iter().zip(second).all(|(a, b)| a.is_same(b))
    }

    fn is_same(&self, other: &Self) -> bool {
        let is_same_acquisition = match (&self.content, &other.content) {
            (Some(ours), Some(theirs)) => {
                ours.czxid == theirs.czxid || data::is_same_call(&ours.data, &theirs.data)
            }
            (None, None) => self.text == other.text,
            _ => false,
        };
        is_same_acquisition
            && self.name.sequence == other.name.sequence
            && self.name.mode == other.name.mode
    }
}
