//! Sessions and watches on top of the tree: an ensemble as a state machine, with no thread and no
//! clock.
//!
//! `Time::ZERO` stands for the Unix epoch.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::tree::{Tree, split};
use crate::clock::Time;
use crate::connection::{
    ConnectionEvent, CreateMode, ErrorCode, Reply, Response, ServerRequest, WatchEvent,
};

pub(crate) type SessionId = i64;

#[derive(Clone, Debug)]
pub(crate) struct Ensemble {
    pub tree: Tree,
    sessions: BTreeMap<SessionId, Session>,
    last_session: SessionId,
    events: Vec<(SessionId, ConnectionEvent)>,
}

#[derive(Clone, Debug, Default)]
struct Session {
    timeout: Duration,
    expiry: Time,
    ephemerals: BTreeSet<String>,
    data_watches: BTreeSet<String>,
    child_watches: BTreeSet<String>,
}

impl Ensemble {
    pub fn new() -> Self {
        Self { tree: Tree::new(), sessions: BTreeMap::new(), last_session: 0, events: Vec::new() }
    }

    pub fn open(&mut self, timeout: Duration, now: Time) -> SessionId {
        self.last_session += 1;
        let session = Session { timeout, expiry: now + timeout, ..Session::default() };
        self.sessions.insert(self.last_session, session);
        self.last_session
    }

    /// Resumes a session on a new connection, without its watches. Returns false if it has ended.
    pub fn resume(&mut self, id: SessionId, timeout: Duration, now: Time) -> bool {
        let Some(session) = self.sessions.get_mut(&id) else { return false };
        let ephemerals = std::mem::take(&mut session.ephemerals);
        *session = Session { timeout, expiry: now + timeout, ephemerals, ..Session::default() };
        true
    }

    /// Renews a session. This is separate from [`Self::apply`], because followers report touches
    /// late.
    pub fn touch(&mut self, id: SessionId, now: Time) {
        if let Some(session) = self.sessions.get_mut(&id) {
            session.expiry = session.expiry.max(now + session.timeout);
        }
    }

    /// Applies `request`. Returns `None` if the session has ended.
    pub fn apply(&mut self, id: SessionId, request: ServerRequest, now: Time) -> Option<Reply> {
        let session = self.sessions.get_mut(&id)?;
        Some(match request {
            ServerRequest::Create { path, data, mode } => self.create(id, path, data, mode, now),
            ServerRequest::Delete { path, version } => self.delete(&path, version),
            ServerRequest::Set { path, data, version } => self.set(&path, data, version, now),
            ServerRequest::Get { path, watch } => self.tree.get(&path).map(|node| {
                session.data_watches.extend(watch.then_some(path));
                Response::Data(node.data.clone(), node.stat())
            }),
            ServerRequest::List { path, watch } => self.tree.get(&path).map(|node| {
                session.child_watches.extend(watch.then_some(path));
                Response::Children(node.children.iter().cloned().collect())
            }),
            ServerRequest::Exists { path } => {
                self.tree.get(&path).map(|node| Response::Stat(node.stat()))
            }
            ServerRequest::WatchExists { path } => {
                let node = self.tree.get(&path);
                session.data_watches.insert(path);
                Ok(node.map_or(Response::Missing, |node| Response::Stat(node.stat())))
            }
            ServerRequest::Check { path } => self.tree.get(&path).map(|_| Response::Checked),
            ServerRequest::Multi(parts) => return self.apply_multi(id, parts, now),
            ServerRequest::MultiRead(parts) => return self.apply_each(id, parts, now),
        })
    }

    /// Ends a session and deletes its ephemeral nodes.
    pub fn close(&mut self, id: SessionId) {
        let Some(session) = self.sessions.remove(&id) else { return };
        self.events.push((id, ConnectionEvent::Closed));
        for path in session.ephemerals {
            // The delete cannot fail, because the node exists and has no children.
            let _ = self.delete(&path, None);
        }
    }

    /// Ends every session whose timeout has passed since its last touch.
    pub fn expire(&mut self, now: Time) {
        while let Some((&id, _)) = self.sessions.iter().find(|(_, s)| s.expiry <= now) {
            self.close(id);
        }
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.sessions.values().map(|session| session.expiry).min()
    }

    /// The watch events and session ends since the last call, in order.
    pub fn take_events(&mut self) -> Vec<(SessionId, ConnectionEvent)> {
        std::mem::take(&mut self.events)
    }

    /// Applies `parts` atomically, after a dry run on a copy of the nodes that they depend on.
    fn apply_multi(
        &mut self,
        id: SessionId,
        parts: Vec<ServerRequest>,
        now: Time,
    ) -> Option<Reply> {
        let mut dry_run = Self { tree: self.tree.copy_subset(&parts), ..Self::new() };
        dry_run.sessions.insert(id, Session::default());
        for part in &parts {
            if let Err(code) = dry_run.apply(id, part.clone(), now)? {
                return Some(Err(code));
            }
        }
        self.tree.begin_transaction();
        let reply = self.apply_each(id, parts, now);
        self.tree.end_transaction();
        reply
    }

    fn apply_each(&mut self, id: SessionId, parts: Vec<ServerRequest>, now: Time) -> Option<Reply> {
        let replies: Option<_> = parts.into_iter().map(|part| self.apply(id, part, now)).collect();
        Some(Ok(Response::Many(replies?)))
    }

    fn create(
        &mut self,
        id: SessionId,
        path: String,
        data: Vec<u8>,
        mode: CreateMode,
        now: Time,
    ) -> Result<Response, ErrorCode> {
        let path = self.tree.create(path, data, mode, id, now)?;
        if let Some(session) = self.sessions.get_mut(&id).filter(|_| mode.is_ephemeral()) {
            session.ephemerals.insert(path.clone());
        }
        self.fire_watches(&path, WatchEvent::Data);
        self.fire_watches(split(&path).0, WatchEvent::Children);
        Ok(Response::Created(path, None))
    }

    fn delete(&mut self, path: &str, version: Option<i32>) -> Reply {
        let stat = self.tree.delete(path, version)?;
        if let Some(owner) = self.sessions.get_mut(&stat.ephemeral_owner) {
            owner.ephemerals.remove(path);
        }
        self.fire_watches(path, WatchEvent::Deleted);
        self.fire_watches(split(path).0, WatchEvent::Children);
        Ok(Response::Deleted)
    }

    fn set(&mut self, path: &str, data: Vec<u8>, version: Option<i32>, now: Time) -> Reply {
        let stat = self.tree.set(path, data, version, now)?;
        self.fire_watches(path, WatchEvent::Data);
        Ok(Response::Set(stat))
    }

    /// Fires the watches on `path`. A deletion consumes both kinds of watch, and produces one
    /// event.
    fn fire_watches(&mut self, path: &str, change: WatchEvent) {
        for (&id, session) in &mut self.sessions {
            let data = change != WatchEvent::Children && session.data_watches.remove(path);
            let children = change != WatchEvent::Data && session.child_watches.remove(path);
            if data || children {
                self.events.push((id, ConnectionEvent::Watch(path.to_owned(), change)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const T: Duration = Duration::from_secs(10);
    const START: Time = Time::ZERO;

    fn create(path: &str) -> ServerRequest {
        ServerRequest::Create { path: path.into(), data: Vec::new(), mode: CreateMode::Ephemeral }
    }

    fn events(ensemble: &mut Ensemble) -> Vec<String> {
        ensemble.take_events().iter().map(|(id, event)| format!("{id} {event:?}")).collect()
    }

    #[test]
    fn a_watch_fires_once_and_a_missing_node_leaves_none() {
        let mut ensemble = Ensemble::new();
        let id = ensemble.open(T, START);
        let watch = ServerRequest::Get { path: "/n".into(), watch: true };
        let set = ServerRequest::Set { path: "/n".into(), data: Vec::new(), version: None };
        for request in [watch.clone(), create("/n"), set.clone(), watch, set.clone(), set] {
            ensemble.apply(id, request, START);
        }
        assert_eq!(events(&mut ensemble), [r#"1 Watch("/n", Data)"#]);
    }

    #[test]
    fn a_multi_is_one_transaction_or_none() {
        let mut ensemble = Ensemble::new();
        let id = ensemble.open(T, START);
        for paths in [["/a", "/b"], ["/c", "/a"], ["/d", "/e"]] {
            ensemble.apply(id, ServerRequest::Multi(paths.map(create).into()), START);
        }
        let czxid = |path| ensemble.tree.get(path).ok().map(|node| node.stat().czxid);
        assert_eq!(["/a", "/b", "/c", "/d"].map(czxid), [Some(1), Some(1), None, Some(2)]);
    }

    #[test]
    fn a_session_expires_a_timeout_after_its_last_touch_and_takes_its_nodes() {
        let mut ensemble = Ensemble::new();
        let (owner, watcher) = (ensemble.open(T, START), ensemble.open(T * 9, START));
        ensemble.apply(owner, create("/n"), START);
        ensemble.apply(watcher, ServerRequest::Get { path: "/n".into(), watch: true }, START);
        ensemble.apply(watcher, ServerRequest::List { path: "/".into(), watch: true }, START);
        ensemble.touch(owner, START + T / 2);
        ensemble.expire(START + T);
        assert_eq!(ensemble.next_expiry(), Some(START + T + T / 2));

        ensemble.expire(START + T + T / 2);
        let expected = ["1 Closed", r#"2 Watch("/n", Deleted)"#, r#"2 Watch("/", Children)"#];
        assert_eq!(events(&mut ensemble), expected);
        assert!(ensemble.apply(owner, create("/n"), START + T * 2).is_none());
    }

    #[test]
    fn a_name_that_another_session_reuses_outlives_its_first_owner() {
        let mut ensemble = Ensemble::new();
        let (first, second) = (ensemble.open(T, START), ensemble.open(T, START));
        ensemble.apply(first, create("/n"), START);
        ensemble.apply(second, ServerRequest::Delete { path: "/n".into(), version: None }, START);
        ensemble.apply(second, create("/n"), START);
        ensemble.close(first);
        assert_eq!(ensemble.tree.get("/n").map(|node| node.stat().ephemeral_owner), Ok(second));
    }
}
