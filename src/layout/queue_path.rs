//! Where one lock's queue is on the server.

use super::key::{Key, KeyHash};
use super::path::Dir;

/// All contenders in a directory, or those of one key in a bucket. `lock_all` sorts by it, so
/// releases must agree on the order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueuePath {
    pub dir: Dir,
    pub key_hash: Option<KeyHash>,
}

impl QueuePath {
    /// The queue of the lock at `path`, which includes the chroot.
    pub fn new(path: Dir, key: Option<&Key>) -> Self {
        Self::with_hash(path, key.map(Key::hash))
    }

    pub fn with_hash(path: Dir, key_hash: Option<KeyHash>) -> Self {
        let dir = key_hash.map(|hash| hash.get_bucket_path(&path).into()).unwrap_or(path);
        Self { dir, key_hash }
    }

    /// Whether a contender in the directory is in this queue, given the `key_hash` in its name.
    pub fn contains(&self, key_hash: Option<KeyHash>) -> bool {
        self.key_hash.is_none() || self.key_hash == key_hash
    }
}
