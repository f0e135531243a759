//! The lock counters in `Client::stats`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use zk_mutex::{BatchedMutex, Client, ZkMutex};

use crate::support::{TEST_TIMEOUT, assert_busy, unique_path};
use crate::test_backend::{BUSY_WAIT_TIMEOUT, LONG_SESSION_TIMEOUT, TestBackend};

on_both! {
    every_wait_and_hold_is_counted_once,
    batch_counts_as_one_hold,
}

/// Returns `waiters`, `holders`, `grants`, `gave_up` and `losses`.
fn get_counts(client: &Client) -> [u64; 5] {
    let stats = client.stats();
    [stats.waiters, stats.holders, stats.grants, stats.gave_up, stats.losses]
}

fn every_wait_and_hold_is_counted_once(backend: &TestBackend) {
    let (client, start) = (backend.client(), Instant::now());
    let mutex = Arc::new(ZkMutex::new(&client, unique_path("lock"), ()).unwrap());
    let guard = mutex.lock_owned().unwrap();
    let (dropped, mut next) = (mutex.request(), mutex.request());
    assert_eq!(get_counts(&client), [2, 1, 1, 0, 0]);

    drop(dropped);
    assert_busy(|| mutex.try_lock());
    assert_busy(|| mutex.try_lock_for(BUSY_WAIT_TIMEOUT));
    assert_busy(|| next.wait_for(BUSY_WAIT_TIMEOUT));
    assert_eq!(get_counts(&client), [1, 1, 1, 3, 0]);
    assert_eq!(client.stats().time_held, Duration::ZERO);

    drop(guard);
    let guard = next.wait().unwrap();
    assert_eq!(get_counts(&client), [0, 1, 2, 3, 0]);
    let stats = client.stats();
    assert!((2 * BUSY_WAIT_TIMEOUT..start.elapsed()).contains(&stats.time_held), "{stats:?}");
    assert!((2 * BUSY_WAIT_TIMEOUT..3 * start.elapsed()).contains(&stats.time_waited), "{stats:?}");

    let failed = mutex.request();
    client.close();
    assert_eq!(get_counts(&client), [0, 0, 2, 4, 1]);
    drop((guard, failed));
    assert_eq!(get_counts(&client), [0, 0, 2, 4, 1]);
}

fn batch_counts_as_one_hold(backend: &TestBackend) {
    let client = backend.client();
    let mutex = BatchedMutex::new(&client, unique_path("batch"), (), TEST_TIMEOUT).unwrap();
    (0..100).for_each(|_| drop(mutex.lock().unwrap()));
    assert_eq!(get_counts(&client), [0, 1, 1, 0, 0]);
    drop(mutex);
    assert_eq!(get_counts(&client), [0, 0, 1, 0, 0]);
}

#[test]
fn request_count_does_not_decrease_when_unsent_requests_are_cancelled() {
    let backend = TestBackend::real();
    let (client, network) = backend.client_with_network(LONG_SESSION_TIMEOUT);
    let root = unique_path("backlog");
    network.cut_off();
    // 600 requests exceed the connection's in-flight window, so the last ones stay unsent.
    let request_lock =
        |index| Arc::new(ZkMutex::new(&client, format!("{root}/{index}"), ()).unwrap()).request();
    let requests: Vec<_> = (0..600).map(request_lock).collect();
    let mut request_counts = vec![client.stats().requests];
    for request in requests.into_iter().rev() {
        drop(request);
        request_counts.push(client.stats().requests);
    }
    assert!(request_counts[0] >= 600 && request_counts.is_sorted(), "{request_counts:?}");
}
