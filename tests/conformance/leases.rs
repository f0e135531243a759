//! `Lease` and `on_lost`, on every guard.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{BatchedMutex, Error, Lease, ZkMutex};

use crate::kinds::for_every_kind;
use crate::support::{TEST_TIMEOUT, Task, WAIT_TIMEOUT, unique_path, wait_until};
use crate::test_backend::{
    GRACE_PERIOD, LONG_SESSION_TIMEOUT, SHORT_SESSION_TIMEOUT, TestBackend, connect_admin,
    connect_real_client,
};

on_both! {
    lease_ends_with_its_guard_and_its_callback_never_runs,
    batch_lease_ends_with_its_own_guard,
    callback_starts_before_other_client_acquires,
    blocking_or_panicking_callback_loses_no_lock_and_delays_no_other_callback,
    background_release_does_not_block_and_leaves_no_node,
    unused_callback_that_panics_on_drop_leaves_no_node,
    unused_callback_is_dropped_once_the_lock_is_free,
}

/// Registers an `on_lost` callback. The receiver gets the callback's start time, and disconnects
/// when the callback is dropped.
pub fn subscribe_to_loss(lease: &Lease) -> Receiver<Instant> {
    let (sender, loss) = mpsc::channel();
    lease.on_lost(move || _ = sender.send(Instant::now()));
    loss
}

#[track_caller]
fn assert_never_runs(loss: &Receiver<Instant>) {
    assert_eq!(loss.recv_timeout(WAIT_TIMEOUT), Err(RecvTimeoutError::Disconnected));
}

fn lease_ends_with_its_guard_and_its_callback_never_runs(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let client = backend.client();
        let lock = case.open(&client);
        let guard = lock.lock().unwrap();
        let (lease, loss) = (guard.lease(), subscribe_to_loss(&guard.lease()));
        let lease_clone = lease.clone();
        assert_eq!(Task::spawn(move || lease_clone.ensure_held()).join(), Ok(()));
        assert!(lease.remaining() > client.session_timeout() / 4);

        drop(guard);
        assert_eq!((lease.ensure_held(), lease.remaining()), (Err(Error::Lost), Duration::ZERO));
        case.wait_until_empty();
        client.close();
        assert_never_runs(&loss);
        assert_never_runs(&subscribe_to_loss(&lease));
    });
}

fn batch_lease_ends_with_its_own_guard(backend: &TestBackend) {
    let client = backend.client();
    let mutex = BatchedMutex::new(&client, unique_path("batch"), (), TEST_TIMEOUT).unwrap();
    let guard = mutex.lock().unwrap();
    let (first, first_loss) = (guard.lease(), subscribe_to_loss(&guard.lease()));
    drop(guard);

    let guard = mutex.lock().unwrap();
    let (second, second_loss) = (guard.lease(), subscribe_to_loss(&guard.lease()));
    assert_eq!((first.ensure_held(), second.ensure_held()), (Err(Error::Lost), Ok(())));
    client.close();
    second_loss.recv_timeout(WAIT_TIMEOUT).unwrap();
    assert_never_runs(&first_loss);
}

fn callback_starts_before_other_client_acquires(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(SHORT_SESSION_TIMEOUT);
    for_every_kind(backend, |case| {
        let (client, network) = backend.client_with_network(SHORT_SESSION_TIMEOUT);
        let (lock, other_lock) = (case.open(&client), case.open_conflicting(&case.observer));
        let guard = lock.lock().unwrap();
        let (lease, (sender, loss)) = (guard.lease(), mpsc::channel());
        guard.on_lost(Box::new(move || _ = sender.send((Instant::now(), lease.ensure_held()))));
        network.cut_off();
        let acquired =
            Task::spawn(move || other_lock.lock().map(|_| Instant::now())).join().unwrap();
        let (notified, held) = loss.recv_timeout(WAIT_TIMEOUT).unwrap();
        assert!(notified < acquired, "notified {:?} late", notified - acquired);
        assert_eq!(held, Err(Error::Lost));

        // A past loss is reported immediately, even after the guard has been dropped.
        let lease = guard.lease();
        subscribe_to_loss(&lease).recv_timeout(WAIT_TIMEOUT).unwrap();
        drop(guard);
        subscribe_to_loss(&lease).recv_timeout(WAIT_TIMEOUT).unwrap();
    });
}

fn blocking_or_panicking_callback_loses_no_lock_and_delays_no_other_callback(
    backend: &TestBackend,
) {
    let backend = &backend.with_session_timeout(SHORT_SESSION_TIMEOUT);
    let (client, network) = backend.client_with_network(SHORT_SESSION_TIMEOUT);
    let mutex = ZkMutex::new(&client, unique_path("lock"), ()).unwrap();
    let guard = mutex.lock().unwrap();
    let (resume, resume_receiver) = mpsc::channel();
    guard.on_lost(move || _ = resume_receiver.recv_timeout(TEST_TIMEOUT));
    guard.on_lost(|| resume_unwind(Box::new("in a callback")));
    let loss = subscribe_to_loss(&guard.lease());
    network.cut_off();
    loss.recv_timeout(WAIT_TIMEOUT).unwrap();
    network.heal();
    drop(guard);

    let guard = mutex.lock().unwrap();
    assert_eq!(guard.hold_for(SHORT_SESSION_TIMEOUT), Ok(()));
    let loss = subscribe_to_loss(&guard.lease());
    network.cut_off();
    loss.recv_timeout(WAIT_TIMEOUT).unwrap();
    resume.send(()).expect("the first callback must still be blocked");
}

/// On an unresponsive connection, a blocking release would take a second.
fn background_release_does_not_block_and_leaves_no_node(backend: &TestBackend) {
    let backend = &backend.with_session_timeout(LONG_SESSION_TIMEOUT);
    for_every_kind(backend, |case| {
        let (client, network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
        let lock = case.open(&client);
        lock.lock().unwrap().release_in_background();
        wait_until("no node is left", WAIT_TIMEOUT, || case.count_nodes() == 0);

        let guard = lock.lock().unwrap();
        let lease = guard.lease();
        network.cut_off();
        let start = Instant::now();
        guard.release_in_background();
        assert!(start.elapsed() < GRACE_PERIOD * 3 / 4, "{:?}", start.elapsed());
        assert_eq!(lease.ensure_held(), Err(Error::Lost));
    });
}

/// Returns a no-op callback that runs `on_drop` when it is dropped.
fn callback_with_drop(on_drop: impl FnMut() + Send + 'static) -> Box<dyn FnOnce() + Send> {
    struct Captured<F: FnMut()>(F);

    impl<F: FnMut()> Drop for Captured<F> {
        fn drop(&mut self) {
            (self.0)();
        }
    }

    let captured = Captured(on_drop);
    Box::new(move || drop(captured))
}

/// A callback that owns a tokio runtime panics in this way if its guard is dropped in a task.
fn unused_callback_that_panics_on_drop_leaves_no_node(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let lock = case.open(&backend.client());
        let guard = lock.lock().unwrap();
        guard.on_lost(callback_with_drop(|| resume_unwind(Box::new("in a drop"))));
        _ = catch_unwind(AssertUnwindSafe(|| drop(guard)));
        wait_until("no node is left", WAIT_TIMEOUT, || case.count_nodes() == 0);
    });
}

/// This order is required if the callback owns a handle whose drop joins a thread that needs the
/// lock.
fn unused_callback_is_dropped_once_the_lock_is_free(backend: &TestBackend) {
    let mutex = Arc::new(ZkMutex::new(&backend.client(), unique_path("lock"), ()).unwrap());
    let guard = mutex.lock_owned().unwrap();
    let (mut next, (sender, granted)) = (mutex.request(), mpsc::channel());
    guard.on_lost(callback_with_drop(move || _ = sender.send(next.wait_for(WAIT_TIMEOUT).is_ok())));
    drop(guard);
    assert_eq!(granted.recv_timeout(WAIT_TIMEOUT), Ok(true));
}

#[test]
fn callback_runs_when_an_operator_deletes_the_node() {
    let mutex = ZkMutex::new(&connect_real_client(), unique_path("lock"), ()).unwrap();
    let guard = mutex.lock().unwrap();
    let loss = subscribe_to_loss(&guard.lease());
    connect_admin().delete(&format!("{}/{}", mutex.path(), mutex.contenders().unwrap()[0].name));
    loss.recv_timeout(WAIT_TIMEOUT).unwrap();
    assert_eq!(guard.ensure_held(), Err(Error::Lost));
}

#[test]
fn callback_may_drop_the_last_owner_of_its_client() {
    let ensemble = FakeEnsemble::new();
    let (client, other_client) = (ensemble.client(), ensemble.client());
    let [lost, other] = ["/a", "/b"].map(|path| Arc::new(ZkMutex::new(&client, path, ()).unwrap()));
    let guards = (lost.lock_owned().unwrap(), other.lock_owned().unwrap());
    let ((start_sender, start_receiver), (dropped, is_dropped)) =
        (mpsc::channel(), mpsc::channel());
    guards.0.lease().on_lost(move || {
        _ = start_receiver.recv_timeout(TEST_TIMEOUT);
        drop(guards);
        _ = dropped.send(());
    });
    assert!(ensemble.delete_holder(&client, "/a"));
    drop((lost, other, client));
    start_sender.send(()).unwrap();
    is_dropped.recv_timeout(WAIT_TIMEOUT).unwrap();
    assert_eq!(other_client.contenders("/b"), Ok(vec![]));
}
