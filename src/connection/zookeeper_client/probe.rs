//! The connections that diagnose a failed attempt. They open no session and send no secret.

use std::io;
use std::net::{SocketAddr, TcpStream};

use async_io::Async;
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Error;
use crate::connection::port::{self, ResponsePrefix};

/// Returns the reason why a client without TLS got no session from `address`.
pub(super) async fn explain_plain_failure(address: SocketAddr) -> Error {
    match open_socket(address).await {
        Ok(socket) => port::explain_plain_failure(exchange(socket, port::EMPTY_HELLO).await),
        Err(error) => error,
    }
}

#[cfg(feature = "tls")]
pub(super) async fn is_plain_text_port(address: SocketAddr) -> bool {
    let Ok(socket) = open_socket(address).await else { return false };
    exchange(socket, port::STATUS_COMMAND).await.is_ok_and(|response| !port::is_tls(response))
}

pub(super) async fn open_socket(address: SocketAddr) -> Result<Async<TcpStream>, Error> {
    let socket = Async::<TcpStream>::connect(address).await;
    socket.map_err(|error| Error::Unavailable(error.to_string()))
}

/// Writes `request`, and returns the start of the response.
pub(super) async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: &[u8],
) -> io::Result<ResponsePrefix> {
    stream.write_all(request).await?;
    let mut response = ResponsePrefix::default();
    stream.read_exact(&mut response).await?;
    Ok(response)
}
