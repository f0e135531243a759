//! Authentication, and the resulting ACL of the nodes.

use std::assert_matches;

use zk_mutex::{Acl, Error, Permissions, ZkMutex};

use crate::support::secure::{PASSWORD, Security, USER};
use crate::support::{assert_busy, block_on, unique_path};
use crate::{
    OPEN, STRICT, assert_locks, assert_refused, builder, create_tls, create_tls_with_identity,
    plain_builder, start_server, strict_builder,
};

#[test]
fn correct_password_is_accepted_with_and_without_tls() {
    assert_locks(strict_builder(&STRICT.tls_hosts()));
    // One exchange in sixteen has a nonce that the dependency pads with zero bytes.
    for _ in 0..64 {
        assert_locks(builder(&STRICT.server.hosts()).sasl_digest_md5(USER, PASSWORD));
    }
}

#[test]
fn wrong_user_or_password_is_reported() {
    // ZooKeeper 3.8.0 would let an unknown user in with the last good password (ZOOKEEPER-4839).
    for (user, password) in [(USER, "wrong"), (USER, ""), ("nobody", "wrong")] {
        for client in [builder(&STRICT.server.hosts()), strict_builder(&STRICT.tls_hosts())] {
            let client = client.sasl_digest_md5(user, password);
            assert_refused(client, Error::PermissionDenied, "SASL user name or password");
        }
    }
}

#[test]
fn credentials_that_the_crate_misencodes_are_rejected() {
    for (user, password) in [("", "a"), ("a\"b", "a"), ("a\\b", "a"), ("é", "a"), (USER, "é")] {
        let client = builder(&STRICT.server.hosts()).sasl_digest_md5(user, password);
        assert_refused(client, Error::InvalidInput, "SASL user name");
    }
}

#[test]
fn missing_sasl_is_reported_on_both_backends() {
    for client in [
        plain_builder(&STRICT.server.hosts()),
        plain_builder(&STRICT.server.hosts()).digest_auth(USER, PASSWORD),
        builder(&STRICT.server.hosts()),
        builder(&STRICT.server.hosts()).digest_auth(USER, PASSWORD),
        builder(&STRICT.tls_hosts()).tls(create_tls_with_identity(&STRICT, "client")),
    ] {
        assert_refused(client, Error::PermissionDenied, "give a SASL user name");
    }
}

#[test]
fn sasl_restricts_nodes_to_its_user_by_default() {
    let sasl = zookeeper_client::SaslOptions::digest_md5(USER, PASSWORD);
    let connector = zookeeper_client::Client::connector().with_sasl(sasl);
    let operator = block_on(connector.connect(&STRICT.server.hosts())).unwrap();
    let client = || builder(&STRICT.server.hosts()).sasl_digest_md5(USER, PASSWORD);
    for (client, expected) in [
        (client(), ("sasl", USER)),
        (client().acl([Acl::anyone(Permissions::ALL)]), ("world", "anyone")),
    ] {
        let path = unique_path("acl");
        let mutex = ZkMutex::new(&client.connect().unwrap(), &path, ()).unwrap();
        let _guard = mutex.lock().unwrap();
        for path in [format!("{path}/{}", mutex.contenders().unwrap()[0].name), path] {
            let (acl, _) = block_on(operator.get_acl(&path)).unwrap();
            assert_eq!(acl.iter().map(|a| (a.scheme(), a.id())).collect::<Vec<_>>(), [expected]);
        }
    }
}

#[test]
fn different_client_certificates_share_a_lock_unless_an_acl_restricts_it() {
    let server = start_server(Security { client_certificate: true, ..Default::default() });
    let [first, second] = ["host1", "host2"].map(|name| {
        let client = builder(&server.tls_hosts())
            .tls(create_tls_with_identity(&server, name))
            .connect()
            .unwrap();
        ZkMutex::new(&client, "/shared", ()).unwrap()
    });
    let guard = first.lock().unwrap();
    assert_busy(|| second.try_lock());
    drop(guard);
    drop(second.lock().unwrap());

    let [named, other] = ["host1", "host2"].map(|name| {
        let client = builder(&server.tls_hosts()).tls(create_tls_with_identity(&server, name));
        let client = client.acl([Acl::new("x509", "CN=host1", Permissions::ALL)]);
        ZkMutex::new(&client.connect().unwrap(), "/private", ()).unwrap()
    });
    let _guard = named.lock().unwrap();
    assert_matches!(other.lock(), Err(Error::PermissionDenied(_)));
}

#[test]
fn digest_authentication_works_over_tls() {
    let path = unique_path("digest");
    let [owner, untrusted] = ["right", "wrong"].map(|password| {
        let client = builder(&OPEN.tls_hosts()).tls(create_tls(&OPEN)).digest_auth(USER, password);
        ZkMutex::new(&client.connect().unwrap(), &path, ()).unwrap()
    });
    let _guard = owner.lock().unwrap();
    assert_matches!(untrusted.lock(), Err(Error::PermissionDenied(_)));
}

#[test]
fn server_without_sasl_gets_no_unprotected_node() {
    let client = builder(&OPEN.server.hosts()).sasl_digest_md5(USER, PASSWORD).connect().unwrap();
    let mutex = ZkMutex::new(&client, unique_path("no-sasl"), ()).unwrap();
    assert_matches!(mutex.lock(), Err(Error::PermissionDenied(_)));
}
