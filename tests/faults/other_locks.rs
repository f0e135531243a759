//! A fault that affects one contender or lock must not block the others.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use zk_mutex::naive::NaiveMutex;
use zk_mutex::{Client, ZkSemaphore};

use crate::fixture::{Fixture, LONG_TIMEOUT, SHORT_TIMEOUT, acquire, connect, create_mutex};
use crate::support::{Op, Relay, RelayAction, Server, Task, WAIT_TIMEOUT, unique_path, wait_until};

#[test]
fn semaphore_grants_permit_behind_disconnected_waiter() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let semaphore = |client: &Client| ZkSemaphore::new(client, &fixture.path, 2).unwrap();
    let queue = |client: &Client| {
        let semaphore = semaphore(client);
        fixture.enqueue(|| Task::spawn(move || semaphore.acquire().map(drop)))
    };
    let other = Fixture::new(LONG_TIMEOUT);
    let holder = semaphore(&other.other_client);
    let permits = [holder.acquire().unwrap(), holder.acquire().unwrap()];
    let (_disconnected, behind) = (queue(&fixture.client), queue(&fixture.other_client));
    fixture.wait_until_settled();

    fixture.relay.refuse();
    drop(permits);
    assert_eq!(behind.join(), Ok(()));
    fixture.client.shutdown();
}

#[test]
fn delayed_naive_create_is_deleted_while_its_session_is_alive() {
    let fixture = Fixture::new(SHORT_TIMEOUT * 2);
    let naive = |client: &Client, path: &str| NaiveMutex::new(client, path, ()).unwrap();
    let session_keeper = naive(&fixture.client, &unique_path("keeper"));
    let _kept = session_keeper.lock().unwrap();
    fixture.admin.create(&fixture.path, "");
    let other_mutex = naive(&fixture.other_client, &fixture.path);
    let guard = other_mutex.lock().unwrap();

    fixture.relay.on_nth(1, RelayAction::Stall, |request| request.op == Op::Create);
    let late = naive(&fixture.client, &fixture.path);
    let waiter = Task::spawn(move || late.lock().map(drop));
    wait_until("the session is replaced", WAIT_TIMEOUT, || fixture.client.stats().sessions > 1);
    fixture.client.shutdown();
    assert!(waiter.join().is_err());
    drop(guard);

    let creates = || fixture.admin.stat(&fixture.path).unwrap().cversion;
    let before = creates();
    fixture.relay.heal();
    wait_until("the create is applied", WAIT_TIMEOUT, || creates() > before);
    fixture.wait_until_empty();
}

#[test]
fn fencing_token_is_read_while_other_locks_saturate_connection() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let ours = fixture.create_mutex();
    fixture.relay.set_round_trip(Duration::from_millis(50));
    let (stop, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        for _ in 0..300 {
            let (busy, stop) = (create_mutex(&fixture.client, &unique_path("busy")), &stop);
            scope.spawn(move || {
                while !stop.load(Ordering::Relaxed) && start.elapsed() < WAIT_TIMEOUT {
                    drop(busy.lock());
                }
            });
        }
        wait_until("the window is full", WAIT_TIMEOUT, || fixture.client.stats().requests > 3000);
        let token = acquire(&ours).fencing_token();
        stop.store(true, Ordering::Relaxed);
        assert!(token.is_ok() && start.elapsed() < WAIT_TIMEOUT, "{token:?}");
    });
}

#[test]
fn contenders_include_holder_that_migrates_between_listing_and_read() {
    let fixture = Fixture::new(LONG_TIMEOUT);
    let mutex = fixture.create_mutex();
    let (guard, waiter) = (acquire(&mutex), fixture.spawn_waiter(&fixture.other_client));
    let nodes = fixture.list_nodes();

    let relay = Relay::to(Server::shared().addr());
    let (observer, path) = (connect(&relay.hosts(), LONG_TIMEOUT), fixture.path.clone());
    relay.on_nth(1, RelayAction::Stall, |read| {
        read.op == Op::GetData && read.path.contains("-lock-")
    });
    let observed = Task::spawn(move || observer.contenders(&path).unwrap());
    wait_until("the read is stalled", WAIT_TIMEOUT, || relay.faults() > 0);
    fixture.relay.cut();
    let replacement_node = fixture.wait_for_replacement_node(&nodes[0]);
    relay.heal();

    let observed: Vec<_> =
        observed.join().into_iter().map(|contender| (contender.name, contender.holds)).collect();
    assert_eq!(observed, [(replacement_node, true), (nodes[1].clone(), false)]);
    drop(guard);
    waiter.join();
}
