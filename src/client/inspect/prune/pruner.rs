//! The state that the scan and the removal of one `prune` call share.

use std::time::Duration;

use crate::client::inspect::reader::Reader;
use crate::connection::{Reply, ServerRequest};
use crate::layout::path::to_request_path;
use crate::{Client, Error};

/// The lowest allowed `min_idle`. A store with an unknown outcome sends its fence for up to half of
/// this time, and the fence must not reach a recreated node.
pub const MIN_IDLE: Duration = Duration::from_hours(1);
/// The number of requests in one batch.
pub const BATCH_SIZE: usize = 256;

/// Whether [`Client::prune_with`](crate::Client::prune_with) changes anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PruneMode {
    /// Remove what is idle.
    Remove,
    /// Only count what would be removed, and write nothing.
    DryRun,
}

/// What [`Client::prune_with`](crate::Client::prune_with) has done so far, or in a dry run would have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PruneReport {
    /// Nodes read below the path.
    pub scanned_count: usize,
    /// Directories removed.
    pub directory_count: usize,
    /// Nodes of deleted stored values removed.
    pub value_count: usize,
    /// Empty directories whose last use has no known time. Their idle time counts from this call,
    /// unless it is a dry run.
    pub undated_count: usize,
    /// Requests that an ACL or a full quota refused. Their nodes stay.
    pub denied_count: usize,
}

/// The connection and the counts of one call.
pub struct Pruner<'a> {
    pub caller: &'a Client,
    /// A second client, whose session and ephemeral nodes end with the call.
    pub client: &'a Client,
    pub root_path: &'a str,
    pub mode: PruneMode,
    pub report: PruneReport,
    pub on_progress: &'a mut dyn FnMut(&PruneReport),
}

impl Pruner<'_> {
    /// Sends the requests together, and returns their replies in the same order.
    pub fn send_batch(
        &mut self,
        requests: impl Iterator<Item = ServerRequest>,
    ) -> Result<Vec<Reply>, Error> {
        if self.caller.driver().is_shut_down() {
            return Err(Error::Shutdown);
        }
        let replies =
            Reader::with_reply_timeout(self.client).query(requests.collect(), self.root_path);
        (self.on_progress)(&self.report);
        replies
    }

    pub fn read_nodes<'p>(
        &mut self,
        paths: impl Iterator<Item = &'p str>,
    ) -> Result<Vec<Reply>, Error> {
        self.send_batch(paths.map(|path| ServerRequest::Get {
            path: to_request_path(path).to_owned(),
            watch: false,
        }))
    }
}
