//! The handle through which every part above the session sends requests, wakes threads and logs.

use std::fmt;

use log::Level;

use super::effects::{Effects, Output};
use super::ids::WaitKey;
use super::reply_target::ReplyTarget;
use super::session::{Priority, Session};
use super::timers::Timers;
use crate::clock::Time;
use crate::connection::{RequestId, Response, ServerRequest};

/// Requests get no reply if there is no connection or it ends first. Each part sends again what it
/// still needs when the next connection opens.
pub(super) struct Io {
    pub session: Session<ReplyTarget>,
    pub effects: Effects,
}

impl Io {
    pub fn now(&self) -> Time {
        self.effects.now
    }

    pub fn timers(&mut self) -> &mut Timers {
        &mut self.effects.timers
    }

    pub fn send(
        &mut self,
        request: ServerRequest,
        target: ReplyTarget,
        priority: Priority,
    ) -> RequestId {
        self.session.send(request, Some(target), priority, &mut self.effects)
    }

    /// Sends a read whose reply reflects every write that was acknowledged before this call.
    pub fn send_fresh_read(
        &mut self,
        read: ServerRequest,
        target: ReplyTarget,
        priority: Priority,
    ) {
        self.session.send_fresh_read(read, target, priority, &mut self.effects);
    }

    pub fn send_and_ignore_reply(&mut self, request: ServerRequest) {
        self.session.send(request, None, Priority::Urgent, &mut self.effects);
    }

    /// Ends the session after a response of the wrong type, since a node may exist that this client
    /// cannot name.
    pub fn reject_response(&mut self, operation: &str, path: &str, response: &Response) {
        let reason = format!("unexpected response to {operation} on {path}: {response:?}");
        self.session.end_session(&reason, &mut self.effects);
    }

    pub fn wake(&mut self, key: impl Into<WaitKey>) {
        self.effects.emit(Output::Wake(key.into()));
    }

    pub fn log(&mut self, level: Level, text: fmt::Arguments<'_>) {
        self.effects.log(level, text);
    }

    /// Logs a change of state, with the session id in the form of the server's log.
    pub fn trace(&mut self, path: impl fmt::Display, text: fmt::Arguments<'_>) {
        let session = self.session.server_session_id();
        self.log(Level::Trace, format_args!("session {session}: {path}: {text}"));
    }
}
