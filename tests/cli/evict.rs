//! `Client::evict`, which `break` and the watchdog use.

use std::assert_matches;

use zk_mutex::{Client, Contender, Error};
use zookeeper_client::{Acl, Acls, AuthId, CreateMode, Permission};

use crate::harness::admin;
use crate::support::{
    Op, Relay, RelayAction, Server, TEST_TIMEOUT, builder, unique_path, wait_until,
};

const NODE_DATA: &str = "zk-mutex host=h pid=1 thread=t caller=f.rs:1 since=1";

fn connect_client() -> Client {
    builder(Server::shared().hosts()).connect().unwrap()
}

fn read_holder(client: &Client, path: &str) -> Contender {
    client.contenders(path).unwrap().remove(0)
}

/// Creates a node with sequence number 0, whose name differs for each `id`.
fn create_node(path: &str, id: u128, data: &str) -> String {
    let node = format!("{path}/_c_{}-lock-0000000000", uuid::Uuid::from_u128(id));
    admin().create(&node, data);
    node
}

#[test]
fn evict_deletes_both_nodes_of_a_migrating_contender() {
    let (client, path) = (connect_client(), unique_path("migrated"));
    let first = create_node(&path, 1, NODE_DATA);
    let contender = read_holder(&client, &path);
    create_node(&path, 2, NODE_DATA);
    admin().delete(&first);
    create_node(&path, 3, &format!("{NODE_DATA} admitted"));
    assert_eq!(client.evict(&path, &contender), Ok(true));
    assert!(admin().children(&path).is_empty());
    assert_eq!(client.evict(&path, &contender), Ok(false));
}

#[test]
fn evict_handles_a_migration_concurrent_with_its_delete() {
    let (relay, path) = (Relay::to(Server::shared().addr()), unique_path("concurrent"));
    let client = builder(relay.hosts()).connect().unwrap();
    let first = create_node(&path, 1, NODE_DATA);
    let contender = read_holder(&client, &path);
    let directory = path.clone();
    relay.on_request(move |request| {
        if request.op == Op::Delete && request.path == first {
            create_node(&directory, 2, NODE_DATA);
            admin().delete(&first);
        }
        RelayAction::Pass
    });
    assert_eq!(client.evict(&path, &contender), Ok(true));
    assert!(admin().children(&path).is_empty());
}

#[test]
fn evict_survives_a_lost_delete_request_or_reply() {
    for action in [RelayAction::CutBefore, RelayAction::CutAfter] {
        let (relay, path) = (Relay::to(Server::shared().addr()), unique_path("cut"));
        let client = builder(relay.hosts()).connect().unwrap();
        create_node(&path, 1, NODE_DATA);
        relay.on_nth(1, action, |request| request.op == Op::Delete);
        assert_eq!(client.evict(&path, &read_holder(&client, &path)), Ok(true));
        assert!(admin().children(&path).is_empty() && relay.faults() == 1);
    }
}

#[test]
fn evict_ignores_a_later_acquisition_with_the_same_thread_and_sequence() {
    let (client, path) = (connect_client(), unique_path("later"));
    create_node(&path, 1, NODE_DATA);
    let contender = read_holder(&client, &path);
    admin().delete_all(&path);
    let later = create_node(&path, 2, &NODE_DATA.replace("since=1", "since=2"));
    assert_eq!(client.evict(&path, &contender), Ok(false));
    assert!(admin().exists(&later));
}

#[test]
fn evict_ignores_a_foreign_node_recreated_with_the_same_name() {
    let (client, path) = (connect_client(), unique_path("foreign"));
    let node = admin().create_sequential(&format!("{path}/lock-"), "");
    let contender = read_holder(&client, &path);
    wait_until("the node is recreated in a later millisecond", TEST_TIMEOUT, || {
        admin().delete_all(&path);
        assert_eq!(admin().create_sequential(&format!("{path}/lock-"), ""), node);
        read_holder(&client, &path).queued_at != contender.queued_at
    });
    assert_eq!(client.evict(&path, &contender), Ok(false));
    assert_eq!(client.evict(&path, &read_holder(&client, &path)), Ok(true));
}

#[test]
fn evict_fails_without_read_or_delete_permission() {
    let client = connect_client();
    let build_acl = |permission| [Acl::new(permission, AuthId::anyone())];

    let hidden = unique_path("hidden");
    let (mode, acl) = (CreateMode::EphemeralSequential, build_acl(Permission::WRITE));
    admin().create_with(&format!("{hidden}/lock-"), "", mode, Acls::new(&acl));

    let protected = unique_path("protected");
    create_node(&protected, 1, NODE_DATA);
    admin().set_acl(&protected, &build_acl(Permission::READ));

    for path in [hidden, protected] {
        let outcome = client.evict(&path, &read_holder(&client, &path));
        assert_matches!(outcome, Err(Error::PermissionDenied(_)));
        assert_eq!(admin().children(&path).len(), 1);
    }
}
