//! Connections that reorder as much as their contract allows: only the watch events of one path
//! stay in order.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::bandwidth::{Channel, count_reply_content, count_request_content, is_padded};
use super::context::Context;
use super::event_queue::{Step, ToClient, ToServer};
use super::ids::SimConnectionId;
use super::mutation::{Mutation, pack_siblings};
use crate::Error;
use crate::clock::Time;
use crate::connection::batch::{self, Unpacked, WireRequest, Withdrawn};
use crate::connection::{
    ConnectionEvent, ConnectionInfo, Reply, RequestId, Response, ServerRequest, ServerSessionId,
    SessionKey, WatchEvent,
};
use crate::engine::{ConnectionId, Input};

#[derive(Default)]
pub struct Network {
    connections: Vec<SimConnection>,
    /// For each host, the time until which its new connections fail.
    refused_until: BTreeMap<usize, Time>,
    stalled_until: Time,
    /// What the engines have done with their connections since the last flush.
    operations: Vec<(SimConnectionId, SocketOperation)>,
    mutation: Option<Mutation>,
}

#[derive(Default)]
struct SimConnection {
    host: usize,
    engine_id: ConnectionId,
    is_accepted: bool,
    /// When the client received the connection or a reply to its zxid check, or last sent on it.
    /// `None` before that, and after a close.
    last_used: Option<Time>,
    /// No more packets reach the client, but requests in flight may still be applied.
    is_broken: bool,
    requests_delayed_until: Time,
    replies_delayed_until: Time,
    uplink: Channel,
    downlink: Channel,
    changes: BTreeMap<String, VecDeque<WatchEvent>>,
    /// The unanswered `multi`s, each under the id of its first part.
    wire_requests: BTreeMap<RequestId, WireRequest>,
    withdrawn: Withdrawn,
}

pub enum SocketOperation {
    /// Requests that are ready together.
    Send(Vec<(RequestId, ServerRequest)>),
    Withdraw(RequestId),
    Close,
    /// The connection is dropped, and its session stays open.
    Detach,
}

/// Packet delivery.
impl Network {
    pub fn new(mutation: Option<Mutation>) -> Self {
        Self { mutation, ..Self::default() }
    }

    pub fn connect(
        &mut self,
        host: usize,
        engine_id: ConnectionId,
        key: Option<SessionKey>,
        cx: &mut Context,
    ) {
        let session = key.map(|key| *key.downcast_ref().expect("a key from `receive_packet`"));
        self.connections.push(SimConnection { host, engine_id, ..SimConnection::default() });
        schedule_packet(Step::ToServer(self.connections.len() - 1, ToServer::Connect(session)), cx);
    }

    /// Records an output of the engine of `host`, for [`Self::flush`].
    pub fn record_operation(
        &mut self,
        host: usize,
        engine_id: ConnectionId,
        operation: SocketOperation,
    ) {
        let is_named = |found: &SimConnection| (found.host, found.engine_id) == (host, engine_id);
        let id =
            self.connections.iter().rposition(is_named).expect("the engine names a connection");
        match (self.operations.last_mut(), operation) {
            (Some((last_id, SocketOperation::Send(requests))), SocketOperation::Send(more))
                if *last_id == id =>
            {
                requests.extend(more);
            }
            (_, operation) => self.operations.push((id, operation)),
        }
    }

    /// Schedules the delivery of what the engines have sent.
    pub fn flush(&mut self, cx: &mut Context) {
        let operations = std::mem::take(&mut self.operations);
        for (connection, operation) in operations {
            match operation {
                _ if self.connections[connection].is_broken => {}
                SocketOperation::Detach => self.reset_connection(connection, cx),
                SocketOperation::Withdraw(id) => self.connections[connection].withdrawn.add(id),
                SocketOperation::Close => {
                    self.connections[connection].last_used = None;
                    self.transmit_packet(Step::ToServer(connection, ToServer::Close), 0, false, cx);
                }
                SocketOperation::Send(requests) => {
                    self.connections[connection].last_used = Some(cx.now());
                    self.pack(requests, cx).into_iter().for_each(|p| self.send(connection, p, cx));
                }
            }
        }
    }

    fn pack(&self, requests: Vec<(RequestId, ServerRequest)>, cx: &Context) -> Vec<WireRequest> {
        match (cx.scenario().max_multi_size, self.mutation) {
            (Some(max), Some(Mutation::SiblingsShareAMulti)) => pack_siblings(requests, max),
            (Some(max), _) => batch::pack(requests, max),
            (None, _) => requests.into_iter().map(|(id, one)| WireRequest::One(id, one)).collect(),
        }
    }

    fn send(&mut self, connection: SimConnectionId, wire_request: WireRequest, cx: &mut Context) {
        let (id, request) = match wire_request {
            WireRequest::One(id, request) => (id, request),
            WireRequest::Many(ref members, _) => {
                let id = members[0].id;
                let request = wire_request.request().clone();
                cx.count_event(if request.is_write() { "multis" } else { "multi-reads" });
                self.connections[connection].wire_requests.insert(id, wire_request);
                (id, request)
            }
        };
        let is_slow = cx.scenario().is_slow(&request);
        let content_bytes = count_request_content(&request);
        let arrival = Step::ToServer(connection, ToServer::Request(id, request));
        self.transmit_packet(arrival, content_bytes, is_slow, cx);
    }

    pub fn send_reply(
        &mut self,
        connection: SimConnectionId,
        id: RequestId,
        mut reply: Reply,
        is_slow: bool,
        cx: &mut Context,
    ) {
        cx.scenario().slow_link.inspect(|link| link.pad_listings(&mut reply));
        let content_bytes = count_reply_content(&reply);
        if self.mutation == Some(Mutation::TransferIsAlwaysRestarted) && is_padded(content_bytes) {
            cx.schedule_after(cx.scenario().timeout / 8, Step::Reset(connection));
        }
        let arrival = Step::ToClient(connection, ToClient::Reply(id, reply));
        self.transmit_packet(arrival, content_bytes, is_slow, cx);
    }

    /// Schedules `arrival` after its transmission and a random latency. If `is_slow`, half of the
    /// packets get a latency near the maximum.
    fn transmit_packet(
        &mut self,
        arrival: Step,
        content_bytes: usize,
        is_slow: bool,
        cx: &mut Context,
    ) {
        let channel = match arrival {
            Step::ToServer(connection, _) => &mut self.connections[connection].uplink,
            Step::ToClient(connection, _) => &mut self.connections[connection].downlink,
            _ => unreachable!("{arrival:?} is no packet"),
        };
        let transmission_time = match &cx.scenario().slow_link {
            Some(link) => channel.transmit(content_bytes, link, cx.now()),
            None => Duration::ZERO,
        };
        if is_padded(content_bytes) {
            cx.count_event("large transfers");
        }
        let latency = if cx.scenario().slow_link.is_some() && cx.scenario().keeps_order {
            // A heartbeat that was sent before a large request must not wait for its transfer.
            cx.scenario().max_latency / 2
        } else if is_slow && cx.is_injecting_faults() && !cx.rng().bool() {
            cx.scenario().max_latency / 10 * cx.rng().u32(1..=10)
        } else {
            cx.draw_latency()
        };
        cx.schedule_after(transmission_time + latency, arrival);
    }

    fn unpack(
        &mut self,
        connection: SimConnectionId,
        id: RequestId,
        reply: Reply,
        cx: &mut Context,
    ) -> Vec<(RequestId, Reply)> {
        let Some(wire_request) = self.connections[connection].wire_requests.remove(&id) else {
            return vec![(id, reply)];
        };
        match wire_request.unpack(reply) {
            Unpacked::Replies(replies) => replies,
            Unpacked::SendAgain(mut singles) => {
                cx.count_event("failed multis");
                let cancelled = self.connections[connection].withdrawn.cancel(&mut singles);
                singles.into_iter().for_each(|single| self.send(connection, single, cx));
                cancelled
            }
        }
    }

    pub fn send_event(
        &mut self,
        connection: SimConnectionId,
        event: ConnectionEvent,
        cx: &mut Context,
    ) {
        let packet = match event {
            ConnectionEvent::Watch(path, change) => {
                self.connections[connection]
                    .changes
                    .entry(path.clone())
                    .or_default()
                    .push_back(change);
                ToClient::Watch(path)
            }
            _ => ToClient::Dead,
        };
        self.transmit_packet(Step::ToClient(connection, packet), 0, false, cx);
    }

    /// Returns whether the connection `id` is accepted. If not, it fails at once or after a delay.
    pub fn accept_connection(&mut self, id: SimConnectionId, cx: &mut Context) -> bool {
        let host = self.connections[id].host;
        let open_count = self
            .connections
            .iter()
            .filter(|w| w.host == host && w.is_accepted && !w.is_broken)
            .count();
        let refused_until = self.refused_until.get(&host).copied().unwrap_or_default();
        if refused_until > cx.now() {
            self.connections[id].replies_delayed_until = cx.choose(&[Time::ZERO, refused_until]);
        } else if open_count < cx.scenario().connection_limit {
            self.connections[id].is_accepted = true;
            return true;
        }
        self.refuse_connection(id, cx);
        false
    }

    pub fn refuse_connection(&mut self, connection: SimConnectionId, cx: &mut Context) {
        self.connections[connection].is_broken = true;
        schedule_packet(Step::ToClient(connection, ToClient::Refused), cx);
    }

    /// Converts a packet that has arrived into engine inputs.
    pub fn receive_packet(
        &mut self,
        id: SimConnectionId,
        packet: ToClient,
        cx: &mut Context,
    ) -> Vec<Input> {
        let connection = &mut self.connections[id];
        let engine_id = connection.engine_id;
        // After its zxid check, a new session may be unused for as long as a resume takes.
        if let (ToClient::Reply(_, Ok(Response::Stat(_))), Some(last_used)) =
            (&packet, &mut connection.last_used)
        {
            *last_used = cx.now();
        }
        let input = match packet {
            ToClient::Accepted(session, timeout) => {
                connection.last_used = Some(cx.now());
                let scenario = cx.scenario();
                let info = ConnectionInfo {
                    start_delay: Duration::ZERO,
                    timeout,
                    server_session_id: ServerSessionId(Some(session)),
                    key: scenario.can_resume.then(|| Arc::new(session) as SessionKey),
                    max_in_flight: scenario.window,
                    keeps_order: scenario.keeps_order,
                    has_multi: scenario.max_multi_size.is_some(),
                };
                Input::ConnectResult(engine_id, Ok(info))
            }
            ToClient::Refused => {
                Input::ConnectResult(engine_id, Err(Error::Unavailable("refused".into())))
            }
            ToClient::Reply(..) | ToClient::Watch(_) if connection.is_broken => return Vec::new(),
            ToClient::Reply(request, reply) => {
                let replies = self.unpack(id, request, reply, cx).into_iter();
                return replies
                    .map(|(id, reply)| Input::Event(engine_id, ConnectionEvent::Reply(id, reply)))
                    .collect();
            }
            ToClient::Watch(path) => {
                let change = connection.changes.get_mut(&path).and_then(VecDeque::pop_front);
                Input::Event(
                    engine_id,
                    ConnectionEvent::Watch(path, change.expect("one change per watch packet")),
                )
            }
            ToClient::Dead => {
                connection.is_broken = true;
                Input::Event(engine_id, ConnectionEvent::Closed)
            }
        };
        vec![input]
    }

    pub fn connection_ids(&self) -> Range<SimConnectionId> {
        0..self.connections.len()
    }

    pub fn get_host(&self, connection: SimConnectionId) -> usize {
        self.connections[connection].host
    }

    /// Returns when the client last used the connection, unless it is broken or closed.
    pub fn idle_since(&self, connection: SimConnectionId) -> Option<Time> {
        self.connections[connection].last_used.filter(|_| !self.is_broken(connection))
    }

    /// When the last large message so far arrives, or has arrived.
    pub fn last_transfer_end(&self) -> Option<Time> {
        let channels = self.connections.iter().flat_map(|found| [&found.uplink, &found.downlink]);
        channels.filter_map(Channel::last_transfer_end).max()
    }

    pub fn is_broken(&self, connection: SimConnectionId) -> bool {
        self.connections[connection].is_broken
    }

    pub fn requests_delayed_until(&self, connection: SimConnectionId) -> Time {
        self.connections[connection].requests_delayed_until.max(self.stalled_until)
    }

    pub fn replies_delayed_until(&self, connection: SimConnectionId) -> Time {
        self.connections[connection].replies_delayed_until.max(self.stalled_until)
    }
}

/// Fault injection.
impl Network {
    pub fn reset_connection(&mut self, connection: SimConnectionId, cx: &mut Context) {
        if !std::mem::replace(&mut self.connections[connection].is_broken, true) {
            schedule_packet(Step::ToClient(connection, ToClient::Dead), cx);
        }
    }

    /// Delays packets to the server until `until`.
    pub fn delay_requests(&mut self, connection: SimConnectionId, until: Time) {
        self.connections[connection].requests_delayed_until = until;
    }

    /// Delays packets to the client until `until`.
    pub fn delay_replies(&mut self, connection: SimConnectionId, until: Time) {
        self.connections[connection].replies_delayed_until = until;
    }

    pub fn delay_host_packets(&mut self, host: usize, until: Time) {
        for connection in self.connections.iter_mut().filter(|connection| connection.host == host) {
            (connection.requests_delayed_until, connection.replies_delayed_until) = (until, until);
        }
    }

    pub fn stall_servers(&mut self, until: Time) {
        self.stalled_until = until;
    }

    /// Fails the new connections of `host` until `until`.
    pub fn refuse_new_connections(&mut self, host: usize, until: Time) {
        self.refused_until.insert(host, until);
    }
}

/// Schedules `arrival` after a random latency.
pub fn schedule_packet(arrival: Step, cx: &mut Context) {
    let latency = cx.draw_latency();
    cx.schedule_after(latency, arrival);
}
