//! The ZooKeeper session: connections, heartbeats, the lease, and the delivery of requests.
//!
//! One [`Session`] spans all ZooKeeper sessions of a client. [`SessionId`] is the engine's number for
//! one of them, `ServerSessionId` is the id in the server's log, and a `SessionKey` resumes it.
//!
//! It knows nothing of locks. The engine sends requests through it, each with a tag of type `T`,
//! and polls it for [`SessionEvent`]s.

mod backlog;
mod connect_scheduler;
mod connection;
mod deferred;
mod event;
mod former;
mod lease;
mod manager;
mod resume;
mod send_queue;
mod sizes;
mod timing;
mod transfer_history;
mod window;
mod zxid_check;

use std::iter;

use rustc_hash::FxHashMap;
use uuid::Uuid;

use self::backlog::PendingRequest;
pub(super) use self::backlog::Priority;
use self::connect_scheduler::ConnectScheduler;
pub(super) use self::event::SessionEvent;
pub(crate) use self::lease::GuardLease;
pub(super) use self::lease::SessionLease;
use self::manager::ConnectionManager;
pub(super) use self::timing::SessionTimeout;
use self::transfer_history::TransferHistory;
use self::zxid_check::{HighestZxid, ZxidCheck};
use super::effects::{Effects, Output};
use super::ids::{ConnectionId, SessionId, WaitKey};
use super::timers::Timer;
use crate::clock::Time;
use crate::connection::{
    ConnectionEvent, ConnectionInfo, ErrorCode, Reply, RequestId, Response, ServerRequest,
    ServerSessionId,
};
use crate::{Error, Stats};

/// No node has this path, so a write to it changes nothing and needs no permission.
const BARRIER_PATH: &str = "/zk-mutex-catch-up";

pub(super) struct Session<T> {
    connections: ConnectionManager<T>,
    transfers: TransferHistory,
    highest_zxid: HighestZxid,
    /// New sessions, which are not used until their server has passed the check.
    zxid_checks: FxHashMap<ConnectionId, ZxidCheck>,
    last_request_id: RequestId,
    /// Missing like [`BARRIER_PATH`], and unique so that a server's log identifies the client.
    heartbeat_path: String,
    request_count: u64,
    watch_event_count: u64,
}

/// Commands.
impl<T> Session<T> {
    pub fn new(servers: Vec<String>, client_id: Uuid, effects: &mut Effects) -> Self {
        let (high, low) = client_id.as_u64_pair();
        let scheduler = ConnectScheduler::new(servers, fastrand::Rng::with_seed(high ^ low));
        effects.timers.set(Timer::Session, Time::ZERO);
        Self {
            connections: ConnectionManager::new(scheduler),
            transfers: TransferHistory::new(),
            highest_zxid: HighestZxid::default(),
            zxid_checks: FxHashMap::default(),
            last_request_id: RequestId::default(),
            heartbeat_path: format!("/zk-mutex-heartbeat-{client_id}"),
            request_count: 0,
            watch_event_count: 0,
        }
    }

    /// Sends a request on the current connection. Without one, the request is dropped.
    pub fn send(
        &mut self,
        request: ServerRequest,
        target: Option<T>,
        priority: Priority,
        effects: &mut Effects,
    ) -> RequestId {
        let id = self.issue_request_id();
        self.submit(
            PendingRequest { id, request, target, priority, retry_count: 0, barrier: None },
            effects,
        );
        id
    }

    /// Sends a no-op write, and `request` behind the barrier that `send_queue.rs` describes.
    pub fn send_fresh_read(
        &mut self,
        request: ServerRequest,
        target: T,
        priority: Priority,
        effects: &mut Effects,
    ) {
        let write = ServerRequest::noop_write(BARRIER_PATH.to_owned());
        let barrier = Some(self.send(write, None, priority, effects));
        let (id, target) = (self.issue_request_id(), Some(target));
        self.submit(
            PendingRequest { id, request, target, priority, retry_count: 0, barrier },
            effects,
        );
    }

    /// Whether `request` is worth sending although its reply may not be needed: it would wait for no
    /// large transfer, and has stalled no connection.
    pub fn allows_speculative(&mut self, request: &ServerRequest, now: Time) -> bool {
        let estimate = self.transfers.estimate_request(request, now);
        let Some(connection) = self.connections.current_mut() else { return false };
        !estimate.has_stalled && connection.send_queue.can_send_at_once(estimate, now)
    }

    /// Sends a delete on the retired connection of `session`, in case that still works.
    pub fn delete_on_retired(&mut self, session: SessionId, path: String, effects: &mut Effects) {
        if let Some(connection) = self.connections.former_sessions.find_connection(session) {
            let request = ServerRequest::Delete { path, version: None };
            effects.emit(Output::Send(connection, self.issue_request_id(), request));
        }
    }

    /// Returns an id above those of all earlier requests, and below those of all later ones.
    pub fn issue_request_id(&mut self) -> RequestId {
        self.last_request_id.increment()
    }

    /// Answers the unsent requests of `call` with `Cancelled`.
    pub fn cancel_unsent(&mut self, call: impl Into<WaitKey>) {
        let Some(connection) = self.connections.current_mut() else { return };
        for pending in connection.send_queue.remove_call(call.into()) {
            self.report_reply(pending, Err(ErrorCode::Cancelled));
        }
    }

    /// Tells the backend not to repeat the creates of `call` that are in flight.
    pub fn withdraw_creates(&self, call: impl Into<WaitKey>, effects: &mut Effects) {
        if let Some(connection) = self.connections.current() {
            connection.send_queue.withdraw_creates(call.into(), effects);
        }
    }

    /// Makes the current session end with its connection.
    pub fn forbid_resume(&mut self) {
        if let Some(connection) = self.connections.current_mut() {
            connection.info.key = None;
        }
    }

    /// A server has refused to migrate a node of `session`. Returns whether a resume may keep it.
    pub fn request_resume(&mut self, session: SessionId) -> bool {
        self.connections.request_resume(session)
    }

    /// Makes sure that `session` ends, whether it is the current or a former one.
    pub fn ensure_session_ends(&mut self, session: SessionId, reason: &str, effects: &mut Effects) {
        if self.id() == Some(session) {
            self.end_session(reason, effects);
        } else {
            self.connections.former_sessions.forbid_resume(session);
        }
    }

    /// Stops using the current session, and opens another.
    pub fn end_session(&mut self, reason: &str, effects: &mut Effects) {
        self.connections.end_session(reason, effects);
    }

    /// Ends the current session, and avoids its server until the returned time.
    pub fn exclude_server(&mut self, reason: &str, effects: &mut Effects) -> Time {
        let Some(connection) = self.connections.current() else { return effects.now };
        let until = effects.now + connection.timeout().server_exclusion_period();
        let target = connection.target;
        self.connections.scheduler.exclude_server(target, until, reason);
        // An inconsistent server's tree can have zxids that no other server has at that path.
        self.highest_zxid = HighestZxid::default();
        self.end_session(reason, effects);
        until
    }

    pub fn close(&mut self, effects: &mut Effects) {
        self.connections.close(effects);
    }

    fn submit(&mut self, pending: PendingRequest<T>, effects: &mut Effects) {
        let Some(connection) = self.connections.current_mut() else { return };
        self.request_count += 1;
        if self.transfers.should_give_up(&pending.request, connection.timeout(), effects.now) {
            self.report_reply(pending, Err(ErrorCode::TooLarge));
        } else {
            connection.send_queue.submit(pending, &self.transfers, effects);
        }
    }

    fn send_heartbeat(&mut self, is_write: bool, effects: &mut Effects) -> RequestId {
        if let Some(connection) = self.connections.current_mut() {
            connection.last_heartbeat = Some(effects.now);
        }
        let path = self.heartbeat_path.clone();
        let request = if is_write {
            ServerRequest::noop_write(path)
        } else {
            ServerRequest::Get { path, watch: false }
        };
        self.send(request, None, Priority::Heartbeat, effects)
    }

    /// Sends the requests for which the window has room.
    fn flush_requests(&mut self, effects: &mut Effects) {
        let has_migrations = !self.connections.former_sessions.is_empty();
        let Some(connection) = self.connections.current_mut() else { return };
        // The time that a transfer gets depends on the lease, which a new session does not have yet.
        if !has_migrations && connection.lease.expiry() > effects.now {
            connection.send_queue.allow_transfers();
        }
        connection.send_queue.flush_small(&self.transfers, effects);
        let needs_renewal = connection.send_queue.needs_renewal(&self.transfers, effects.now);
        let renewal = needs_renewal.then(|| self.send_heartbeat(true, effects));

        let Some(connection) = self.connections.current_mut() else { return };
        if let Some(renewal) = renewal {
            connection.send_queue.set_transfer_barrier(renewal);
        }
        connection.send_queue.flush_large(&mut self.transfers, effects);
    }
}

/// Inputs.
impl<T> Session<T> {
    pub fn handle_connect_result(
        &mut self,
        id: ConnectionId,
        result: Result<ConnectionInfo, Error>,
        effects: &mut Effects,
    ) {
        if let Ok(info) = &result {
            self.connections.scheduler.record_start_delay(id, info.start_delay);
        }
        match result {
            Ok(info) if id.is_resume => {
                self.connections.handle_resumed(id, info, self.last_request_id.increment(), effects)
            }
            Ok(info)
                if self.highest_zxid.is_known()
                    && self.connections.scheduler.get_pending(id).is_some() =>
            {
                self.connections.handle_unchecked(id, SessionTimeout(info.timeout));
                let request_ids = &mut self.last_request_id;
                let check = ZxidCheck::start(id, info, &self.highest_zxid, request_ids, effects);
                self.zxid_checks.insert(id, check);
            }
            Ok(info) => self.connections.handle_opened(id, info, effects),
            Err(error) => self.connections.handle_connect_error(id, error, effects),
        }
    }

    pub fn handle_event(
        &mut self,
        id: ConnectionId,
        event: ConnectionEvent,
        effects: &mut Effects,
    ) {
        let current = self.connections.current_mut().filter(|connection| connection.id == id);
        match (event, current) {
            (ConnectionEvent::Closed, _) => self.connections.handle_closed(id, effects),
            (ConnectionEvent::Reply(request_id, reply), Some(_)) => {
                self.handle_reply(request_id, reply, effects);
            }
            (ConnectionEvent::Watch(path, event), Some(_)) => {
                self.watch_event_count += 1;
                self.connections.events.push_back(SessionEvent::Watch(path, event));
            }
            (ConnectionEvent::WatchRemoved(path, event), Some(_)) => {
                self.connections.events.push_back(SessionEvent::Watch(path, event));
            }
            (ConnectionEvent::CreateSkipped(dir), Some(_)) => {
                self.connections.events.push_back(SessionEvent::CreateSkipped(dir));
            }
            (ConnectionEvent::SessionIdentified(session), Some(connection)) => {
                connection.info.server_session_id = session;
            }
            (ConnectionEvent::Reply(request_id, Ok(Response::Created(path, _))), None) => {
                if let Some(session) =
                    self.connections.former_sessions.find_node_creator(id, request_id)
                {
                    self.connections.events.push_back(SessionEvent::LateCreate(session, path));
                }
            }
            (ConnectionEvent::Reply(request_id, reply), None) => {
                self.handle_zxid_check_reply(id, request_id, reply, effects);
            }
            (_, None) => {}
        }
    }

    /// Handles [`Timer::Session`]. A server that has lost its quorum still answers reads, so the
    /// heartbeat is a write if the client `needs_quorum`.
    pub fn handle_timeout(&mut self, needs_quorum: bool, effects: &mut Effects) {
        for (&id, check) in &self.zxid_checks {
            if check.deadline <= effects.now {
                let error = Error::Unavailable("the new session did not answer".into());
                self.connections.handle_connect_error(id, error, effects);
            }
        }
        if let Some(connection) = self.connections.current_mut() {
            connection.send_queue.record_stalls(&mut self.transfers, effects.now);
        }
        self.connections.handle_timeout(effects);

        let Some(connection) = self.connections.current_mut() else { return };
        if effects.now >= connection.next_heartbeat() {
            let is_write = needs_quorum || connection.send_queue.needs_write();
            self.send_heartbeat(is_write, effects);
        }
    }

    /// Returns the next event. When none is left, it sends the backlog, connects if that is due,
    /// and sets the timer. `count_nodes` counts the lock nodes in use that a session owns.
    pub fn poll_event(
        &mut self,
        count_nodes: impl Fn(SessionId) -> usize,
        effects: &mut Effects,
    ) -> Option<SessionEvent<T>> {
        if let Some(event) = self.connections.events.pop_front() {
            return Some(event);
        }
        self.connections.poll(count_nodes, effects);
        let scheduler = &self.connections.scheduler;
        for (id, _) in self.zxid_checks.extract_if(|&id, _| scheduler.get_pending(id).is_none()) {
            effects.emit(Output::Close(id));
        }

        let check_deadlines = self.zxid_checks.values().map(|check| check.deadline);
        let mut deadline = check_deadlines.fold(Time::MAX, Time::min);
        // A new connection is not idle before the engine has handled `Connected`.
        if self.connections.events.is_empty() {
            self.flush_requests(effects);
        }
        if let Some(connection) = self.connections.current() {
            deadline =
                deadline.min(connection.next_heartbeat()).min(connection.send_queue.next_retry());
        }
        effects.timers.set(Timer::Session, deadline.min(self.connections.next_deadline()));
        self.connections.events.pop_front()
    }

    fn handle_reply(&mut self, id: RequestId, reply: Reply, effects: &mut Effects) {
        self.connections.mark_responsive(effects);
        let Some(connection) = self.connections.current_mut() else { return };
        let allowed_grants = connection.lease.allows_grant(effects.now);
        let Some(sent) = connection.handle_reply(id, &reply, &mut self.transfers, effects.now)
        else {
            return;
        };
        let allows_grants = connection.lease.allows_grant(effects.now);

        self.highest_zxid.record_reply(&sent.pending.request, &reply);
        let replies = iter::repeat_n(reply, sent.requests().count());
        for (pending, reply) in sent.into_requests().zip(replies) {
            self.report_reply(pending, reply);
        }
        if allows_grants && !allowed_grants {
            self.connections.events.push_back(SessionEvent::GrantsAllowed);
        }
    }

    fn handle_zxid_check_reply(
        &mut self,
        id: ConnectionId,
        request_id: RequestId,
        reply: Reply,
        effects: &mut Effects,
    ) {
        let Some(check) = self.zxid_checks.get_mut(&id) else { return };
        match check.handle_reply(request_id, reply, effects) {
            None => {}
            Some(Ok(())) => {
                if let Some(check) = self.zxid_checks.remove(&id) {
                    self.connections.handle_opened(id, check.info, effects);
                }
            }
            Some(Err(reason)) => {
                let error = self.connections.scheduler.record_behind(id, reason, effects.now);
                self.connections.handle_connect_error(id, error, effects);
            }
        }
    }

    fn report_reply(&mut self, pending: PendingRequest<T>, reply: Reply) {
        if let Some(target) = pending.target {
            self.connections.events.push_back(SessionEvent::Reply(target, pending.id, reply));
        }
    }
}

/// State.
impl<T> Session<T> {
    pub fn connections(&self) -> &ConnectionManager<T> {
        &self.connections
    }

    /// The session that requests are sent on.
    pub fn id(&self) -> Option<SessionId> {
        Some(self.connections.current()?.session)
    }

    pub fn server_session_id(&self) -> ServerSessionId {
        self.connections.current().map_or_default(|connection| connection.info.server_session_id)
    }

    pub fn lease(&self) -> Option<&SessionLease> {
        Some(&self.connections.current()?.lease)
    }

    pub fn keeps_order(&self) -> bool {
        self.connections.current().is_some_and(|connection| connection.info.keeps_order)
    }

    pub fn has_multi(&self) -> bool {
        self.connections.current().is_some_and(|connection| connection.info.has_multi)
    }

    /// The counts of traffic. The counts of locking are zero.
    pub fn stats(&self) -> Stats {
        Stats {
            requests: self.request_count,
            watch_events: self.watch_event_count,
            connections: self.connections.connection_count,
            sessions: self.connections.session_count,
            ..Stats::default()
        }
    }

    /// When a large request was last answered.
    pub fn last_transfer_at(&self) -> Time {
        self.transfers.last_transfer_at
    }

    pub fn has_seen_zxid(&self) -> bool {
        self.highest_zxid.is_known()
    }
}
