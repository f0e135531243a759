//! Removes the idle nodes of a scanned subtree, the deepest first.
//!
//! A directory is safe to delete: the server refuses if it has a lock node, and a locking call
//! creates a missing directory. A deleted value's node is removed in one `multi` with its lock's
//! directory, so never while the lock is held. Its version does not identify it, since a recreated
//! node repeats the versions. So the `multi` also deletes an ephemeral *marker* below the node,
//! which was created before the node was read for the last time.

use std::iter;
use std::time::Duration;

use log::Level;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pruner::{BATCH_SIZE, MIN_IDLE, PruneMode, Pruner};
use super::scan::{ScannedKind, ScannedNode, ScannedTree, VALUE_BATCH_SIZE};
use crate::connection::{CreateMode, ErrorCode, Reply, Response, ServerRequest, Stat};
use crate::engine::Engine;
use crate::layout::path;
use crate::{Error, logging};

pub fn remove_idle_nodes(pruner: &mut Pruner<'_>, tree: ScannedTree) -> Result<(), Error> {
    let ScannedTree { mut levels, idle_zxid, idle_millis, newest_czxid } = tree;
    let has_multi = pruner.client.driver().read_engine(Engine::has_multi);
    while let Some(level) = levels.pop()
        && let Some(parents) = levels.last_mut()
    {
        let mut remover = Remover { pruner, parents, idle_zxid, idle_millis };
        let values = if has_multi { remover.find_idle_values(&level) } else { Vec::new() };
        let paired_paths: FxHashSet<_> = values.iter().map(|value| value.lock_path).collect();
        let (idle, recent): (Vec<_>, Vec<_>) = level
            .iter()
            .filter(|entry| is_empty_directory(entry) && !paired_paths.contains(&*entry.path))
            .partition(|entry| entry.pzxid <= idle_zxid);
        for batch in idle.chunks(BATCH_SIZE) {
            remover.remove_directories(batch)?;
        }
        // After the directories, whose removal makes room for the markers under a quota.
        for batch in values.chunks(VALUE_BATCH_SIZE) {
            remover.remove_values(batch)?;
        }

        let is_undated = |entry: &&ScannedNode| entry.pzxid > newest_czxid.max(entry.mzxid);
        let undated: Vec<_> = recent.into_iter().filter(is_undated).collect();
        for batch in undated.chunks(BATCH_SIZE) {
            remover.write_timestamps(batch)?;
        }
    }
    Ok(())
}

fn is_empty_directory(entry: &ScannedNode) -> bool {
    entry.kind == ScannedKind::OwnDirectory && entry.child_count == 0
}

/// A deleted value whose lock is idle.
struct IdleValue<'a> {
    node: &'a ScannedNode,
    lock_path: &'a str,
    /// `None` if the lock's directory is missing.
    directory: Option<&'a ScannedNode>,
}

/// Removes the idle nodes of one level of the tree.
struct Remover<'a, 'b> {
    pruner: &'a mut Pruner<'b>,
    parents: &'a mut [ScannedNode],
    idle_zxid: i64,
    idle_millis: i64,
}

impl Remover<'_, '_> {
    fn find_idle_values<'e>(&self, level: &'e [ScannedNode]) -> Vec<IdleValue<'e>> {
        let mut values = FxHashMap::default();
        for node in level.iter().filter(|entry| entry.kind == ScannedKind::DeletedValue) {
            if let Some(lock_path) = path::get_lock_of_value(&node.path) {
                values.insert(lock_path, IdleValue { node, lock_path, directory: None });
            }
        }
        for entry in level {
            if let Some(value) = values.get_mut(&*entry.path) {
                value.directory = Some(entry);
            }
        }
        let is_idle = |value: &IdleValue<'_>| {
            // The removal of a missing directory, after its last use, shows in its parent.
            let last_use = value.directory.unwrap_or(&self.parents[value.node.parent_index]).pzxid;
            last_use.max(value.node.mzxid) <= self.idle_zxid
                && value.directory.is_none_or(is_empty_directory)
        };
        values.into_values().filter(is_idle).collect()
    }

    fn remove_directories(&mut self, batch: &[&ScannedNode]) -> Result<(), Error> {
        if self.pruner.mode == PruneMode::DryRun {
            batch.iter().for_each(|entry| self.count_removal(entry));
            return Ok(());
        }
        // A scan can take minutes, and locking does not change the version that a delete checks.
        let replies = self.pruner.read_nodes(batch.iter().map(|entry| entry.path.as_str()))?;
        let unused: Vec<_> = iter::zip(batch, replies)
            .filter_map(|(&entry, reply)| is_unused(entry, get_stat(&reply)?).then_some(entry))
            .collect();
        let replies = self.pruner.send_batch(unused.iter().copied().map(create_delete_request))?;
        for (entry, reply) in iter::zip(unused, replies) {
            if self.check_write(reply, "delete", entry)? {
                self.count_removal(entry);
            }
        }
        Ok(())
    }

    fn remove_values(&mut self, batch: &[IdleValue<'_>]) -> Result<(), Error> {
        if self.pruner.mode == PruneMode::DryRun {
            batch.iter().for_each(|value| self.count_value_removal(value));
            return Ok(());
        }
        let marker_name = format!("prune-{}", uuid::Uuid::new_v4());
        let format_marker = |value: &IdleValue<'_>| format!("{}/{marker_name}", value.node.path);
        let creates = batch.iter().map(format_marker).map(|path| ServerRequest::Create {
            path,
            data: Vec::new(),
            mode: CreateMode::Ephemeral,
        });
        let mut markers = FxHashSet::default();
        for (value, reply) in iter::zip(batch, self.pruner.send_batch(creates)?) {
            // A create whose reply was lost is repeated, and then finds its own node.
            if matches!(reply, Err(ErrorCode::NodeExists))
                || self.check_create(reply, "mark", value.node)?
            {
                markers.insert(format_marker(value));
            }
        }

        let reads = batch.iter().flat_map(|value| {
            let paths = [format_marker(value), value.node.path.clone(), value.lock_path.to_owned()];
            paths.map(|path| ServerRequest::Get { path, watch: false })
        });
        let replies = self.pruner.send_batch(reads)?;
        let unchanged: Vec<_> = iter::zip(batch, replies.as_chunks().0)
            .filter_map(|(value, replies)| self.is_still_idle(value, replies).then_some(value))
            .collect();

        let multis = unchanged.iter().map(|value| create_multi(value, format_marker(value)));
        for (value, reply) in iter::zip(&unchanged, self.pruner.send_batch(multis)?) {
            if self.check_create(reply, "delete", value.node)? {
                self.count_value_removal(value);
                markers.remove(&format_marker(value));
            }
        }
        self.delete_markers(Vec::from_iter(markers))
    }

    /// Markers must not accumulate: a server cannot close a session that has over 1 MiB of paths.
    fn delete_markers(&mut self, paths: Vec<String>) -> Result<(), Error> {
        let deletes =
            paths.iter().cloned().map(|path| ServerRequest::Delete { path, version: None });
        for (path, reply) in iter::zip(&paths, self.pruner.send_batch(deletes)?) {
            match reply {
                Ok(_) | Err(ErrorCode::NoNode) => {}
                Err(code) => return Err(code.to_error("delete", path)),
            }
        }
        Ok(())
    }

    fn is_still_idle(&self, value: &IdleValue<'_>, replies: &[Reply; 3]) -> bool {
        let [Some(marker), Some(node), directory] = replies.each_ref().map(get_stat) else {
            return false;
        };
        // The cutoff came from this machine's clock. The marker's `ctime` is the servers' time.
        let idle_millis = u64::try_from(marker.ctime.saturating_sub(self.idle_millis));
        idle_millis.is_ok_and(|millis| Duration::from_millis(millis) >= MIN_IDLE)
            && (node.mzxid, node.aversion) == (value.node.mzxid, 0)
            && directory.map(|stat| (stat.pzxid, stat.aversion))
                == value.directory.map(|entry| (entry.pzxid, 0))
    }

    /// Writes each directory's own data again, so that its `mtime` bounds the time of its last use.
    fn write_timestamps(&mut self, batch: &[&ScannedNode]) -> Result<(), Error> {
        self.pruner.report.undated_count += batch.len();
        if self.pruner.mode == PruneMode::DryRun {
            return Ok(());
        }
        let replies = self.pruner.read_nodes(batch.iter().map(|entry| entry.path.as_str()))?;
        let (entries, writes): (Vec<&ScannedNode>, Vec<_>) = iter::zip(batch, replies)
            .filter_map(|(entry, reply)| {
                let Ok(Response::Data(data, stat)) = reply else { return None };
                let version = Some(stat.version);
                Some((*entry, ServerRequest::Set { path: entry.path.clone(), data, version }))
            })
            .unzip();
        for (entry, reply) in iter::zip(entries, self.pruner.send_batch(writes.into_iter())?) {
            self.check_write(reply, "write", entry)?;
        }
        Ok(())
    }

    /// Whether the write was applied. A node that has changed since the scan is no error.
    fn check_write(
        &mut self,
        reply: Reply,
        action: &str,
        entry: &ScannedNode,
    ) -> Result<bool, Error> {
        match reply {
            Ok(_) => return Ok(true),
            Err(
                ErrorCode::NoNode
                | ErrorCode::NodeExists
                | ErrorCode::NotEmpty
                | ErrorCode::BadVersion,
            ) => {}
            Err(ErrorCode::NoAuth) => self.pruner.report.denied_count += 1,
            Err(code) => return Err(code.to_error(action, &entry.path)),
        }
        Ok(false)
    }

    /// Like `check_write`, for a request with a create, which a full quota rejects.
    fn check_create(
        &mut self,
        reply: Reply,
        action: &str,
        entry: &ScannedNode,
    ) -> Result<bool, Error> {
        let Err(ErrorCode::Other(cause)) = reply else {
            return self.check_write(reply, action, entry);
        };
        logging::log(Level::Debug, &format_args!("cannot {action} {}: {cause}", entry.path));
        self.pruner.report.denied_count += 1;
        Ok(false)
    }

    fn count_value_removal(&mut self, value: &IdleValue<'_>) {
        value.directory.into_iter().chain([value.node]).for_each(|entry| self.count_removal(entry));
    }

    fn count_removal(&mut self, entry: &ScannedNode) {
        self.parents[entry.parent_index].child_count -= 1;
        match entry.kind {
            ScannedKind::DeletedValue => self.pruner.report.value_count += 1,
            _ => self.pruner.report.directory_count += 1,
        }
    }
}

/// Whether a scanned directory has the same ACL and has had no new child. Its `pzxid` cannot tell,
/// since the removal of its own subdirectories changes that.
fn is_unused(entry: &ScannedNode, stat: &Stat) -> bool {
    (stat.mzxid, stat.aversion, stat.get_create_count()) == (entry.mzxid, 0, entry.create_count)
}

fn get_stat(reply: &Reply) -> Option<&Stat> {
    let Ok(Response::Data(_, stat)) = reply else { return None };
    Some(stat)
}

fn create_delete_request(entry: &ScannedNode) -> ServerRequest {
    ServerRequest::Delete { path: entry.path.clone(), version: Some(entry.version) }
}

fn create_multi(value: &IdleValue<'_>, marker_path: String) -> ServerRequest {
    let mut parts = vec![
        ServerRequest::Delete { path: marker_path, version: None },
        create_delete_request(value.node),
    ];
    match value.directory {
        Some(directory) => parts.push(create_delete_request(directory)),
        // This create and delete fail the `multi` if a locking call has created the directory.
        None => {
            let (path, mode) = (value.lock_path.to_owned(), CreateMode::Persistent);
            parts.push(ServerRequest::Create { path: path.clone(), data: Vec::new(), mode });
            parts.push(ServerRequest::Delete { path, version: None });
        }
    }
    ServerRequest::Multi(parts)
}
