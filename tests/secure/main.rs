//! TLS and SASL against real servers, and the backend that supports them.
//!
//! These tests name their backends, so one run covers both.

mod lazy;
mod outages;
mod renewal;
mod sasl;
mod secrets;
mod sessions;
#[path = "../support/mod.rs"]
mod support;
mod tls;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use support::secure::{PASSWORD, SecureServer, Security, USER};
use support::{TEST_TIMEOUT, unique_path};
use zk_mutex::{Backend, Client, ClientBuilder, Error, Tls, ZkMutex};

/// A server that offers TLS and requires no authentication.
static OPEN: LazyLock<SecureServer> = LazyLock::new(|| start_server(Security::default()));

/// A server that requires a client certificate and SASL.
static STRICT: LazyLock<SecureServer> = LazyLock::new(|| {
    start_server(Security { client_certificate: true, sasl: true, ..Security::default() })
});

fn start_server(security: Security) -> SecureServer {
    secrets::install_log_recorder();
    SecureServer::with(security)
}

fn builder(hosts: &str) -> ClientBuilder {
    Client::builder(hosts).connect_timeout(TEST_TIMEOUT)
}

/// Returns a builder for the backend that has neither TLS nor SASL.
fn plain_builder(hosts: &str) -> ClientBuilder {
    builder(hosts).backend(Backend::Zookeeper)
}

fn create_tls(server: &SecureServer) -> Tls {
    Tls::new(server.authority.pem())
}

/// Trusts `server`, and presents a certificate for `name` that its authority signed.
fn create_tls_with_identity(server: &SecureServer, name: &str) -> Tls {
    let identity = server.authority.issue(&[name]);
    create_tls(server).identity(identity.certificate, identity.key)
}

/// Returns a builder with the credentials for [`STRICT`]. `hosts` is its secure port or a relay.
fn strict_builder(hosts: &str) -> ClientBuilder {
    builder(hosts).tls(create_tls_with_identity(&STRICT, "client")).sasl_digest_md5(USER, PASSWORD)
}

#[track_caller]
fn assert_locks(builder: ClientBuilder) {
    let client = builder.connect().unwrap();
    let mutex = ZkMutex::new(&client, unique_path("secure"), ()).unwrap();
    mutex.lock().unwrap().ensure_held().unwrap();
}

/// Asserts an error of this kind that names `cause`, well before the connect timeout.
#[track_caller]
fn assert_refused(builder: ClientBuilder, kind: fn(String) -> Error, cause: &str) {
    let start = Instant::now();
    let error = builder.connect().unwrap_err();
    let same_kind = std::mem::discriminant(&error) == std::mem::discriminant(&kind(String::new()));
    assert!(same_kind && error.to_string().contains(cause), "expected {cause:?}: {error:?}");
    assert!(start.elapsed() < Duration::from_secs(20), "the error took too long: {error}");
}
