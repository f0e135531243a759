//! The bugs of the usual tutorial recipe. `outages` covers errors that are mistaken for a result
//! during an outage, and `every_lock` covers nodes left by a timeout, a panic or a shutdown.

use std::assert_matches;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use zk_mutex::{Client, Error, TryLockError, ZkMutex};

use crate::support::{
    self, Relay, RelayAction, Server, TEST_TIMEOUT, Task, assert_busy, assert_free, unique_path,
    wait_until,
};
use crate::test_backend::{
    BUSY_WAIT_TIMEOUT, TestBackend, connect_admin, connect_real_client, enqueue,
    wait_for_contenders,
};

on_both! {
    cancelled_predecessor_does_not_grant_lock,
    sequence_gaps_hide_no_holder,
    clients_may_create_directory_concurrently,
    nested_lock_is_not_contender,
}

fn create_mutex(client: &Client, path: &str) -> ZkMutex<()> {
    ZkMutex::new(client, path, ()).unwrap()
}

fn spawn_waiter(observer: &Client, client: &Client, path: &str) -> Task<Result<(), Error>> {
    let mutex = create_mutex(client, path);
    enqueue(observer, path, move || mutex.lock()?.ensure_held())
}

fn cancelled_predecessor_does_not_grant_lock(backend: &TestBackend) {
    let (client, path) = (backend.client(), unique_path("cancelled"));
    let holder = create_mutex(&client, &path);
    let guard = holder.lock().unwrap();
    // With three waiters in between, the last waiter has no watch on the holder.
    let cancelled_clients = [(); 3].map(|()| backend.client());
    let cancelled_waiters = cancelled_clients
        .each_ref()
        .map(|cancelled_client| spawn_waiter(&client, cancelled_client, &path));
    let last = spawn_waiter(&client, &backend.client(), &path);

    cancelled_clients.iter().for_each(Client::shutdown);
    assert_eq!(cancelled_waiters.map(Task::join), [const { Err(Error::Shutdown) }; 3]);
    guard.hold_for(4 * BUSY_WAIT_TIMEOUT).unwrap();
    assert!(!last.is_done());
    drop(guard);
    assert_eq!(last.join(), Ok(()));
}

fn sequence_gaps_hide_no_holder(backend: &TestBackend) {
    let (client, other, path) = (backend.client(), backend.client(), unique_path("gaps"));
    let holder = create_mutex(&client, &path);
    let guard = holder.lock().unwrap();
    for _ in 0..3 {
        assert_busy(|| create_mutex(&other, &path).try_lock().map(drop));
    }
    wait_for_contenders(&client, &path, 1);
    let waiter = spawn_waiter(&client, &other, &path);
    let queue = holder.contenders().unwrap();
    assert!(queue[1].sequence > queue[0].sequence + 1, "{queue:?}");
    guard.hold_for(BUSY_WAIT_TIMEOUT).unwrap();
    assert!(!waiter.is_done());
    drop(guard);
    assert_eq!(waiter.join(), Ok(()));
}

fn clients_may_create_directory_concurrently(backend: &TestBackend) {
    let (root, start) = (unique_path("race"), Arc::new(Barrier::new(6)));
    let racers = [(); 6].map(|()| {
        let (client, root, start) = (backend.client(), root.clone(), start.clone());
        Task::spawn(move || {
            let race = |round| {
                start.wait();
                create_mutex(&client, &format!("{root}/{round}/a/b/c")).lock().map(drop)
            };
            (0..5).map(race).collect::<Vec<_>>()
        })
    });
    for racer in racers {
        assert_eq!(racer.join(), [const { Ok(()) }; 5]);
    }
}

fn nested_lock_is_not_contender(backend: &TestBackend) {
    let (client, path) = (backend.client(), unique_path("outer"));
    let (outer, inner) =
        (create_mutex(&client, &path), create_mutex(&client, &format!("{path}/inner")));
    let _inner = inner.lock().unwrap();
    let _outer = assert_free(|| outer.try_lock());
    assert_eq!(outer.contenders().unwrap().len(), 1);
    assert_eq!(client.subdirectories(&path).unwrap(), [inner.path()]);
}

#[test]
fn children_that_are_not_contenders_are_ignored() {
    let (client, admin, path) =
        (connect_real_client(), connect_admin(), unique_path("other-children"));
    admin.create(&path, b"");
    for name in ["0", "config", "lock-", "x-lock-abc", "backup-0000000000", "zähler"] {
        admin.create(&format!("{path}/{name}"), b"");
    }
    let mutex = create_mutex(&client, &path);
    let _guard = assert_free(|| mutex.try_lock());
    assert_eq!(mutex.contenders().unwrap().len(), 1);
}

#[test]
fn queue_is_ordered_by_sequence_number_instead_of_name() {
    let (client, admin, path) = (connect_real_client(), connect_admin(), unique_path("sorting"));
    let node = |digit: &str, number: u32| {
        let uuid = [8, 4, 4, 4, 12].map(|length| digit.repeat(length)).join("-");
        format!("{path}/_c_{uuid}-lock-{number:010}")
    };
    let (last_by_name, first_by_name) = (node("f", 0), node("0", 1000));
    admin.create(&path, b"");
    admin.create(&last_by_name, b"");
    admin.create(&first_by_name, b"");
    assert_busy(|| create_mutex(&client, &path).try_lock().map(drop));
    admin.delete(&last_by_name);
    // The first client would run a precheck before it queues, and a precheck has no sequence number
    // to compare.
    let mutex = create_mutex(&connect_real_client(), &path);
    assert_free(|| mutex.try_lock()).ensure_held().unwrap();
}

#[test]
fn permission_denial_is_neither_acquired_nor_busy() {
    let (hosts, path) = (Server::shared().hosts(), unique_path("refused"));
    let owner = support::builder(&hosts).digest_auth("owner", "password").connect().unwrap();
    let private = create_mutex(&owner, &path);
    let _guard = private.lock().unwrap();
    let unauthorized = create_mutex(&connect_real_client(), &path);
    let error = unauthorized.try_lock().unwrap_err();
    assert_matches!(error, TryLockError::Error(Error::PermissionDenied(_)));
    let error = Task::spawn(move || unauthorized.lock().unwrap_err()).join();
    assert_matches!(&error, Error::PermissionDenied(reason) if reason.contains(&path));
}

#[test]
fn predecessor_may_be_deleted_between_listing_and_watch() {
    let (admin, path) = (connect_admin(), unique_path("predecessor"));
    let predecessor = admin.create_sequential(&format!("{path}/lock-"), b"");
    let relay = Relay::to(Server::shared().addr());
    let mutex = create_mutex(&support::builder(relay.hosts()).connect().unwrap(), &path);
    let watched = predecessor.clone();
    relay.on_nth(1, RelayAction::Stall, move |request| request.path == watched);
    let waiter = Task::spawn(move || mutex.lock().map(drop));
    wait_until("the watch request is stalled", TEST_TIMEOUT, || relay.faults() == 1);
    admin.delete(&predecessor);
    relay.heal();
    assert_eq!(waiter.join(), Ok(()));
}

#[test]
fn waiter_whose_node_was_deleted_queues_again() {
    let (client, path) = (connect_real_client(), unique_path("deleted"));
    let holder = create_mutex(&client, &path);
    let guard = holder.lock().unwrap();
    let waiter = create_mutex(&connect_real_client(), &path);
    let waiter = enqueue(&client, &path, move || {
        let _guard = waiter.lock().unwrap();
        waiter.contenders().unwrap()
    });
    let deleted = holder.contenders().unwrap().remove(1);
    connect_admin().delete(&format!("{path}/{}", deleted.name));
    // The client may use a cached listing for 100 ms.
    guard.hold_for(Duration::from_millis(300)).unwrap();
    drop(guard);

    let observed_while_holding = waiter.join();
    assert_eq!(observed_while_holding.len(), 1);
    assert_ne!(observed_while_holding[0].name, deleted.name);
    wait_until("no node is left", TEST_TIMEOUT, || holder.contenders().unwrap().is_empty());
}
