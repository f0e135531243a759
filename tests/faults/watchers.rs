//! `Client::watch_holders` during faults on the holder's connection and on the watcher's.

use std::assert_matches;
use std::sync::mpsc;
use std::time::Duration;

use zk_mutex::{Client, Contender, Error, HolderWatcher};
use zookeeper_client::{Acl, Acls, CreateMode, Permission};

use crate::fixture::{
    Fixture, LONG_TIMEOUT, SHORT_TIMEOUT, acquire, connect, connect_first_to, create_mutex,
};
use crate::inconsistent_replica::make_follower_inconsistent;
use crate::support::{Admin, Ensemble, Op, RelayAction, WAIT_TIMEOUT, round_trip, wait_until};

const BUSY_WAIT_TIMEOUT: Duration = Duration::from_millis(200);
const UUID: &str = "_c_6a1f3c1e-52b7-4d0a-9d55-0c8f5e7b2a41";
/// The node data that this library's first release writes.
const DATA: &str = "zk-mutex host=h pid=1 thread=main caller=f.rs:2 since=3";

#[track_caller]
fn next_holders(watcher: &mut HolderWatcher) -> Vec<Contender> {
    watcher.next_timeout(WAIT_TIMEOUT).unwrap().expect("no change was reported")
}

#[track_caller]
fn next_data(watcher: &mut HolderWatcher) -> Vec<String> {
    next_holders(watcher).into_iter().map(|holder| holder.data.unwrap()).collect()
}

#[track_caller]
fn assert_no_update(watcher: &mut HolderWatcher) {
    assert_eq!(watcher.next_timeout(BUSY_WAIT_TIMEOUT), Ok(None));
}

/// Creates a watcher, and asserts that its first update has `holder_count` holders.
#[track_caller]
fn start_watcher(client: &Client, path: &str, holder_count: usize) -> HolderWatcher {
    let mut watcher = client.watch_holders(path).unwrap();
    assert_eq!(next_holders(&mut watcher).len(), holder_count);
    watcher
}

/// Queues another library's contender, and returns the path of its node.
fn queue_foreign_node(fixture: &Fixture, data: &str) -> String {
    fixture.admin.create_sequential(&format!("{}/lock-", fixture.path), data)
}

#[test]
fn dropped_connection_reports_no_change_and_watch_continues() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let (first, _second) = (queue_foreign_node(&fixture, "a"), queue_foreign_node(&fixture, "b"));
    let mut watcher = start_watcher(&fixture.client, &fixture.path, 1);
    fixture.relay.cut();
    wait_until("the client has reconnected", WAIT_TIMEOUT, || round_trip(&fixture.client));
    assert_no_update(&mut watcher);
    fixture.admin.delete(&first);
    assert_eq!(next_data(&mut watcher), ["b"]);
}

#[test]
fn cut_at_any_request_loses_no_change() {
    for request in 1..=2 {
        let fixture = Fixture::new(LONG_TIMEOUT);
        let (first, _second) =
            (queue_foreign_node(&fixture, "a"), queue_foreign_node(&fixture, "b"));
        let mut watcher = start_watcher(&fixture.client, &fixture.path, 1);
        fixture.relay.cut_after(request);
        fixture.admin.delete(&first);
        assert_eq!(next_data(&mut watcher), ["b"]);
        assert_eq!(fixture.relay.faults(), 1);
    }
}

#[test]
fn holder_reconnect_reports_no_change() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let mut watchers = [&fixture.other_client, &fixture.client]
        .map(|client| start_watcher(client, &fixture.path, 1));
    let node = fixture.list_nodes().remove(0);
    fixture.relay.cut();
    fixture.wait_until_reconnected(&node);
    watchers.iter_mut().for_each(assert_no_update);
    drop(guard);
    assert_eq!(watchers.each_mut().map(next_holders), [[], []]);
}

#[test]
fn unobserved_migration_reports_no_change() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let node = fixture.admin.create_sequential(&format!("{}/{UUID}-lock-", fixture.path), DATA);
    let mut watchers = [&fixture.other_client, &fixture.client]
        .map(|client| start_watcher(client, &fixture.path, 1));
    fixture.relay.refuse();
    let replacement_node = node.replace("6a1f3c1e", "00000000");
    fixture.admin.create_with(&replacement_node, DATA, CreateMode::Ephemeral, Acls::anyone_all());
    fixture.admin.set_data(&node, DATA);
    fixture.admin.delete(&node);
    fixture.relay.heal();
    wait_until("the client has reconnected", WAIT_TIMEOUT, || round_trip(&fixture.client));
    watchers.iter_mut().for_each(assert_no_update);
    fixture.admin.delete(&replacement_node);
    assert_eq!(watchers.each_mut().map(next_holders), [[], []]);
}

#[test]
fn new_holder_with_same_sequence_number_is_reported() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let recreate = |name: &str, data: &str| {
        fixture.admin.delete_all(&fixture.path);
        fixture.admin.create_sequential(&format!("{}/{name}", fixture.path), data);
    };
    let (ours, later) = (format!("{UUID}-lock-"), format!("{DATA} call=1"));
    recreate(&ours, DATA);
    let mut watcher = start_watcher(&fixture.client, &fixture.path, 1);
    // The last node has the same name and data as its predecessor, as a kazoo lock node can.
    for (name, data) in [(&*ours, &*later), ("a__lock__", ""), ("a__lock__", "")] {
        fixture.relay.refuse();
        recreate(name, data);
        fixture.relay.heal();
        let holder = next_holders(&mut watcher).remove(0);
        assert_eq!((holder.sequence, holder.data.as_deref()), (0, Some(data)));
    }
}

#[test]
fn watcher_survives_session_expiry_and_reports_local_holder_expiry() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    let mutex = fixture.create_mutex();
    let _guard = acquire(&mutex);
    let successor = queue_foreign_node(&fixture, "b");
    let mut watchers = [&fixture.other_client, &fixture.client]
        .map(|client| start_watcher(client, &fixture.path, 1));
    fixture.relay.refuse();
    assert_eq!(next_data(&mut watchers[0]), ["b"]);
    fixture.relay.heal();
    assert_eq!(next_data(&mut watchers[1]), ["b"]);
    fixture.admin.delete(&successor);
    for watcher in &mut watchers {
        // The lost holder has a replacement node until its migration fails, which may be reported.
        assert!((0..3).any(|_| next_holders(watcher).is_empty()));
    }
}

#[test]
fn watcher_follows_directory_deleted_with_parents_and_recreated() {
    let mut fixture = Fixture::new(LONG_TIMEOUT);
    let root = fixture.path.clone();
    fixture.path += "/a/b";
    let mut watcher = start_watcher(&fixture.client, &fixture.path, 0);
    for data in ["a", "b", "c"] {
        queue_foreign_node(&fixture, data);
        assert_eq!(next_data(&mut watcher), [data]);
        fixture.admin.delete_all(&root);
        assert_eq!(next_holders(&mut watcher), []);
    }
}

#[test]
fn hand_over_takes_one_listing_and_one_read() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let nodes = ["a", "b", "c"].map(|data| queue_foreign_node(&fixture, data));
    let mut watcher = start_watcher(&fixture.client, &fixture.path, 1);
    let (observed, requests) = mpsc::channel();
    let path = fixture.path.clone();
    fixture.relay.on_request(move |request| {
        if request.path.starts_with(&path) && request.op != Op::SetData {
            _ = observed.send(request.path.to_owned());
        }
        RelayAction::Pass
    });
    fixture.admin.delete(&nodes[0]);
    assert_eq!(next_data(&mut watcher), ["b"]);
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), [&*fixture.path, &*nodes[1]]);
}

#[test]
fn watcher_without_watch_events_still_reports_changes() {
    let fixture = Fixture::new(SHORT_TIMEOUT);
    fixture.relay.drop_watch_events();
    let mut watcher = start_watcher(&fixture.client, &fixture.path, 0);
    let node = queue_foreign_node(&fixture, "a");
    assert_eq!(next_data(&mut watcher), ["a"]);
    fixture.admin.delete(&node);
    assert_eq!(next_holders(&mut watcher), []);
}

#[test]
fn watcher_leaves_inconsistent_follower() {
    let ensemble = Ensemble::start();
    let consistent = &ensemble.servers()[ensemble.leader()];
    let admin = Admin::connect(consistent.hosts());
    admin.create("/absent", "");
    admin.create("/phantom", "");
    let inconsistent = make_follower_inconsistent(&ensemble, |standalone_admin| {
        assert!(standalone_admin.delete("/absent"));
        standalone_admin.create_sequential("/phantom/lock-", "");
    });
    let mut watchers = [("/phantom", 1), ("/absent", 0)].map(|(path, holders)| {
        let (client, relay) = connect_first_to(&inconsistent.hosts(), consistent, SHORT_TIMEOUT);
        (start_watcher(&client, path, holders), relay)
    });
    assert_eq!(next_holders(&mut watchers[0].0), []);
    // The inconsistent follower never applies this create, because it lacks the parent.
    let client = connect(&consistent.hosts(), LONG_TIMEOUT);
    let lock = create_mutex(&client, "/absent");
    let _guard = acquire(&lock);
    assert_eq!(next_holders(&mut watchers[1].0).len(), 1);
}

#[test]
fn unreadable_nodes_and_parents_are_watched_and_unreadable_directory_is_error() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let hidden = [Acl::new_const(Permission::ADMIN, "world", "anyone")];
    let unlisted =
        [Permission::ADMIN, Permission::CREATE].map(|p| Acl::new_const(p, "world", "anyone"));
    fixture.admin.create(&fixture.path, "");
    fixture.admin.set_acl(&fixture.path, &unlisted);
    let result = fixture.client.watch_holders(&fixture.path).unwrap().next_timeout(WAIT_TIMEOUT);
    assert_matches!(result, Err(Error::PermissionDenied(_)));

    let path = format!("{}/lock", fixture.path);
    let mut watcher = start_watcher(&fixture.client, &path, 0);
    let node = format!("{path}/lock-0000000000");
    fixture.admin.create_with(&node, "secret", CreateMode::Ephemeral, Acls::new(&hidden));
    assert_eq!(next_holders(&mut watcher).remove(0).data, None);
    fixture.admin.delete(&node);
    assert_eq!(next_holders(&mut watcher), []);
}
