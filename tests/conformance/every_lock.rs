//! The contract that all lock types share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{mem, panic, thread};

use zk_mutex::{Error, TryLockError};

use crate::kinds::{Kind, for_every_kind};
use crate::support::{TEST_TIMEOUT, Task, assert_busy, assert_free, wait_until};
use crate::test_backend::{BUSY_WAIT_TIMEOUT, TOLERANCE, TestBackend, assert_increasing};

on_both! {
    threads_and_clients_exclude_each_other,
    every_lock_method_acquires_free_lock,
    every_try_method_reports_held_lock_as_busy_and_leaves_no_node,
    timed_lock_waits_until_its_deadline_and_no_longer,
    waiter_is_granted_on_release,
    maximum_timeout_waits_indefinitely,
    lock_is_free_when_drop_returns,
    locking_again_on_the_same_thread_is_a_deadlock,
    panic_releases_the_lock_and_poisons_nothing,
    guard_reports_lease_and_hold_for_sleeps,
    fencing_tokens_are_stable_per_hold_and_increase,
    shutdown_fails_waiters_and_leaves_no_node,
    shutdown_wakes_holder_without_releasing_lock,
    lock_outlives_its_client_handle,
    dropping_the_last_handle_releases_a_leaked_guard,
    construction_checks_and_debug_send_no_request,
}

fn threads_and_clients_exclude_each_other(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let (one, other) = (backend.client(), backend.client());
        let shared = case.open_conflicting(&one);
        let locks =
            [shared.clone(), shared, case.open_conflicting(&one), case.open_conflicting(&other)];
        let counter = Arc::new(AtomicU32::new(0));
        let writers = locks.map(|lock| {
            let counter = counter.clone();
            Task::spawn(move || {
                for _ in 0..15 {
                    let _guard = lock.lock().unwrap();
                    let observed = counter.load(SeqCst);
                    thread::sleep(Duration::from_millis(1));
                    counter.store(observed + 1, SeqCst);
                }
            })
        });
        let lock = case.open(&other);
        for _ in 0..15 {
            let guard = lock.try_lock_for(TEST_TIMEOUT).unwrap();
            let observed = counter.load(SeqCst);
            guard.hold_for(Duration::from_millis(1)).unwrap();
            assert_eq!(counter.load(SeqCst), observed);
        }
        writers.into_iter().for_each(Task::join);
        assert_eq!(counter.load(SeqCst), 60);
        case.wait_until_empty();
    });
}

fn every_lock_method_acquires_free_lock(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let lock = case.open(&backend.client());
        assert_eq!(lock.path(), case.path);
        // The first attempt also creates the directory.
        assert_free(|| lock.try_lock()).ensure_held().unwrap();
        assert_free(|| lock.try_lock_for(Duration::ZERO)).ensure_held().unwrap();
        assert_free(|| lock.try_lock_until(Instant::now() - TOLERANCE)).ensure_held().unwrap();
        lock.lock().unwrap().ensure_held().unwrap();
    });
}

fn every_try_method_reports_held_lock_as_busy_and_leaves_no_node(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let (local_client, remote_client) = (backend.client(), backend.client());
        let other_lock = case.open_conflicting(&local_client);
        let guard = other_lock.lock().unwrap();
        let held = case.count_nodes();
        for lock in [case.open(&local_client), case.open(&remote_client)] {
            let attempts = Task::spawn(move || {
                assert_busy(|| lock.try_lock());
                assert_busy(|| lock.try_lock_for(BUSY_WAIT_TIMEOUT));
                assert_busy(|| lock.try_lock_until(Instant::now() + BUSY_WAIT_TIMEOUT));
            });
            attempts.join();
            wait_until("only the holder is left", TEST_TIMEOUT, || case.count_nodes() == held);
        }
        guard.unlock().unwrap();
    });
}

fn timed_lock_waits_until_its_deadline_and_no_longer(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let (other_lock, lock) =
            (case.open_conflicting(&backend.client()), case.open(&backend.client()));
        let _guard = other_lock.lock().unwrap();
        let (timeout, start) = (Duration::from_millis(300), Instant::now());
        assert_busy(|| lock.try_lock_for(timeout));
        assert!((timeout..timeout + TOLERANCE).contains(&start.elapsed()), "{:?}", start.elapsed());
    });
}

fn waiter_is_granted_on_release(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let other_lock = case.open_conflicting(&backend.client());
        let guard = other_lock.lock().unwrap();
        let waiter = case.spawn_waiter(&backend.client(), |lock| lock.lock()?.ensure_held());
        guard.hold_for(BUSY_WAIT_TIMEOUT).unwrap();
        assert!(!waiter.is_done());
        drop(guard);
        assert_eq!(waiter.join(), Ok(()));
    });
}

fn maximum_timeout_waits_indefinitely(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let other_lock = case.open_conflicting(&backend.client());
        let guard = other_lock.lock().unwrap();
        let waiter =
            case.spawn_waiter(&backend.client(), |l| l.try_lock_for(Duration::MAX).map(drop));
        drop(guard);
        assert_eq!(waiter.join(), Ok(()));
    });
}

fn lock_is_free_when_drop_returns(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let client = backend.client();
        let lock = case.open(&client);
        // A batch stays with its client for the rest of its slice.
        let batched = case.kind == Kind::Batched;
        let other_lock =
            if batched { lock.clone() } else { case.open_conflicting(&backend.client()) };
        for _ in 0..10 {
            drop(lock.lock().unwrap());
            assert_free(|| other_lock.try_lock()).unlock().unwrap();
        }
    });
}

fn locking_again_on_the_same_thread_is_a_deadlock(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let client = backend.client();
        let (other_lock, other_value) =
            (case.open_conflicting(&client), case.open(&client.clone()));
        let attempts = Task::spawn(move || {
            let guard = other_lock.lock().unwrap();
            for lock in [&other_lock, &other_value] {
                assert_eq!(lock.lock().err(), Some(Error::Deadlock));
                assert_busy(|| lock.try_lock());
                assert_busy(|| lock.try_lock_for(Duration::MAX));
            }
            guard.unlock().unwrap();
            other_value.lock().unwrap().unlock().unwrap();
        });
        attempts.join();
    });
}

fn panic_releases_the_lock_and_poisons_nothing(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let lock = case.open(&backend.client());
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
            let _guard = lock.lock().unwrap();
            panic::resume_unwind(Box::new("in the critical section"))
        }));
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"in the critical section"));
        case.wait_until_empty();
        assert_free(|| lock.try_lock()).unlock().unwrap();
    });
}

fn guard_reports_lease_and_hold_for_sleeps(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let client = backend.client();
        let lock = case.open(&client);
        let guard = lock.lock().unwrap();
        let start = Instant::now();
        assert_eq!(guard.hold_for(BUSY_WAIT_TIMEOUT), Ok(()));
        assert!(start.elapsed() >= BUSY_WAIT_TIMEOUT);
        let (lease, timeout) = (guard.lease_remaining(), client.session_timeout());
        assert!(timeout / 4 < lease && lease <= timeout * 2 / 3, "{lease:?} of {timeout:?}");
        assert_eq!(guard.unlock(), Ok(()));
    });
}

fn fencing_tokens_are_stable_per_hold_and_increase(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let locks = [case.open(&backend.client()), case.open_conflicting(&backend.client())];
        let turns = locks.iter().cycle().take(6).map(|lock| {
            let guard = lock.try_lock_for(TEST_TIMEOUT).unwrap();
            let token = guard.fencing_token().unwrap();
            assert_eq!(guard.fencing_token(), Ok(token));
            token
        });
        assert_increasing(&turns.collect::<Vec<_>>());
    });
}

fn shutdown_fails_waiters_and_leaves_no_node(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let (other_lock, client) = (case.open_conflicting(&backend.client()), backend.client());
        let guard = other_lock.lock().unwrap();
        let waiter = case.spawn_waiter(&client, |lock| lock.lock().err());
        client.shutdown();
        assert_eq!(waiter.join(), Some(Error::Shutdown));
        guard.unlock().unwrap();
        case.wait_until_empty();

        let lock = case.open(&client);
        assert_eq!(lock.lock().err(), Some(Error::Shutdown));
        assert_eq!(lock.try_lock().err(), Some(TryLockError::Error(Error::Shutdown)));
    });
}

fn shutdown_wakes_holder_without_releasing_lock(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let (client, other_lock) = (backend.client(), case.open_conflicting(&backend.client()));
        let lock = case.open(&client);
        let guard = lock.lock().unwrap();
        let stopper = client.clone();
        let stopper = Task::spawn(move || {
            thread::sleep(BUSY_WAIT_TIMEOUT);
            stopper.shutdown();
        });
        let start = Instant::now();
        assert_eq!(guard.hold_for(TEST_TIMEOUT), Err(Error::Shutdown));
        assert!(start.elapsed() < TEST_TIMEOUT);
        stopper.join();

        assert_busy(|| other_lock.try_lock_for(BUSY_WAIT_TIMEOUT));
        assert_eq!(guard.ensure_held(), Ok(()));
        assert_eq!(guard.unlock(), Ok(()));
        case.wait_until_empty();
    });
}

fn lock_outlives_its_client_handle(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let client = backend.client();
        let lock = case.open(&client);
        let guard = lock.lock().unwrap();
        drop(client);
        assert_busy(|| {
            case.open_conflicting(&case.observer).try_lock_for(BUSY_WAIT_TIMEOUT).map(drop)
        });
        assert_eq!(guard.unlock(), Ok(()));
    });
}

fn dropping_the_last_handle_releases_a_leaked_guard(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let lock = case.open(&backend.client());
        mem::forget(lock.lock().unwrap());
        drop(lock);
        // The timeout is far below the session timeout, so the session must be closed and not left
        // to expire.
        case.open_conflicting(&case.observer)
            .try_lock_for(2 * TOLERANCE)
            .unwrap()
            .unlock()
            .unwrap();
    });
}

fn construction_checks_and_debug_send_no_request(backend: &TestBackend) {
    for_every_kind(backend, |case| {
        let client = backend.client();
        let lock = case.open(&client);
        let guard = lock.lock().unwrap();
        guard.fencing_token().unwrap();
        let before = client.stats().requests;
        for _ in 0..200 {
            let another = case.open(&client);
            assert!(format!("{another:?} {guard:?} {client:?}").contains(&case.path));
            guard.ensure_held().unwrap();
            guard.fencing_token().unwrap();
            assert!(guard.lease_remaining() > Duration::ZERO);
        }
        // The bound allows for heartbeats, and for the watch that a long hold sets on its own node.
        assert!(client.stats().requests - before < 20);
    });
}
