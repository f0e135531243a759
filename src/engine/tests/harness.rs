//! One engine and an in-memory ensemble. A message passes between them only when a test delivers
//! it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use crate::Error;
use crate::clock::Time;
use crate::connection::{
    ConnectTarget, ConnectionEvent, ConnectionInfo, CreateMode, Reply, RequestId, ServerRequest,
    ServerSessionId, SessionKey,
};
use crate::engine::{
    AcquisitionId, AcquisitionParams, ConnectionId, Engine, GuardLease, Input, Output,
};
use crate::layout::name::{Kind, Name};
use crate::testing::ensemble::{Ensemble, SessionId};

pub const T: Duration = Duration::from_secs(16);
/// The lock's directory, unless a test gives another.
pub const DIR: &str = "/locks/a";

pub struct EngineHarness {
    pub engine: Engine,
    pub ensemble: Ensemble,
    /// Whether the connections that open from now on support `multi`.
    pub has_multi: bool,
    /// How long each attempt reports that it has waited for the process-wide limit.
    pub start_delay: Duration,
    pub log: Vec<String>,
    now: Time,
    /// The session of other clients and operators.
    other_session: SessionId,
    connections: Vec<TestConnection>,
    /// Whether new connections have a key to resume their sessions.
    pub resumable: bool,
    /// A client migrates at most half this many nodes before it tries a resume.
    pub max_in_flight: usize,
    connect_attempts: VecDeque<(ConnectionId, ConnectTarget)>,
    /// The session that each resume asks for.
    resumes: Vec<(ConnectionId, SessionId)>,
    unanswered: VecDeque<(RequestId, ServerRequest)>,
}

struct TestConnection {
    id: ConnectionId,
    session: SessionId,
    is_closed: bool,
}

pub fn new_params(dir: &str, kind: Kind) -> AcquisitionParams {
    let data = String::new();
    AcquisitionParams {
        key: None,
        dir: dir.into(),
        kind,
        data,
        fail_fast: false,
        is_nested: false,
        requester: None,
        reads_value: false,
    }
}

/// Callers and the clock.
impl EngineHarness {
    /// A client of `server_count` servers, with its first connection attempt in progress.
    pub fn connecting(server_count: usize) -> Self {
        let names = (0..server_count).map(|index| format!("server-{index}")).collect();
        let mut ensemble = Ensemble::new();
        let mut harness = Self {
            engine: Engine::new(names, Uuid::nil(), Default::default()),
            other_session: ensemble.open(T, Time::ZERO),
            ensemble,
            has_multi: false,
            start_delay: Duration::ZERO,
            log: Vec::new(),
            now: Time::ZERO,
            connections: Vec::new(),
            resumable: false,
            max_in_flight: 128,
            connect_attempts: VecDeque::new(),
            resumes: Vec::new(),
            unanswered: VecDeque::new(),
        };
        harness.handle_input(Input::Timeout);
        harness
    }

    pub fn connected() -> Self {
        let mut harness = Self::connecting(3);
        harness.accept();
        harness
    }

    /// A client that holds the lock, on a backend that cannot resume.
    pub fn holding(kind: Kind) -> (Self, AcquisitionId) {
        Self::connected().acquire(kind)
    }

    /// A client that holds the lock, on a backend that can resume.
    pub fn holding_resumable(kind: Kind) -> (Self, AcquisitionId) {
        let mut harness = Self { resumable: true, ..Self::connecting(3) };
        harness.accept();
        harness.acquire(kind)
    }

    /// The same, with too many other locks for a migration to come first.
    pub fn holding_many(kind: Kind) -> (Self, AcquisitionId) {
        let mut harness = Self { resumable: true, max_in_flight: 8, ..Self::connecting(3) };
        harness.accept();
        for index in 0..4 {
            harness.enqueue_at(&format!("/other/{index}"), Kind::Lock);
        }
        harness.serve_all();
        harness.acquire(kind)
    }

    fn acquire(mut self, kind: Kind) -> (Self, AcquisitionId) {
        let acquisition = self.enqueue(kind);
        self.serve_all();
        assert!(self.holds(acquisition));
        (self, acquisition)
    }

    pub fn call<R>(&mut self, call: impl FnOnce(&mut Engine, Time) -> R) -> R {
        let result = call(&mut self.engine, self.now);
        self.engine.check_invariants();
        for output in self.engine.poll_outputs() {
            match output {
                Output::Connect(connection, target, key) => {
                    self.connect_attempts.push_back((connection, target));
                    self.resumes.extend(key.map(|key| (connection, *key.downcast_ref().unwrap())));
                }
                Output::Send(_, id, request) => self.unanswered.push_back((id, request)),
                Output::Close(id) => {
                    self.connections
                        .iter_mut()
                        .find(|connection| connection.id == id)
                        .unwrap()
                        .is_closed = true;
                }
                Output::Withdraw(..) | Output::RetainWatches(..) | Output::Detach(_) => {}
                Output::Log(_, text) => self.log.push(text),
                Output::Wake(_) | Output::WakeAll | Output::Lost(_) => {}
            }
        }
        result
    }

    pub fn enqueue(&mut self, kind: Kind) -> AcquisitionId {
        self.enqueue_with(kind, false)
    }

    pub fn enqueue_with(&mut self, kind: Kind, fail_fast: bool) -> AcquisitionId {
        self.enqueue_params(AcquisitionParams { fail_fast, ..new_params(DIR, kind) })
    }

    pub fn enqueue_at(&mut self, dir: &str, kind: Kind) -> AcquisitionId {
        self.enqueue_params(new_params(dir, kind))
    }

    /// Queues as `request()` does, on this thread.
    pub fn enqueue_request(&mut self, kind: Kind) -> AcquisitionId {
        let requester = Some(std::thread::current().id());
        self.enqueue_params(AcquisitionParams { requester, ..new_params(DIR, kind) })
    }

    pub fn enqueue_params(&mut self, params: AcquisitionParams) -> AcquisitionId {
        self.call(|engine, now| engine.acquire(now, params)).unwrap()
    }

    pub fn release(&mut self, acquisition: AcquisitionId) {
        self.call(|engine, now| engine.release(now, acquisition));
    }

    pub fn get_lease(&self, acquisition: AcquisitionId) -> Option<Arc<GuardLease>> {
        self.engine.outcome(acquisition)?.ok()
    }

    /// Whether `acquisition` was granted, and `ensure_held` would pass.
    pub fn holds(&self, acquisition: AcquisitionId) -> bool {
        self.get_lease(acquisition).is_some_and(|lease| !lease.remaining(self.now).is_zero())
    }

    pub fn now(&self) -> Time {
        self.now
    }

    /// Advances the clock by `duration`, and fires each timer when it is due.
    pub fn advance_time(&mut self, duration: Duration) {
        let end = self.now + duration;
        for _ in 0..10_000 {
            self.now = self.engine.poll_timeout().clamp(self.now, end);
            self.handle_input(Input::Timeout);
            if self.now == end {
                return;
            }
        }
        panic!("the timers keep firing without reaching the end time");
    }

    /// Advances the clock by `duration`, and replies to all requests in the meantime.
    pub fn serve_for(&mut self, duration: Duration) {
        for _ in 0..100 {
            self.advance_time(duration / 100);
            self.serve_all();
        }
    }

    fn handle_input(&mut self, input: Input) {
        self.call(|engine, now| engine.handle_input(now, input));
    }
}

/// Connections.
impl EngineHarness {
    /// Takes the oldest connection attempt that the test has not seen yet.
    pub fn take_connect_attempt(&mut self) -> Option<(ConnectionId, ConnectTarget)> {
        self.connect_attempts.pop_front()
    }

    /// Advances the clock until there is a connection attempt, and takes it.
    pub fn await_connect_attempt(&mut self) -> (ConnectionId, ConnectTarget) {
        for _ in 0..100 {
            if let Some(attempt) = self.take_connect_attempt() {
                return attempt;
            }
            self.advance_time(self.engine.poll_timeout() - self.now);
        }
        panic!("no connection attempt started");
    }

    /// Lets the next connection attempt succeed.
    pub fn accept(&mut self) {
        let (connection, _) = self.await_connect_attempt();
        self.open(connection);
    }

    pub fn open(&mut self, id: ConnectionId) {
        self.open_with(id, T);
    }

    /// Opens or resumes a session, as attempt `id` requested, and grants `timeout`.
    pub fn open_with(&mut self, id: ConnectionId, timeout: Duration) {
        self.open_before_zxid_check(id, timeout);
        self.serve_zxid_check();
    }

    /// Like `open_with`, but leaves the reads of the zxid check unanswered.
    pub fn open_before_zxid_check(&mut self, id: ConnectionId, timeout: Duration) {
        let session = match self.resumes.iter().find(|(connection, _)| *connection == id) {
            Some(&(_, session)) => {
                assert!(self.ensemble.resume(session, timeout, self.now));
                session
            }
            None => self.ensemble.open(timeout, self.now),
        };
        let info = ConnectionInfo {
            start_delay: self.start_delay,
            timeout,
            server_session_id: ServerSessionId(Some(session)),
            key: self.resumable.then(|| Arc::new(session) as SessionKey),
            max_in_flight: self.max_in_flight,
            keeps_order: true,
            has_multi: self.has_multi,
        };
        self.connections.push(TestConnection { id, session, is_closed: false });
        self.handle_input(Input::ConnectResult(id, Ok(info)));
    }

    fn serve_zxid_check(&mut self) {
        let is_check =
            |(_, request): &(_, ServerRequest)| matches!(request, ServerRequest::Exists { .. });
        let (reads, others): (VecDeque<_>, _) = self.unanswered.drain(..).partition(is_check);
        self.unanswered = others;
        for (id, read) in reads {
            let reply = self.ensemble.apply(self.session(), read, self.now);
            self.reply(id, reply.expect("an open session"));
        }
    }

    /// How many connection attempts so far were resumes.
    pub fn resume_count(&self) -> usize {
        self.resumes.len()
    }

    pub fn fail_connect(&mut self, connection: ConnectionId, error: Error) {
        self.handle_input(Input::ConnectResult(connection, Err(error)));
    }

    /// Resets the latest connection. Its unanswered requests are lost, and its session stays open.
    pub fn drop_connection(&mut self) {
        self.unanswered.clear();
        self.deliver_event(ConnectionEvent::Closed);
    }

    /// For each connection so far, whether the engine has closed it.
    pub fn get_closed_flags(&self) -> Vec<bool> {
        self.connections.iter().map(|connection| connection.is_closed).collect()
    }

    /// The session of the latest connection.
    pub fn session(&self) -> SessionId {
        self.latest_connection().session
    }

    /// The id of the latest connection.
    pub fn connection_id(&self) -> ConnectionId {
        self.latest_connection().id
    }

    pub fn deliver_event(&mut self, event: ConnectionEvent) {
        self.handle_input(Input::Event(self.latest_connection().id, event));
    }

    fn latest_connection(&self) -> &TestConnection {
        self.connections.last().expect("a connection")
    }
}

/// Requests.
impl EngineHarness {
    /// Takes the unanswered requests, for the test to answer or to lose.
    pub fn take_requests(&mut self) -> Vec<(RequestId, ServerRequest)> {
        self.unanswered.drain(..).collect()
    }

    pub fn has_requests(&self) -> bool {
        !self.unanswered.is_empty()
    }

    pub fn reply(&mut self, id: RequestId, reply: Reply) {
        self.deliver_event(ConnectionEvent::Reply(id, reply));
    }

    /// Applies the oldest request, but does not deliver its reply to the engine.
    pub fn apply_next(&mut self) -> (RequestId, ServerRequest, Reply) {
        let (id, request) = self.unanswered.pop_front().expect("a request");
        let reply = self.ensemble.apply(self.session(), request.clone(), self.now);
        (id, request, reply.expect("an open session"))
    }

    /// Answers the oldest request, and returns it.
    pub fn serve_next(&mut self) -> ServerRequest {
        let (id, request, reply) = self.apply_next();
        self.reply(id, reply);
        request
    }

    /// Answers the requests that are in flight, but none that their replies cause.
    pub fn serve_round_trip(&mut self) {
        for _ in 0..self.unanswered.len() {
            self.serve_next();
        }
    }

    /// Answers requests and delivers events until there are none. Returns the requests.
    pub fn serve_all(&mut self) -> Vec<ServerRequest> {
        let mut served = Vec::new();
        for _ in 0..1000 {
            for (session, event) in self.ensemble.take_events() {
                if session == self.session() {
                    self.deliver_event(event);
                }
            }
            if self.unanswered.is_empty() {
                return served;
            }
            served.push(self.serve_next());
        }
        panic!("the requests do not end");
    }
}

/// The tree.
impl EngineHarness {
    /// Creates a node as another client.
    pub fn create(&mut self, path: &str, mode: CreateMode) {
        self.apply_as_other_client(ServerRequest::Create {
            path: path.into(),
            data: Vec::new(),
            mode,
        });
    }

    /// Deletes a node as another client.
    pub fn delete(&mut self, path: &str) {
        self.apply_as_other_client(ServerRequest::Delete { path: path.into(), version: None });
    }

    pub fn exists(&self, path: &str) -> bool {
        self.ensemble.tree.get(path).is_ok()
    }

    /// The paths of the lock's children.
    pub fn nodes(&self) -> Vec<String> {
        let children = self.ensemble.tree.get(DIR).into_iter().flat_map(|dir| &dir.children);
        children.map(|child| format!("{DIR}/{child}")).collect()
    }

    /// The sequence number and the session of each contender, in order.
    pub fn queue(&self) -> Vec<(i32, SessionId)> {
        let entry = |path: String| {
            let owner = self.ensemble.tree.get(&path).ok()?.stat().ephemeral_owner;
            Some((Name::of_path(&path)?.sequence, owner))
        };
        let mut queue: Vec<_> = self.nodes().into_iter().filter_map(entry).collect();
        queue.sort_unstable();
        queue
    }

    fn apply_as_other_client(&mut self, request: ServerRequest) {
        self.ensemble
            .apply(self.other_session, request, self.now)
            .expect("an open session")
            .unwrap();
    }
}
