//! Behaviour specific to a `ZkSemaphore` with several permits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use zk_mutex::{Client, Error, Mode, TryLockError, ZkSemaphore};

use crate::support::{Task, assert_busy, assert_free, unique_path};
use crate::test_backend::{
    Holder, TestBackend, assert_granted, get_hold_flags, wait_for_contenders,
};

on_both! {
    permit_freed_by_any_holder_admits_the_next_waiter,
    freed_permit_wakes_a_constant_number_of_waiters,
    permit_limit_is_never_exceeded,
    one_thread_may_take_every_permit_but_no_more,
    different_permit_count_returns_mismatch_error,
    count_must_be_from_one_to_ten_thousand,
}

fn enqueue_holders(observer: &Client, path: &str, permits: u32, clients: &[Client]) -> Vec<Holder> {
    let semaphore = |client| Arc::new(ZkSemaphore::new(client, path, permits).unwrap());
    clients.iter().map(|client| Holder::enqueue(observer, semaphore(client))).collect()
}

fn permit_freed_by_any_holder_admits_the_next_waiter(backend: &TestBackend) {
    let clients = [(); 8].map(|()| backend.client());
    for owners in [[0, 1, 2, 3, 4, 5, 6, 7], [0; 8], [0, 1, 0, 1, 1, 0, 2, 0]] {
        let path = unique_path("any");
        let mut queue = enqueue_holders(&clients[0], &path, 3, &owners.map(|i| clients[i].clone()));
        assert_eq!(get_hold_flags(&clients[0], &path), [0, 1, 2, 3, 4, 5, 6, 7].map(|i| i < 3));
        for released_index in [1, 2, 0, 2, 2] {
            assert_granted(&queue, 3);
            queue.remove(released_index).release();
        }
        assert_granted(&queue, 3);
    }
}

fn freed_permit_wakes_a_constant_number_of_waiters(backend: &TestBackend) {
    let (clients, path) = ([(); 24].map(|()| backend.client()), unique_path("herd"));
    let mut queue = enqueue_holders(&clients[0], &path, 8, &clients);
    assert_granted(&queue, 8);
    // Waiters poll the queue periodically, which must not leave each of them with a watch.
    thread::sleep(Duration::from_secs(3));
    let events = || clients.each_ref().map(|client| client.stats().watch_events);
    for released_index in [0, 7, 3, 5] {
        let before = events();
        queue.remove(released_index).release();
        assert_granted(&queue, 8);
        let woken = events().iter().zip(before).filter(|&(&now, before)| now > before).count();
        // The releasing client, the granted waiter, and the waiters before and after that one. A few
        // events of the previous release may arrive late. A herd would be 16 clients.
        assert!((1..=6).contains(&woken), "{woken} of 24 clients were woken");
    }
}

fn permit_limit_is_never_exceeded(backend: &TestBackend) {
    let (clients, path) = ([(); 3].map(|()| backend.client()), unique_path("limit"));
    let holder_count = Arc::new(AtomicU32::new(0));
    let tasks = [0, 0, 0, 0, 1, 1, 1, 2, 2].map(|i| {
        let (semaphore, holder_count) =
            (ZkSemaphore::new(&clients[i], &path, 3).unwrap(), holder_count.clone());
        let hold_once = move |_| {
            let permit = semaphore.acquire().unwrap();
            let concurrency = holder_count.fetch_add(1, SeqCst) + 1;
            permit.hold_for(Duration::from_millis(5)).unwrap();
            holder_count.fetch_sub(1, SeqCst);
            concurrency
        };
        Task::spawn(move || (0..15).map(hold_once).max().unwrap())
    });
    let concurrencies = tasks.map(Task::join);
    assert!(concurrencies.iter().all(|&concurrency| concurrency <= 3), "{concurrencies:?}");
}

fn one_thread_may_take_every_permit_but_no_more(backend: &TestBackend) {
    let semaphore = ZkSemaphore::new(&backend.client(), unique_path("all-permits"), 2).unwrap();
    let attempts = Task::spawn(move || {
        let _permits = [semaphore.acquire().unwrap(), semaphore.acquire().unwrap()];
        assert_busy(|| semaphore.try_acquire());
        semaphore.acquire().err()
    });
    assert_eq!(attempts.join(), Some(Error::Deadlock));
}

fn different_permit_count_returns_mismatch_error(backend: &TestBackend) {
    let (client, path) = (backend.client(), unique_path("disagree"));
    let holder = enqueue_holders(&client, &path, 2, std::slice::from_ref(&client));
    assert_granted(&holder, 1);
    for (other, ours) in [(backend.client(), 5), (backend.client(), 1), (client.clone(), 3)] {
        let semaphore = ZkSemaphore::new(&other, &path, ours).unwrap();
        let mismatch = Error::PermitMismatch { path: path.clone(), ours, theirs: 2 };
        assert_eq!(semaphore.try_acquire().err(), Some(TryLockError::Error(mismatch.clone())));
        assert_eq!(Task::spawn(move || semaphore.acquire().err()).join(), Some(mismatch));
        wait_for_contenders(&client, &path, 1);
    }

    // Only the queue's nodes store the permit count, so an idle semaphore can be resized.
    holder.into_iter().for_each(Holder::release);
    let resized = ZkSemaphore::new(&client, &path, 5).unwrap();
    let _permit = assert_free(|| resized.try_acquire());
    assert_eq!(resized.contenders().unwrap()[0].mode, Mode::Permit(5));
}

fn count_must_be_from_one_to_ten_thousand(backend: &TestBackend) {
    let (client, path) = (backend.client(), unique_path("count"));
    for permits in [0, 10_001, u32::MAX] {
        let error = ZkSemaphore::new(&client, &path, permits).unwrap_err();
        assert!(
            matches!(&error, Error::InvalidInput(reason) if reason.contains("permit")),
            "{error}"
        );
    }
    ZkSemaphore::new(&client, &path, 10_000).unwrap().acquire().unwrap().ensure_held().unwrap();
}
