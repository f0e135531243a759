//! Rejects a server that has not reached the highest zxid that this client has seen.
//!
//! Such a server belongs to another ensemble, or to one that lost its data, and would grant a lock
//! beside its holder. Java clients send their last zxid in the handshake, but neither backend can.
//!
//! So the client records the path at which it saw its highest zxid. On the same ensemble, either
//! that node still has a `Stat` with that zxid or a higher one, or it was deleted later, and then
//! the `pzxid` of its nearest existing ancestor is higher. Each new session reads those `Stat`s
//! before it is used. A resumed session does not: only its own ensemble knows its password.

use super::timing::SessionTimeout;
use crate::clock::Time;
use crate::connection::{
    ConnectionInfo, ErrorCode, Reply, RequestId, Response, ServerRequest, Stat,
};
use crate::engine::effects::{Effects, Output};
use crate::engine::ids::ConnectionId;
use crate::layout::path::ancestors_and_self;

/// The highest zxid in any reply so far, and the path that it belongs to.
#[derive(Default)]
pub struct HighestZxid {
    zxid: i64,
    path: String,
}

/// A new session whose server is being checked.
pub struct ZxidCheck {
    pub info: ConnectionInfo,
    pub deadline: Time,
    connection: ConnectionId,
    expected_zxid: i64,
    /// One for the root, and one for each further node down to the recorded path.
    reads: Vec<StatRead>,
}

struct StatRead {
    request_id: RequestId,
    path: String,
    reply: Option<Reply>,
}

impl HighestZxid {
    pub fn is_known(&self) -> bool {
        self.zxid > 0
    }

    pub fn record_reply(&mut self, request: &ServerRequest, reply: &Reply) {
        match (request, reply) {
            (_, Ok(Response::Created(path, Some(czxid)))) => self.record_zxid(*czxid, path),
            (ServerRequest::Get { path, .. }, Ok(Response::Data(_, stat)))
            | (ServerRequest::Set { path, .. }, Ok(Response::Set(stat))) => {
                self.record_zxid(get_last_zxid(stat), path);
            }
            (
                ServerRequest::Multi(parts) | ServerRequest::MultiRead(parts),
                Ok(Response::Many(replies)),
            ) => {
                for (part, reply) in parts.iter().zip(replies) {
                    self.record_reply(part, reply);
                }
            }
            _ => {}
        }
    }

    fn record_zxid(&mut self, zxid: i64, path: &str) {
        if zxid > self.zxid {
            self.zxid = zxid;
            path.clone_into(&mut self.path);
        }
    }
}

impl ZxidCheck {
    pub fn start(
        connection: ConnectionId,
        info: ConnectionInfo,
        highest: &HighestZxid,
        last_request_id: &mut RequestId,
        effects: &mut Effects,
    ) -> Self {
        let mut reads = Vec::new();
        for path in ["/"].into_iter().chain(ancestors_and_self(&highest.path)) {
            let request_id = last_request_id.increment();
            reads.push(StatRead { request_id, path: path.to_owned(), reply: None });
        }
        // Deepest first, so that an ancestor's `pzxid` includes the deletion of a missing node.
        reads.iter().rev().for_each(|read| read.send(connection, effects));
        let deadline = effects.now + SessionTimeout(info.timeout).close_unresponsive_after();
        Self { info, deadline, connection, expected_zxid: highest.zxid, reads }
    }

    /// Returns the result once the deepest existing node is known. An error describes the difference.
    pub fn handle_reply(
        &mut self,
        request_id: RequestId,
        reply: Reply,
        effects: &mut Effects,
    ) -> Option<Result<(), String>> {
        let read = self.reads.iter_mut().find(|read| read.request_id == request_id)?;
        if matches!(reply, Err(ErrorCode::Throttled)) {
            read.send(self.connection, effects);
            return None;
        }
        read.reply = Some(reply);

        let may_exist = |read: &&StatRead| !matches!(read.reply, Some(Err(ErrorCode::NoNode)));
        let deepest = self.reads.iter().rfind(may_exist)?;
        match deepest.reply.as_ref()? {
            Ok(Response::Stat(stat)) if get_last_zxid(stat) < self.expected_zxid => {
                Some(Err(format!(
                    "its zxid at {} is {:#x}, but this client has seen {:#x}: the server belongs to \
                 another ensemble, or the ensemble has lost data",
                    deepest.path,
                    get_last_zxid(stat),
                    self.expected_zxid
                )))
            }
            // An ACL can hide the `Stat`, which is no evidence against the server.
            _ => Some(Ok(())),
        }
    }
}

impl StatRead {
    fn send(&self, connection: ConnectionId, effects: &mut Effects) {
        let request = ServerRequest::Exists { path: self.path.clone() };
        effects.emit(Output::Send(connection, self.request_id, request));
    }
}

/// The last transaction that changed the node's data or its list of children.
fn get_last_zxid(stat: &Stat) -> i64 {
    stat.mzxid.max(stat.pzxid)
}
