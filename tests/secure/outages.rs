//! A server that closes connections temporarily is reported as unavailable, not as a refusal.

use std::fs;
use std::net::TcpStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use zk_mutex::{ClientBuilder, Error};

use crate::support::secure::{PASSWORD, SecureServer, Security, USER};
use crate::support::{Options, Port, Relay, TEST_TIMEOUT, wait_until};
use crate::{OPEN, assert_refused, builder, create_tls, plain_builder, start_server};

/// Returns builders for `zookeeper`, and for `zookeeper-client` without and with TLS.
fn create_client_builders(server: &SecureServer) -> [ClientBuilder; 3] {
    [
        plain_builder(&server.server.hosts()),
        builder(&server.server.hosts()).sasl_digest_md5(USER, PASSWORD),
        builder(&server.tls_hosts()).tls(create_tls(server)),
    ]
}

#[track_caller]
fn assert_unavailable(client: ClientBuilder, cause: &str) {
    assert_refused(client.connect_timeout(Duration::from_secs(1)), Error::Unavailable, cause);
}

#[test]
fn server_in_leader_election_is_unavailable() {
    let config = Arc::new(OnceLock::new());
    let found = Arc::clone(&config);
    let options = Options::default().prepare(move |data| {
        found.get_or_init(|| data.with_file_name("zoo.cfg"));
    });
    let server = start_server(Security { options, ..Security::default() });

    // Restart the server as a member of an ensemble of two, whose other member never starts.
    let ports = [(); 4].map(|()| Port::reserve());
    let mut text = fs::read_to_string(config.wait()).unwrap();
    for (id, pair) in (1..).zip(ports.chunks(2)) {
        text += &format!("\nserver.{id}={}:{}", pair[0].addr(), pair[1].number());
    }
    fs::write(config.wait(), text).unwrap();
    server.server.launch();
    wait_until("both ports listen", TEST_TIMEOUT, || {
        [server.server.addr(), server.tls_addr()].iter().all(|a| TcpStream::connect(a).is_ok())
    });
    assert!(server.server.command("srvr").contains("not currently serving"));

    for client in create_client_builders(&server) {
        assert_unavailable(client, "127.0.0.1");
    }
}

#[test]
fn server_at_connection_limit_is_unavailable() {
    let options = Options::default().config("maxClientCnxns=2");
    let server = start_server(Security { options, ..Security::default() });
    let [_, plain, tls] = create_client_builders(&server);
    let connected_clients = [plain.clone(), plain, tls.clone(), tls].map(|c| c.connect().unwrap());
    for client in create_client_builders(&server) {
        assert_unavailable(client, "127.0.0.1");
    }
    drop(connected_clients);
    for client in create_client_builders(&server) {
        client.connect().unwrap();
    }
}

#[test]
fn closed_or_unresponsive_tls_port_is_unavailable() {
    let relay = Relay::opaque(OPEN.tls_addr());
    let client = || builder(&relay.hosts()).tls(create_tls(&OPEN));
    relay.silence();
    assert_unavailable(client(), &relay.hosts());
    relay.refuse();
    assert_unavailable(client(), "refused");
}
