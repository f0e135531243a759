//! Reads a subtree, and finds out up to which transaction it is idle.
//!
//! A `Stat` has the zxid of the last change of a node's children, and no time for it. Zxids rise
//! with time, so any node that was written at that zxid or later gives an upper bound for the time.

use std::iter;

use super::pruner::{BATCH_SIZE, Pruner};
use crate::Error;
use crate::connection::{ErrorCode, Reply, Response, ServerRequest, Stat};
use crate::layout::key::get_bucket_parent;
use crate::layout::name::Name;
use crate::layout::{directory, path};

/// A stored value has up to 256 KiB, so fewer of those are read together.
pub const VALUE_BATCH_SIZE: usize = 32;

#[derive(Default)]
pub struct ScannedTree {
    /// The nodes at each depth. The first level is the root of the scan alone.
    pub levels: Vec<Vec<ScannedNode>>,
    /// The latest transaction that is known to be older than the cutoff.
    pub idle_zxid: i64,
    /// The time of `idle_zxid`, in milliseconds since 1970.
    pub idle_millis: i64,
    /// The latest creation of a persistent node, whose time a later scan will find too.
    pub newest_czxid: i64,
}

pub struct ScannedNode {
    pub path: String,
    /// The parent's index in the previous level.
    pub parent_index: usize,
    pub kind: ScannedKind,
    pub version: i32,
    pub create_count: u32,
    pub mzxid: i64,
    pub pzxid: i64,
    /// The number of children, excluding those removed since the scan.
    pub child_count: i32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ScannedKind {
    OwnDirectory,
    DeletedValue,
    /// A node that is never removed.
    Other,
}

pub fn scan_tree(pruner: &mut Pruner<'_>, cutoff_millis: i64) -> Result<ScannedTree, Error> {
    let mut scanner = Scanner { pruner, cutoff_millis, tree: ScannedTree::default() };
    let mut children = vec![(0, scanner.pruner.root_path.to_owned())];
    while !children.is_empty() {
        let level = scanner.read_level(children)?;
        children = scanner.list_level(&level)?;
        scanner.tree.levels.push(level);
    }
    Ok(scanner.tree)
}

/// A parent's index and a child's path.
type Child = (usize, String);

struct Scanner<'a, 'b> {
    pruner: &'a mut Pruner<'b>,
    cutoff_millis: i64,
    tree: ScannedTree,
}

impl Scanner<'_, '_> {
    fn read_level(&mut self, children: Vec<Child>) -> Result<Vec<ScannedNode>, Error> {
        let mut level = Vec::with_capacity(children.len());
        let (values, others): (Vec<_>, _) =
            children.into_iter().partition(|(_, path)| path::is_record(path));
        for (children, batch_size) in [(others, BATCH_SIZE), (values, VALUE_BATCH_SIZE)] {
            let mut children = children.into_iter();
            while children.len() > 0 {
                let batch: Vec<_> = children.by_ref().take(batch_size).collect();
                let replies =
                    self.pruner.read_nodes(batch.iter().map(|(_, path)| path.as_str()))?;
                for (child, reply) in iter::zip(batch, replies) {
                    if let Some(Response::Data(data, stat)) = self.check_reply(reply, &child.1)? {
                        level.push(self.create_entry(child, &data, &stat));
                    }
                }
            }
        }
        Ok(level)
    }

    fn list_level(&mut self, level: &[ScannedNode]) -> Result<Vec<Child>, Error> {
        let parents: Vec<_> = level.iter().enumerate().filter(|(_, e)| e.child_count > 0).collect();
        let mut children = Vec::new();
        for batch in parents.chunks(BATCH_SIZE) {
            let paths =
                batch.iter().map(|(_, parent)| path::to_request_path(&parent.path).to_owned());
            let requests = paths.map(|path| ServerRequest::List { path, watch: false });
            for (&(index, parent), reply) in iter::zip(batch, self.pruner.send_batch(requests)?) {
                if let Some(Response::Children(names)) = self.check_reply(reply, &parent.path)? {
                    let names = names.into_iter().filter(|name| !Name::is_reserved(name));
                    children.extend(names.map(|name| (index, [&parent.path, "/", &name].concat())));
                }
            }
        }
        Ok(children)
    }

    /// `None` for a node that is gone, or that is below the root and may not be read.
    fn check_reply(&mut self, reply: Reply, path: &str) -> Result<Option<Response>, Error> {
        match reply {
            Ok(response) => return Ok(Some(response)),
            Err(ErrorCode::NoNode) => {}
            Err(ErrorCode::NoAuth) if path != self.pruner.root_path => {
                self.pruner.report.denied_count += 1;
            }
            Err(code) => return Err(code.to_error("read", path::to_request_path(path))),
        }
        Ok(None)
    }

    fn create_entry(
        &mut self,
        (parent_index, path): Child,
        data: &[u8],
        stat: &Stat,
    ) -> ScannedNode {
        let tree = &mut self.tree;
        for (zxid, millis) in [(stat.czxid, stat.ctime), (stat.mzxid, stat.mtime)] {
            if millis <= self.cutoff_millis && zxid > tree.idle_zxid {
                (tree.idle_zxid, tree.idle_millis) = (zxid, millis);
            }
        }
        if stat.ephemeral_owner == 0 {
            tree.newest_czxid = tree.newest_czxid.max(stat.czxid);
        }
        let is_root = tree.levels.is_empty();
        self.pruner.report.scanned_count += usize::from(!is_root);
        let kind = if is_root { ScannedKind::Other } else { classify_node(&path, data, stat) };
        let &Stat { version, mzxid, pzxid, num_children: child_count, .. } = stat;
        let create_count = stat.get_create_count();
        ScannedNode { path, parent_index, kind, version, create_count, mzxid, pzxid, child_count }
    }
}

fn classify_node(path: &str, data: &[u8], stat: &Stat) -> ScannedKind {
    // Any new key may create an idle bucket again at once, which is the risk of a deletion.
    if stat.ephemeral_owner != 0 || get_bucket_parent(path).is_some() {
        ScannedKind::Other
    } else if path::get_lock_of_value(path).is_some() && is_own_deleted_value(data, stat) {
        ScannedKind::DeletedValue
    } else if !path::is_record(path) && directory::is_ours(data, stat.aversion) {
        ScannedKind::OwnDirectory
    } else {
        ScannedKind::Other
    }
}

/// The first store creates the node with version 0, and each later one adds 1. A node that
/// somebody created beforehand, perhaps with an ACL of its own, has a higher version.
#[cfg(feature = "serde")]
fn is_own_deleted_value(data: &[u8], stat: &Stat) -> bool {
    crate::layout::value::Record::parse(data).is_ok_and(|record| {
        let store_count = u64::from(stat.version.cast_unsigned()) + 1;
        record.value.is_none() && stat.aversion == 0 && record.writers.store_count() == store_count
    })
}

/// Without `serde` the node's data cannot be parsed.
#[cfg(not(feature = "serde"))]
fn is_own_deleted_value(_: &[u8], _: &Stat) -> bool {
    false
}
