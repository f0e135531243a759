//! What the engine asks its driver to do, and the buffer in which its parts collect that.

use std::fmt;

use log::Level;

use super::ids::{AcquisitionId, ConnectionId, WaitKey};
use super::timers::Timers;
use crate::clock::Time;
use crate::connection::{ConnectTarget, RequestId, ServerRequest, SessionKey, WatchScope};

/// An instruction for the driver. Each connection that opens gets one `Close` or one `Detach`.
#[derive(Debug)]
pub(crate) enum Output {
    /// Open a session or, given its key, resume one.
    Connect(ConnectionId, ConnectTarget, Option<SessionKey>),
    Send(ConnectionId, RequestId, ServerRequest),
    /// See [`Connection::withdraw`](crate::connection::Connection::withdraw).
    Withdraw(ConnectionId, RequestId),
    /// See [`Connection::retain_watches`](crate::connection::Connection::retain_watches).
    RetainWatches(ConnectionId, WatchScope),
    /// Close the connection and its session.
    Close(ConnectionId),
    /// Drop the connection, and leave its session open.
    Detach(ConnectionId),
    /// Wake the threads and tasks that wait for this key.
    Wake(WaitKey),
    WakeAll,
    /// This holder has lost its lock. There is one such output for each loss.
    Lost(AcquisitionId),
    Log(Level, String),
}

/// The current time, the timers, and the outputs that the driver has not taken yet.
pub(super) struct Effects {
    pub now: Time,
    pub timers: Timers,
    pub outputs: Vec<Output>,
}

impl Effects {
    pub fn new() -> Self {
        Self { now: Time::ZERO, timers: Timers::new(), outputs: Vec::new() }
    }

    pub fn emit(&mut self, output: Output) {
        self.outputs.push(output);
    }

    pub fn log(&mut self, level: Level, text: fmt::Arguments<'_>) {
        // Unit tests read the log from the outputs, without a logger.
        if level <= log::max_level() || cfg!(test) && level < Level::Trace {
            self.emit(Output::Log(level, text.to_string()));
        }
    }

    /// Reports a violated invariant of the engine. An id that is merely stale is not one.
    #[track_caller]
    pub fn report_bug(&mut self, description: &str) {
        debug_assert!(false, "{description}");
        self.log(Level::Error, format_args!("a bug in this library: {description}"));
    }
}
