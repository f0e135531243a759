//! Reads a lock's queue without joining it.

use std::fmt;
use std::time::{Duration, Instant, SystemTime};

use super::reader::Reader;
use crate::layout::contender::{Children, ContenderNode, group_positions};
use crate::layout::key::{self, Key, KeyHash};
use crate::layout::queue_path::QueuePath;
use crate::layout::{data, path};
use crate::{Client, Error, Mode, Owner};

/// A holder of a lock or a waiter for it, from any client.
///
/// The text fields are as their client wrote them. `Display` gives one line, with control
/// characters escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contender {
    /// The name of its node.
    pub name: String,
    /// The sequence number of its node.
    pub sequence: i32,
    /// The mode in which it holds or requests the lock.
    pub mode: Mode,
    /// Whether no contender blocks it, so that it holds the lock or is about to.
    pub holds: bool,
    /// The id of its ZooKeeper session. This and all following fields are `None` if an ACL hides
    /// the node, or if the node was deleted before it could be read.
    pub session: Option<i64>,
    /// When it joined the queue.
    pub queued_at: Option<SystemTime>,
    /// Its host, process and thread, if it uses this library.
    pub owner: Option<Owner>,
    /// Its node's data, as text.
    pub data: Option<String>,
    /// The key, if it contends for a keyed lock.
    pub key: Option<String>,
}

impl Client {
    /// The queue at `path`, holders first. It is empty if the path does not exist. The keyed locks
    /// at `path` have queues of their own, which [`Client::survey`] finds.
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path, [`Error::PermissionDenied`] if it may not be listed,
    /// and [`Error::Unavailable`] after blocking for the connect timeout.
    pub fn contenders(&self, path: &str) -> Result<Vec<Contender>, Error> {
        self.read_queue(&QueuePath::new(path::resolve(self.chroot(), path)?.into(), None))
    }

    /// The queue of the keyed lock at `path` with `key`, holders first.
    ///
    /// # Errors
    /// As [`Client::contenders`], and [`Error::InvalidInput`] for a key above 1,024 bytes.
    pub fn contenders_with_key(&self, path: &str, key: &str) -> Result<Vec<Contender>, Error> {
        let path = path::resolve_lock(self.chroot(), path)?;
        self.read_queue(&QueuePath::new(path, Some(&Key::new(key)?)))
    }

    pub(crate) fn read_queue(&self, queue: &QueuePath) -> Result<Vec<Contender>, Error> {
        let directory = Reader::new(self).read_directories(&[queue.dir.to_string()])?.pop();
        let mut nodes = directory.transpose()?.unwrap_or_default().children.contenders;
        nodes.retain(|node| queue.contains(node.name.key_hash));
        Ok(Contender::from_nodes(&nodes))
    }

    /// The sorted paths of the children of `path`, without contenders, stored values, last starts and
    /// buckets of keyed locks. For a directory of locks, these are its locks.
    ///
    /// # Errors
    /// As [`Client::contenders`].
    pub fn subdirectories(&self, path: &str) -> Result<Vec<String>, Error> {
        let dir = path::resolve(self.chroot(), path)?;
        let mut children = self.list_children(&dir, None)?.others;
        children.retain(|child| !key::is_bucket(child));
        children.sort_unstable();
        let parent = &dir[self.chroot().len()..];
        Ok(children.iter().map(|child| format!("{parent}/{child}")).collect())
    }

    /// Lists `dir`, which includes the chroot. Fails at `deadline`, or after the connect timeout if
    /// that is `None`.
    pub(crate) fn list_children(
        &self,
        dir: &str,
        deadline: Option<Instant>,
    ) -> Result<Children, Error> {
        let reader =
            deadline.map_or_else(|| Reader::new(self), |end| Reader::with_deadline(self, end));
        Ok(reader.list_directories(&[dir])?.pop().transpose()?.unwrap_or_default())
    }
}

impl Contender {
    /// Returns one contender for each queue position of `nodes`, which are in queue order.
    pub(super) fn from_nodes(nodes: &[ContenderNode]) -> Vec<Self> {
        group_positions(nodes)
            .map(|position| Self::new(&position.to_contender(), position.is_holder))
            .collect()
    }

    /// The queue that it is in, given the `path` of its lock, chroot included.
    pub(super) fn get_queue_path(&self, path: String) -> QueuePath {
        let key_hash = KeyHash::split_node_name(&self.name).map(|(key_hash, _)| key_hash);
        QueuePath::with_hash(path.into(), key_hash)
    }

    pub(super) fn new(node: &ContenderNode, holds: bool) -> Self {
        let content = node.content.as_deref();
        let data = content.map(|content| String::from_utf8_lossy(&content.data).into_owned());
        let (owner, since) = data.as_deref().and_then(data::parse).unzip();
        let created = content
            .and_then(|content| u64::try_from(content.ctime).ok())
            .map(Duration::from_millis);
        Self {
            name: node.text.to_string(),
            sequence: node.name.sequence,
            mode: node.name.mode,
            holds,
            session: content.map(|content| content.session),
            queued_at: since.or_else(|| SystemTime::UNIX_EPOCH.checked_add(created?)),
            owner,
            key: node.name.key_hash.and(data.as_deref()).and_then(data::parse_key),
            data,
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.owner, self.data.as_deref()) {
            (Some(Owner { host, pid, thread, caller, label, program }), _) => {
                let [host, thread, caller] = [host, thread, caller].map(|text| text.escape_debug());
                if let Some(label) = label {
                    write!(f, "{label:?} on ")?;
                }
                write!(f, "{host} pid {pid}, thread {thread}, ")?;
                match program {
                    Some(program) => write!(f, "for {}", program.escape_debug()),
                    None => write!(f, "at {caller}"),
                }
            }
            (None, Some("") | None) => write!(f, "{}", self.name.escape_debug()),
            (None, Some(data)) => {
                write!(f, "{} ({})", self.name.escape_debug(), data.escape_debug())
            }
        }
    }
}
