//! Batches requests that are ready together, because a server's load depends mostly on the number
//! of requests.
//!
//! No request is delayed to fill a batch. One failure aborts a whole `multi`, so only writes that
//! are expected to succeed are batched. After a failure, each write is sent again separately.

use std::collections::BTreeSet;

use super::{CreateMode, ErrorCode, Reply, RequestId, Response, ServerRequest};
use crate::layout::name::get_queue_prefix;

/// One request on the wire, with the ids of the engine's requests that it contains.
pub(crate) enum WireRequest {
    One(RequestId, ServerRequest),
    /// A `Multi` or `MultiRead`, and the requests that its parts belong to.
    Many(Vec<Member>, ServerRequest),
}

/// One of the engine's requests in a batch.
pub(crate) struct Member {
    pub id: RequestId,
    /// Set if it is a `Multi` or `MultiRead` itself. Its parts are adjacent in the batch.
    part_count: Option<usize>,
}

pub(crate) enum Unpacked {
    Replies(Vec<(RequestId, Reply)>),
    /// The batch failed, and none of its requests took effect.
    SendAgain(Vec<WireRequest>),
}

type Entry = (RequestId, ServerRequest);

/// The data that one part may have. A create with more counts as several parts, and a `Multi` with
/// more in one part is sent alone.
const MAX_BATCHED_DATA_BYTES: usize = 4096;

/// The most recently withdrawn requests, which are not sent again after a failed `multi`.
#[derive(Default)]
pub(crate) struct Withdrawn(BTreeSet<RequestId>);

impl Withdrawn {
    /// This limit exceeds the number of requests that can be in flight.
    const MAX: usize = 1024;

    pub fn add(&mut self, id: RequestId) {
        self.0.insert(id);
        if self.0.len() > Self::MAX {
            self.0.pop_first();
        }
    }

    /// Removes the withdrawn requests from `singles`, and returns a `Cancelled` reply for each.
    pub fn cancel(&self, singles: &mut Vec<WireRequest>) -> Vec<(RequestId, Reply)> {
        let mut replies = Vec::new();
        singles.retain(|single| match single {
            WireRequest::One(id, _) if self.0.contains(id) => {
                replies.push((*id, Err(ErrorCode::Cancelled)));
                false
            }
            _ => true,
        });
        replies
    }
}

/// Packs up to `max` parts into each wire request. The create of a node stays after the create of
/// its directory, and `Get`, `List` and `MultiRead` requests come after every batched write.
pub(crate) fn pack(requests: Vec<Entry>, max: usize) -> Vec<WireRequest> {
    let (mut singles, mut after_writes) = (Vec::new(), Vec::new());
    let [mut transactions, mut writes, mut reads] = [(); 3].map(|()| Batches::new(max));
    for (id, request) in requests {
        match &request {
            ServerRequest::Delete { .. }
            | ServerRequest::Create {
                mode: CreateMode::NewDirectory | CreateMode::EphemeralSequential,
                ..
            } => writes.push(id, request),
            // A large store must not overtake an earlier write whose reply renews the lease.
            _ if !has_little_data(&request) => after_writes.push(WireRequest::One(id, request)),
            ServerRequest::Multi(_) => transactions.push(id, request),
            ServerRequest::Get { watch: false, .. }
            | ServerRequest::List { watch: false, .. }
            | ServerRequest::MultiRead(_) => reads.push(id, request),
            ServerRequest::Get { .. }
            | ServerRequest::List { .. }
            | ServerRequest::Create {
                mode: CreateMode::Ephemeral | CreateMode::EphemeralReusedName,
                ..
            } => {
                after_writes.push(WireRequest::One(id, request));
            }
            _ => singles.push(WireRequest::One(id, request)),
        }
    }
    singles
        .into_iter()
        .chain(transactions.into_wire_requests(ServerRequest::Multi))
        .chain(writes.into_wire_requests(ServerRequest::Multi))
        .chain(after_writes)
        .chain(reads.into_wire_requests(ServerRequest::MultiRead))
        .collect()
}

type Join = fn(Vec<ServerRequest>) -> ServerRequest;

/// Requests of one kind, in order, divided into batches.
struct Batches {
    batches: Vec<Vec<Entry>>,
    max_part_count: usize,
    /// The number of parts in the last batch.
    part_count: usize,
}

impl Batches {
    fn new(max_part_count: usize) -> Self {
        Self { batches: Vec::new(), max_part_count, part_count: 0 }
    }

    fn push(&mut self, id: RequestId, request: ServerRequest) {
        let added_count = match &request {
            ServerRequest::Multi(parts) | ServerRequest::MultiRead(parts) => parts.len(),
            ServerRequest::Create { data, .. } => 1 + data.len() / MAX_BATCHED_DATA_BYTES,
            _ => 1,
        };
        self.part_count += added_count;
        match self.batches.last_mut() {
            Some(last)
                if self.part_count <= self.max_part_count
                    && !has_create_for_same_lock(last, &request) =>
            {
                last.push((id, request));
            }
            _ => {
                self.part_count = added_count;
                self.batches.push(vec![(id, request)]);
            }
        }
    }

    fn into_wire_requests(self, join: Join) -> impl Iterator<Item = WireRequest> {
        self.batches.into_iter().map(move |entries| WireRequest::new(entries, join))
    }
}

fn has_little_data(request: &ServerRequest) -> bool {
    match request {
        ServerRequest::Multi(parts) => parts.iter().all(has_little_data),
        ServerRequest::Create { data, .. } | ServerRequest::Set { data, .. } => {
            data.len() <= MAX_BATCHED_DATA_BYTES
        }
        _ => true,
    }
}

/// Whether `request` and one of `entries` create nodes for the same lock. All nodes of one `multi`
/// have the same czxid, so those two would share a fencing token.
fn has_create_for_same_lock(entries: &[Entry], request: &ServerRequest) -> bool {
    fn get_lock_path(request: &ServerRequest) -> Option<&str> {
        let ServerRequest::Create { path, mode: CreateMode::EphemeralSequential, .. } = request
        else {
            return None;
        };
        Some(get_queue_prefix(path))
    }
    get_lock_path(request)
        .is_some_and(|lock| entries.iter().any(|(_, other)| get_lock_path(other) == Some(lock)))
}

impl WireRequest {
    pub fn new(entries: Vec<Entry>, join: Join) -> Self {
        let entries = match <[Entry; 1]>::try_from(entries) {
            Ok([(id, request)]) => return Self::One(id, request),
            Err(entries) => entries,
        };
        let (mut members, mut parts) = (Vec::new(), Vec::new());
        for (id, request) in entries {
            if let ServerRequest::Multi(own_parts) | ServerRequest::MultiRead(own_parts) = request {
                members.push(Member { id, part_count: Some(own_parts.len()) });
                parts.extend(own_parts);
            } else {
                members.push(Member { id, part_count: None });
                parts.push(request);
            }
        }
        Self::Many(members, join(parts))
    }

    pub fn request(&self) -> &ServerRequest {
        let (Self::One(_, request) | Self::Many(_, request)) = self;
        request
    }

    pub fn unpack(self, reply: Reply) -> Unpacked {
        let (members, request) = match self {
            Self::One(id, _) => return Unpacked::Replies(vec![(id, reply)]),
            Self::Many(members, request) => (members, request),
        };
        let send_again = |parts, join: Join| {
            let entries = split_among(&members, parts, join);
            Unpacked::SendAgain(entries.map(|(id, request)| Self::One(id, request)).collect())
        };
        match (reply, request) {
            (Ok(Response::Many(replies)), _) => {
                let join = |replies| Ok(Response::Many(replies));
                Unpacked::Replies(split_among(&members, replies, join).collect())
            }
            (Err(ErrorCode::Throttled), _) => Unpacked::Replies(
                members.iter().map(|member| (member.id, Err(ErrorCode::Throttled))).collect(),
            ),
            (Err(_), ServerRequest::Multi(parts)) => send_again(parts, ServerRequest::Multi),
            (Err(_), ServerRequest::MultiRead(parts)) => {
                send_again(parts, ServerRequest::MultiRead)
            }
            // Without replies, the engine finds the connection unresponsive and replaces it.
            _ => Unpacked::Replies(Vec::new()),
        }
    }
}

/// Gives each of the `members` its share of a batch's `parts`, which are requests or replies.
fn split_among<T>(
    members: &[Member],
    parts: Vec<T>,
    join: fn(Vec<T>) -> T,
) -> impl Iterator<Item = (RequestId, T)> {
    let mut parts = parts.into_iter();
    members.iter().map_while(move |member| match member.part_count {
        Some(count) => Some((member.id, join(parts.by_ref().take(count).collect()))),
        None => Some((member.id, parts.next()?)),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn generate_request(rng: &mut fastrand::Rng) -> ServerRequest {
        let path = format!("/{}/n", rng.u8(..4));
        let create = |mode| ServerRequest::Create { path: path.clone(), data: Vec::new(), mode };
        match rng.u8(..7) {
            0 | 1 => create(CreateMode::EphemeralSequential),
            2 => create(CreateMode::NewDirectory),
            3 => create(CreateMode::Persistent),
            4 => ServerRequest::Delete { path, version: None },
            5 => ServerRequest::noop_write(path),
            _ => ServerRequest::List { path, watch: rng.bool() },
        }
    }

    #[test]
    fn creates_with_much_data_share_a_multi_with_fewer_others() {
        let mut last = RequestId::default();
        let create_entry = |index| {
            let (data, mode) =
                (vec![0; 3 * MAX_BATCHED_DATA_BYTES], CreateMode::EphemeralSequential);
            (last.increment(), ServerRequest::Create { path: format!("/{index}/n"), data, mode })
        };
        assert_eq!(pack((0..8).map(create_entry).collect(), 8).len(), 4);
    }

    /// A reply that names the path of each part of `request`.
    fn echo_paths(request: &ServerRequest) -> Reply {
        match request {
            ServerRequest::Multi(parts) | ServerRequest::MultiRead(parts) => {
                Ok(Response::Many(parts.iter().map(echo_paths).collect()))
            }
            single => Ok(Response::Created(format!("{single:?}"), None)),
        }
    }

    #[test]
    fn batched_multis_get_their_own_replies_or_are_sent_again_whole() {
        let mut rng = fastrand::Rng::with_seed(6);
        let mut last = RequestId::default();
        let generate_entry = |_| {
            let paths = (0..rng.usize(1..4)).map(|index| format!("/{last:?}/{index}"));
            let request = if rng.bool() {
                ServerRequest::Multi(paths.map(|path| ServerRequest::Check { path }).collect())
            } else {
                let reads = paths.map(|path| ServerRequest::Get { path, watch: false });
                ServerRequest::MultiRead(reads.collect())
            };
            (last.increment(), request)
        };
        let entries: BTreeMap<_, _> = (0..500).map(generate_entry).collect();
        let mut batches = pack(entries.clone().into_iter().collect(), 8);
        assert!(batches.len() < entries.len() / 2);

        let mut answered_count = 0;
        while let Some(wire_request) = batches.pop() {
            let fails = matches!(wire_request, WireRequest::Many(..)) && rng.bool();
            let reply =
                if fails { Err(ErrorCode::NoNode) } else { echo_paths(wire_request.request()) };
            match wire_request.unpack(reply) {
                Unpacked::SendAgain(singles) => batches.extend(singles),
                Unpacked::Replies(replies) => {
                    for (id, reply) in replies {
                        assert_eq!(
                            format!("{reply:?}"),
                            format!("{:?}", echo_paths(&entries[&id]))
                        );
                        answered_count += 1;
                    }
                }
            }
        }
        assert_eq!(answered_count, entries.len());
    }

    #[test]
    fn each_request_is_sent_once_and_no_two_nodes_of_a_lock_share_a_multi() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let mut last = RequestId::default();
            let parts: Vec<_> =
                (0..rng.u8(..40)).map(|_| (last.increment(), generate_request(&mut rng))).collect();
            let mut sent = Vec::new();
            for wire_request in pack(parts.clone(), 8) {
                match wire_request.unpack(Err(ErrorCode::NoNode)) {
                    Unpacked::Replies(replies) => sent.extend(replies.iter().map(|reply| reply.0)),
                    Unpacked::SendAgain(singles) => {
                        assert!(singles.len() <= 8);
                        let mut locks = std::collections::HashSet::new();
                        for single in singles {
                            let WireRequest::One(id, request) = single else {
                                panic!("joined again")
                            };
                            if let ServerRequest::Create { path, mode, .. } = request {
                                assert!(!mode.is_ephemeral() || locks.insert(path));
                            }
                            sent.push(id);
                        }
                    }
                }
            }
            sent.sort_unstable();
            assert!(sent.iter().eq(parts.iter().map(|part| &part.0)));
        }
    }
}
