//! A lock node of this client that exists, or may exist.

use crate::connection::{CreateMode, Response, ServerRequest};
use crate::engine::ids::{NodeId, SessionId};
use crate::layout::key::KeyHash;
use crate::layout::name::{Kind, Name};
use crate::layout::path::Dir;

/// An acquisition owns it first. `Cleanup` then owns it until it is known to be deleted.
pub struct LockNode {
    pub id: NodeId,
    pub session: SessionId,
    pub dir: Dir,
    pub key_hash: Option<KeyHash>,
    pub kind: Kind,
    /// `None` until the server has reported it.
    pub sequence: Option<i32>,
    /// Its create has been applied, so a delete cannot overtake that.
    pub is_created: bool,
}

impl LockNode {
    /// While the sequence number is unknown, the prefix to which the server appends it.
    pub fn path(&self) -> String {
        self.kind.path(&self.dir, self.key_hash, self.id.0, self.sequence)
    }

    /// False for the naive lock, whose one name passes from holder to holder. Such a node cannot
    /// migrate, and is safe to delete only through its own session.
    pub fn has_unique_name(&self) -> bool {
        self.kind != Kind::Naive
    }

    pub fn build_create(&self, data: &str) -> ServerRequest {
        let mode = match self.sequence {
            _ if !self.has_unique_name() => CreateMode::EphemeralReusedName,
            Some(_) => CreateMode::Ephemeral,
            None => CreateMode::EphemeralSequential,
        };
        ServerRequest::Create { path: self.path(), data: data.into(), mode }
    }

    /// A `setData`, which fires the node's watches and increments its version.
    pub fn build_rewrite(&self, data: &str) -> ServerRequest {
        ServerRequest::Set { path: self.path(), data: data.into(), version: None }
    }

    /// The sequence number in the `response` to this node's create. A naive lock's is 0.
    pub fn parse_sequence(&self, response: &Response) -> Option<i32> {
        match response {
            _ if !self.has_unique_name() => Some(0),
            Response::Created(path, _) => Some(Name::of_path(path)?.sequence),
            _ => None,
        }
    }

    pub fn mark_created(&mut self, sequence: i32) {
        self.sequence = Some(sequence);
        self.is_created = true;
    }
}
