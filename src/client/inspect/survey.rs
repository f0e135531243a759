//! Finds every lock that is in use in a subtree.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::contenders::Contender;
use super::deadlock::Deadlock;
use super::reader::{DirectorySnapshot, Reader};
use super::wait_graph::WaitGraph;
use crate::layout::contender::Children;
use crate::layout::key::get_bucket_parent;
use crate::layout::path;
use crate::{Client, Error};

/// What [`Client::survey`] found. Its lists are in order of path, a parent before its children.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survey {
    /// The path and the queue, holders first, of each lock that has a contender. Each key that is
    /// in use has an entry of its own, in order of [`Contender::key`], after that of the plain lock.
    pub queues: Vec<(String, Vec<Contender>)>,
    /// Each subtree that was skipped, with the reason: it may not be listed, or its path is not
    /// valid for this library.
    pub skipped: Vec<(String, Error)>,
    /// Whether the surveyed path exists. A lock's path does from its first use until it is pruned.
    pub path_exists: bool,
    /// The locks below the surveyed path that have a node for a stored value or a last start, whether
    /// or not they are in use. `Client::read_records` reads those.
    pub recorded_paths: Vec<String>,
    deadlocks: Vec<Deadlock>,
}

impl Client {
    /// The queues of all locks in use at or below `path`, which may be the root.
    ///
    /// It reads many directories in each round trip, so it is far faster than a walk with
    /// [`Client::subdirectories`] and [`Client::contenders`]. Like such a walk, it sees each
    /// queue at a different moment. It blocks for as long as the server keeps answering.
    ///
    /// ```
    /// # use zk_mutex::ZkMutex;
    /// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
    /// # let client = ensemble.client();
    /// let mutex = ZkMutex::new(&client, "/accounts/17", ())?;
    /// let _guard = mutex.lock()?;
    ///
    /// let survey = client.survey("/accounts")?;
    /// let (path, contenders) = &survey.queues[0];
    /// assert_eq!(path, "/accounts/17");
    /// assert!(contenders[0].holds);
    /// # Ok::<(), zk_mutex::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidInput`] for a bad path, [`Error::PermissionDenied`] if `path` itself may not
    /// be listed, and [`Error::Unavailable`] once no answer has come for the connect timeout.
    pub fn survey(&self, path: &str) -> Result<Survey, Error> {
        let root_path = path::resolve(self.chroot(), path)?;
        let reader = Reader::with_reply_timeout(self);
        let mut survey = Survey::default();
        let mut level = vec![root_path.clone()];
        while !level.is_empty() {
            let mut next_level = Vec::new();
            for (dir, directory) in level.iter().zip(reader.read_directories(&level)?) {
                let path = &dir[self.chroot().len()..];
                match directory {
                    Ok(directory) => {
                        survey.path_exists |= directory.exists;
                        next_level.extend(survey.add_directory(self.chroot(), path, directory))
                    }
                    Err(error @ Error::PermissionDenied(_)) if *dir != root_path => {
                        survey.skipped.push((path.to_owned(), error));
                    }
                    Err(error) => return Err(error),
                }
            }
            level = next_level;
        }
        survey.sort_lists();
        survey.deadlocks = self.confirm_deadlocks(&survey, &reader)?;
        Ok(survey)
    }

    /// Reads the queues of the suspected deadlocks again, and returns those that both reads show.
    ///
    /// Each queue of `first` was read at a different moment. A node that is in both reads existed
    /// between them, so all such nodes existed at one moment.
    fn confirm_deadlocks(&self, first: &Survey, reader: &Reader) -> Result<Vec<Deadlock>, Error> {
        let chroot = self.chroot();
        let suspects = WaitGraph::new(&first.queues);
        let dirs = suspects.list_stuck_contenders().map(|(path, contender)| {
            contender.get_queue_path(format!("{chroot}{path}")).dir.to_string()
        });
        let dirs = Vec::from_iter(BTreeSet::from_iter(dirs));
        let mut second = Survey::default();
        for (dir, directory) in dirs.iter().zip(reader.read_directories(&dirs)?) {
            // A directory that can no longer be listed confirms nothing.
            second.add_directory(chroot, &dir[chroot.len()..], directory.unwrap_or_default());
        }
        second.sort_lists();
        Ok(WaitGraph::confirm(&second.queues, &suspects).find_cycles())
    }
}

impl Survey {
    /// The cycles of calls that wait for each other's locks, in any processes. Does no I/O: the
    /// survey has confirmed each by a second read, so all its nodes were queued at one moment.
    ///
    /// A cycle is found if all its locks are in the survey. It consists of calls that block without
    /// a timeout, and of the borrowed guards and permits of their threads. Requests, owned guards
    /// and update calls belong to no thread, so a cycle through one of them is not found.
    ///
    /// ```
    /// # let ensemble = zk_mutex::testing::FakeEnsemble::new();
    /// # let client = ensemble.client();
    /// for deadlock in client.survey("/locks")?.find_deadlocks() {
    ///     for call in &deadlock.calls {
    ///         eprintln!("{} waits for {}", call.waiter, call.path);
    ///     }
    /// }
    /// # Ok::<(), zk_mutex::Error>(())
    /// ```
    pub fn find_deadlocks(&self) -> Vec<Deadlock> {
        self.deadlocks.clone()
    }

    fn sort_lists(&mut self) {
        self.queues.sort_by(|(a, a_queue), (b, b_queue)| {
            compare_paths(a, b).then_with(|| find_key(a_queue).cmp(&find_key(b_queue)))
        });
        self.skipped.sort_by(|(a, _), (b, _)| compare_paths(a, b));
        self.recorded_paths.sort_by(|a, b| compare_paths(a, b));
        self.recorded_paths.dedup();
    }

    /// Adds the queues of `directory`, and returns the paths of its subdirectories, including
    /// `chroot`.
    fn add_directory(
        &mut self,
        chroot: &str,
        path: &str,
        directory: DirectorySnapshot,
    ) -> Vec<String> {
        let Children { contenders: mut nodes, others } = directory.children;
        if let Some(lock_path) = get_bucket_parent(path) {
            // The sort is stable, so the nodes of each key stay in queue order.
            nodes.sort_by_key(|node| node.name.key_hash);
            let queues = nodes.chunk_by(|a, b| a.name.key_hash == b.name.key_hash);
            self.queues
                .extend(queues.map(|nodes| (lock_path.into(), Contender::from_nodes(nodes))));
        } else if !nodes.is_empty() && !path.is_empty() {
            // The root cannot be a lock.
            self.queues.push((path.to_owned(), Contender::from_nodes(&nodes)));
        }
        let recorded_paths = directory.recorded_names.iter().map(|name| format!("{path}/{name}"));
        self.recorded_paths.extend(recorded_paths.filter(|lock_path| {
            path::resolve_lock(chroot, lock_path).is_ok_and(|dir| dir.ends_with(lock_path))
        }));
        let mut subdirectories = Vec::new();
        for name in others {
            let child = format!("{path}/{name}");
            match path::resolve(chroot, &child) {
                // The resolved path is trimmed, and a name may end in a space, so it is not used
                // here.
                Ok(_) => subdirectories.push(format!("{chroot}{child}")),
                Err(error) => self.skipped.push((child, error)),
            }
        }
        subdirectories
    }
}

fn find_key(queue: &[Contender]) -> Option<&str> {
    queue.iter().find_map(|contender| contender.key.as_deref())
}

fn compare_paths(a: &str, b: &str) -> Ordering {
    a.split('/').cmp(b.split('/'))
}
