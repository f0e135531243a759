//! The subset of ZooKeeper's wire format that the relay parses.

/// The xid of a watch event.
pub const WATCH_EVENT: i32 = -1;
const EXISTS: i32 = 3;
const THROTTLED: i32 = -127;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Create,
    Delete,
    Exists,
    GetData,
    SetData,
    List,
    Close,
    Other(i32),
}

/// A request that the relay has received from a client.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub op: Op,
    /// The node path, or an empty string for a request without one.
    pub path: &'a str,
    pub bytes: usize,
    pub(super) xid: i32,
}

impl<'a> Request<'a> {
    /// Whether the request writes the value of a `StoredMutex`.
    pub fn is_store(&self) -> bool {
        self.path.ends_with("%stored-value") && matches!(self.op, Op::Create | Op::SetData)
    }

    /// Parses `frame`. Returns `None` for pings and authentication, which have negative xids.
    pub(super) fn parse(frame: &'a [u8]) -> Option<Self> {
        let xid = read_xid(frame).filter(|xid| *xid >= 0)?;
        // A `multi` is reported as its first operation, whose header is nine bytes long.
        let (code_offset, path_offset) =
            if matches!(read_i32(frame, 8)?, 14 | 22) { (12, 21) } else { (8, 12) };
        let op = match read_i32(frame, code_offset)? {
            1 | 15 | 19 | 21 => Op::Create,
            2 => Op::Delete,
            EXISTS => Op::Exists,
            4 => Op::GetData,
            5 => Op::SetData,
            8 | 12 => Op::List,
            -11 => Op::Close,
            other => Op::Other(other),
        };
        let path = || {
            str::from_utf8(frame.get(path_offset + 4..)?.get(..read_length(frame, path_offset)?)?)
                .ok()
        };
        Some(Self { op, path: path().unwrap_or_default(), bytes: frame.len(), xid })
    }
}

/// Returns the first frame in `bytes`, with its length prefix, or `None` if it is incomplete.
pub fn get_first(bytes: &[u8]) -> Option<&[u8]> {
    bytes.get(..4 + read_length(bytes, 0)?)
}

pub fn read_xid(frame: &[u8]) -> Option<i32> {
    read_i32(frame, 4)
}

/// Returns an `exists` request for `/` with the xid of `request`.
pub fn create_noop_request(request: &[u8]) -> Vec<u8> {
    let [length, op, path_length] = [14, EXISTS, 1].map(i32::to_be_bytes);
    [&length[..], &request[4..8], &op, &path_length, b"/\0"].concat()
}

/// Returns a `ThrottledOp` error with the xid and zxid of `reply`.
pub fn create_throttled_reply(reply: &[u8]) -> Vec<u8> {
    let [length, code] = [16, THROTTLED].map(i32::to_be_bytes);
    [&length[..], &reply[4..16], &code].concat()
}

fn read_length(bytes: &[u8], offset: usize) -> Option<usize> {
    read_i32(bytes, offset)?.try_into().ok()
}

fn read_i32(bytes: &[u8], offset: usize) -> Option<i32> {
    Some(i32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}
