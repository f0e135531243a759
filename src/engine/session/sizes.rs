//! The sizes of messages, and the size to expect of a reply that has not arrived.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::connection::{ErrorCode, Reply, Response, ServerRequest};
use crate::layout::path::is_stored_value;

/// A request is *large* if it and its reply are expected to have more bytes than this.
pub const LARGE_BYTES: usize = 8 << 10;
/// The approximate size of a message without its path and data: a header, and an ACL or a `Stat`.
const OVERHEAD_BYTES: usize = 48;
const MAX_RECORDED_PATHS: usize = 4096;

/// A read whose reply can have any size.
#[derive(Clone, Copy, Hash)]
pub struct Read<'a> {
    pub kind: ReadKind,
    pub path: &'a str,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ReadKind {
    Listing,
    StoredValue,
    OtherNode,
}

/// Predicts the size of a read's reply from earlier replies.
pub struct ReplySizes {
    /// The size of each read's last reply, if that was large. The key is the hash of the read.
    large_replies: FxHashMap<u64, usize>,
    /// For each [`ReadKind`], the estimate for all other paths. It follows their largest recent reply.
    recent_sizes: [Option<usize>; 3],
}

impl<'a> Read<'a> {
    pub fn from_request(request: &'a ServerRequest) -> Option<Self> {
        let (kind, path) = match request {
            ServerRequest::List { path, .. } => (ReadKind::Listing, path),
            ServerRequest::Get { path, .. } if is_stored_value(path) => {
                (ReadKind::StoredValue, path)
            }
            ServerRequest::Get { path, .. } => (ReadKind::OtherNode, path),
            _ => return None,
        };
        Some(Self { kind, path })
    }

    pub fn compute_hash(self) -> u64 {
        FxBuildHasher.hash_one(self)
    }
}

impl ReadKind {
    /// The estimate until the first reply. A value may be the largest that this library stores.
    fn initial_expected_bytes(self) -> usize {
        if self == Self::StoredValue { 256 << 10 } else { 0 }
    }

    /// The least estimate, which limits how many replies can turn out to be large at the same time.
    fn min_expected_bytes(self) -> usize {
        match self {
            Self::Listing => 1 << 10,
            Self::StoredValue => 4 << 10,
            Self::OtherNode => 256,
        }
    }
}

impl ReplySizes {
    pub fn new() -> Self {
        Self { large_replies: FxHashMap::default(), recent_sizes: [None; 3] }
    }

    pub fn estimate_reply_bytes(&self, request: &ServerRequest) -> usize {
        if let ServerRequest::MultiRead(parts) = request {
            return parts.iter().map(|part| self.estimate_reply_bytes(part)).sum();
        }
        let Some(read) = Read::from_request(request) else { return OVERHEAD_BYTES };
        let recent_size = self.recent_sizes[read.kind as usize]
            .unwrap_or(read.kind.initial_expected_bytes())
            .max(read.kind.min_expected_bytes());
        self.large_replies.get(&read.compute_hash()).copied().unwrap_or(recent_size)
    }

    pub fn record_reply(&mut self, request: &ServerRequest, reply: &Reply) {
        match (request, reply) {
            (_, Err(ErrorCode::Throttled)) => {}
            (
                ServerRequest::Create { path, data, .. } | ServerRequest::Set { path, data, .. },
                Ok(_),
            ) if data.len() > LARGE_BYTES => {
                // The next read returns what was written.
                self.record_size(Read { kind: ReadKind::StoredValue, path }, data.len());
            }
            (
                ServerRequest::Multi(parts) | ServerRequest::MultiRead(parts),
                Ok(Response::Many(replies)),
            ) => {
                parts.iter().zip(replies).for_each(|(part, reply)| self.record_reply(part, reply));
            }
            _ => {
                if let Some(read) = Read::from_request(request) {
                    self.record_size(read, count_reply_bytes(reply));
                }
            }
        }
    }

    fn record_size(&mut self, read: Read<'_>, byte_count: usize) {
        let hash = read.compute_hash();
        if self.large_replies.remove(&hash).is_none() {
            let recent_size = &mut self.recent_sizes[read.kind as usize];
            *recent_size = Some(byte_count.max(recent_size.unwrap_or(0) / 4));
        }
        if byte_count > LARGE_BYTES {
            if self.large_replies.len() >= MAX_RECORDED_PATHS {
                self.large_replies.clear();
            }
            self.large_replies.insert(hash, byte_count);
        }
    }
}

pub fn count_request_bytes(request: &ServerRequest) -> usize {
    match request {
        ServerRequest::Create { path, data, .. } | ServerRequest::Set { path, data, .. } => {
            OVERHEAD_BYTES + path.len() + data.len()
        }
        ServerRequest::Delete { path, .. }
        | ServerRequest::Get { path, .. }
        | ServerRequest::List { path, .. }
        | ServerRequest::Exists { path }
        | ServerRequest::WatchExists { path }
        | ServerRequest::Check { path } => OVERHEAD_BYTES + path.len(),
        ServerRequest::Multi(parts) | ServerRequest::MultiRead(parts) => {
            parts.iter().map(count_request_bytes).sum()
        }
    }
}

pub fn count_reply_bytes(reply: &Reply) -> usize {
    let content_bytes = match reply {
        Ok(Response::Created(path, _)) => path.len(),
        Ok(Response::Data(data, _)) => data.len(),
        Ok(Response::Children(names)) => {
            names.iter().map(|name| size_of::<i32>() + name.len()).sum()
        }
        Ok(Response::Many(replies)) => replies.iter().map(count_reply_bytes).sum(),
        Ok(
            Response::Deleted
            | Response::Set(_)
            | Response::Stat(_)
            | Response::Checked
            | Response::Missing,
        )
        | Err(_) => 0,
    };
    OVERHEAD_BYTES + content_bytes
}
