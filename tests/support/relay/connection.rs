//! One connection through the relay, with a thread for each direction.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::link::Link;
use super::{RelayAction, RelayState, Request, frame};

pub struct Connection {
    client: TcpStream,
    server: TcpStream,
    state: Mutex<ConnectionState>,
    changed: Condvar,
    /// The xid whose reply closes the connection.
    closing_xid: OnceLock<i32>,
    /// The xids whose replies are replaced by `ThrottledOp` errors.
    throttled_xids: Mutex<HashSet<i32>>,
}

#[derive(Clone, Copy, PartialEq)]
enum ConnectionState {
    Open,
    Blocked,
    BlockedToward(Direction),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Server,
    Client,
}

impl Connection {
    pub fn start(
        client: TcpStream,
        server: TcpStream,
        blocked: bool,
        shared: &Arc<RelayState>,
    ) -> Weak<Self> {
        let _ = (client.set_nodelay(true), server.set_nodelay(true));
        let state =
            Mutex::new(if blocked { ConnectionState::Blocked } else { ConnectionState::Open });
        let (changed, closing_xid, throttled_xids) = Default::default();
        let connection =
            Arc::new(Self { client, server, state, changed, closing_xid, throttled_xids });
        for toward in [Direction::Server, Direction::Client] {
            let forwarder = Forwarder {
                connection: connection.clone(),
                shared: shared.clone(),
                toward,
                delayed: None,
            };
            thread::spawn(move || forwarder.run());
        }
        Arc::downgrade(&connection)
    }

    pub fn cut(&self) {
        self.set_state(ConnectionState::Closed);
        let _ = (self.client.shutdown(Shutdown::Both), self.server.shutdown(Shutdown::Both));
    }

    pub fn set_blocked(&self, blocked: bool) {
        self.set_state(if blocked { ConnectionState::Blocked } else { ConnectionState::Open });
    }

    pub fn block_toward(&self, toward: Direction) {
        self.set_state(ConnectionState::BlockedToward(toward));
    }

    fn set_state(&self, next: ConnectionState) {
        let mut state = self.state.lock();
        if *state != ConnectionState::Closed {
            *state = next;
            self.changed.notify_all();
        }
    }

    /// Returns the source and destination sockets for the direction `toward`.
    fn get_sockets(&self, toward: Direction) -> (&TcpStream, &TcpStream) {
        match toward {
            Direction::Server => (&self.client, &self.server),
            Direction::Client => (&self.server, &self.client),
        }
    }

    /// Writes `bytes` at the bandwidth of `link`, while the direction `toward` is unblocked. An empty
    /// slice means EOF.
    fn deliver(&self, toward: Direction, link: &Link, mut bytes: &[u8]) {
        let blocked = [ConnectionState::Blocked, ConnectionState::BlockedToward(toward)];
        loop {
            let packet = link.transmit_packet(bytes);
            self.changed.wait_while(&mut self.state.lock(), |state| blocked.contains(state));
            if packet.is_empty() || self.get_sockets(toward).1.write_all(packet).is_err() {
                return self.cut();
            }
            bytes = &bytes[packet.len()..];
            if bytes.is_empty() {
                return;
            }
        }
    }
}

struct Forwarder {
    connection: Arc<Connection>,
    shared: Arc<RelayState>,
    toward: Direction,
    /// The queue of the thread that delivers delayed bytes, which starts at the first delay.
    delayed: Option<mpsc::Sender<(Instant, Vec<u8>)>>,
}

impl Forwarder {
    fn run(mut self) {
        let connection = self.connection.clone();
        let (mut source, _) = connection.get_sockets(self.toward);
        let (mut chunk, mut unsent) = (vec![0; 1 << 16], Vec::new());
        let mut in_handshake = true;
        while let Ok(count @ 1..) = source.read(&mut chunk) {
            if !self.shared.parses_frames {
                self.send(&chunk[..count]);
                continue;
            }
            unsent.extend_from_slice(&chunk[..count]);
            // No connect request is 16 MiB long. A server also closes such a connection, for
            // example after a TLS handshake on its plaintext port.
            if in_handshake && unsent[0] != 0 {
                break;
            }
            let (mut start, mut end) = (0, 0);
            while let Some(frame) = frame::get_first(&unsent[end..]) {
                let is_handshake = std::mem::take(&mut in_handshake);
                let action =
                    if is_handshake { RelayAction::Pass } else { self.choose_action(frame) };
                let frame_start = end;
                end += frame.len();
                match action {
                    RelayAction::Pass => {}
                    RelayAction::Drop => {
                        self.send(&unsent[start..frame_start]);
                        start = end;
                    }
                    RelayAction::Throttle => {
                        self.send(&unsent[start..frame_start]);
                        self.send(&match self.toward {
                            Direction::Server => frame::create_noop_request(frame),
                            Direction::Client => frame::create_throttled_reply(frame),
                        });
                        start = end;
                    }
                    RelayAction::CutAfter => return self.send(&unsent[start..end]),
                    RelayAction::CutBefore => {
                        self.send(&unsent[start..frame_start]);
                        return self.forward(&[]);
                    }
                    RelayAction::Stall => {
                        self.send(&unsent[start..frame_start]);
                        start = frame_start;
                        connection.set_blocked(true);
                    }
                }
            }
            self.send(&unsent[start..end]);
            unsent.drain(..end);
        }
        self.forward(&[]);
    }

    fn choose_action(&self, frame: &[u8]) -> RelayAction {
        match self.toward {
            Direction::Server => {
                Request::parse(frame).map_or(RelayAction::Pass, |r| self.handle_request(&r))
            }
            Direction::Client => self.handle_reply(frame::read_xid(frame)),
        }
    }

    fn handle_request(&self, request: &Request<'_>) -> RelayAction {
        self.shared.request_count.fetch_add(1, SeqCst);
        let action =
            self.shared.request_handler.lock().as_mut().map_or(RelayAction::Pass, |f| f(request));
        if action == RelayAction::CutAfter {
            let _ = self.connection.closing_xid.set(request.xid);
        }
        if action == RelayAction::Throttle {
            self.connection.throttled_xids.lock().insert(request.xid);
        }
        if action != RelayAction::Pass {
            self.shared.fault_count.fetch_add(1, SeqCst);
        }
        action
    }

    fn handle_reply(&self, xid: Option<i32>) -> RelayAction {
        if xid == Some(frame::WATCH_EVENT) {
            self.shared.watch_event_count.fetch_add(1, SeqCst);
            if self.shared.drops_events.load(SeqCst) {
                return RelayAction::Drop;
            }
        }
        if xid.as_ref() == self.connection.closing_xid.get() {
            RelayAction::CutBefore
        } else if xid.is_some_and(|xid| self.connection.throttled_xids.lock().remove(&xid)) {
            RelayAction::Throttle
        } else {
            RelayAction::Pass
        }
    }

    fn send(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.forward(bytes);
        }
    }

    fn forward(&mut self, bytes: &[u8]) {
        let delay = Duration::from_nanos(self.shared.one_way_nanos.load(SeqCst));
        if delay.is_zero() && self.delayed.is_none() {
            return self.connection.deliver(self.toward, self.shared.get_link(self.toward), bytes);
        }
        let due = Instant::now() + delay;
        let queue = self.delayed.get_or_insert_with(|| {
            let (queue, delayed_chunks) = mpsc::channel::<(Instant, Vec<u8>)>();
            let (connection, shared, toward) =
                (self.connection.clone(), self.shared.clone(), self.toward);
            thread::spawn(move || {
                for (due, bytes) in delayed_chunks {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    connection.deliver(toward, shared.get_link(toward), &bytes);
                }
            });
            queue
        });
        let _ = queue.send((due, bytes.to_vec()));
    }
}
