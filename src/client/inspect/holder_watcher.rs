//! Watches the holders of a lock.

use std::fmt;
use std::iter::FusedIterator;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::contenders::Contender;
use crate::client::ensure_not_forked;
use crate::engine::{Engine, WatcherId};
use crate::layout::contender::ContenderNode;
use crate::layout::key::Key;
use crate::layout::path::{self, Dir};
use crate::layout::queue_path::QueuePath;
use crate::{Client, Error};

/// The holders of one lock, each time that they change. From [`Client::watch_holders`].
///
/// `next` blocks until the holders change, also through an outage. After an error it returns
/// `None`.
#[must_use = "a watcher reports nothing unless `next` is called"]
pub struct HolderWatcher {
    client: Client,
    id: WatcherId,
    dir: Dir,
    /// The holders that were last returned to the caller.
    last_holders: Option<Arc<[ContenderNode]>>,
    /// Whether the iterator has returned its error.
    is_finished: bool,
}

impl Client {
    /// Watches the holders of the lock at `path`, which need not exist yet. Does not block.
    ///
    /// The first item is the current holders, and is empty if there are none. Another item follows
    /// whenever they change, or a writer downgrades. A reconnect or a migration to a new session is
    /// not a change, unless an ACL hides the migrating node. Short-lived holders may be skipped.
    ///
    /// An item is a snapshot, not a lease: the holder may have released the lock by the time it is
    /// read.
    ///
    /// ```
    /// use zk_mutex::{Client, ZkMutex};
    /// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
    /// # let standby = ensemble.client();
    /// # let leader = ensemble.connect(Client::builder("zk").label("10.0.0.5:8080"))?;
    ///
    /// let mut holders = standby.watch_holders("/leader")?;
    /// assert_eq!(holders.next(), Some(Ok(vec![])));
    ///
    /// let leadership = ZkMutex::new(&leader, "/leader", ())?;
    /// let _guard = leadership.lock()?;
    /// let holder = holders.next().unwrap()?.remove(0);
    /// assert_eq!(holder.owner.unwrap().label.as_deref(), Some("10.0.0.5:8080"));
    /// # Ok::<(), zk_mutex::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path. The watcher ends with [`Error::Shutdown`] once the
    /// client is shut down or closed, with [`Error::PermissionDenied`] if it may not list `path`,
    /// and with the connection error if the servers reject the client.
    pub fn watch_holders(&self, path: &str) -> Result<HolderWatcher, Error> {
        self.start_holder_watcher(path, None)
    }

    /// As [`Client::watch_holders`], for the keyed lock at `path` with `key`.
    ///
    /// # Errors
    /// As [`Client::watch_holders`], and [`Error::InvalidInput`] for a key above 1,024 bytes.
    pub fn watch_holders_with_key(&self, path: &str, key: &str) -> Result<HolderWatcher, Error> {
        self.start_holder_watcher(path, Some(&Key::new(key)?))
    }

    fn start_holder_watcher(&self, path: &str, key: Option<&Key>) -> Result<HolderWatcher, Error> {
        ensure_not_forked()?;
        let dir = path::resolve_lock(self.chroot(), path)?;
        let queue = QueuePath::new(dir.clone(), key);
        let id = self.driver().update_engine(|engine, now| engine.start_watcher(now, queue));
        Ok(HolderWatcher { client: self.clone(), id, dir, last_holders: None, is_finished: false })
    }
}

impl HolderWatcher {
    /// As `next`, but returns `Ok(None)` if the holders do not change within `timeout`.
    ///
    /// # Errors
    /// The error that ended the watcher, on every call from then on.
    pub fn next_timeout(&mut self, timeout: Duration) -> Result<Option<Vec<Contender>>, Error> {
        ensure_not_forked()?;
        let deadline = Instant::now().checked_add(timeout);
        let update =
            self.client.driver().wait(self.id, deadline, |engine| self.poll_update(engine));
        let Some(holders) = update.transpose()? else { return Ok(None) };
        Ok(Some(
            self.last_holders
                .insert(holders)
                .iter()
                .map(|node| Contender::new(node, true))
                .collect(),
        ))
    }

    fn poll_update(&self, engine: &Engine) -> Option<Result<Arc<[ContenderNode]>, Error>> {
        match (engine.holders(self.id)?, &self.last_holders) {
            (Ok(holders), Some(last_holders))
                if ContenderNode::are_same(&holders, last_holders) =>
            {
                None
            }
            (update, _) => Some(update),
        }
    }
}

impl Iterator for HolderWatcher {
    type Item = Result<Vec<Contender>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.is_finished {
            return None;
        }
        let item = self.next_timeout(Duration::MAX).transpose();
        self.is_finished = !matches!(item, Some(Ok(_)));
        item
    }
}

impl FusedIterator for HolderWatcher {}

impl Drop for HolderWatcher {
    fn drop(&mut self) {
        self.client.driver().update_engine(|engine, now| engine.end_watcher(now, self.id));
    }
}

impl fmt::Debug for HolderWatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.dir[self.client.chroot().len()..];
        f.debug_struct("HolderWatcher").field("path", &path).finish_non_exhaustive()
    }
}
