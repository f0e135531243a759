//! The queue order, the cost of a hand-over, and the contender listing.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{process, thread};

use zk_mutex::{Client, Mode, ZkMutex};

use crate::support::{Task, unique_path};
use crate::test_backend::{TestBackend, assert_increasing, enqueue};

on_both! {
    grants_follow_arrival_across_threads_and_clients,
    release_wakes_a_constant_number_of_waiters,
    contenders_list_holder_and_then_waiters,
}

/// Queues one thread for each client in `waiters` behind a holder, releases the lock, and returns
/// the order of the grants.
fn collect_grant_order(observer: &Client, waiters: &[Client]) -> Vec<usize> {
    let path = unique_path("queue");
    let first = ZkMutex::new(observer, &path, ()).unwrap();
    let guard = first.lock().unwrap();
    let order = Arc::new(Mutex::new(Vec::new()));
    let tasks: Vec<_> = (waiters.iter().enumerate())
        .map(|(index, client)| {
            let mutex = ZkMutex::new(client, &path, order.clone()).unwrap();
            enqueue(observer, &path, move || mutex.lock().unwrap().lock().unwrap().push(index))
        })
        .collect();
    drop(guard);
    tasks.into_iter().for_each(Task::join);
    order.lock().unwrap().clone()
}

fn grants_follow_arrival_across_threads_and_clients(backend: &TestBackend) {
    let clients = [backend.client(), backend.client(), backend.client()];
    // Consecutive waiters of one client would expose an out-of-order hand-over to a local thread.
    let waiters = [0, 0, 1, 0, 2, 2, 2, 1, 0, 1, 1, 2, 0, 0].map(|i| clients[i].clone());
    assert_eq!(collect_grant_order(&clients[0], &waiters), Vec::from_iter(0..waiters.len()));
}

fn release_wakes_a_constant_number_of_waiters(backend: &TestBackend) {
    let waiters: Vec<_> = (0..24).map(|_| backend.client()).collect();
    assert_increasing(&collect_grant_order(&backend.client(), &waiters));
    let events: Vec<_> = waiters.iter().map(|client| client.stats().watch_events).collect();
    // Each waiter watches two predecessors, and possibly its own node. With a herd effect, the last
    // would get 24 events.
    assert!(events.iter().all(|&count| count <= 3), "{events:?}");
    assert!(events.iter().sum::<u64>() > 0);
}

fn contenders_list_holder_and_then_waiters(backend: &TestBackend) {
    let (client, path) = (backend.client(), unique_path("contenders"));
    let mutex = ZkMutex::new(&client, &path, ()).unwrap();
    assert!(mutex.contenders().unwrap().is_empty());

    let start = SystemTime::now() - Duration::from_secs(1);
    let (guard, line) = (mutex.lock().unwrap(), line!());
    let other_lock = ZkMutex::new(&backend.client(), &path, ()).unwrap();
    let waiter = enqueue(&client, &path, move || drop(other_lock.lock().unwrap()));

    let [first, second] = <[_; 2]>::try_from(mutex.contenders().unwrap()).unwrap();
    assert_eq!((first.holds, second.holds), (true, false));
    assert_eq!((first.mode, second.mode), (Mode::Exclusive, Mode::Exclusive));
    assert!(first.sequence < second.sequence);
    assert!(first.name.ends_with(&format!("-lock-{:010}", first.sequence)), "{first:?}");
    assert_ne!(first.session.unwrap(), second.session.unwrap());
    assert!((start..=SystemTime::now()).contains(&first.queued_at.unwrap()), "{first:?}");
    let owner = first.owner.unwrap();
    assert_eq!(owner.host, gethostname::gethostname().to_string_lossy());
    assert_eq!(owner.pid, process::id());
    assert_eq!(Some(owner.thread.as_str()), thread::current().name());
    assert!(owner.caller.starts_with(&format!("{}:{line}", file!())), "{owner:?}");

    drop(guard);
    waiter.join();
    assert!(mutex.contenders().unwrap().is_empty());
}
