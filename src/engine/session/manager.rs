//! Which connection is in use, and what replaces it.
//!
//! | From | To | When | Function |
//! |---|---|---|---|
//! | `Connecting`, `Unresponsive` | `Opened` | a new session has passed the zxid check | `handle_opened` |
//! | any open state | `Opened` | a resume succeeds | `handle_resumed` |
//! | `Opened` | `Connected` | at once, or else when the standby for a resume ends | `poll` |
//! | `Connected` | `Unresponsive` | replies are overdue | `handle_timeout` |
//! | `Unresponsive` | `Connected` | a reply arrives | `mark_responsive` |
//! | `Connected`, `Unresponsive` | `Connecting` | the connection or the session ends | `end_connection` |
//! | any | `Closing`, `Closed` | the client is closed | `close`, `handle_closed` |
//!
//! An unresponsive connection stays in use until a new session has opened. The old session then
//! joins the [`FormerSessions`], and its lock nodes migrate to the new one. `resume.rs` decides
//! whether the old session is resumed as well, in which case it replaces the new one.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use log::Level;

use super::connect_scheduler::ConnectScheduler;
use super::connection::ConnectionState;
use super::event::SessionEvent;
use super::former::FormerSessions;
use super::resume::ResumeServer;
use super::timing::SessionTimeout;
use crate::Error;
use crate::clock::Time;
use crate::connection::{ConnectTarget, ConnectionInfo, RequestId};
use crate::engine::effects::{Effects, Output};
use crate::engine::ids::{ConnectionId, SessionId};

pub struct ConnectionManager<T> {
    pub scheduler: ConnectScheduler,
    pub former_sessions: FormerSessions,
    /// What the engine has not polled yet, in order.
    pub events: VecDeque<SessionEvent<T>>,
    pub connection_count: u64,
    pub session_count: u64,
    state: ManagerState<T>,
    /// The server of the connection that has opened last.
    resume_server: Option<ResumeServer>,
    /// The timeout of the session that was last in use.
    last_timeout: Option<SessionTimeout>,
    /// While there is no connection: since when no server has replied.
    down_since: Time,
}

enum ManagerState<T> {
    Connecting,
    /// [`ConnectionManager::poll`] puts this connection to use, unless it is on standby for a resume.
    Opened(ConnectionState<T>),
    Connected(ConnectionState<T>),
    /// The connection is still in use, while connection attempts run beside it.
    Unresponsive(ConnectionState<T>),
    /// The client is closed, and waits for this connection to report the end of its session.
    Closing(ConnectionId),
    Closed,
}

/// Why a connection is no longer used.
#[derive(Clone, Copy, PartialEq)]
enum EndCause {
    Dropped,
    /// Another connection has opened.
    Replaced,
    /// Its session must end, and so is not resumed.
    SessionEnded,
}

impl<T> ConnectionManager<T> {
    pub fn new(scheduler: ConnectScheduler) -> Self {
        Self {
            scheduler,
            former_sessions: FormerSessions::default(),
            events: VecDeque::new(),
            connection_count: 0,
            session_count: 0,
            state: ManagerState::Connecting,
            resume_server: None,
            last_timeout: None,
            down_since: Time::ZERO,
        }
    }

    /// Closes unused sessions, puts an opened connection to use, and starts resumes and connection
    /// attempts. The engine must have handled all events, so that `count_nodes` is up to date.
    pub fn poll(&mut self, count_nodes: impl Fn(SessionId) -> usize, effects: &mut Effects) {
        let now = effects.now;
        self.former_sessions.remove_unused(&count_nodes, effects);
        if let Some(server) = self.get_resume_server()
            && let Some((session, time)) = self.former_sessions.plan_resume(&server)
            && time <= now
        {
            self.start_resume(session, server.target, effects);
        }
        if matches!(self.state, ManagerState::Opened(_))
            && self.former_sessions.get_standby_end() <= now
            && let ManagerState::Opened(connection) = self.take_state()
        {
            self.state = self.activate(connection, effects);
        }
        if matches!(self.state, ManagerState::Connecting | ManagerState::Unresponsive(_)) {
            let current = self.current().filter(|connection| count_nodes(connection.session) > 0);
            let lease_expiry = self
                .former_sessions
                .next_lease_expiry(now)
                .or(current.map(|connection| connection.lease.expiry()));
            self.scheduler.set_lease_expiry(lease_expiry.unwrap_or(Time::ZERO));
            if let Some((id, target)) = self.scheduler.poll_attempt(now) {
                effects.emit(Output::Connect(id, target, None));
            }
        }
    }

    pub fn next_deadline(&self) -> Time {
        let deadline = match &self.state {
            ManagerState::Connecting => self.scheduler.next_attempt_at(),
            ManagerState::Opened(_) => self.former_sessions.get_standby_end(),
            ManagerState::Connected(connection) => connection.unresponsive_at(),
            ManagerState::Unresponsive(connection) => {
                connection.close_at().min(self.scheduler.next_attempt_at())
            }
            ManagerState::Closing(_) | ManagerState::Closed => Time::MAX,
        };
        let resume_plan =
            self.get_resume_server().and_then(|server| self.former_sessions.plan_resume(&server));
        let resume_time = resume_plan.map_or(Time::MAX, |(_, time)| time);
        deadline.min(resume_time).min(self.former_sessions.next_close())
    }

    pub fn handle_timeout(&mut self, effects: &mut Effects) {
        let now = effects.now;
        self.state = match self.take_state() {
            ManagerState::Connected(connection) if now >= connection.unresponsive_at() => {
                let text = "is unresponsive: opening a second connection";
                self.log_connection(Level::Warn, &connection, text, effects);
                self.scheduler.restart(connection.has_replied, now);
                ManagerState::Unresponsive(connection)
            }
            ManagerState::Unresponsive(connection) if now >= connection.close_at() => self
                .end_connection(
                    connection,
                    EndCause::SessionEnded,
                    "it stayed unresponsive",
                    effects,
                ),
            state => state,
        };
    }

    /// The attempt `id` has opened a new session, whose zxid check begins.
    pub fn handle_unchecked(&mut self, id: ConnectionId, timeout: SessionTimeout) {
        if matches!(self.state, ManagerState::Connecting)
            && let Some(attempt) = self.scheduler.get_pending(id)
        {
            self.resume_server = Some(ResumeServer {
                connection: id,
                target: attempt.target,
                timeout,
                connect_time: attempt.started_at,
                has_passed_zxid_check: false,
            });
        }
    }

    /// The attempt `id` has opened a new session, on a server that has passed the zxid check.
    pub fn handle_opened(&mut self, id: ConnectionId, info: ConnectionInfo, effects: &mut Effects) {
        let Some(attempt) = self.scheduler.record_success(id, SessionTimeout(info.timeout)) else {
            return effects.emit(Output::Close(id));
        };
        let opened = ConnectionState::new(id, attempt.target, info, attempt.started_at);
        self.replace_connection(opened, attempt.started_at, "it is unresponsive", effects);
    }

    /// `barrier` is above the id of every earlier request. A new session needs no barrier, because
    /// its creation has passed through the quorum.
    pub fn handle_resumed(
        &mut self,
        id: ConnectionId,
        info: ConnectionInfo,
        barrier: RequestId,
        effects: &mut Effects,
    ) {
        let Some(attempt) = self.former_sessions.take_attempt(id) else {
            // A session that must end may still own lock nodes, so it is left to expire.
            let output = if self.is_open() { Output::Detach(id) } else { Output::Close(id) };
            return effects.emit(output);
        };
        self.scheduler.cancel_attempts();
        // The server may have granted a lower timeout than the session had.
        self.events.push_back(SessionEvent::LeaseShortened);
        let resumed = attempt.into_connection(info, barrier, effects.now);
        self.former_sessions.remove_resumed(resumed.session);
        self.replace_connection(resumed, effects.now, "an earlier session was resumed", effects);
    }

    pub fn handle_connect_error(&mut self, id: ConnectionId, error: Error, effects: &mut Effects) {
        if self.former_sessions.take_attempt(id).is_some() {
            effects.log(Level::Info, format_args!("the session could not be resumed: {error}"));
        }
        let was_refused = self.scheduler.find_refusal().is_some();
        let Some(failure) = self.scheduler.record_failure(id, error, effects.now) else { return };
        effects.log(Level::Debug, format_args!("{failure}"));
        if let Some(refusal) = self.scheduler.find_refusal() {
            // If no call is waiting, only the log tells a refusal from an outage.
            if !was_refused {
                effects.log(Level::Warn, format_args!("the servers refuse this client: {refusal}"));
            }
            self.events.push_back(SessionEvent::Refused(refusal));
            effects.emit(Output::WakeAll);
        }
    }

    /// A reply has arrived on the connection in use.
    pub fn mark_responsive(&mut self, effects: &mut Effects) {
        if matches!(self.state, ManagerState::Unresponsive(_))
            && let ManagerState::Unresponsive(connection) = self.take_state()
        {
            self.log_connection(Level::Info, &connection, "is responsive again", effects);
            self.scheduler.cancel_attempts();
            self.state = ManagerState::Connected(connection);
        }
    }

    pub fn handle_closed(&mut self, id: ConnectionId, effects: &mut Effects) {
        self.state = match self.take_state() {
            ManagerState::Connected(connection) | ManagerState::Unresponsive(connection)
                if connection.id == id =>
            {
                self.replace_dropped(connection, effects)
            }
            ManagerState::Opened(standby) if standby.id == id => {
                effects.emit(Output::Close(id));
                ManagerState::Connecting
            }
            ManagerState::Closing(closing) if closing == id => {
                effects.emit(Output::WakeAll);
                ManagerState::Closed
            }
            state => state,
        };
        // A connection can end before its attempt's result arrives, which is then rejected. This
        // call does nothing unless `id` is a pending attempt or the resume.
        self.handle_connect_error(id, Error::Unavailable("the new session ended".into()), effects);
    }

    /// Stops using the current session. It is closed once it owns no lock node.
    pub fn end_session(&mut self, reason: &str, effects: &mut Effects) {
        self.state = match self.take_state() {
            ManagerState::Connected(connection) | ManagerState::Unresponsive(connection) => {
                self.end_connection(connection, EndCause::SessionEnded, reason, effects)
            }
            state => state,
        };
    }

    /// See [`FormerSessions::request_resume`].
    pub fn request_resume(&mut self, session: SessionId) -> bool {
        let server = self.get_resume_server();
        self.former_sessions.request_resume(session, server.as_ref())
    }

    /// Closes every session, and stops connecting.
    pub fn close(&mut self, effects: &mut Effects) {
        self.scheduler.cancel_attempts();
        self.former_sessions.remove_unused(|_| 0, effects);
        self.state = match self.take_state() {
            ManagerState::Connected(connection)
            | ManagerState::Unresponsive(connection)
            | ManagerState::Opened(connection) => {
                self.log_connection(Level::Trace, &connection, "is being closed", effects);
                effects.emit(Output::Close(connection.id));
                self.events.push_back(SessionEvent::Disconnected);
                ManagerState::Closing(connection.id)
            }
            ManagerState::Closing(id) => ManagerState::Closing(id),
            _ => ManagerState::Closed,
        };
    }

    /// The connection that requests are sent on.
    pub fn current(&self) -> Option<&ConnectionState<T>> {
        match &self.state {
            ManagerState::Connected(connection) | ManagerState::Unresponsive(connection) => {
                Some(connection)
            }
            _ => None,
        }
    }

    pub fn current_mut(&mut self) -> Option<&mut ConnectionState<T>> {
        match &mut self.state {
            ManagerState::Connected(connection) | ManagerState::Unresponsive(connection) => {
                Some(connection)
            }
            _ => None,
        }
    }

    /// Whether there is a connection, and it is responsive.
    pub fn is_connected(&self) -> bool {
        matches!(self.state, ManagerState::Connected(_))
    }

    /// True until [`Self::close`].
    pub fn is_open(&self) -> bool {
        !matches!(self.state, ManagerState::Closing(_) | ManagerState::Closed)
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, ManagerState::Closed)
    }

    pub fn unanswered_since(&self) -> Option<Time> {
        match self.current() {
            Some(connection) => connection.send_queue.unanswered_since(),
            None => Some(self.down_since),
        }
    }

    /// The timeout that a server last granted, or else the servers' refusal.
    pub fn get_connect_outcome(&self) -> Option<Result<Duration, Error>> {
        match self.last_timeout {
            Some(timeout) => Some(Ok(timeout.0)),
            None => self.scheduler.find_refusal().map(Err),
        }
    }

    /// The server of the connection that has opened last, while that connection is responsive.
    fn get_resume_server(&self) -> Option<ResumeServer> {
        self.resume_server.filter(|server| match &self.state {
            ManagerState::Connecting => self.scheduler.get_pending(server.connection).is_some(),
            ManagerState::Opened(connection) | ManagerState::Connected(connection) => {
                connection.id == server.connection
            }
            _ => false,
        })
    }

    /// Ends the connection that is in use or on standby, if any, for `reason`.
    fn replace_connection(
        &mut self,
        opened: ConnectionState<T>,
        connect_time: Time,
        reason: &str,
        effects: &mut Effects,
    ) {
        self.resume_server = Some(ResumeServer {
            connection: opened.id,
            target: opened.target,
            timeout: opened.timeout(),
            connect_time,
            has_passed_zxid_check: true,
        });
        match mem::replace(&mut self.state, ManagerState::Opened(opened)) {
            ManagerState::Connected(old) | ManagerState::Unresponsive(old) => {
                self.end_connection(old, EndCause::Replaced, reason, effects);
            }
            ManagerState::Opened(standby) => effects.emit(Output::Close(standby.id)),
            _ => {}
        }
    }

    fn replace_dropped(
        &mut self,
        connection: ConnectionState<T>,
        effects: &mut Effects,
    ) -> ManagerState<T> {
        let (session, target) = (connection.session, connection.target);
        let is_too_slow = connection.is_too_slow_for_new_session(effects.now);
        let state = self.end_connection(connection, EndCause::Dropped, "it was dropped", effects);
        // A new session normally comes first, because a resume on a dead server shortens the lease
        // for nothing. Where each write takes seconds, the lease leaves no time for that.
        if is_too_slow && !self.former_sessions.is_resuming() {
            self.start_resume(session, target, effects);
        }
        state
    }

    fn start_resume(&mut self, session: SessionId, target: ConnectTarget, effects: &mut Effects) {
        let id = self.scheduler.issue_resume_id();
        self.former_sessions.start_resume(session, id, target, effects);
        self.events.push_back(SessionEvent::LeaseShortened);
    }

    /// Stops using `connection`, and adds its session to `former_sessions`. The reconnect starts in
    /// the next [`Self::poll`], which `Session::poll_event` calls.
    fn end_connection(
        &mut self,
        mut connection: ConnectionState<T>,
        cause: EndCause,
        reason: &str,
        effects: &mut Effects,
    ) -> ManagerState<T> {
        self.log_connection(
            Level::Warn,
            &connection,
            &format!("is being replaced: {reason}"),
            effects,
        );
        self.down_since = connection.send_queue.unanswered_since().unwrap_or(effects.now);
        self.scheduler.restart(connection.has_replied, effects.now);

        if cause == EndCause::SessionEnded {
            connection.info.key = None;
        }
        self.former_sessions.add(connection, self.down_since, cause == EndCause::Dropped, effects);
        self.events.push_back(SessionEvent::Disconnected);
        ManagerState::Connecting
    }

    fn activate(
        &mut self,
        connection: ConnectionState<T>,
        effects: &mut Effects,
    ) -> ManagerState<T> {
        let server = self.scheduler.server_name(connection.target);
        let (timeout, session) = (connection.timeout(), connection.info.server_session_id);
        let is_resume = connection.id.is_resume;
        let action = if is_resume { "resumed the session on" } else { "connected to" };
        effects.log(
            Level::Info,
            format_args!("{action} {server}, session {session}, session timeout {:?}", timeout.0),
        );
        if self.last_timeout.replace(timeout).is_none() {
            effects.emit(Output::WakeAll);
        }
        self.connection_count += 1;
        self.session_count += u64::from(!is_resume);
        self.events.push_back(SessionEvent::Connected(timeout));
        ManagerState::Connected(connection)
    }

    fn log_connection(
        &self,
        level: Level,
        connection: &ConnectionState<T>,
        text: &str,
        effects: &mut Effects,
    ) {
        let server = self.scheduler.server_name(connection.target);
        let session = connection.info.server_session_id;
        effects.log(level, format_args!("session {session}: the connection to {server} {text}"));
    }

    fn take_state(&mut self) -> ManagerState<T> {
        mem::replace(&mut self.state, ManagerState::Connecting)
    }
}
