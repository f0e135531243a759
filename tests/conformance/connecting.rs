//! Connection strings and the builder, on a real server.

use std::assert_matches;
use std::time::{Duration, Instant};

use zk_mutex::{Acl, Error, Permissions, ZkMutex};

use crate::support::{self, Admin, Port, Server, assert_busy, unique_path};
use crate::test_backend::{TOLERANCE, connect_admin, connect_real_client, enqueue};

/// The empty label makes the resolver fail without asking a name server.
const UNRESOLVABLE: &str = "no..such:1";

/// Asserts that a lock path through `hosts` resolves to that path under `chroot` on the shared
/// server.
#[track_caller]
fn assert_resolves_to_chroot(hosts: &str, chroot: &str) {
    let path = unique_path("typed");
    let client =
        support::builder(hosts).connect().unwrap_or_else(|error| panic!("{hosts:?}: {error}"));
    let mutex = ZkMutex::new(&client, &path, ()).unwrap();
    let _guard = mutex.lock().unwrap();
    assert_eq!(mutex.path(), path);
    assert_busy(|| {
        ZkMutex::new(&connect_real_client(), format!("{chroot}{path}"), ())
            .unwrap()
            .try_lock()
            .map(drop)
    });
}

#[test]
fn hosts_accept_white_space_duplicates_and_ipv6() {
    let (host, port) = (Server::shared().hosts(), Server::shared().addr().port());
    assert_resolves_to_chroot(&format!("  {host} , {host},\n"), "");
    assert_resolves_to_chroot(&format!("{host}/"), "");
    // The IPv6 form of the address where the server listens.
    assert_resolves_to_chroot(&format!("[::ffff:127.0.0.1]:{port}"), "");
}

#[test]
fn unreachable_and_unresolvable_hosts_are_skipped() {
    let (host, dead) = (Server::shared().hosts(), Port::reserve());
    // The first host to be tried is chosen at random.
    for _ in 0..6 {
        assert_resolves_to_chroot(&format!("{},{UNRESOLVABLE},{host}", dead.addr()), "");
    }
}

#[test]
fn chroot_is_created_if_missing() {
    let (host, existing) = (Server::shared().hosts(), unique_path("chroot"));
    connect_admin().create(&existing, b"");
    assert_resolves_to_chroot(&format!("{host}{existing}"), &existing);
    let missing = format!("{}/büro/eu", unique_path("chroot"));
    assert_resolves_to_chroot(&format!("{host}{missing}/"), &missing);
}

#[test]
fn chroot_in_brackets_is_used_verbatim() {
    let chroot = format!("{}/${{TEAM}} #1;a=b,c", unique_path("chroot"));
    assert_resolves_to_chroot(&format!("{}[{chroot}]", Server::shared().hosts()), &chroot);
}

#[test]
fn credentials_with_configuration_syntax_work_only_as_verbatim() {
    let hosts = Server::shared().hosts();
    for (user, password) in [
        ("digest", "billing:s3cret"),
        ("\"billing", "s3cret\""),
        ("ZK_AUTH=billing", "s3cret"),
        ("billing", "s3cret\n"),
    ] {
        let builder = support::builder(&hosts).digest_auth(user, password);
        assert_matches!(builder.clone().connect(), Err(Error::InvalidInput(_)), "{user}");

        let path = unique_path("verbatim");
        let client = builder.verbatim_credentials().connect().unwrap();
        let mutex = ZkMutex::new(&client, &path, ()).unwrap();
        let _guard = mutex.lock().unwrap();
        assert_eq!(Admin::connect_as(&hosts, user, password).children(&path).len(), 1);
    }
}

#[test]
fn digest_acl_needs_a_hash_instead_of_the_password() {
    let connect = |id| {
        let acl = [Acl::new("digest", id, Permissions::ALL)];
        support::builder(Server::shared().hosts()).acl(acl).connect()
    };
    assert_matches!(connect("billing:s3cret"), Err(Error::InvalidInput(_)));
    assert_matches!(connect("billing:V28q/NynI4JI3Rk54h0r8O5kMug="), Ok(_));
}

#[test]
fn waiter_under_a_chroot_is_woken() {
    let hosts = Server::shared().hosts() + &unique_path("chroot");
    let [holder_client, waiter_client] =
        [(); 2].map(|()| support::builder(&hosts).connect().unwrap());
    let [holder, waiter] =
        [&holder_client, &waiter_client].map(|client| ZkMutex::new(client, "/lock", ()).unwrap());
    let guard = holder.lock().unwrap();
    let waiter = enqueue(&holder_client, "/lock", move || waiter.lock().map(drop));
    assert_eq!(holder_client.subdirectories("/").unwrap(), ["/lock"]);
    drop(guard);
    assert_eq!(waiter.join(), Ok(()));
}

#[test]
fn invalid_connection_string_error_names_the_cause() {
    let host = Server::shared().hosts();
    for (hosts, cause) in [
        (String::new(), "no host"),
        ("127.0.0.1:70000".to_owned(), "port"),
        (format!("{host} {host}"), "commas"),
        (format!("zk://{host}"), "scheme"),
        (format!("{host}/a//b"), "empty"),
        (format!("{host}/billing  # production"), "chroot contains ' '"),
        (format!("{host}/billing;timeout=5"), "chroot contains ';'"),
        (format!("{host}/billing?timeout=5"), "chroot contains '?'"),
        (format!("{host}/${{TEAM}}"), "chroot contains '$'"),
    ] {
        let error = support::builder(&hosts).connect().unwrap_err();
        let has_cause = matches!(&error, Error::InvalidInput(message) if message.contains(cause));
        assert!(has_cause, "{hosts:?}: {error}");
    }
}

#[test]
fn connect_without_server_times_out_and_names_hosts() {
    let dead = [Port::reserve(), Port::reserve()];
    let hosts = [dead[0].addr().to_string(), dead[1].addr().to_string(), UNRESOLVABLE.to_owned()];
    let (timeout, start) = (Duration::from_secs(1), Instant::now());
    let error = support::builder(hosts.join(",")).connect_timeout(timeout).connect().unwrap_err();
    assert!(start.elapsed() < timeout + TOLERANCE, "{:?}", start.elapsed());
    let Error::Unavailable(message) = &error else { panic!("{error:?}") };
    assert!(hosts.iter().all(|host| message.contains(host)), "{message}");
}

#[test]
fn session_timeout_defaults_to_15_seconds() {
    assert_eq!(connect_real_client().session_timeout(), Duration::from_secs(15));
    let timeout = Duration::from_secs(7);
    let builder = support::builder(Server::shared().hosts()).session_timeout(timeout);
    assert_eq!(builder.connect().unwrap().session_timeout(), timeout);
}

#[test]
fn debug_prints_no_password() {
    let builder = support::builder(Server::shared().hosts()).digest_auth("user", "hunter2");
    let mut printed = format!("{builder:?}");
    let client = builder.connect().unwrap();
    let mutex = ZkMutex::new(&client, unique_path("secret"), ()).unwrap();
    printed += &format!("{client:?} {mutex:?} {:?}", mutex.lock().unwrap());
    let as_bytes = format!("{:?}", b"hunter2").replace(['[', ']'], "");
    assert!(!printed.contains("hunter2") && !printed.contains(&as_bytes), "{printed}");
}
