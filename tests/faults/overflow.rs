//! Directories whose sequence counter is about to overflow.

use std::sync::OnceLock;

use zk_mutex::{Error, StoredMutex};

use crate::fixture::{Fixture, LONG_TIMEOUT, SECOND, acquire, create_mutex, spawn_lock_once};
use crate::load::Load;
use crate::support::{Options, Server, Task, get_sequence_suffix, java};

/// The approximate sequence number from which the library grants no lock node.
const SEQUENCE_LIMIT: i32 = i32::MAX - (1 << 20);
const LIBRARY_MARKER: &str = "zk-mutex-directory";
const EARLIER_RELEASE_MARKER: &str = "zk-mutex";

/// The path, the next sequence number and the data of each test's directory.
const DIRECTORIES: [(&str, i32, &str); 8] = [
    ("/marked", i32::MAX - 2, LIBRARY_MARKER),
    ("/stuck", i32::MAX, EARLIER_RELEASE_MARKER),
    ("/held", SEQUENCE_LIMIT - 10, LIBRARY_MARKER),
    ("/busy", SEQUENCE_LIMIT - 10, LIBRARY_MARKER),
    ("/foreign", i32::MAX - 2, "operator data"),
    ("/crowded", i32::MAX - 100, LIBRARY_MARKER),
    ("/stored", SEQUENCE_LIMIT - 10, LIBRARY_MARKER),
    ("/negative", 0, ""),
];

fn create_fixture(path: &str) -> Fixture {
    static SERVER: OnceLock<Server> = OnceLock::new();
    // The snapshot is written without a digest, and a 3.9 server must be told not to expect one.
    let options = Options::default().jvm_arg("-Dzookeeper.digest.enabled=false").prepare(|data| {
        let source = "tests/faults/OldDirectories.java";
        let mut command = java::program(source, &java::zookeeper_class_path());
        command.arg(data);
        for (path, next, data) in DIRECTORIES {
            command.args([path, &next.to_string(), data]);
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    });
    let server = SERVER.get_or_init(|| Server::with(options));
    Fixture { path: path.to_owned(), ..Fixture::on(server, LONG_TIMEOUT) }
}

/// Acquires the lock, and asserts that its directory was recreated: the sequence number is low.
#[track_caller]
fn assert_directory_recreated(fixture: &Fixture) {
    let mutex = fixture.create_mutex();
    let guard = acquire(&mutex);
    let nodes = fixture.list_nodes();
    assert!(get_sequence_suffix(&nodes[0]) < "0000001000", "{nodes:?}");
    assert_eq!(fixture.admin.data(&fixture.path), LIBRARY_MARKER.as_bytes());
    assert_eq!(guard.ensure_held(), Ok(()));
}

#[track_caller]
fn assert_limit_exceeded(fixture: &Fixture) {
    let mutex = fixture.create_mutex();
    let error = Task::spawn(move || mutex.lock().err()).join();
    let names_path =
        matches!(&error, Some(Error::LimitExceeded(reason)) if reason.contains(&fixture.path));
    assert!(names_path, "{error:?}");
}

#[test]
fn library_directory_is_recreated() {
    assert_directory_recreated(&create_fixture("/marked"));
}

#[test]
fn contenders_that_share_the_last_number_are_granted_one_at_a_time() {
    let fixture = create_fixture("/stuck");
    let load = Load::start(&[fixture.client.clone(), fixture.other_client.clone()], &fixture.path);
    assert_eq!(load.finish(), 0);
    assert_directory_recreated(&fixture);
}

#[test]
fn recreation_waits_for_holder_and_tokens_keep_increasing() {
    let fixture = create_fixture("/held");
    let holder = create_mutex(&fixture.other_client, &fixture.path);
    let guard = acquire(&holder);
    let token = guard.fencing_token().unwrap();
    for _ in 0..20 {
        fixture.admin.delete(&fixture.admin.create_sequential("/held/lock-", ""));
    }
    let waiter = spawn_lock_once(&fixture.client, &fixture.path);
    assert_eq!(guard.hold_for(SECOND), Ok(()));
    assert!(!waiter.is_done(), "the waiter acquired the lock or failed");
    assert!(fixture.relay.requests() < 40, "the waiter polls");
    drop(guard);
    assert!(waiter.join().token > token);
    assert_directory_recreated(&fixture);
}

#[test]
fn contended_lock_survives_sequence_overflow() {
    let fixture = create_fixture("/busy");
    let load = Load::start(&[fixture.client.clone(), fixture.other_client.clone()], &fixture.path);
    load.wait_for_progress();
    assert_eq!(load.finish(), 0);
    assert_directory_recreated(&fixture);
}

#[test]
fn foreign_directory_is_refused_until_an_operator_removes_it() {
    let fixture = create_fixture("/foreign");
    assert_limit_exceeded(&fixture);
    fixture.wait_until_empty();
    assert!(fixture.admin.delete(&fixture.path), "the library removed the foreign directory");
    assert_directory_recreated(&fixture);
}

#[test]
fn directory_with_other_children_is_refused_until_they_are_deleted() {
    let fixture = create_fixture("/crowded");
    fixture.admin.create("/crowded/settings", "");
    assert_limit_exceeded(&fixture);
    assert_eq!(fixture.admin.wait_for_children(&fixture.path, 1), ["settings"]);
    fixture.admin.delete("/crowded/settings");
    assert_directory_recreated(&fixture);
}

#[test]
fn foreign_node_with_negative_sequence_number_blocks_waiter() {
    let fixture = create_fixture("/negative");
    let node = "/negative/_c_0-lock--2147483648";
    fixture.admin.create(node, "");
    let waiter = spawn_lock_once(&fixture.client, &fixture.path);
    fixture.admin.wait_for_children(&fixture.path, 2);
    fixture.wait_until_settled();
    assert!(!waiter.is_done(), "the waiter acquired the lock");
    fixture.admin.delete(node);
    waiter.join();
}

#[test]
fn stored_value_survives_directory_recreation() {
    let fixture = create_fixture("/stored");
    let hits = StoredMutex::<u64>::new(&fixture.client, &fixture.path).unwrap();
    for count in 0..20 {
        assert_eq!(hits.update(|n| std::mem::replace(n, *n + 1)), Ok(count));
    }
    assert_directory_recreated(&fixture);
}
