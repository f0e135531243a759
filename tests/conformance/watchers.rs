//! `Client::watch_holders`.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use zk_mutex::{
    Client, Error, HolderWatcher, Mode, ZkMutex, ZkRwLock, ZkRwLockWriteGuard, ZkSemaphore,
};

use crate::support::{TEST_TIMEOUT, Task, unique_path, wait_until};
use crate::test_backend::{
    BUSY_WAIT_TIMEOUT, TestBackend, connect_admin, connect_real_client, enqueue,
};

on_both!(
    watcher_follows_path_that_does_not_exist_yet,
    hand_over_costs_two_requests_and_waiters_cost_none,
    watcher_follows_readers_downgrade_and_cancelled_writer,
    watcher_follows_permits_and_ignores_admission_mark,
    watcher_reports_holders_of_its_own_client,
    slow_reader_gets_only_the_latest_holders,
    contended_lock_still_produces_updates,
    frequently_changing_parent_is_listed_at_limited_rate,
    watcher_ends_with_error_on_shutdown_and_close,
);

static_assertions::assert_impl_all!(HolderWatcher: Send, Sync);

fn connect_with_label(backend: &TestBackend, label: &str) -> Client {
    backend.client_with(|settings| settings.label(label)).unwrap()
}

/// Returns the labels of the holders in the watcher's next update.
#[track_caller]
fn next_labels(watcher: &mut HolderWatcher) -> Vec<String> {
    let holders = watcher.next_timeout(TEST_TIMEOUT).unwrap().expect("no change was reported");
    assert!(holders.iter().all(|holder| holder.holds));
    holders.into_iter().map(|holder| holder.owner.unwrap().label.unwrap()).collect()
}

#[track_caller]
fn assert_no_update(watcher: &mut HolderWatcher) {
    assert_eq!(watcher.next_timeout(BUSY_WAIT_TIMEOUT), Ok(None));
}

/// Connects a client whose first heartbeat is seconds away, so that its requests can be counted.
fn connect_with_long_timeout(backend: &TestBackend) -> Client {
    backend.client_with(|settings| settings.session_timeout(TEST_TIMEOUT)).unwrap()
}

fn watcher_follows_path_that_does_not_exist_yet(backend: &TestBackend) {
    let path = format!("{}/deep/leader", unique_path("watched"));
    let mut watcher = backend.client().watch_holders(&path).unwrap();
    assert_eq!(next_labels(&mut watcher), [""; 0]);
    assert_no_update(&mut watcher);
    // Each holder uses a new client, and the label "a" occurs twice.
    for label in ["a", "b", "a"] {
        let mutex = ZkMutex::new(&connect_with_label(backend, label), &path, ()).unwrap();
        let guard = mutex.lock().unwrap();
        assert_eq!(next_labels(&mut watcher), [label]);
        drop(guard);
        assert_eq!(next_labels(&mut watcher), [""; 0]);
    }
}

fn hand_over_costs_two_requests_and_waiters_cost_none(backend: &TestBackend) {
    let (path, first, second) = (
        unique_path("watched"),
        connect_with_label(backend, "a"),
        connect_with_label(backend, "b"),
    );
    let [ours, theirs] = [&first, &second].map(|client| ZkMutex::new(client, &path, ()).unwrap());
    let guard = ours.lock().unwrap();
    let standby = connect_with_long_timeout(backend);
    let mut watcher = standby.watch_holders(&path).unwrap();
    assert_eq!(next_labels(&mut watcher), ["a"]);

    let before = standby.stats();
    (0..5).for_each(|_| assert!(theirs.try_lock_for(BUSY_WAIT_TIMEOUT).is_err()));
    let successor = enqueue(&first, &path, move || theirs.lock()?.hold_for(TEST_TIMEOUT));
    assert_no_update(&mut watcher);
    assert_eq!(standby.stats().requests, before.requests);
    assert!(standby.stats().watch_events <= before.watch_events + 1);

    drop(guard);
    assert_eq!(next_labels(&mut watcher), ["b"]);
    assert_eq!(standby.stats().requests, before.requests + 2);
    second.shutdown();
    assert_eq!(successor.join(), Err(Error::Shutdown));
}

fn watcher_follows_readers_downgrade_and_cancelled_writer(backend: &TestBackend) {
    let path = unique_path("watched");
    let clients = ["a", "writer", "b"].map(|label| connect_with_label(backend, label));
    let [a, writer, b] = clients.each_ref().map(|client| ZkRwLock::new(client, &path, ()).unwrap());
    let guard = a.write().unwrap();
    let mut watcher = backend.client().watch_holders(&path).unwrap();
    assert_eq!(watcher.next().unwrap().unwrap()[0].mode, Mode::Exclusive);
    let _guard = ZkRwLockWriteGuard::downgrade(guard);
    assert_eq!(watcher.next_timeout(TEST_TIMEOUT).unwrap().unwrap()[0].mode, Mode::Shared);

    let second_reader = b.read().unwrap();
    assert_eq!(next_labels(&mut watcher), ["a", "b"]);
    drop(second_reader);
    assert_eq!(next_labels(&mut watcher), ["a"]);

    let writer = enqueue(&clients[0], &path, move || writer.write().map(drop));
    let reader = enqueue(&clients[0], &path, move || b.read()?.hold_for(TEST_TIMEOUT));
    assert_no_update(&mut watcher);
    clients[1].shutdown();
    assert_eq!(next_labels(&mut watcher), ["a", "b"]);
    clients[2].shutdown();
    assert_eq!([writer.join(), reader.join()], [Err(Error::Shutdown), Err(Error::Shutdown)]);
}

fn watcher_follows_permits_and_ignores_admission_mark(backend: &TestBackend) {
    let path = unique_path("watched");
    let clients = ["a", "b", "c"].map(|label| connect_with_label(backend, label));
    let [a, b, c] = clients.each_ref().map(|client| ZkSemaphore::new(client, &path, 2).unwrap());
    let _first = a.acquire().unwrap();
    let mut watcher = backend.client().watch_holders(&path).unwrap();
    assert_eq!(next_labels(&mut watcher), ["a"]);
    let second = b.acquire().unwrap();
    assert_eq!(next_labels(&mut watcher), ["a", "b"]);
    let third = enqueue(&clients[0], &path, move || c.acquire()?.hold_for(TEST_TIMEOUT));
    assert_no_update(&mut watcher);
    drop(second);
    assert_eq!(next_labels(&mut watcher), ["a", "c"]);
    assert_no_update(&mut watcher);
    clients[2].shutdown();
    assert_eq!(third.join(), Err(Error::Shutdown));
}

fn watcher_reports_holders_of_its_own_client(backend: &TestBackend) {
    let (path, client) = (unique_path("watched"), connect_with_label(backend, "a"));
    let mutex = ZkMutex::new(&client, &path, ()).unwrap();
    let guard = mutex.lock().unwrap();
    let mut watchers = [(); 2].map(|()| client.watch_holders(&path).unwrap());
    assert_eq!(watchers.each_mut().map(next_labels), [["a"], ["a"]]);
    drop(guard);
    assert_eq!(watchers.each_mut().map(next_labels), [[""; 0], []]);
}

fn slow_reader_gets_only_the_latest_holders(backend: &TestBackend) {
    let (path, client) = (unique_path("watched"), backend.client());
    let [mut slow, mut prompt] = [(); 2].map(|()| client.watch_holders(&path).unwrap());
    assert_eq!([next_labels(&mut slow), next_labels(&mut prompt)], [[""; 0], []]);
    let [a, b] = ["a", "b"]
        .map(|label| ZkMutex::new(&connect_with_label(backend, label), &path, ()).unwrap());
    let guard = a.lock().unwrap();
    assert_eq!(next_labels(&mut prompt), ["a"]);
    drop(guard);
    assert_eq!(next_labels(&mut prompt), [""; 0]);
    let _guard = b.lock().unwrap();
    assert_eq!(next_labels(&mut prompt), ["b"]);
    assert_eq!(next_labels(&mut slow), ["b"]);
    assert_no_update(&mut slow);
}

fn contended_lock_still_produces_updates(backend: &TestBackend) {
    let (path, stop) = (unique_path("watched"), Arc::new(AtomicBool::new(false)));
    let mutex = Arc::new(ZkMutex::new(&backend.client(), &path, ()).unwrap());
    let workers = [(); 4].map(|()| {
        let (mutex, stop, start) = (mutex.clone(), stop.clone(), Instant::now());
        Task::spawn(move || {
            while !stop.load(SeqCst) && start.elapsed() < 2 * TEST_TIMEOUT {
                drop(mutex.lock().unwrap());
            }
        })
    });
    let mut watcher = backend.client().watch_holders(&path).unwrap();
    (0..10).for_each(|_| assert!(watcher.next_timeout(TEST_TIMEOUT).unwrap().is_some()));
    stop.store(true, SeqCst);
    workers.into_iter().for_each(|worker| worker.join());
    let _guard = mutex.lock().unwrap();
    let last = Ok(Some(mutex.contenders().unwrap()));
    wait_until("the last holder is reported", TEST_TIMEOUT, || {
        watcher.next_timeout(BUSY_WAIT_TIMEOUT) == last
    });
}

fn frequently_changing_parent_is_listed_at_limited_rate(backend: &TestBackend) {
    let (parent, client, standby) =
        (unique_path("keys"), connect_with_label(backend, "a"), connect_with_long_timeout(backend));
    let key = |key: &str| ZkMutex::new(&client, format!("{parent}/{key}"), ()).unwrap();
    let (kept, watched) = (key("kept"), key("watched"));
    let _kept = kept.lock().unwrap();
    let start = Instant::now();
    let mut watcher = standby.watch_holders(watched.path()).unwrap();
    assert_eq!(next_labels(&mut watcher), [""; 0]);
    (0..100).for_each(|n| drop(key(&n.to_string()).lock().unwrap()));
    // The bound allows two listings for each 100 ms pause, and for each round before the first
    // pause.
    let requests = u128::from(standby.stats().requests);
    assert!(requests <= 2 * (start.elapsed().as_millis() / 100 + 3), "{requests} requests");
    let _guard = watched.lock().unwrap();
    assert_eq!(next_labels(&mut watcher), ["a"]);
}

fn watcher_ends_with_error_on_shutdown_and_close(backend: &TestBackend) {
    for end in [Client::shutdown, Client::close] {
        let (path, client) = (unique_path("watched"), backend.client());
        assert_matches!(client.watch_holders("no/slash"), Err(Error::InvalidInput(_)));
        let mut watcher = client.watch_holders(&path).unwrap();
        assert_eq!(next_labels(&mut watcher), [""; 0]);
        let rest = Task::spawn(move || watcher.take(3).collect::<Vec<_>>());
        end(&client);
        assert_eq!(rest.join(), [Err(Error::Shutdown)]);
        let mut late = client.watch_holders(&path).unwrap();
        assert_eq!(late.next_timeout(TEST_TIMEOUT), Err(Error::Shutdown));
    }
}

#[test]
fn watcher_follows_holders_of_other_libraries() {
    let (path, admin) = (unique_path("watched"), connect_admin());
    let nodes = ["a", "b"].map(|data| admin.create_sequential(&format!("{path}/lock-"), data));
    let mut watcher = connect_real_client().watch_holders(&path).unwrap();
    for (node, data) in nodes.iter().zip(["a", "b"]) {
        let holders = watcher.next_timeout(TEST_TIMEOUT).unwrap().unwrap();
        assert_eq!(holders.iter().map(|h| h.data.as_deref()).collect::<Vec<_>>(), [Some(data)]);
        admin.delete(node);
    }
}
