//! Sends blocking requests outside any queue, and reads whole directories.

use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Error;
use crate::client::{Client, Driver};
use crate::connection::{ErrorCode, Reply, ServerRequest, parse_children, parse_content};
use crate::engine::Engine;
use crate::layout::contender::{Children, ContenderNode};
use crate::layout::path;

/// The maximum number of listings of a queue whose nodes are deleted before they can be read.
const MAX_LISTINGS: usize = 4;
/// The maximum number of requests in one round trip. More would delay the client's lock requests.
pub(super) const MAX_IN_FLIGHT: usize = 128;

/// One listing of a directory, with the content of its contenders' nodes.
#[derive(Default)]
pub(super) struct DirectorySnapshot {
    pub exists: bool,
    /// The children, without the nodes that are stored beside a lock.
    pub children: Children,
    /// The names of the locks that have a stored value or a last start in this directory.
    pub recorded_names: Vec<String>,
    /// A node was deleted before its read. If it has migrated, only a new listing has its replacement.
    is_stale: bool,
}

/// The contents of one directory, or the error from listing it.
type ListResult<T> = Result<T, Error>;

/// Sends the requests of one call. A method fails as a whole only if no server replies in time.
pub(super) struct Reader<'a> {
    driver: &'a Arc<Driver>,
    limit: TimeLimit,
}

#[derive(Clone, Copy)]
enum TimeLimit {
    Deadline(Option<Instant>),
    ReplyTimeout(Duration),
}

impl<'a> Reader<'a> {
    /// Returns a reader whose requests all share one connect timeout.
    pub fn new(client: &'a Client) -> Self {
        let deadline = Instant::now().checked_add(client.connect_timeout());
        Self { driver: client.driver(), limit: TimeLimit::Deadline(deadline) }
    }

    pub fn with_deadline(client: &'a Client, deadline: Instant) -> Self {
        Self { driver: client.driver(), limit: TimeLimit::Deadline(Some(deadline)) }
    }

    /// Returns a reader that fails once no reply has arrived for the connect timeout.
    pub fn with_reply_timeout(client: &'a Client) -> Self {
        Self { driver: client.driver(), limit: TimeLimit::ReplyTimeout(client.connect_timeout()) }
    }

    /// Lists each directory and reads its contenders' nodes. A missing directory counts as empty.
    pub fn read_directories(
        &self,
        dirs: &[String],
    ) -> Result<Vec<ListResult<DirectorySnapshot>>, Error> {
        let mut directories = Vec::new();
        // Small batches keep each read close to its listing, so that the node probably still
        // exists.
        for batch in dirs.chunks(MAX_IN_FLIGHT) {
            directories.extend(self.read_until_fresh(batch)?);
        }
        Ok(directories)
    }

    fn read_until_fresh(
        &self,
        dirs: &[String],
    ) -> Result<Vec<ListResult<DirectorySnapshot>>, Error> {
        let mut directories =
            self.read_once(&dirs.iter().map(String::as_str).collect::<Vec<_>>())?;
        for _ in 1..MAX_LISTINGS {
            let (stale_dirs, stale): (Vec<_>, Vec<_>) = iter::zip(dirs, &mut directories)
                .filter(|(_, directory)| directory.as_ref().is_ok_and(|read| read.is_stale))
                .map(|(dir, directory)| (dir.as_str(), directory))
                .unzip();
            if stale.is_empty() {
                break;
            }
            for (old, new) in iter::zip(stale, self.read_once(&stale_dirs)?) {
                *old = new;
            }
        }
        Ok(directories)
    }

    fn read_once(&self, dirs: &[&str]) -> Result<Vec<ListResult<DirectorySnapshot>>, Error> {
        let mut directories = self.list_once(dirs)?;
        let mut gets = Vec::new();
        for (&dir, directory) in iter::zip(dirs, &directories) {
            for ContenderNode { text, .. } in
                directory.iter().flat_map(|read| &read.children.contenders)
            {
                gets.push((
                    dir,
                    ServerRequest::Get { path: format!("{dir}/{text}"), watch: false },
                ));
            }
        }
        let mut replies = self.query_all(gets)?.into_iter();
        for directory in directories.iter_mut().flatten() {
            for (node, reply) in directory.children.contenders.iter_mut().zip(&mut replies) {
                directory.is_stale |= matches!(reply, Err(ErrorCode::NoNode));
                node.content = parse_content(reply).ok();
            }
        }
        Ok(directories)
    }

    /// Each directory's children, without the nodes that are stored beside a lock.
    pub fn list_directories(&self, dirs: &[&str]) -> Result<Vec<ListResult<Children>>, Error> {
        let directories = self.list_once(dirs)?.into_iter();
        Ok(directories.map(|directory| Ok(directory?.children)).collect())
    }

    fn list_once(&self, dirs: &[&str]) -> Result<Vec<ListResult<DirectorySnapshot>>, Error> {
        let dirs = dirs.iter().map(|&dir| path::to_request_path(dir));
        let lists =
            dirs.clone().map(|dir| (dir, ServerRequest::List { path: dir.into(), watch: false }));
        let replies = self.query_all(lists.collect())?;
        let listings = dirs.zip(replies).map(|(dir, reply)| {
            let Some(mut children) = parse_children(reply, dir)? else {
                return Ok(DirectorySnapshot::default());
            };
            let records = children.others.extract_if(.., |child| path::is_record(child));
            let recorded_names =
                records.filter_map(|name| Some(path::strip_record_suffix(&name)?.into())).collect();
            Ok(DirectorySnapshot { exists: true, children, recorded_names, is_stale: false })
        });
        Ok(listings.collect())
    }

    /// Sends `reads` in batches. Each request is paired with the directory to name in an error.
    fn query_all(&self, reads: Vec<(&str, ServerRequest)>) -> Result<Vec<Reply>, Error> {
        let mut replies = Vec::new();
        let mut reads = reads.into_iter().peekable();
        while let Some(&(dir, _)) = reads.peek() {
            let batch = reads.by_ref().take(MAX_IN_FLIGHT).map(|(_, read)| read);
            replies.extend(self.query(batch.collect(), dir)?);
        }
        Ok(replies)
    }

    /// Sends the requests together, and blocks until all are answered.
    pub fn query(&self, requests: Vec<ServerRequest>, dir: &str) -> Result<Vec<Reply>, Error> {
        let driver = self.driver;
        let query_ids: Vec<_> = driver.update_engine(|engine, now| {
            requests.into_iter().map(|request| engine.start_query(now, request)).collect()
        });
        let await_reply = |&id: &_| {
            let poll_reply = |engine: &Engine| engine.query_reply(id);
            match self.limit {
                TimeLimit::Deadline(deadline) => driver.wait(id, deadline, poll_reply),
                TimeLimit::ReplyTimeout(timeout) => driver.wait_for_query(id, timeout, poll_reply),
            }
        };
        let replies: Option<_> = query_ids.iter().map(await_reply).collect();
        driver.update_engine(|engine, now| {
            query_ids.iter().for_each(|&id| engine.end_query(now, id));
            replies.ok_or_else(|| engine.explain_timeout(dir))
        })
    }
}
