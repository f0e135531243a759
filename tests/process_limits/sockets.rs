//! The library disables Nagle's algorithm on its own sockets, and changes no other.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::RawFd;

use socket2::SockRef;
use zk_mutex::ClientBuilder;

use crate::run_in_subprocess;
use crate::support::{self, Server, TEST_TIMEOUT, wait_until};

#[test]
fn only_own_socket_gets_tcp_nodelay() {
    run_in_subprocess("sockets::only_own_socket_gets_tcp_nodelay", || {
        let server = Server::start();
        assert_only_own_socket_changes(support::builder(server.hosts()), server.addr());
    });
}

#[test]
#[cfg(feature = "tls")]
fn only_own_tls_socket_gets_tcp_nodelay() {
    use crate::support::secure::{SecureServer, Security};

    if support::uses_zookeeper_crate() {
        return;
    }
    run_in_subprocess("sockets::only_own_tls_socket_gets_tcp_nodelay", || {
        let server = SecureServer::with(Security::default());
        let builder = support::builder(format!("localhost:{}", server.tls_addr().port()));
        let tls = zk_mutex::Tls::new(server.authority.pem());
        assert_only_own_socket_changes(builder.tls(tls), server.tls_addr());
    });
}

fn assert_only_own_socket_changes(builder: ClientBuilder, server: SocketAddr) {
    let other_socket = TcpStream::connect(server).unwrap();
    let _client = builder.connect_timeout(TEST_TIMEOUT).connect().unwrap();
    assert!(!other_socket.nodelay().unwrap());
    drop(other_socket);
    // A slow server may have got a second attempt, which ends by itself.
    wait_until("the one socket has TCP_NODELAY", TEST_TIMEOUT, || {
        list_nodelay_flags(server) == [true]
    });
}

/// Returns `TCP_NODELAY` for each socket of this process that is connected to `server`.
fn list_nodelay_flags(server: SocketAddr) -> Vec<bool> {
    let read_flag = |entry: fs::DirEntry| {
        let descriptor: RawFd = entry.file_name().to_str()?.parse().ok()?;
        let socket = SockRef::from(&descriptor);
        socket.peer_addr().ok()?.as_socket().filter(|&peer| peer == server)?;
        socket.nodelay().ok()
    };
    fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(read_flag).collect()
}
