//! `Client::prune`, on a server whose snapshot has nodes from days ago.

use std::assert_matches;
use std::sync::LazyLock;
use std::time::Duration;

use zk_mutex::{Backend, Client, Error, PruneMode, PruneReport, StoredMutex, ZkMutex};

use crate::idle_tree::{History, MARK};
use crate::support::{self, Admin, Op, Options, Relay, RelayAction, Server};
use crate::test_backend::{SHORT_SESSION_TIMEOUT, TestBackend};

const DAY: Duration = Duration::from_hours(24);
/// More than the batches of requests that pruning one deleted value takes.
const STEP_COUNT: usize = 10;
const LARGE_COUNT: usize = 5500;

static SERVER: LazyLock<Server> = LazyLock::new(|| {
    let mut history = History::new(48);
    for root in ["/mixed", "/values", "/used", "/large", "/stalled", "/chroot", "/locker", "/again"]
    {
        history.create_directory(root);
    }
    add_mixed_tree(&mut history);
    add_value_tree(&mut history);
    for path in ["/used/again", "/used/held", "/stalled/idle", "/chroot/a", "/chroot/a/b"] {
        history.create_directory(path);
    }
    (0..LARGE_COUNT).for_each(|index| history.create_directory(&format!("/large/{index:0200}")));
    for step in 0..STEP_COUNT {
        for (root, has_directory) in [("/locker", true), ("/locker", false), ("/again", true)] {
            let parent = format!("{root}/{step}-{has_directory}");
            history.create_directory(&parent);
            if has_directory {
                history.create_directory(&format!("{parent}/hits"));
            }
            history.create_deleted_value(&format!("{parent}/hits"));
        }
    }
    for path in ["/keyed", "/keyed/%key-001", "/keyed/idle"] {
        history.create_directory(path);
    }
    history.create_directory("/reused");
    history.create_directory("/reused/lock");
    history.age_hours = 2;
    history.add_transaction("create", "/mixed/recently-used/lock-0000000000", "");
    history.add_transaction("delete", "/mixed/recently-used/lock-0000000000", "");
    history.create_directory("/mixed/recently-created");
    history.start_server(Options::default())
});

fn add_mixed_tree(history: &mut History) {
    for name in ["recently-used", "nested", "nested/a", "nested/a/b", "with-acl", "parent"] {
        history.create_directory(&format!("/mixed/{name}"));
    }
    history.add_transaction("set-acl", "/mixed/with-acl", "");
    history.add_transaction("create", "/mixed/parent/foreign", "");
    history.create_directory("/mixed/parent/foreign/ours");
    history.add_transaction("create-private", "/mixed/private", MARK);
    history.add_transaction("create", "/mixed/job%last-start", "");
    history.add_transaction("create", "/mixed/earlier-mark", "zk-mutex");
}

fn add_value_tree(history: &mut History) {
    for name in ["deleted", "live", "with-acl", "precreated"] {
        history.create_directory(&format!("/values/{name}"));
    }
    history.add_transaction("create", "/values/foreign", "");
    for name in ["deleted", "with-acl", "foreign", "no-directory"] {
        history.create_deleted_value(&format!("/values/{name}"));
    }
    history.add_transaction("set-acl", "/values/with-acl%stored-value", "");
    let live = r#"{"format":1,"writers":[["a",1]],"value":7}"#;
    history.add_transaction("create", "/values/live%stored-value", live);
    let precreated = "/values/precreated%stored-value";
    history.add_transaction("create", precreated, "");
    history.add_transaction("set", precreated, live);
    history.add_transaction("set", precreated, r#"{"format":1,"writers":[["a",2]]}"#);
}

fn connect_client() -> Client {
    support::builder(SERVER.hosts()).connect().unwrap()
}

fn list_children(path: &str) -> Vec<String> {
    let mut names = Admin::connect(SERVER.hosts()).children(path);
    names.sort();
    names
}

fn has_multi() -> bool {
    support::backend() == Backend::default()
}

/// Prunes `path`, and calls `action` after the batch with the index `step`, or else at the end.
fn prune_with_interruption(client: &Client, path: &str, step: usize, mut action: impl FnMut()) {
    let mut batch_count = 0;
    let on_progress = |_: &PruneReport| {
        if batch_count == step {
            action();
        }
        batch_count += 1;
    };
    client.prune_with(path, DAY, PruneMode::Remove, on_progress).unwrap();
    assert!(batch_count < STEP_COUNT);
    if batch_count <= step {
        action();
    }
}

#[test]
fn only_own_idle_directories_are_removed_and_a_dry_run_counts_them() {
    let (client, before) = (connect_client(), list_children("/mixed"));
    assert_eq!(client.prune("/mixed", 3 * DAY), Ok(0));
    let dry_run = client.prune_with("/mixed", DAY, PruneMode::DryRun, |_| {}).unwrap();
    assert_eq!((dry_run.directory_count, dry_run.denied_count), (5, 1));
    assert_eq!(list_children("/mixed"), before);

    assert_eq!(client.prune_with("/mixed", DAY, PruneMode::Remove, |_| {}), Ok(dry_run));
    let expected =
        ["job%last-start", "parent", "private", "recently-created", "recently-used", "with-acl"];
    assert_eq!(list_children("/mixed"), expected);
    assert_eq!(list_children("/mixed/parent"), ["foreign"]);
    assert_eq!(client.prune("/mixed", Duration::from_hours(1)), Ok(2));
    assert_matches!(client.prune("/mixed/private", DAY), Err(Error::PermissionDenied(_)));
}

#[test]
fn idle_bucket_of_keyed_locks_stays() {
    assert_eq!(connect_client().prune("/keyed", DAY), Ok(1));
    assert_eq!(list_children("/keyed"), ["%key-001"]);
}

#[test]
fn only_own_deleted_values_are_removed() {
    let client = connect_client();
    let dry_run = client.prune_with("/values", DAY, PruneMode::DryRun, |_| {}).unwrap();
    assert_eq!(client.prune_with("/values", DAY, PruneMode::Remove, |_| {}), Ok(dry_run));
    assert_eq!(
        (dry_run.directory_count, dry_run.value_count),
        (4, if has_multi() { 2 } else { 0 })
    );
    let names = list_children("/values");
    let locks: Vec<_> =
        names.iter().filter_map(|name| name.strip_suffix("%stored-value")).collect();
    if has_multi() {
        assert_eq!(locks, ["foreign", "live", "precreated", "with-acl"]);
    }
    assert_eq!(StoredMutex::<u64>::new(&client, "/values/live").unwrap().load(), Ok(7));
}

#[test]
fn used_directory_stays_and_gets_a_timestamp_for_a_later_prune() {
    let (client, admin) = (connect_client(), Admin::connect(SERVER.hosts()));
    let held = ZkMutex::new(&client, "/used/held", ()).unwrap();
    let guard = held.lock().unwrap();
    drop(ZkMutex::new(&client, "/used/again", ()).unwrap().lock().unwrap());
    for (mode, undated_count) in
        [(PruneMode::DryRun, 1), (PruneMode::Remove, 1), (PruneMode::Remove, 0)]
    {
        let report = client.prune_with("/used", DAY, mode, |_| {}).unwrap();
        assert_eq!((report.directory_count, report.undated_count), (0, undated_count));
    }
    let stat = admin.stat("/used/again").unwrap();
    assert!(stat.mzxid > stat.pzxid && admin.data("/used/again") == MARK.as_bytes());
    assert_eq!(guard.ensure_held(), Ok(()));
}

#[test]
fn directory_that_is_used_after_the_scan_stays() {
    let client = connect_client();
    let mutex = ZkMutex::new(&client, "/reused/lock", ()).unwrap();
    // The scan reads the root, lists it, and reads the directory.
    prune_with_interruption(&client, "/reused", 2, || drop(mutex.lock().unwrap()));
    assert_eq!(list_children("/reused"), ["lock"]);
}

#[test]
fn full_quota_does_not_prevent_the_removal_of_directories() {
    let mut history = History::new(48);
    for path in ["/quota", "/quota/idle", "/quota/nested", "/quota/nested/hits"] {
        history.create_directory(path);
    }
    history.create_deleted_value("/quota/nested/hits");
    let server = history.start_server(Options::default().jvm_arg("-Dzookeeper.enforceQuota=true"));
    Admin::connect(server.hosts()).set_quota("/quota", 1, -1);
    let client = support::builder(server.hosts()).connect().unwrap();
    let report = client.prune_with("/quota", DAY, PruneMode::Remove, |_| {}).unwrap();
    let expected = if has_multi() { (1, 1) } else { (2, 0) };
    assert_eq!((report.directory_count, report.denied_count), expected);
}

#[test]
fn holder_that_arrives_at_any_step_can_store() {
    let client = connect_client();
    for (step, has_directory) in (0..STEP_COUNT).flat_map(|step| [(step, true), (step, false)]) {
        let parent = format!("/locker/{step}-{has_directory}");
        let hits = StoredMutex::<u64>::new(&client, format!("{parent}/hits")).unwrap();
        let mut guard = None;
        prune_with_interruption(&client, &parent, step, || guard = Some(hits.lock().unwrap()));
        assert_eq!((guard.unwrap().store(1), hits.load()), (Ok(()), Ok(1)), "{parent}");
    }
}

#[test]
fn value_that_is_recreated_with_the_same_version_at_any_step_stays() {
    let (client, admin) = (connect_client(), Admin::connect(SERVER.hosts()));
    for step in 0..STEP_COUNT {
        let parent = format!("/again/{step}-true");
        let hits = StoredMutex::<u64>::new(&client, format!("{parent}/hits")).unwrap();
        prune_with_interruption(&client, &parent, step, || {
            admin.delete_all(&format!("{parent}/hits%stored-value"));
            (0..2).for_each(|_| hits.update(|count| *count += 1).unwrap());
        });
        assert_eq!(hits.load(), Ok(2), "{parent}");
    }
}

#[test]
fn listing_above_one_mebibyte_is_pruned_in_batches() {
    let mut batch_count = 0;
    let report =
        connect_client().prune_with("/large", DAY, PruneMode::Remove, |_| batch_count += 1);
    assert_eq!(report.unwrap().directory_count, LARGE_COUNT);
    assert!(batch_count < LARGE_COUNT / 50, "{batch_count}");
    assert!(list_children("/large").is_empty());
}

#[test]
fn stalled_listing_does_not_affect_the_connection_of_holders() {
    let relay = Relay::to(SERVER.addr());
    let client = support::builder(relay.hosts())
        .session_timeout(2 * SHORT_SESSION_TIMEOUT)
        .connect()
        .unwrap();
    let mutex = ZkMutex::new(&client, "/stalled-lock", ()).unwrap();
    let guard = mutex.lock().unwrap();
    relay.on_nth(1, RelayAction::Stall, |request| {
        request.op == Op::List && request.path == "/stalled"
    });
    assert_eq!(client.prune("/stalled", DAY), Ok(1));
    assert_eq!((relay.faults(), client.stats().connections, guard.ensure_held()), (1, 1, Ok(())));
}

#[test]
fn root_of_a_chroot_is_pruned_and_stays() {
    let client = support::builder(format!("{}/chroot", SERVER.hosts())).connect().unwrap();
    assert_eq!((client.prune("/", DAY), client.prune("/missing", DAY)), (Ok(2), Ok(0)));
    assert!(Admin::connect(SERVER.hosts()).exists("/chroot"));
}

#[test]
fn short_idle_time_and_shutdown_are_errors() {
    let client = TestBackend::fake().client();
    drop(ZkMutex::new(&client, "/locks/a", ()).unwrap().lock().unwrap());
    let result = client.prune("/", Duration::from_secs(3599));
    assert_matches!(result, Err(Error::InvalidInput(reason)) if reason.contains("one hour"));
    assert_eq!((client.prune("/", DAY), client.prune("/", Duration::MAX)), (Ok(0), Ok(0)));
    let result = client.prune_with("/", DAY, PruneMode::Remove, |_| client.shutdown());
    assert_eq!(result, Err(Error::Shutdown));
}
