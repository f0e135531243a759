//! Servers at their connection limit or quota.

use std::assert_matches;
use std::collections::HashMap;
use std::thread;

use zk_mutex::{StoredMutex, StoredMutexGuard, TryLockError};
use zookeeper_client::{Acls, CreateMode, Error};

use crate::crowd::{ClientGroup, Library, Outcome, with_control};
use crate::support::{Admin, Options, Relay, RelayAction, Server, TEST_TIMEOUT};
use crate::support::{block_on, wait_until};
use crate::{MAX_LEASE, STALL_DURATION, connect_with_long_timeout, create_mutex};

/// The server's default for `maxClientCnxns`.
const CONNECTION_LIMIT: usize = 60;

with_control!(
    clients_at_connection_limit_survive_stall,
    clients_at_connection_limit_survive_dropped_connections,
    disconnect_under_full_quota_loses_only_locks_that_must_migrate,
);

fn clients_at_connection_limit_survive_stall(library: Library) {
    let options = Options::default().config(format!("maxClientCnxns={CONNECTION_LIMIT}"));
    let server = Server::with(options);
    let group =
        ClientGroup { library, hosts: &server.hosts(), root: "/full", size: CONNECTION_LIMIT };
    group.assert_survives(|| {
        server.pause();
        thread::sleep(STALL_DURATION);
        server.resume();
    });
}

fn clients_at_connection_limit_survive_dropped_connections(library: Library) {
    let size = 8;
    let server = Server::with(Options::default().config(format!("maxClientCnxns={size}")));
    let relay = Relay::to(server.addr());
    ClientGroup { library, hosts: &relay.hosts(), root: "/full", size }.assert_survives(|| {
        let before = relay.connections();
        relay.cut();
        thread::sleep(MAX_LEASE);
        println!("{} connections were tried", relay.connections() - before);
    });
}

fn disconnect_under_full_quota_loses_only_locks_that_must_migrate(library: Library) {
    let server = start_server_with_quotas();
    let (admin, relay) = (Admin::connect(server.hosts()), Relay::to(server.addr()));
    let group = ClientGroup { library, hosts: &relay.hosts(), root: "/quota", size: 3 };
    let fault = || {
        fill_quota(&admin, group.root);
        relay.cut();
        thread::sleep(MAX_LEASE);
    };
    if library.resumes_sessions() {
        return group.assert_survives(fault);
    }
    // The quota rejects replacement nodes. Holders and waiters get an error, and no node remains.
    assert_eq!(group.run_with_fault(fault), Outcome { lost: 3, granted: Vec::new() });
    admin.wait_for_children("/quota/gate", 0);
}

#[test]
fn full_quota_is_an_error_and_throttling_is_retried() {
    let server = start_server_with_quotas();
    let (admin, relay) = (Admin::connect(server.hosts()), Relay::to(server.addr()));
    let client = connect_with_long_timeout(&relay.hosts());
    for (root, nodes, bytes) in [("/nodes", 1, -1), ("/bytes", -1, 20), ("/roomy", 100, 10_000)] {
        admin.create(root, "");
        admin.set_quota(root, nodes, bytes);
    }
    for path in ["/nodes/a", "/bytes/a"] {
        let full = create_mutex(&client, path).try_lock_for(TEST_TIMEOUT).map(drop);
        assert_matches!(full, Err(TryLockError::Error(zk_mutex::Error::Server(_))));
    }
    for path in ["/roomy/a", "/unlimited/a"] {
        // The relay would not recognize a node's create in one `multi` with its directory's.
        drop(create_mutex(&client, path).lock().unwrap());
        let mut attempt_counts = HashMap::new();
        relay.on_request(move |request| {
            let attempt_count =
                attempt_counts.entry((request.op, request.path.to_owned())).or_insert(0);
            *attempt_count += 1;
            let is_throttled =
                request.path.starts_with(&format!("{path}/")) && *attempt_count <= 12;
            if is_throttled { RelayAction::Throttle } else { RelayAction::Pass }
        });
        let before = relay.faults();
        create_mutex(&client, path).try_lock_for(TEST_TIMEOUT).unwrap().fencing_token().unwrap();
        assert!(relay.faults() >= before + 12);
    }
    wait_until("no node is left", TEST_TIMEOUT, || server.metric("zk_ephemerals_count") == 0);
    assert_eq!(client.stats().connections, 1);
}

#[test]
fn throttled_store_within_quota_is_retried() {
    let server = start_server_with_quotas();
    let (admin, relay) = (Admin::connect(server.hosts()), Relay::to(server.addr()));
    admin.create("/quota", "");
    admin.set_quota("/quota", -1, 10_000);
    let text =
        StoredMutex::<String>::new(&connect_with_long_timeout(&relay.hosts()), "/quota/text")
            .unwrap();
    let mut guard = text.lock().unwrap();
    guard.store("a".repeat(6000)).unwrap();
    relay.on_nth(1, RelayAction::Throttle, |request| request.is_store());
    guard.store("b".repeat(6001)).unwrap();
    assert_eq!(relay.faults(), 1);
    assert_matches!(guard.store("c".repeat(10_000)), Err(zk_mutex::Error::Server(_)));
}

#[test]
fn holder_keeps_lock_after_interrupted_first_store_under_full_quota() {
    run_after_unknown_store_outcome(|mut guard, _, _, _| {
        guard.store(2).unwrap();
        assert_eq!(guard.ensure_held(), Ok(()));
    });
}

#[test]
fn late_unknown_store_is_not_mistaken_for_next_store() {
    run_after_unknown_store_outcome(|mut guard, late_data, admin, relay| {
        admin.create("/quota/hits%stored-value", late_data);
        relay.on_nth(1, RelayAction::CutBefore, |request| request.is_store());
        assert_eq!(guard.store(2), Err(zk_mutex::Error::Lost));
    });
}

/// Drops the connection before a holder's first store while the quota is full, and removes the
/// quota. `test` also receives the data that the store would have written.
fn run_after_unknown_store_outcome(
    test: impl FnOnce(StoredMutexGuard<'_, u64>, &[u8], &Admin, &Relay),
) {
    let server = start_server_with_quotas();
    let (admin, relay) = (Admin::connect(server.hosts()), Relay::to(server.addr()));
    let client = connect_with_long_timeout(&relay.hosts());
    StoredMutex::<u64>::new(&client, "/sample").unwrap().update(|n| *n = 1).unwrap();
    let hits = StoredMutex::<u64>::new(&client, "/quota/hits").unwrap();
    let mut guard = hits.lock().unwrap();
    fill_quota(&admin, "/quota");
    relay.on_nth(1, RelayAction::CutBefore, |request| request.is_store());
    assert_matches!(guard.store(1), Err(zk_mutex::Error::OutcomeUnknown(_)));
    admin.delete("/zookeeper/quota/quota/zookeeper_limits");
    test(guard, &admin.data("/sample%stored-value"), &admin, &relay);
    wait_until("no node is left", TEST_TIMEOUT, || server.metric("zk_ephemerals_count") == 0);
}

fn start_server_with_quotas() -> Server {
    Server::with(Options::default().jvm_arg("-Dzookeeper.enforceQuota=true"))
}

/// Sets a quota of one node on `path`, which already has more.
fn fill_quota(admin: &Admin, path: &str) {
    admin.set_quota(path, 1, -1);
    let mode = CreateMode::Persistent.with_acls(Acls::anyone_all());
    let created = block_on(admin.client().create(&format!("{path}/more"), b"", &mode));
    assert_eq!(created.err(), Some(Error::QuotaExceeded));
}
