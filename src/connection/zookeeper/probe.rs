//! A raw handshake, which checks that a server accepts sessions and reads its properties.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use crate::Error;
use crate::connection::{Settings, port};

const AUTH: i32 = 100;
const CREATE: i32 = 1;
const CLOSE_SESSION: i32 = -11;

const AUTH_XID: i32 = -4;
/// This xid is negative, like those of ZooKeeper's other internal requests.
const CREATE_XID: i32 = -100;
const CLOSE_XID: i32 = 1;

const EPHEMERAL: i32 = 1;
const AUTHENTICATION_REQUIRED: i32 = -124;

/// The server settings that a connection depends on, and that the crate does not expose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ServerProperties {
    pub timeout: Duration,
    /// The server refuses a write at once, ahead of earlier replies (`enableEagerACLCheck`).
    pub has_eager_acl_check: bool,
}

impl ServerProperties {
    /// Returns properties that are safe to assume on both servers.
    pub fn merge_stricter(self, other: Self) -> Self {
        Self {
            timeout: self.timeout.min(other.timeout),
            has_eager_acl_check: self.has_eager_acl_check || other.has_eager_acl_check,
        }
    }
}

/// The result of probing one server.
pub(super) struct ProbeResult {
    pub server: u8,
    pub properties: ServerProperties,
}

/// A reply without a body.
struct ReplyHeader {
    xid: i32,
    zxid: i64,
    code: i32,
}

/// Returns the id of the server that opened `session`.
pub(super) fn get_server_id(session: i64) -> u8 {
    session.to_be_bytes()[0]
}

/// A session that is opened only to read its server's properties.
pub(super) struct Probe<'a> {
    settings: &'a Settings,
    stream: TcpStream,
    timeout: Duration,
    session: i64,
}

impl<'a> Probe<'a> {
    pub fn open(address: SocketAddr, settings: &'a Settings) -> Result<Self, Error> {
        let mut stream = open_socket(address, settings.attempt_timeout()).map_err(to_error)?;
        let (timeout, session) = perform_handshake(&mut stream, settings).map_err(to_error)?;
        Ok(Self { settings, stream, timeout, session })
    }

    pub fn read_properties(self) -> Result<ProbeResult, Error> {
        let Self { settings, stream, timeout, session } = self;
        let replies = send_probe_requests(stream, settings).map_err(to_error)?;
        // The crate would not report this error code correctly.
        if replies.iter().any(|reply| reply.code == AUTHENTICATION_REQUIRED) {
            return Err(settings.authentication_error());
        }
        let refusal = replies.iter().find(|reply| reply.xid == CREATE_XID);
        // A refusal that passed through the request pipeline in order has a nonzero zxid.
        let has_eager_acl_check = refusal.ok_or_else(port::handshake_closed_error)?.zxid == 0;
        Ok(ProbeResult {
            server: get_server_id(session),
            properties: ServerProperties { timeout, has_eager_acl_check },
        })
    }
}

/// Returns the reason why `address` has closed a connection during the handshake.
pub(super) fn explain_closed_handshake(address: SocketAddr, settings: &Settings) -> Error {
    let send_hello = |mut stream: TcpStream| {
        stream.write_all(port::EMPTY_HELLO)?;
        let mut response = port::ResponsePrefix::default();
        stream.read_exact(&mut response).map(|()| response)
    };
    port::explain_plain_failure(
        open_socket(address, settings.attempt_timeout()).and_then(send_hello),
    )
}

/// Opens a socket on which no call blocks for longer than `timeout`.
fn open_socket(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&address, timeout)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    // This also keeps a `SocketFinder` from taking it for the crate's socket.
    _ = socket.set_nodelay(true);
    Ok(socket)
}

fn to_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::Unavailable("no answer".to_owned()),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => port::handshake_closed_error(),
        _ => Error::Unavailable(error.to_string()),
    }
}

/// Returns the granted timeout and the session's id.
fn perform_handshake(stream: &mut TcpStream, settings: &Settings) -> io::Result<(Duration, i64)> {
    // Length, protocol, last zxid, timeout, session, password length, password, read-only flag.
    let requested = i32::try_from(settings.session_timeout.as_millis()).unwrap_or(i32::MAX);
    let mut request = [0; 49];
    request[..4].copy_from_slice(&45_i32.to_be_bytes());
    request[16..20].copy_from_slice(&requested.to_be_bytes());
    request[28..32].copy_from_slice(&16_i32.to_be_bytes());
    stream.write_all(&request)?;

    let mut read_word = || {
        let mut bytes = [0; 4];
        stream.read_exact(&mut bytes).map(|()| u32::from_be_bytes(bytes))
    };
    let protocol_error = || io::Error::other("the answer is not ZooKeeper's: check the port");
    let length @ 36..=37 = read_word()? else { return Err(protocol_error()) };
    let (0, granted @ 1..=0x7fff_ffff) = (read_word()?, read_word()?) else {
        return Err(protocol_error());
    };
    let session = i64::from(read_word()?) << 32 | i64::from(read_word()?);
    io::copy(&mut stream.take(u64::from(length) - 16), &mut io::sink())?;
    Ok((Duration::from_millis(granted.into()), session))
}

/// Authenticates as the client, sends a create with an empty ACL, which every server refuses, and
/// closes the session. Returns the replies.
fn send_probe_requests(mut stream: TcpStream, settings: &Settings) -> io::Result<Vec<ReplyHeader>> {
    let auth = settings.digest_token().map_or_else(Vec::new, |token| {
        prefix_length(
            &[encode_words(&[AUTH_XID, AUTH, 0]), prefix_length(b"digest"), prefix_length(&token)]
                .concat(),
        )
    });
    let (path, no_data_and_no_acl) = (prefix_length(b"/zk-mutex-probe"), encode_words(&[0, 0]));
    let create =
        [encode_words(&[CREATE_XID, CREATE]), path, no_data_and_no_acl, encode_words(&[EPHEMERAL])];
    let close = encode_words(&[CLOSE_XID, CLOSE_SESSION]);
    stream.write_all(&[auth, prefix_length(&create.concat()), prefix_length(&close)].concat())?;
    // Reading until the server disconnects frees this connection's slot under `maxClientCnxns`.
    let mut replies = Vec::new();
    _ = stream.take(1024).read_to_end(&mut replies);
    Ok(replies.as_chunks().0.iter().filter_map(parse_header).collect())
}

fn parse_header(frame: &[u8; 20]) -> Option<ReplyHeader> {
    Some(ReplyHeader {
        xid: i32::from_be_bytes(*frame[4..].first_chunk()?),
        zxid: i64::from_be_bytes(*frame[8..].first_chunk()?),
        code: i32::from_be_bytes(*frame.last_chunk()?),
    })
}

fn encode_words(words: &[i32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn prefix_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as i32).to_be_bytes(), bytes].concat()
}
