//! ZooKeeper's tree of nodes, with its versions and sequence counters.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::clock::Time;
use crate::connection::{CreateMode, ErrorCode, ServerRequest, Stat};

/// Creates that are closer in time than this overlap.
const COMMIT: Duration = Duration::from_millis(1);

#[derive(Clone, Debug)]
pub(crate) struct Tree {
    nodes: BTreeMap<String, Znode>,
    zxid: i64,
    /// While this is set, all changes share the current `zxid`.
    in_transaction: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Znode {
    pub data: Vec<u8>,
    pub children: BTreeSet<String>,
    /// How many children were ever created.
    pub creates: i32,
    /// The node's `Stat`, without the two fields that [`Znode::stat`] derives.
    stat: Stat,
    /// The time of the latest create, and the count that an overlapping create would see.
    uncommitted: Option<(Time, i32)>,
}

impl Tree {
    pub fn new() -> Self {
        let nodes = BTreeMap::from([("/".to_owned(), Znode::default())]);
        Self { nodes, zxid: 0, in_transaction: false }
    }

    /// Gives one zxid to all changes until [`Self::end_transaction`].
    pub fn begin_transaction(&mut self) {
        self.zxid += 1;
        self.in_transaction = true;
    }

    pub fn end_transaction(&mut self) {
        self.in_transaction = false;
    }

    pub fn get(&self, path: &str) -> Result<&Znode, ErrorCode> {
        self.nodes.get(path).ok_or(ErrorCode::NoNode)
    }

    /// A copy of only the nodes that these writes depend on.
    pub fn copy_subset(&self, writes: &[ServerRequest]) -> Self {
        let paths = writes.iter().flat_map(|write| match write {
            ServerRequest::Create { path, .. } | ServerRequest::Delete { path, .. } => {
                vec![path, split(path).0]
            }
            ServerRequest::Set { path, .. } | ServerRequest::Check { path } => vec![path.as_str()],
            _ => Vec::new(),
        });
        let nodes = paths.filter_map(|path| Some((path.to_owned(), self.nodes.get(path)?.clone())));
        Self { nodes: nodes.collect(), ..*self }
    }

    /// Returns the full path of the new node.
    pub fn create(
        &mut self,
        mut path: String,
        data: Vec<u8>,
        mode: CreateMode,
        session: i64,
        now: Time,
    ) -> Result<String, ErrorCode> {
        let zxid = self.next_zxid();
        let parent = self.get_mut(split(&path).0, None)?;
        if parent.stat.ephemeral_owner != 0 {
            return Err(ErrorCode::Other("an ephemeral node cannot have children".to_owned()));
        }
        let number = parent.next_sequence(now);
        if mode == CreateMode::EphemeralSequential {
            path += &format!("{number:010}");
        }
        if path == "/" || !parent.children.insert(split(&path).1.to_owned()) {
            return Err(ErrorCode::NodeExists);
        }
        parent.creates = parent.creates.saturating_add(1);
        parent.uncommitted = Some((now, number.wrapping_add(1)));
        parent.stat.pzxid = zxid;

        self.zxid = zxid;
        let stat = Stat {
            czxid: zxid,
            mzxid: zxid,
            pzxid: zxid,
            ctime: to_unix_millis(now),
            mtime: to_unix_millis(now),
            ephemeral_owner: if mode.is_ephemeral() { session } else { 0 },
            ..Stat::default()
        };
        self.nodes.insert(path.clone(), Znode { data, stat, ..Znode::default() });
        Ok(path)
    }

    /// Returns the last state of the node.
    pub fn delete(&mut self, path: &str, version: Option<i32>) -> Result<Stat, ErrorCode> {
        if path == "/" {
            return Err(ErrorCode::Other("the root cannot be deleted".to_owned()));
        }
        let stat = self.get_mut(path, version)?.stat();
        if stat.num_children > 0 {
            return Err(ErrorCode::NotEmpty);
        }
        let (parent, name) = split(path);
        let zxid = self.next_zxid();
        let parent = self.get_mut(parent, None)?;
        parent.children.remove(name);
        parent.stat.pzxid = zxid;
        self.nodes.remove(path);
        self.zxid = zxid;
        Ok(stat)
    }

    pub fn set(
        &mut self,
        path: &str,
        data: Vec<u8>,
        version: Option<i32>,
        now: Time,
    ) -> Result<Stat, ErrorCode> {
        let zxid = self.next_zxid();
        let node = self.get_mut(path, version)?;
        node.data = data;
        node.stat.mzxid = zxid;
        node.stat.mtime = to_unix_millis(now);
        node.stat.version = node.stat.version.wrapping_add(1);
        let stat = node.stat();
        self.zxid = zxid;
        Ok(stat)
    }

    /// Advances a directory's sequence counter by `creates`.
    #[cfg(test)]
    pub fn advance_sequence(&mut self, path: &str, creates: i32) -> Result<(), ErrorCode> {
        let node = self.get_mut(path, None)?;
        node.creates = node.creates.max(creates);
        node.uncommitted = None;
        Ok(())
    }

    fn next_zxid(&self) -> i64 {
        if self.in_transaction { self.zxid } else { self.zxid + 1 }
    }

    fn get_mut(&mut self, path: &str, version: Option<i32>) -> Result<&mut Znode, ErrorCode> {
        let node = self.nodes.get_mut(path).ok_or(ErrorCode::NoNode)?;
        // On the wire, -1 stands for any version.
        if version.is_some_and(|version| version != -1 && version != node.stat.version) {
            return Err(ErrorCode::BadVersion);
        }
        Ok(node)
    }
}

impl Znode {
    pub fn stat(&self) -> Stat {
        let num_children = self.children.len() as i32;
        let cversion = self.creates.wrapping_mul(2).wrapping_sub(num_children);
        Stat { cversion, num_children, ..self.stat }
    }

    /// Returns the next sequence number. A server's stored counter saturates at `i32::MAX`, but a
    /// create that overlaps another increments that create's number, and wraps.
    fn next_sequence(&self, now: Time) -> i32 {
        self.uncommitted
            .filter(|&(at, _)| now < at + COMMIT)
            .map_or(self.creates, |(_, count)| count)
    }
}

fn to_unix_millis(time: Time) -> i64 {
    (time - Time::ZERO).as_millis() as i64
}

/// A path's parent and last segment.
pub(crate) fn split(path: &str) -> (&str, &str) {
    match path.rsplit_once('/') {
        Some(("", name)) => ("/", name),
        Some(parts) => parts,
        None => ("", path),
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use CreateMode::{Ephemeral, EphemeralSequential, Persistent};

    fn create(tree: &mut Tree, path: &str, mode: CreateMode, at: u64) -> Result<String, ErrorCode> {
        tree.create(path.to_owned(), Vec::new(), mode, 1, Time::ZERO + Duration::from_millis(at))
    }

    #[test]
    fn the_counter_counts_every_create_and_restarts_with_the_directory() -> Result<(), ErrorCode> {
        let mut tree = Tree::new();
        create(&mut tree, "/d", Persistent, 0)?;
        create(&mut tree, "/d/plain", Ephemeral, 1)?;
        tree.delete("/d/plain", None)?;
        assert_eq!(create(&mut tree, "/d/n", EphemeralSequential, 2)?, "/d/n0000000001");
        assert_eq!(tree.get("/d")?.stat().cversion, 3);

        let old = tree.delete("/d/n0000000001", None)?;
        tree.delete("/d", None)?;
        create(&mut tree, "/d", Persistent, 3)?;
        assert_eq!(create(&mut tree, "/d/n", EphemeralSequential, 4)?, "/d/n0000000000");
        assert!(tree.get("/d/n0000000000")?.stat().czxid > old.czxid);
        Ok(())
    }

    #[test]
    fn a_full_counter_sticks_and_overlapping_creates_wrap() -> Result<(), ErrorCode> {
        let mut tree = Tree::new();
        tree.advance_sequence("/", i32::MAX - 1)?;
        for (path, at, expected) in [
            ("/a", 1, "/a2147483646"),
            ("/b", 2, "/b2147483647"),
            ("/c", 3, "/c2147483647"),
            ("/d", 3, "/d-2147483648"),
            ("/e", 3, "/e-2147483647"),
            ("/f", 4, "/f2147483647"),
        ] {
            assert_eq!(create(&mut tree, path, EphemeralSequential, at)?, expected);
        }
        Ok(())
    }

    #[test]
    fn refusals_name_their_cause() -> Result<(), ErrorCode> {
        let mut tree = Tree::new();
        assert_eq!(create(&mut tree, "/d/n", Ephemeral, 0), Err(ErrorCode::NoNode));
        create(&mut tree, "/d", Persistent, 0)?;
        create(&mut tree, "/d/n", Ephemeral, 0)?;
        assert_eq!(create(&mut tree, "/d/n", Ephemeral, 0), Err(ErrorCode::NodeExists));
        assert_matches!(create(&mut tree, "/d/n/x", Ephemeral, 0), Err(ErrorCode::Other(_)));
        assert_eq!(tree.delete("/d", None).err(), Some(ErrorCode::NotEmpty));
        assert_eq!(tree.set("/d/n", Vec::new(), Some(0), Time::ZERO)?.version, 1);
        assert_eq!(tree.delete("/d/n", Some(0)).err(), Some(ErrorCode::BadVersion));
        Ok(())
    }
}
