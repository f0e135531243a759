//! Creates lock directories, and keeps the state of each.
//!
//! Unless a directory is known to exist, its create goes directly ahead of the lock node's, so a
//! missing directory costs no round trip.

mod renewal;

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use log::Level;
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::renewal::is_sequence_exhausted;
use super::ids::AcquisitionId;
use super::io::Io;
use super::reply_target::ReplyTarget;
use super::session::Priority;
use crate::Error;
use crate::clock::Time;
use crate::connection::{CreateMode, ErrorCode, Reply, ServerRequest};
use crate::layout::directory::DirectoryPolicy;
use crate::layout::key::get_bucket_parent;
use crate::layout::path::{Dir, ancestors_and_self};

/// How long an unused directory is assumed to exist. It is well below the minimum idle time of `prune`.
const CACHE_LIFETIME: Duration = Duration::from_mins(10);
/// Above this many entries the cache is cleared, which costs one request for each that is used again.
const MAX_CACHED: usize = 4096;
/// After this many new lock directories in a row, concurrent creates share a `multi`.
const NEW_DIRECTORY_STREAK: u32 = 16;
/// After this many buckets of one path have existed already, the rest are assumed to exist too.
const EXISTING_BUCKET_STREAK: u32 = 8;
/// The number of created directories at which the client logs its one warning.
const WARNING_THRESHOLD: u64 = 10_000;

/// No child has this name. A server checks the directory's ACL before it looks for the child.
const DELETE_CHECK_CHILD: &str = "zk-mutex-delete-check";

#[derive(Default)]
pub struct Directories {
    policy: DirectoryPolicy,
    entries: FxHashMap<Dir, DirectoryEntry>,
    /// The number of entries that were left when the cache was last cleared.
    retained_count: usize,
    /// When to poll the directories that are being renewed or are paused.
    polls: BTreeSet<(Time, Dir)>,
    /// The directories in which the last delete was denied.
    delete_denials: FxHashSet<Dir>,
    /// The unanswered creates of lock directories. Those of ancestors do not count.
    pending_create_count: usize,
    new_directories_in_a_row: u32,
    created_count: u64,
}

struct DirectoryEntry {
    state: DirectoryState,
    /// The waiters that send their create once the state has changed.
    parked: BTreeSet<AcquisitionId>,
    /// How many creates of its buckets have found them existing, since one last did not.
    existing_buckets_in_a_row: u32,
}

enum DirectoryState {
    /// It is assumed to exist. A wrong entry causes `NoNode`, and costs a round trip.
    Exists { last_used: Time },
    Creating {
        unanswered_count: usize,
        /// The path length and result of the deepest create that did not fail with `NoNode`.
        deepest_result: Option<(usize, Result<(), ErrorCode>)>,
    },
    /// It may still exist, because a server checks the parent's ACL first.
    CreateFailed(Error),
    /// It is in `delete_denials`, and a request checks whether that still holds.
    CheckingDelete,
    /// It must become empty, and is then deleted.
    Renewing { started_at: Time },
    /// An inconsistent replica lacks it, and answers `NoNode` to creates that take effect.
    Paused,
}

/// What the engine must do for the waiters that were parked on a directory.
pub enum DirectoryEvent {
    /// Send their creates.
    Ready(BTreeSet<AcquisitionId>),
    /// They stay parked, behind the contenders that are in the directory.
    Occupied(BTreeSet<AcquisitionId>),
    Failed(BTreeSet<AcquisitionId>, Error),
}

/// Creation.
impl Directories {
    pub fn new(policy: DirectoryPolicy) -> Self {
        Self { policy, ..Self::default() }
    }

    /// Sends the creates of `dir` and its ancestors, unless they are known to exist. Returns whether
    /// `id` may create its node now. If not, it is parked.
    pub fn prepare_create(
        &mut self,
        dir: &Dir,
        id: AcquisitionId,
        priority: Priority,
        io: &mut Io,
    ) -> bool {
        if let Some(entry) = self.entries.get_mut(dir)
            && matches!(
                entry.state,
                DirectoryState::CheckingDelete
                    | DirectoryState::Renewing { .. }
                    | DirectoryState::Paused
            )
        {
            entry.parked.insert(id);
            return false;
        }
        if self.delete_denials.contains(dir) {
            self.start_delete_check(dir, id, io);
            return false;
        }
        if self.is_cached(dir, io.now()) {
            return true;
        }
        self.limit_cache_size();
        if self.is_likely_existing_bucket(dir) {
            self.set_state(dir, DirectoryState::Exists { last_used: io.now() });
        } else {
            self.send_creates(dir, priority, io);
        }
        true
    }

    /// Whether `dir` is probably missing, so that its create may share a `multi` and its first node
    /// needs no listing. A wrong guess costs two round trips, so an idle client never guesses.
    pub fn is_likely_new(&self, dir: &str, now: Time) -> bool {
        self.new_directories_in_a_row >= NEW_DIRECTORY_STREAK
            && self.pending_create_count > 0
            && !self.is_cached(dir, now)
    }

    /// A node has been created in `dir`.
    pub fn confirm_exists(&mut self, dir: &str, now: Time) {
        if let Some(entry) = self.entries.get_mut(dir).filter(|entry| entry.state.is_idle()) {
            entry.state = DirectoryState::Exists { last_used: now };
        }
    }

    /// A node's create has failed with `NoNode`. Returns the error if `dir` could not be created.
    pub fn on_missing(&mut self, dir: &Dir) -> Result<(), Error> {
        match self.entries.get(dir).map(|entry| &entry.state) {
            Some(DirectoryState::CreateFailed(error)) => return Err(error.clone()),
            Some(DirectoryState::Exists { .. }) => self.invalidate_path(dir),
            _ => {}
        }
        Ok(())
    }

    /// Parks `id` if the creates of `dir` are in flight, and returns whether it has.
    pub fn park_if_creating(&mut self, dir: &str, id: AcquisitionId) -> bool {
        match self.entries.get_mut(dir) {
            Some(DirectoryEntry { state: DirectoryState::Creating { .. }, parked, .. }) => {
                parked.insert(id);
                true
            }
            _ => false,
        }
    }

    pub fn unpark(&mut self, dir: &str, id: AcquisitionId) {
        if let Some(entry) = self.entries.get_mut(dir) {
            entry.parked.remove(&id);
        }
    }

    /// Handles the reply to the create of the first `length` bytes of `dir`.
    pub fn handle_create_reply(
        &mut self,
        dir: &Dir,
        length: usize,
        reply: Reply,
        io: &mut Io,
    ) -> Option<DirectoryEvent> {
        self.count_create(dir, length, &reply, io);
        let entry = self.entries.get_mut(dir)?;
        let DirectoryState::Creating { unanswered_count, deepest_result } = &mut entry.state else {
            return None;
        };
        let is_deepest = deepest_result.as_ref().is_none_or(|(deepest, _)| length > *deepest);
        match reply {
            Err(ErrorCode::NoNode) => {}
            _ if !is_deepest => {}
            Ok(_) | Err(ErrorCode::NodeExists) => *deepest_result = Some((length, Ok(()))),
            Err(code) => *deepest_result = Some((length, Err(code))),
        }
        *unanswered_count -= 1;
        if *unanswered_count > 0 {
            return None;
        }

        let (deepest_result, parked) = (deepest_result.take(), mem::take(&mut entry.parked));
        entry.state = DirectoryState::Exists { last_used: io.now() };
        match deepest_result {
            Some((length, Err(code))) if code != ErrorCode::Cancelled => {
                let error = code.to_error("create", &dir[..length]);
                entry.state = DirectoryState::CreateFailed(error.clone());
                return Some(DirectoryEvent::Failed(parked, error));
            }
            Some((length, Ok(()))) if length == dir.len() => {}
            // A cached ancestor was missing, a create was cancelled, or the creates were reordered.
            _ => self.invalidate_path(dir),
        }
        Some(DirectoryEvent::Ready(parked))
    }

    /// The unanswered requests are lost. Each waiter tries again on the next connection.
    pub fn on_disconnected(&mut self) {
        self.entries.retain(|_, entry| {
            entry.state.is_idle() || matches!(entry.state, DirectoryState::Paused)
        });
        self.polls.retain(|(_, dir)| self.entries.contains_key(dir));
        self.pending_create_count = 0;
    }

    /// Accepts no creates in `dir` until the time `until`, also on the next connection.
    pub fn pause(&mut self, dir: &Dir, until: Time, io: &mut Io) {
        self.set_state(dir, DirectoryState::Paused);
        self.polls.retain(|(_, polled)| polled != dir);
        self.schedule_poll(dir, until, io);
    }

    pub fn contains(&self, dir: &str) -> bool {
        self.entries.contains_key(dir)
    }

    fn limit_cache_size(&mut self) {
        if self.entries.len() >= self.retained_count + MAX_CACHED {
            self.entries.retain(|_, entry| !entry.state.is_idle());
            self.retained_count = self.entries.len();
        }
    }

    /// A wrong guess costs a round trip. [`Self::invalidate_path`] then removes the parent's entry,
    /// so the guess is not repeated.
    fn is_likely_existing_bucket(&self, dir: &str) -> bool {
        get_bucket_parent(dir).and_then(|parent| self.entries.get(parent)).is_some_and(|parent| {
            parent.state.is_idle() && parent.existing_buckets_in_a_row >= EXISTING_BUCKET_STREAK
        })
    }

    fn send_creates(&mut self, dir: &Dir, priority: Priority, io: &mut Io) {
        let now = io.now();
        let is_likely_new = self.is_likely_new(dir, now);
        let cached_length =
            ancestors_and_self(dir).filter(|path| self.is_cached(path, now)).map(str::len).max();

        let mut unanswered_count = 0;
        for path in ancestors_and_self(dir).filter(|path| Some(path.len()) > cached_length) {
            let is_ancestor = path.len() < dir.len();
            let mode = if is_likely_new && !is_ancestor {
                CreateMode::NewDirectory
            } else {
                CreateMode::Persistent
            };
            let data = self.policy.get_directory_data(path, dir);
            let request = ServerRequest::Create { path: path.to_owned(), data, mode };
            let target = ReplyTarget::CreateDirectory { dir: dir.clone(), path_length: path.len() };
            io.send(request, target, priority);
            unanswered_count += 1;
            // The creates of sibling directories follow this one, so they need not repeat it.
            if is_ancestor && self.entries.get(path).is_none_or(|entry| entry.state.is_idle()) {
                self.set_state(&path.into(), DirectoryState::Exists { last_used: now });
            }
        }
        self.set_state(dir, DirectoryState::Creating { unanswered_count, deepest_result: None });
        self.pending_create_count += 1;
    }

    fn count_create(&mut self, dir: &Dir, length: usize, reply: &Reply, io: &mut Io) {
        let is_created = reply.is_ok();
        if is_created {
            io.trace(&dir[..length], format_args!("created the directory"));
        }
        if length == dir.len() {
            self.pending_create_count = self.pending_create_count.saturating_sub(1);
            let streak = self.new_directories_in_a_row.saturating_add(1);
            self.new_directories_in_a_row = if is_created { streak } else { 0 };
        }
        if let Some(parent_path) = get_bucket_parent(&dir[..length]) {
            if let Some(parent) = self.entries.get_mut(parent_path) {
                let streak = parent.existing_buckets_in_a_row.saturating_add(1);
                let has_existed = matches!(reply, Err(ErrorCode::NodeExists));
                parent.existing_buckets_in_a_row = if has_existed { streak } else { 0 };
            }
            // The number of buckets is fixed, so they do not count toward the warning.
            return;
        }
        if !is_created {
            return;
        }
        self.created_count += 1;
        if self.created_count == WARNING_THRESHOLD {
            io.log(
                Level::Warn,
                format_args!(
                    "this client has created {WARNING_THRESHOLD} directories, most recently {dir}, \
                     and they stay on the server: for a lock on each key use `with_key`, which \
                     creates no directory for it, and remove idle directories with \
                     `zk-mutex prune` or `Client::prune`"
                ),
            );
        }
    }

    fn is_cached(&self, path: &str, now: Time) -> bool {
        match self.entries.get(path).map(|entry| &entry.state) {
            Some(DirectoryState::Exists { last_used }) => now < *last_used + CACHE_LIFETIME,
            Some(DirectoryState::Creating { .. }) => true,
            _ => false,
        }
    }

    /// Stops assuming that `dir` and its ancestors exist.
    fn invalidate_path(&mut self, dir: &str) {
        for path in ancestors_and_self(dir) {
            if self.entries.get(path).is_some_and(|entry| entry.state.is_idle()) {
                self.entries.remove(path);
            }
        }
    }

    /// Returns the waiters that are parked on `dir`.
    fn set_state(&mut self, dir: &Dir, state: DirectoryState) -> &mut BTreeSet<AcquisitionId> {
        let parked = self.take_parked(dir);
        let entry = DirectoryEntry { state, parked, existing_buckets_in_a_row: 0 };
        &mut self.entries.entry(dir.clone()).or_insert(entry).parked
    }

    /// Removes the entry of `dir`.
    fn take_parked(&mut self, dir: &str) -> BTreeSet<AcquisitionId> {
        self.entries.remove(dir).map_or_default(|entry| entry.parked)
    }
}

/// Directories without the `DELETE` permission. A node in one can be removed only by ending its
/// session, which makes all of the client's other nodes migrate. So no second node is created there.
impl Directories {
    pub fn record_delete_denial(&mut self, dir: &Dir) {
        if self.delete_denials.len() >= MAX_CACHED {
            self.delete_denials.clear();
        }
        self.delete_denials.insert(dir.clone());
    }

    pub fn handle_delete_check_reply(&mut self, dir: &Dir, reply: &Reply) -> DirectoryEvent {
        if matches!(reply, Err(ErrorCode::NoAuth)) {
            let error = ErrorCode::NoAuth.to_error("delete a node in", dir);
            return DirectoryEvent::Failed(self.take_parked(dir), error);
        }
        self.delete_denials.remove(dir);
        DirectoryEvent::Ready(self.take_parked(dir))
    }

    fn start_delete_check(&mut self, dir: &Dir, id: AcquisitionId, io: &mut Io) {
        self.set_state(dir, DirectoryState::CheckingDelete).insert(id);
        let path = format!("{dir}/{DELETE_CHECK_CHILD}");
        let request = ServerRequest::Delete { path, version: None };
        io.send(request, ReplyTarget::CheckDeletePermission(dir.clone()), Priority::Urgent);
    }
}

#[cfg(test)]
impl Directories {
    pub fn is_idle(&self) -> bool {
        self.polls.is_empty() && self.entries.values().all(|entry| entry.state.is_idle())
    }
}

impl DirectoryState {
    /// Whether the entry is only a cache entry, with no request or timer that depends on it.
    fn is_idle(&self) -> bool {
        matches!(self, Self::Exists { .. } | Self::CreateFailed(_))
    }
}
