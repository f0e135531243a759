//! The simulated clock and the scheduled steps.

use std::collections::BTreeMap;
use std::time::Duration;

use super::acquisition::{Action, Participant};
use super::fault_kind::FaultKind;
use super::ids::{SimAcquisitionId, SimConnectionId};
use crate::clock::Time;
use crate::connection::{Reply, RequestId, ServerRequest};
use crate::engine::UpdateId;
use crate::testing::ensemble::SessionId;

#[derive(Default)]
pub struct EventQueue {
    now: Time,
    /// Steps with equal due times run in insertion order.
    steps: BTreeMap<(Time, u64), Step>,
    scheduled_count: u64,
}

#[derive(Debug)]
pub enum Step {
    StartCall(Participant),
    PerformAction(SimAcquisitionId, Action),
    ToServer(SimConnectionId, ToServer),
    ToClient(SimConnectionId, ToClient),
    /// The follower reports to the leader that this connection's session is active.
    Touch(SimConnectionId),
    Reset(SimConnectionId),
    /// Injects a fault of this kind and duration on this connection.
    InjectFault(FaultKind, SimConnectionId, Duration),
    WakeForeignClients,
    /// Starts or stops a watcher on this host.
    Watch(usize),
    /// Starts or stops a watcher of a stored value on this host.
    WatchValue(usize),
    Update(usize, UpdateAction),
    Close(usize, CloseStage),
    Tick(usize),
    Expire,
    EndFaultInjection,
    CheckProgress,
}

/// A scheduled action of a thread that makes update calls.
#[derive(Clone, Copy, Debug)]
pub enum UpdateAction {
    /// Starts one or more calls on one lock.
    Start,
    /// The call's closure returns.
    FinishTurn(UpdateId),
    Cancel(UpdateId),
}

#[derive(Debug)]
pub enum ToServer {
    /// Opens a new session, or resumes the given one.
    Connect(Option<SessionId>),
    Request(RequestId, ServerRequest),
    Close,
}

#[derive(Debug)]
pub enum ToClient {
    Accepted(SessionId, Duration),
    Refused,
    Reply(RequestId, Reply),
    /// Delivers the connection's oldest pending watch event for this path.
    Watch(String),
    Dead,
}

/// The stages of `Client::close`.
#[derive(Clone, Copy, Debug)]
pub enum CloseStage {
    Revoke,
    End,
}

impl CloseStage {
    pub const MAX_DURATION: Duration = Duration::from_millis(600);
}

impl EventQueue {
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn schedule(&mut self, delay: Duration, step: Step) {
        self.scheduled_count += 1;
        self.steps.insert((self.now + delay, self.scheduled_count), step);
    }

    /// Returns the earliest step, or `timer` if that is due no later, and sets the clock to its
    /// time.
    pub fn pop_next_step(&mut self, timer: (Time, Step)) -> Step {
        let (due, step) = match self.steps.first_entry() {
            Some(entry) if entry.key().0 < timer.0 => (entry.key().0, entry.remove()),
            _ => timer,
        };
        self.now = self.now.max(due);
        step
    }
}
