//! Behaviour specific to `BatchedMutex`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use zk_mutex::{BatchedMutex, BatchedMutexGuard, Client, Error, ZkMutex};

use crate::support::{TEST_TIMEOUT, Task, assert_busy, unique_path, wait_until};
use crate::test_backend::{BUSY_WAIT_TIMEOUT, TestBackend, assert_increasing, wait_for_contenders};

on_both! {
    batch_has_one_node_one_token_and_no_io,
    idle_batch_is_released_when_its_slice_ends,
    guard_keeps_the_lock_beyond_the_slice,
    contended_batch_starves_neither_local_threads_nor_other_clients,
    locking_path_held_as_other_mutex_type_is_deadlock,
    shutdown_ends_an_idle_batch_early,
    dropping_the_mutex_ends_an_idle_batch_early,
    slice_longer_than_a_minute_is_refused,
    unlock_reports_no_loss_when_the_next_thread_ends_the_batch,
}

/// The maximum slice, which is longer than any test runs.
const MAX_SLICE: Duration = Duration::from_secs(60);

fn create_batched(client: &Client, slice: Duration) -> Arc<BatchedMutex<()>> {
    Arc::new(BatchedMutex::new(client, unique_path("batched"), (), slice).unwrap())
}

#[track_caller]
fn assert_free_long_before_the_slice_ends(backend: &TestBackend, path: &str) {
    drop(ZkMutex::new(&backend.client(), path, ()).unwrap().try_lock_for(MAX_SLICE / 6).unwrap());
}

fn batch_has_one_node_one_token_and_no_io(backend: &TestBackend) {
    let client = backend.client();
    let mutex = create_batched(&client, MAX_SLICE);
    let token = mutex.lock().unwrap().fencing_token();
    let before = client.stats().requests;
    let threads = [(); 4].map(|()| {
        let (mutex, token) = (mutex.clone(), token.clone());
        Task::spawn(move || (0..100).all(|_| mutex.lock().unwrap().fencing_token() == token))
    });
    assert_eq!(threads.map(Task::join), [true; 4]);
    // The bound allows for heartbeats.
    assert!(client.stats().requests - before < 20);
    assert_eq!(mutex.contenders().unwrap().len(), 1);
    assert_busy(|| ZkMutex::new(&backend.client(), mutex.path(), ()).unwrap().try_lock().map(drop));
}

fn idle_batch_is_released_when_its_slice_ends(backend: &TestBackend) {
    let (client, slice) = (backend.client(), 4 * BUSY_WAIT_TIMEOUT);
    let mutex = create_batched(&client, slice);
    let tokens = [(); 2].map(|()| {
        let start = Instant::now();
        let token = mutex.lock().unwrap().fencing_token().unwrap();
        wait_for_contenders(&client, mutex.path(), 0);
        assert!(start.elapsed() >= slice);
        token
    });
    assert_increasing(&tokens);
}

fn guard_keeps_the_lock_beyond_the_slice(backend: &TestBackend) {
    let mutex = create_batched(&backend.client(), Duration::from_millis(1));
    let other_lock = ZkMutex::new(&backend.client(), mutex.path(), ()).unwrap();
    let guard = mutex.lock().unwrap();
    assert_busy(|| other_lock.try_lock_for(2 * BUSY_WAIT_TIMEOUT));
    assert_eq!(guard.ensure_held(), Ok(()));
    drop(guard);
    other_lock.try_lock_for(TEST_TIMEOUT).unwrap().ensure_held().unwrap();
}

fn contended_batch_starves_neither_local_threads_nor_other_clients(backend: &TestBackend) {
    let client = backend.client();
    let mutex = create_batched(&client, Duration::from_millis(5));
    let (stop, finished_count) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU32::new(0)));
    let threads = [(); 6].map(|()| {
        let (mutex, stop, finished_count) = (mutex.clone(), stop.clone(), finished_count.clone());
        let start = Instant::now();
        Task::spawn(move || {
            for iteration in
                (1..).take_while(|_| !stop.load(SeqCst) && start.elapsed() < 2 * TEST_TIMEOUT)
            {
                // Each thread locks again immediately, and holds long enough for the others to
                // park.
                mutex.lock().unwrap().hold_for(Duration::from_millis(1)).unwrap();
                finished_count.fetch_add(u32::from(iteration == 10), SeqCst);
            }
        })
    });
    wait_until("every thread has held the lock ten times", TEST_TIMEOUT, || {
        finished_count.load(SeqCst) == 6
    });
    for client in [client, backend.client()] {
        let other_lock = ZkMutex::new(&client, mutex.path(), ()).unwrap();
        (0..5).for_each(|_| drop(other_lock.try_lock_for(TEST_TIMEOUT).unwrap()));
    }
    stop.store(true, SeqCst);
    threads.into_iter().for_each(Task::join);
}

fn locking_path_held_as_other_mutex_type_is_deadlock(backend: &TestBackend) {
    let client = backend.client();
    let mutex = create_batched(&client, BUSY_WAIT_TIMEOUT);
    let plain = ZkMutex::new(&client, mutex.path(), ()).unwrap();
    let attempts = Task::spawn(move || {
        let guard = plain.lock().unwrap();
        assert_eq!(mutex.lock().err(), Some(Error::Deadlock));
        drop(guard);
        let guard = mutex.lock().unwrap();
        assert_eq!(plain.lock().err(), Some(Error::Deadlock));
        drop(guard);
        // An idle batch belongs to no thread, so this call waits for it and is no deadlock.
        plain.lock().map(drop)
    });
    assert_eq!(attempts.join(), Ok(()));
}

fn shutdown_ends_an_idle_batch_early(backend: &TestBackend) {
    let client = backend.client();
    let mutex = create_batched(&client, MAX_SLICE);
    drop(mutex.lock().unwrap());
    client.shutdown();
    assert_eq!(mutex.lock().err(), Some(Error::Shutdown));
    assert_free_long_before_the_slice_ends(backend, mutex.path());
}

fn dropping_the_mutex_ends_an_idle_batch_early(backend: &TestBackend) {
    let client = backend.client();
    let mutex = create_batched(&client, MAX_SLICE);
    let path = mutex.path().to_owned();
    drop(mutex.lock().unwrap());
    drop(mutex);
    assert_free_long_before_the_slice_ends(backend, &path);
}

fn slice_longer_than_a_minute_is_refused(backend: &TestBackend) {
    for slice in [MAX_SLICE + BUSY_WAIT_TIMEOUT, Duration::MAX] {
        let error = BatchedMutex::new(&backend.client(), "/batched", (), slice).unwrap_err();
        assert!(
            matches!(&error, Error::InvalidInput(reason) if reason.contains("slice")),
            "{error}"
        );
    }
}

fn unlock_reports_no_loss_when_the_next_thread_ends_the_batch(backend: &TestBackend) {
    let mutex = create_batched(&backend.client(), Duration::ZERO);
    let threads = [(); 4].map(|()| {
        let mutex = mutex.clone();
        Task::spawn(move || (0..25).try_for_each(|_| BatchedMutexGuard::unlock(mutex.lock()?)))
    });
    assert_eq!(threads.map(Task::join), [const { Ok(()) }; 4]);
}
