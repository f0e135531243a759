//! Removes idle directories, and the nodes of deleted stored values.

mod pruner;
mod remove;
mod scan;

use std::time::{Duration, SystemTime};

use self::pruner::{MIN_IDLE, Pruner};
pub use self::pruner::{PruneMode, PruneReport};
use crate::layout::path;
use crate::{Client, Error};

impl Client {
    /// Removes this library's empty directories below `path` that have been idle for `min_idle`,
    /// and returns their count. The nodes of their deleted stored values go with them.
    ///
    /// It skips what somebody else created or gave an ACL, and what this client may not read or
    /// delete. It uses a connection of its own, so it never delays this client's heartbeats, and
    /// blocks for as long as the server keeps answering.
    ///
    /// A server can corrupt its tree if a directory is removed and created again during one
    /// snapshot. So choose a `min_idle` after which a lock is unlikely to be used again.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path or a `min_idle` of less than an hour,
    /// [`Error::PermissionDenied`] if `path` itself may not be read, [`Error::Shutdown`], and
    /// [`Error::Unavailable`] once no answer has come for the connect timeout. What was removed
    /// before an error stays removed.
    pub fn prune(&self, path: &str, min_idle: Duration) -> Result<usize, Error> {
        Ok(self.prune_with(path, min_idle, PruneMode::Remove, |_| {})?.directory_count)
    }

    /// As [`Client::prune`], with a choice of `mode`. It calls `on_progress` on this thread after
    /// each batch of requests.
    ///
    /// # Errors
    /// As [`Client::prune`].
    pub fn prune_with(
        &self,
        path: &str,
        min_idle: Duration,
        mode: PruneMode,
        mut on_progress: impl FnMut(&PruneReport),
    ) -> Result<PruneReport, Error> {
        let root_path = path::resolve(self.chroot(), path)?;
        if min_idle < MIN_IDLE {
            return Err(Error::InvalidInput(format!(
                "cannot prune {path}: the idle time is {min_idle:?}, and the minimum is one hour"
            )));
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let cutoff_millis = i64::try_from(now.saturating_sub(min_idle).as_millis()).unwrap_or(0);
        if self.driver().is_shut_down() {
            return Err(Error::Shutdown);
        }
        // One listing can have many megabytes, and a heartbeat would wait behind it.
        let prune_client = self.open_second_session()?;
        let mut pruner = Pruner {
            caller: self,
            client: &prune_client,
            root_path: &root_path,
            mode,
            report: PruneReport::default(),
            on_progress: &mut on_progress,
        };
        let tree = scan::scan_tree(&mut pruner, cutoff_millis)?;
        remove::remove_idle_nodes(&mut pruner, tree)?;
        Ok(pruner.report)
    }
}
