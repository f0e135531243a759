//! Requests that callers make outside any queue. Each is sent again on every new connection until
//! it has a reply.

use rustc_hash::FxHashMap;

use super::ids::QueryId;
use super::io::Io;
use super::reply_target::ReplyTarget;
use super::session::Priority;
use crate::connection::{Reply, ServerRequest};

#[derive(Default)]
pub struct Queries(FxHashMap<QueryId, Query>);

pub enum Query {
    Plain(ServerRequest),
    /// A read that must reflect every write that was acknowledged before it began.
    Fresh(ServerRequest),
    Answered(Reply),
}

impl Queries {
    pub fn start(&mut self, id: QueryId, query: Query, io: &mut Io) {
        query.send(id, io);
        self.0.insert(id, query);
    }

    pub fn remove(&mut self, id: QueryId) {
        self.0.remove(&id);
    }

    pub fn get_reply(&self, id: QueryId) -> Option<Reply> {
        let Query::Answered(reply) = self.0.get(&id)? else { return None };
        Some(reply.clone())
    }

    pub fn handle_reply(&mut self, id: QueryId, reply: Reply, io: &mut Io) {
        // The caller may have timed out.
        if let Some(query) = self.0.get_mut(&id) {
            *query = Query::Answered(reply);
            io.wake(id);
        }
    }

    pub fn on_connected(&self, io: &mut Io) {
        for (&id, query) in &self.0 {
            query.send(id, io);
        }
    }
}

impl Query {
    fn send(&self, id: QueryId, io: &mut Io) {
        let (target, priority) = (ReplyTarget::Query(id), Priority::Call(id.into()));
        match self {
            Self::Plain(request) => _ = io.send(request.clone(), target, priority),
            Self::Fresh(request) => io.send_fresh_read(request.clone(), target, priority),
            Self::Answered(_) => {}
        }
    }
}
