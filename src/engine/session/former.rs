//! The sessions that are no longer in use, but still own lock nodes.
//!
//! Each is kept until its nodes have migrated or are released, or until it is resumed. Its
//! connection stays open meanwhile, because closing that would delete the nodes.

use super::connection::ConnectionState;
use super::resume::{ResumableSession, ResumeAttempt, ResumeServer};
use crate::clock::Time;
use crate::connection::{ConnectTarget, RequestId};
use crate::engine::effects::{Effects, Output};
use crate::engine::ids::{ConnectionId, SessionId};

#[derive(Default)]
pub struct FormerSessions(Vec<FormerSession>);

struct FormerSession {
    id: SessionId,
    /// The count at the last [`FormerSessions::remove_unused`].
    node_count: usize,
    /// The expiry of its lease, which only a resume can renew.
    lease_expiry: Time,
    connection: Option<RetiredConnection>,
    resume: ResumeState,
}

struct RetiredConnection {
    id: ConnectionId,
    /// Its lease has expired by then. If it has recovered, it must not keep nodes alive for ever.
    close_at: Time,
    /// The creates of lock nodes that were in flight.
    node_creates: Vec<RequestId>,
}

enum ResumeState {
    /// The backend cannot resume, the session must end, or its one attempt has failed.
    Impossible,
    Possible(ResumableSession),
    Sent(ResumeAttempt),
}

/// Connections.
impl FormerSessions {
    /// Adds the session of `connection`, which has had no reply since `down_since`.
    pub fn add<T>(
        &mut self,
        connection: ConnectionState<T>,
        down_since: Time,
        was_dropped: bool,
        effects: &mut Effects,
    ) {
        let (id, session) = (connection.id, connection.session);
        let close_at = down_since + connection.timeout().close_unresponsive_after();
        let lease_expiry = connection.lease.expiry();
        let node_creates = connection.send_queue.list_node_creates();
        let resumable = ResumableSession::new(connection, down_since);
        let connection = if was_dropped && resumable.is_some() {
            // A close request could arrive after a resume, and end the resumed session.
            effects.emit(Output::Detach(id));
            None
        } else {
            Some(RetiredConnection { id, close_at, node_creates })
        };
        let resume = resumable.map_or(ResumeState::Impossible, ResumeState::Possible);
        self.0.push(FormerSession { id: session, node_count: 0, lease_expiry, connection, resume });
    }

    /// Closes and removes the sessions that own no nodes, or whose connection is overdue.
    pub fn remove_unused(
        &mut self,
        count_nodes: impl Fn(SessionId) -> usize,
        effects: &mut Effects,
    ) {
        self.0.retain_mut(|session| {
            session.node_count = count_nodes(session.id);
            let is_used = session.node_count > 0 && effects.now < session.get_close_time();
            if let Some(connection) = session.connection.take_if(|_| !is_used) {
                effects.emit(Output::Close(connection.id));
            }
            is_used
        });
    }

    /// The session of the retired connection `id`, if `request_id` was the create of a lock node on it.
    pub fn find_node_creator(&self, id: ConnectionId, request_id: RequestId) -> Option<SessionId> {
        let has_sent_create = |session: &&FormerSession| {
            session.connection.as_ref().is_some_and(|connection| {
                connection.id == id && connection.node_creates.contains(&request_id)
            })
        };
        Some(self.0.iter().find(has_sent_create)?.id)
    }

    pub fn find_connection(&self, id: SessionId) -> Option<ConnectionId> {
        Some(self.0.iter().find(|session| session.id == id)?.connection.as_ref()?.id)
    }

    pub fn next_close(&self) -> Time {
        self.0.iter().map(FormerSession::get_close_time).fold(Time::MAX, Time::min)
    }

    /// The earliest expiry of a lease that has not expired at `now`.
    pub fn next_lease_expiry(&self, now: Time) -> Option<Time> {
        self.0.iter().map(|session| session.lease_expiry).filter(|&expiry| expiry > now).min()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Resumes. At most one is unanswered at a time.
impl FormerSessions {
    /// The session with the most nodes that `server` could resume, and when it should.
    pub fn plan_resume(&self, server: &ResumeServer) -> Option<(SessionId, Time)> {
        let plans = self.0.iter().filter_map(|session| {
            let ResumeState::Possible(resumable) = &session.resume else { return None };
            Some((session, resumable.get_resume_time(session.node_count, server)?))
        });
        let (session, time) = plans.max_by_key(|(session, _)| session.node_count)?;
        (!self.is_resuming()).then_some((session.id, time))
    }

    /// Resumes the session `id` on `target`, if that is possible.
    pub fn start_resume(
        &mut self,
        id: SessionId,
        connection: ConnectionId,
        target: ConnectTarget,
        effects: &mut Effects,
    ) {
        let Some(session) = self.get_mut(id) else { return };
        session.resume = match std::mem::replace(&mut session.resume, ResumeState::Impossible) {
            ResumeState::Possible(resumable) => {
                if let Some(retired) = session.connection.take() {
                    effects.emit(Output::Detach(retired.id));
                }
                let attempt = resumable.start(session.node_count, connection, target, effects);
                session.lease_expiry = attempt.lease_expiry();
                ResumeState::Sent(attempt)
            }
            state => state,
        };
    }

    /// Takes the attempt on `connection`, which has succeeded or failed.
    pub fn take_attempt(&mut self, connection: ConnectionId) -> Option<ResumeAttempt> {
        let session = self.0.iter_mut().find(|session| {
            matches!(&session.resume, ResumeState::Sent(sent) if sent.connection == connection)
        })?;
        match std::mem::replace(&mut session.resume, ResumeState::Impossible) {
            ResumeState::Sent(attempt) => Some(attempt),
            _ => None,
        }
    }

    /// The session `id` is in use again.
    pub fn remove_resumed(&mut self, id: SessionId) {
        self.0.retain(|session| session.id != id);
    }

    /// A server has refused to migrate a node of the session `id`. Returns whether a resume is
    /// unanswered, or will be sent to `server`.
    pub fn request_resume(&mut self, id: SessionId, server: Option<&ResumeServer>) -> bool {
        let Some(session) = self.get_mut(id) else { return false };
        match &mut session.resume {
            ResumeState::Impossible => false,
            ResumeState::Possible(resumable) => {
                resumable.is_migration_refused = true;
                let node_count = session.node_count;
                server.is_some_and(|server| resumable.get_resume_time(node_count, server).is_some())
            }
            ResumeState::Sent(_) => true,
        }
    }

    /// Makes the session `id` expire, even if a resume of it succeeds.
    pub fn forbid_resume(&mut self, id: SessionId) {
        if let Some(session) = self.get_mut(id) {
            session.resume = ResumeState::Impossible;
        }
    }

    /// Until when a new session must not be used, so that no migration starts.
    pub fn get_standby_end(&self) -> Time {
        self.list_attempts().map(|attempt| attempt.standby_end).fold(Time::ZERO, Time::max)
    }

    pub fn is_resuming(&self) -> bool {
        self.list_attempts().next().is_some()
    }

    fn list_attempts(&self) -> impl Iterator<Item = &ResumeAttempt> {
        self.0.iter().filter_map(|session| match &session.resume {
            ResumeState::Sent(attempt) => Some(attempt),
            _ => None,
        })
    }

    fn get_mut(&mut self, id: SessionId) -> Option<&mut FormerSession> {
        self.0.iter_mut().find(|session| session.id == id)
    }
}

impl FormerSession {
    fn get_close_time(&self) -> Time {
        self.connection.as_ref().map_or(Time::MAX, |connection| connection.close_at)
    }
}
