//! The follower that serves each connection: its session, and its view of the tree.

use std::collections::BTreeMap;
use std::time::Duration;

use super::acquisition::FOREIGN_MARK;
use super::context::Context;
use super::event_queue::Step;
use super::ids::SimConnectionId;
use super::multi::{split_reply, split_request};
use super::mutation::{Mutation, Mutator};
use super::quorum::Quorum;
use crate::clock::Time;
use crate::connection::{ErrorCode, Reply, Response, ServerRequest};
use crate::testing::ensemble::{Ensemble, SessionId};

#[derive(Default)]
pub struct Servers {
    followers: BTreeMap<SimConnectionId, Follower>,
    throttled_until: Time,
    full_until: Time,
    /// For each host, the time until which its new connections reach another ensemble.
    misrouted_until: BTreeMap<usize, Time>,
    mutator: Option<Mutator>,
}

struct Follower {
    session: SessionId,
    timeout: Duration,
    state: FollowerState,
    /// An earlier state of the ensemble, which the session's next server may still have.
    earlier_snapshot: Option<Ensemble>,
}

enum FollowerState {
    Current,
    /// The follower answers reads from this snapshot until a write has passed through it.
    Lagging(Ensemble),
    /// The follower answers reads from this snapshot, and answers no writes.
    WithoutQuorum(Ensemble),
    /// The session was resumed elsewhere. Writes already received can be applied until this time.
    Superseded(Time),
    /// The follower belongs to this other ensemble.
    Foreign(Ensemble),
}

/// Sessions.
impl Servers {
    pub fn new(mutation: Option<Mutation>) -> Self {
        Self { mutator: mutation.map(Mutator::new), ..Self::default() }
    }

    /// Returns the new session, and the timeout reported to its client.
    pub fn open_session(
        &mut self,
        connection: SimConnectionId,
        quorum: &mut Quorum,
        cx: &mut Context,
    ) -> (SessionId, Duration) {
        let timeout = negotiate_timeout(cx);
        let session = quorum.open_session(timeout, cx.now());
        let earlier_snapshot = cx.scenario().can_resume.then(|| quorum.ensemble().clone());
        self.followers.insert(
            connection,
            Follower { session, timeout, state: FollowerState::Current, earlier_snapshot },
        );
        (session, self.mutator.as_ref().map_or(timeout, |s| s.reported_timeout(timeout)))
    }

    pub fn is_misrouted(&self, host: usize, now: Time) -> bool {
        self.misrouted_until.get(&host).is_some_and(|&until| now < until)
    }

    /// Like [`Self::open_session`], but on a new, empty ensemble.
    pub fn open_foreign_session(
        &mut self,
        connection: SimConnectionId,
        cx: &mut Context,
    ) -> (SessionId, Duration) {
        cx.count_event("foreign sessions");
        let (mut ensemble, timeout) = (Ensemble::new(), negotiate_timeout(cx));
        let session = ensemble.open(timeout, cx.now());
        let state = FollowerState::Foreign(ensemble);
        self.followers
            .insert(connection, Follower { session, timeout, state, earlier_snapshot: None });
        (session, timeout)
    }

    pub fn is_foreign(&self, connection: SimConnectionId) -> bool {
        self.followers
            .get(&connection)
            .is_some_and(|follower| matches!(follower.state, FollowerState::Foreign(_)))
    }

    /// Returns the former connection of `session` and the timeout reported to its client, or `None`
    /// if the session has ended.
    pub fn resume_session(
        &mut self,
        connection: SimConnectionId,
        session: SessionId,
        quorum: &mut Quorum,
        cx: &mut Context,
    ) -> Option<(SimConnectionId, Duration)> {
        let apply_deadline = cx.now() + self.min_timeout() * 2;
        let serves_session = |f: &Follower| {
            f.session == session
                && !matches!(f.state, FollowerState::Superseded(_) | FollowerState::Foreign(_))
        };
        let (&former_connection, former) =
            self.followers.iter_mut().find(|(_, f)| serves_session(f))?;
        let granted = negotiate_timeout(cx);
        let (timeout, reported) = match &self.mutator {
            Some(mutator) => mutator.resumed_timeouts(granted, former.timeout),
            None => (granted, granted),
        };
        // A new leader restores the timeout from before the resume.
        let enforced = cx.choose(&[timeout, timeout.min(former.timeout)]);
        if !quorum.resume_session(session, enforced, cx.now()) {
            return None;
        }
        cx.count_event("resumes");
        former.state = FollowerState::Superseded(apply_deadline);
        let earlier_snapshot = former.earlier_snapshot.take();
        let state = earlier_snapshot
            .clone()
            .filter(|_| cx.rng().bool())
            .map_or(FollowerState::Current, FollowerState::Lagging);
        self.followers
            .insert(connection, Follower { session, timeout: enforced, state, earlier_snapshot });
        Some((former_connection, reported))
    }

    pub fn touch_session(&self, connection: SimConnectionId, quorum: &mut Quorum, now: Time) {
        if let Some(session) = self.current_session(connection) {
            quorum.touch_session(session, now);
        }
    }

    pub fn close_session(&self, connection: SimConnectionId, quorum: &mut Quorum) {
        if let Some(session) = self.current_session(connection) {
            quorum.close_session(session);
        }
    }

    /// Returns the connection that receives the events of `session`.
    pub fn find_connection(&self, session: SessionId) -> Option<SimConnectionId> {
        self.followers
            .keys()
            .copied()
            .find(|&connection| self.current_session(connection) == Some(session))
    }

    /// Returns the session timeout granted on `connection`, or zero.
    pub fn get_timeout(&self, connection: SimConnectionId) -> Duration {
        self.followers.get(&connection).map_or(Duration::ZERO, |follower| follower.timeout)
    }

    pub fn min_timeout(&self) -> Duration {
        self.followers.values().map(|follower| follower.timeout).min().unwrap_or(Duration::MAX)
    }

    /// Returns the session of `connection`, if its follower still reports it to the leader.
    fn current_session(&self, connection: SimConnectionId) -> Option<SessionId> {
        let follower = self.followers.get(&connection)?;
        matches!(follower.state, FollowerState::Current | FollowerState::Lagging(_))
            .then_some(follower.session)
    }
}

/// Requests.
impl Servers {
    pub fn handle_request(
        &mut self,
        connection: SimConnectionId,
        request: ServerRequest,
        quorum: &mut Quorum,
        cx: &mut Context,
    ) -> Option<Reply> {
        // Followers report every half tick, and a timeout is at least two ticks.
        let lag = self.get_timeout(connection) / 4 * cx.rng().u32(..=4) / 4;
        cx.schedule_after(lag, Step::Touch(connection));
        if let Some(fault) = self.find_rejection(&request, quorum, cx) {
            if fault != ErrorCode::Throttled {
                quorum.record_rejection(&request);
            }
            return Some(Err(fault));
        }

        let follower = self.followers.get_mut(&connection)?;
        let Some(mutator) = &mut self.mutator else {
            return follower.execute_request(request, quorum, cx);
        };
        let is_lagging = matches!(follower.state, FollowerState::Lagging(_));
        if let Some(forged) = mutator.forge_reply(connection, &request, is_lagging, quorum) {
            return Some(forged);
        }
        let reply = follower.execute_request(mutator.rewrite_request(request), quorum, cx)?;
        let is_late = matches!(follower.state, FollowerState::Superseded(_));
        split_reply(&reply)
            .iter()
            .for_each(|reply| mutator.record_reply(connection, reply, is_late));
        Some(mutator.alter_reply(connection, follower.session, reply, quorum))
    }

    fn find_rejection(
        &self,
        request: &ServerRequest,
        quorum: &Quorum,
        cx: &mut Context,
    ) -> Option<ErrorCode> {
        // A server checks whether the node exists before it checks the quota.
        let adds_node = |part: &ServerRequest| match part {
            ServerRequest::Create { path, .. } => quorum.get_node(path).is_none(),
            _ => false,
        };
        if cx.now() < self.throttled_until && cx.rng().u8(..8) > 0 {
            cx.count_event("throttled");
            Some(ErrorCode::Throttled)
        } else if cx.now() < self.full_until && split_request(request).iter().any(adds_node) {
            Some(ErrorCode::Other("the quota is full".into()))
        } else {
            let is_hidden =
                cx.scenario().hides_foreign_nodes && reads_foreign_node(request, quorum);
            is_hidden.then_some(ErrorCode::NoAuth)
        }
    }
}

/// Fault injection.
impl Servers {
    pub fn lose_quorum(&mut self, connection: SimConnectionId, quorum: &Quorum) {
        let Some(follower) = self.followers.get_mut(&connection) else { return };
        follower.state = match std::mem::replace(&mut follower.state, FollowerState::Current) {
            FollowerState::Current => FollowerState::WithoutQuorum(quorum.ensemble().clone()),
            FollowerState::Lagging(snapshot) => FollowerState::WithoutQuorum(snapshot),
            state => state,
        };
    }

    pub fn misroute(&mut self, host: usize, until: Time) {
        self.misrouted_until.insert(host, until);
    }

    pub fn throttle(&mut self, until: Time) {
        self.throttled_until = until;
    }

    pub fn fill_quota(&mut self, until: Time) {
        self.full_until = until;
    }
}

impl Follower {
    fn execute_request(
        &mut self,
        request: ServerRequest,
        quorum: &mut Quorum,
        cx: &mut Context,
    ) -> Option<Reply> {
        match &mut self.state {
            FollowerState::Lagging(snapshot) | FollowerState::WithoutQuorum(snapshot)
                if !request.is_write() =>
            {
                snapshot.apply(self.session, request, cx.now())
            }
            FollowerState::WithoutQuorum(_) => None,
            FollowerState::Foreign(ensemble) => ensemble.apply(self.session, request, cx.now()),
            FollowerState::Superseded(until) if cx.now() > *until || !request.is_write() => None,
            FollowerState::Superseded(_) => {
                let reply = quorum.apply_request(self.session, request, cx)?;
                if split_reply(&reply)
                    .iter()
                    .any(|reply| matches!(reply, Ok(Response::Created(..))))
                {
                    cx.count_event("late creates");
                }
                Some(reply)
            }
            FollowerState::Current | FollowerState::Lagging(_) => {
                self.state = FollowerState::Current;
                if self.earlier_snapshot.is_some() && cx.rng().u8(..16) == 0 {
                    self.earlier_snapshot = Some(quorum.ensemble().clone());
                }
                quorum.apply_request(self.session, request, cx)
            }
        }
    }
}

fn negotiate_timeout(cx: &mut Context) -> Duration {
    let halved = cx.scenario().has_uneven_timeouts && cx.rng().u8(..3) == 0;
    cx.scenario().timeout / if halved { 2 } else { 1 }
}

fn reads_foreign_node(request: &ServerRequest, quorum: &Quorum) -> bool {
    let ServerRequest::Get { path, .. } = request else { return false };
    quorum.get_node(path).is_some_and(|node| node.data.starts_with(FOREIGN_MARK.as_bytes()))
}
