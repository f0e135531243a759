//! Detects which protocol a port uses, after the server closed a connection during the handshake.
//!
//! A server closes the connection without a response if the protocol is wrong, but also during a
//! leader election and at its connection limit. So only a response in the other protocol counts as
//! a refusal. Each backend does the I/O.

use std::io;

use crate::Error;

/// A TLS record with an empty ClientHello, which a TLS server answers with an alert.
pub(super) const EMPTY_HELLO: &[u8] = &[0x16, 3, 3, 0, 4, 1, 0, 0, 0];

/// The only four-letter command that servers allow by default. A server that forbids it still
/// responds. The newline is needed because a TLS port reads five bytes before it disconnects.
#[cfg(feature = "tls")]
pub(super) const STATUS_COMMAND: &[u8] = b"srvr\n";

/// The first bytes of a response, which show its protocol.
pub(super) type ResponsePrefix = [u8; 2];

/// Returns the reason why a client without TLS got no session, given the port's `response` to
/// [`EMPTY_HELLO`].
pub(super) fn explain_plain_failure(response: io::Result<ResponsePrefix>) -> Error {
    if response.is_ok_and(is_tls) {
        let reason = "this port expects TLS: set up TLS on the client, or use the plain port";
        Error::Tls(reason.to_owned())
    } else {
        handshake_closed_error()
    }
}

pub(super) fn handshake_closed_error() -> Error {
    let reason = "the server closed the connection during the handshake: a leader election may be \
                  in progress, or maxClientCnxns is reached";
    Error::Unavailable(reason.to_owned())
}

/// Whether `response` starts an alert or a handshake record.
pub(super) fn is_tls(response: ResponsePrefix) -> bool {
    matches!(response, [0x15 | 0x16, 3])
}
