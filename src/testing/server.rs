//! The in-memory ensemble on the real clock, behind the connection trait.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use parking_lot::Mutex;

use super::ensemble::{Ensemble, SessionId};
use super::store_fault::{FaultAction, StoreFault, StoreFaultState};
use crate::Error;
use crate::clock::Time;
use crate::connection::{
    ConnectAttempt, Connection, ConnectionEvent, ConnectionInfo, Connector, ErrorCode, Events,
    Opened, RequestId, Response, ServerRequest, ServerSessionId,
};
use crate::layout::contender::{Children, group_positions};
use crate::layout::name::NAIVE;
use crate::layout::queue_path::QueuePath;

const WINDOW: usize = 512;

/// Identifies one client across all of its sessions.
pub(super) type ClientIndex = usize;

/// A call into a client, which runs on the server's thread without the server's mutex.
type Delivery = Box<dyn FnOnce() + Send>;

pub(super) struct Server {
    /// The range of session timeouts that the server grants.
    pub timeouts: RangeInclusive<Duration>,
    started: (Instant, Time),
    state: Mutex<ServerState>,
}

struct ServerState {
    ensemble: Ensemble,
    sessions: BTreeMap<SessionId, ClientIndex>,
    /// The number and the event callback of each session's open connection.
    connections: BTreeMap<SessionId, (u64, Events)>,
    connection_count: u64,
    store_faults: BTreeMap<ClientIndex, StoreFaultState>,
    cut_off: BTreeSet<ClientIndex>,
    event_sender: Sender<Delivery>,
}

pub(super) struct FakeConnector {
    pub server: Arc<Server>,
    pub client_index: ClientIndex,
    /// The session timeout to ask for.
    pub timeout: Duration,
}

struct FakeConnection {
    server: Arc<Server>,
    client_index: ClientIndex,
    session: SessionId,
    /// Tells this connection from a later one that has resumed `session`.
    number: u64,
}

impl Server {
    /// Starts the thread that delivers events and expires sessions. It exits when the server is
    /// dropped.
    pub fn start(timeouts: RangeInclusive<Duration>) -> io::Result<Arc<Self>> {
        let (event_sender, event_receiver) = channel();
        let server = Arc::new(Self {
            timeouts,
            started: (
                Instant::now(),
                Time::ZERO + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            ),
            state: Mutex::new(ServerState {
                ensemble: Ensemble::new(),
                sessions: BTreeMap::new(),
                connections: BTreeMap::new(),
                connection_count: 0,
                store_faults: BTreeMap::new(),
                cut_off: BTreeSet::new(),
                event_sender,
            }),
        });
        let weak = Arc::downgrade(&server);
        thread::Builder::new()
            .name("zk-mutex-fake".into())
            .spawn(move || deliver_events(&weak, &event_receiver))?;
        Ok(server)
    }

    /// Resets the client's connections and refuses new ones, and waits until the client has handled
    /// that. Returns whether it was reachable.
    pub fn cut_off(&self, client_index: ClientIndex) -> bool {
        let (done_sender, done_receiver) = channel();
        let was_reachable = self.update(|state, _| {
            for session in state.get_sessions(client_index) {
                state.report_event(session, ConnectionEvent::Closed);
            }
            state.deliver(move || _ = done_sender.send(()));
            state.cut_off.insert(client_index)
        });
        _ = done_receiver.recv();
        was_reachable
    }

    /// Accepts the client's connections again.
    pub fn heal(&self, client_index: ClientIndex) {
        self.state.lock().cut_off.remove(&client_index);
    }

    pub fn fail_next_store(&self, client_index: ClientIndex, fault: StoreFault) {
        self.state.lock().store_faults.entry(client_index).or_default().next_fault = Some(fault);
    }

    pub fn end_sessions(&self, client_index: ClientIndex) {
        self.update(|state, _| {
            for session in state.get_sessions(client_index) {
                state.ensemble.close(session);
            }
        });
    }

    /// Deletes the client's nodes that hold the lock of `queue`. Returns whether there were any.
    pub fn delete_holder(&self, client_index: ClientIndex, queue: &QueuePath) -> bool {
        let dir = &queue.dir;
        self.update(|state, now| {
            let children = state.ensemble.tree.get(dir).map(|dir| dir.children.clone());
            let mut contenders = Children::parse(children.unwrap_or_default()).contenders;
            contenders.retain(|node| queue.contains(node.name.key_hash));
            let holders = group_positions(&contenders).filter(|position| position.is_holder);
            let nodes = holders.flat_map(|position| position.nodes).map(|node| &*node.text);
            let mut deleted = false;
            for path in nodes.chain([NAIVE]).map(|node| format!("{dir}/{node}")) {
                let Ok(node) = state.ensemble.tree.get(&path) else { continue };
                let session = node.stat().ephemeral_owner;
                if state.sessions.get(&session) == Some(&client_index) {
                    state.ensemble.apply(
                        session,
                        ServerRequest::Delete { path, version: None },
                        now,
                    );
                    deleted = true;
                }
            }
            deleted
        })
    }

    fn update<R>(&self, change: impl FnOnce(&mut ServerState, Time) -> R) -> R {
        let mut state = self.state.lock();
        let now = self.started.1 + self.started.0.elapsed();
        state.ensemble.expire(now);
        let result = change(&mut state, now);
        state.flush_events();
        result
    }

    /// Expires the sessions that are due, and returns the time until the next expiry.
    fn expire_sessions(&self) -> Duration {
        let next = self.update(|state, now| Some(state.ensemble.next_expiry()? - now));
        // A session that opens in the meantime has no node before its first reply, which wakes the
        // thread.
        next.unwrap_or(*self.timeouts.end())
    }
}

fn deliver_events(server: &Weak<Server>, event_receiver: &Receiver<Delivery>) {
    loop {
        // After the server is dropped, the loop delivers the remaining events and exits.
        match event_receiver
            .recv_timeout(server.upgrade().map_or(Duration::MAX, |server| server.expire_sessions()))
        {
            Ok(delivery) => delivery(),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl ServerState {
    fn get_sessions(&self, client_index: ClientIndex) -> Vec<SessionId> {
        self.sessions
            .iter()
            .filter(|&(_, &owner)| owner == client_index)
            .map(|(&id, _)| id)
            .collect()
    }

    /// On the default backend the reply to a create has the node's czxid, which is the fencing token.
    fn add_czxid(&self, mut response: Response) -> Response {
        if let Response::Created(path, czxid) = &mut response {
            *czxid = self.ensemble.tree.get(path).ok().map(|node| node.stat().czxid);
        }
        response
    }

    fn flush_events(&mut self) {
        for (session, event) in self.ensemble.take_events() {
            if matches!(event, ConnectionEvent::Closed) {
                self.sessions.remove(&session);
            }
            self.report_event(session, event);
        }
    }

    fn report_event(&mut self, session: SessionId, event: ConnectionEvent) {
        let events = match event {
            ConnectionEvent::Closed => self.connections.remove(&session),
            _ => self.connections.get(&session).cloned(),
        };
        if let Some((_, events)) = events {
            self.deliver(move || events(event));
        }
    }

    /// Runs `delivery` on the server's thread, after all earlier ones.
    fn deliver(&self, delivery: impl FnOnce() + Send + 'static) {
        // The receiver lives as long as this sender.
        let _ = self.event_sender.send(Box::new(delivery));
    }
}

impl Connector for FakeConnector {
    fn servers(&self) -> Vec<String> {
        vec!["the fake ensemble".to_owned()]
    }

    fn connect(self: Arc<Self>, attempt: ConnectAttempt) {
        let ConnectAttempt { resume, events, on_result, .. } = attempt;
        let resumed = resume.and_then(|key| key.downcast_ref().copied());
        self.server.update(|state, now| {
            // The result is in order with the events, so that none can overtake it.
            let result = self.open_connection(state, resumed, events, now);
            state.deliver(move || on_result(result));
        });
    }
}

impl FakeConnector {
    /// Opens a connection for the session `resumed`, or else for a new one.
    fn open_connection(
        &self,
        state: &mut ServerState,
        resumed: Option<SessionId>,
        events: Events,
        now: Time,
    ) -> Result<Opened, Error> {
        let (server, client_index) = (self.server.clone(), self.client_index);
        if state.cut_off.contains(&client_index) {
            return Err(Error::Unavailable("this client is cut off".to_owned()));
        }
        let timeout = self.timeout.clamp(*server.timeouts.start(), *server.timeouts.end());
        let session = match resumed {
            Some(session) if state.ensemble.resume(session, timeout, now) => session,
            Some(_) => return Err(Error::Unavailable("the session has expired".to_owned())),
            None => state.ensemble.open(timeout, now),
        };
        // A resume closes the session's previous connection.
        state.report_event(session, ConnectionEvent::Closed);
        state.connection_count += 1;
        let number = state.connection_count;
        state.sessions.insert(session, client_index);
        state.connections.insert(session, (number, events));
        let info = ConnectionInfo {
            start_delay: Duration::ZERO,
            timeout,
            server_session_id: ServerSessionId(Some(session)),
            key: Some(Arc::new(session)),
            max_in_flight: WINDOW,
            keeps_order: true,
            has_multi: true,
        };
        let connection = Arc::new(FakeConnection { server, client_index, session, number });
        Ok(Opened { connection, info })
    }
}

impl FakeConnection {
    fn is_open(&self, state: &ServerState) -> bool {
        state.connections.get(&self.session).is_some_and(|&(number, _)| number == self.number)
    }
}

impl Connection for FakeConnection {
    fn send(&self, id: RequestId, request: ServerRequest) {
        self.server.update(|state, now| {
            if !self.is_open(state) {
                return;
            }
            state.ensemble.touch(self.session, now);
            let store_fault = state.store_faults.get_mut(&self.client_index);
            let reply = match store_fault.and_then(|fault| fault.intercept(&request)) {
                None => {
                    let reply = state.ensemble.apply(self.session, request, now);
                    reply.map(|reply| Ok(state.add_czxid(reply?)))
                }
                Some(FaultAction::Deny) => Some(Err(ErrorCode::NoAuth)),
                Some(FaultAction::DropConnection(fault)) => {
                    state.report_event(self.session, ConnectionEvent::Closed);
                    if fault == StoreFault::Applied {
                        state.ensemble.apply(self.session, request, now);
                    }
                    None
                }
            };
            if let Some(reply) = reply {
                // As on a server, the events that a write causes come before its reply.
                state.flush_events();
                state.report_event(self.session, ConnectionEvent::Reply(id, reply));
            }
        });
    }

    fn close(&self) {
        self.server.update(|state, _| {
            if self.is_open(state) {
                state.ensemble.close(self.session);
            }
        });
    }
}
