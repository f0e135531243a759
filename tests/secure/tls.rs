//! Which TLS settings connect, and the errors for the others.

use zk_mutex::{Error, Tls};

use crate::support::secure::{Authority, Identity, PASSWORD, Security, USER};
use crate::support::{Options, Server};
use crate::{
    OPEN, STRICT, assert_locks, assert_refused, builder, create_tls, create_tls_with_identity,
    plain_builder, start_server, strict_builder,
};

#[test]
fn each_name_in_server_certificate_connects() {
    for name in ["127.0.0.1", "localhost", "LocalHost"] {
        assert_locks(builder(&format!("{name}:{}", OPEN.tls_addr().port())).tls(create_tls(&OPEN)));
    }
}

#[test]
fn bundle_may_be_indented_and_contain_other_authorities() {
    let bundle = format!("{}# ours\n{}", Authority::create().pem(), OPEN.authority.pem());
    let bundle = format!("\u{feff}{}", bundle.replace('\n', "\r\n    "));
    assert_locks(builder(&OPEN.tls_hosts()).tls(Tls::new(bundle)));
}

#[test]
fn concatenated_bundle_trusts_its_second_authority() {
    let (first, second) = (Authority::create().pem(), OPEN.authority.pem());
    for bundle in [format!("\u{feff}{first}\u{feff}{second}"), format!("{}{second}", first.trim())]
    {
        assert_locks(builder(&OPEN.tls_hosts()).tls(Tls::new(bundle)));
    }
}

#[test]
fn server_certificate_with_ca_flag_error_gives_the_fix() {
    let certificate = Some((|_| Authority::create().to_identity()) as fn(&Authority) -> _);
    let server = start_server(Security { certificate, ..Security::default() });
    assert_refused(builder(&server.tls_hosts()).tls(create_tls(&server)), Error::Tls, "CA:FALSE");
}

#[test]
fn one_pem_text_may_contain_certificate_and_key() {
    let identity = STRICT.authority.issue(&["client"]);
    let both = identity.key + &identity.certificate;
    assert_locks(
        strict_builder(&STRICT.tls_hosts()).tls(create_tls(&STRICT).identity(&both, &both)),
    );
}

#[test]
fn invalid_hosts_do_not_prevent_connecting_to_a_valid_one() {
    let hosts = format!("no..such,{},{}", OPEN.server.hosts(), OPEN.tls_hosts());
    for _ in 0..5 {
        assert_locks(builder(&hosts).tls(create_tls(&OPEN)));
    }
}

#[test]
fn wrong_authority_is_reported() {
    let client = builder(&OPEN.tls_hosts()).tls(Tls::new(Authority::create().pem()));
    assert_refused(client, Error::Tls, "not signed by an authority in the CA bundle");
}

#[test]
fn revoked_certificate_is_reported() {
    let bundle = OPEN.authority.pem() + &OPEN.authority.revoke_all();
    assert_refused(builder(&OPEN.tls_hosts()).tls(Tls::new(bundle)), Error::Tls, "Revoked");
}

#[test]
fn expired_certificate_is_reported() {
    let certificate = Some((|ca| ca.issue_expired(&["127.0.0.1"])) as fn(&Authority) -> _);
    let server = start_server(Security { certificate, ..Security::default() });
    assert_refused(builder(&server.tls_hosts()).tls(create_tls(&server)), Error::Tls, "expired");
}

#[test]
fn certificate_for_an_ip_address_is_invalid_for_the_host_name() {
    let certificate = Some((|ca| ca.issue(&["127.0.0.1", "zk1.invalid"])) as fn(&Authority) -> _);
    let server = start_server(Security { certificate, ..Security::default() });
    let client = builder(&format!("localhost:{}", server.tls_addr().port()));
    assert_refused(client.tls(create_tls(&server)), Error::Tls, "not valid for name \"localhost\"");
}

#[test]
fn invalid_tls_server_name_is_rejected() {
    // It resolves to 127.0.0.1, but is neither a domain name nor a whole address.
    let client = builder(&format!("127.1:{}", OPEN.tls_addr().port())).tls(create_tls(&OPEN));
    assert_refused(client, Error::Tls, "host name");
}

#[test]
fn missing_or_invalid_client_certificate_is_reported_in_tls_1_2_and_1_3() {
    let options = Options::default()
        .config("ssl.protocol=TLSv1.3")
        .config("ssl.enabledProtocols=TLSv1.3")
        .config("ssl.ciphersuites=TLS_AES_128_GCM_SHA256");
    let modern =
        start_server(Security { client_certificate: true, options, ..Security::default() });
    for server in [&STRICT, &modern] {
        let client = |tls| builder(&server.tls_hosts()).tls(tls);
        assert_refused(client(create_tls(server)), Error::Tls, "demands a client certificate");
        for bad in [Authority::create().issue(&["a"]), server.authority.issue_expired(&["a"])] {
            let tls = create_tls(server).identity(bad.certificate, bad.key);
            assert_refused(client(tls), Error::Tls, "refused the client certificate");
        }
    }
    assert_locks(builder(&modern.tls_hosts()).tls(create_tls_with_identity(&modern, "client")));
}

#[test]
fn invalid_pem_is_reported() {
    let (ca, ours) = (OPEN.authority.pem(), OPEN.authority.issue(&["client"]));
    let other_key = OPEN.authority.issue(&["other"]).key;
    let encrypted = ours.key.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY");
    let not_a_certificate = ours.key.replace("PRIVATE KEY", "CERTIFICATE");
    for (tls, cause) in [
        (Tls::new(""), "CA bundle"),
        (Tls::new("/etc/zookeeper/ca.pem"), "no -----BEGIN line"),
        (Tls::new(&ca[..ca.len() / 2]), "CA bundle"),
        (Tls::new(&not_a_certificate), "CA bundle"),
        (Tls::new(ca.clone() + &not_a_certificate), "CA bundle has a corrupt PEM section"),
        (Tls::new(ca.clone() + &ca.replace("CERT", "TRUSTED CERT")), "`openssl x509 -in"),
        (Tls::new(ca.replace("CERTIFICATE", "PKCS7")), "`openssl pkcs7"),
        (Tls::new(&ca).identity(&ours.key, &ours.certificate), "client certificate"),
        (Tls::new(&ca).identity(&not_a_certificate, &ours.key), "client certificate"),
        (Tls::new(&ca).identity(&ours.certificate, ""), "client key"),
        (Tls::new(&ca).identity(&ours.certificate, encrypted), "unencrypted"),
        (Tls::new(&ca).identity(&ours.certificate, other_key), "does not belong"),
    ] {
        assert_refused(builder(&OPEN.tls_hosts()).tls(tls), Error::InvalidInput, cause);
    }
}

#[test]
fn tls_on_a_plain_port_is_reported_and_never_falls_back() {
    let client = builder(&OPEN.server.hosts()).tls(create_tls(&OPEN));
    assert_refused(client, Error::Tls, "speaks plain text");
    // A server without a secure port has another network stack.
    let plain = Server::start();
    assert_refused(builder(&plain.hosts()).tls(create_tls(&OPEN)), Error::Tls, "speaks plain text");
    assert_eq!(plain.metric("zk_connection_request_count"), 0);
}

#[test]
fn plain_client_on_a_tls_port_is_reported() {
    for server in [&OPEN, &STRICT] {
        let client = || builder(&server.tls_hosts());
        assert_refused(plain_builder(&server.tls_hosts()), Error::Tls, "expects TLS");
        assert_refused(client(), Error::Tls, "expects TLS");
        assert_refused(client().sasl_digest_md5(USER, PASSWORD), Error::Tls, "expects TLS");
    }
}

#[test]
fn zookeeper_backend_rejects_tls_and_sasl() {
    let client = || plain_builder(&OPEN.server.hosts());
    for client in [client().tls(create_tls(&OPEN)), client().sasl_digest_md5(USER, PASSWORD)] {
        assert_refused(client, Error::InvalidInput, "choose `zookeeper-client`");
    }
}

#[test]
fn version_1_client_certificate_error_gives_the_fix() {
    let old = issue_version_1(&OPEN.authority);
    let client =
        builder(&OPEN.tls_hosts()).tls(create_tls(&OPEN).identity(old.certificate, old.key));
    assert_refused(client, Error::InvalidInput, "not X.509 version 3: sign it again");
}

#[test]
fn version_1_server_certificate_error_gives_the_fix() {
    let server =
        start_server(Security { certificate: Some(issue_version_1), ..Security::default() });
    let client = builder(&server.tls_hosts()).tls(create_tls(&server));
    assert_refused(client, Error::Tls, "not X.509 version 3: sign it again");
}

/// Returns a certificate from plain `openssl x509 -req`, which rcgen cannot make.
fn issue_version_1(authority: &Authority) -> Identity {
    Identity { certificate: VERSION_1.to_owned(), key: authority.issue(&["old"]).key }
}

const VERSION_1: &str = "\
-----BEGIN CERTIFICATE-----
MIIBGDCBvwIUOMfwCwAFMK4zYO2yVcjqoTqoBTUwCgYIKoZIzj0EAwIwDjEMMAoG
A1UEAwwDb2xkMCAXDTI3MDEwNDE2MzY0MloYDzIxMjYxMjExMTYzNjQyWjAOMQww
CgYDVQQDDANvbGQwWTATBgcqhkjOPQIBBggqhkjOPQMBBwNCAAS9SIYNY3e3pfRC
KWQDwOlAaWb3f686yaAHpckTPEsZdDFbd0IBMRfHVdfvFiXTw1/Wfhd/JEMVsIwG
hf5YKP0/MAoGCCqGSM49BAMCA0gAMEUCIB/uhCLIoupHmog8zWwCD/rzGqQOwTxN
WvnC69/YHhqSAiEAtLdXimM6PeIk2pM61VnoKlR59K/tP2MwjusouSHJ+R4=
-----END CERTIFICATE-----
";
