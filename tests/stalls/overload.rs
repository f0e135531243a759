//! More calls than the server or the connection can handle.
//!
//! The bounds are loose enough for a busy machine. `--nocapture` shows the rates.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::load::{Call, Load};
use crate::support::{Admin, Op, Options, Relay, RelayAction, Server, TEST_TIMEOUT};
use crate::support::{unique_path, wait_until};
use crate::{CPU_LOCK, connect_with_long_timeout, create_mutex};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn lock_retries_throttled_requests() {
    // The server refuses only requests that wait in its throttler. `request_throttle_max_requests`
    // makes them wait.
    let options = Options::default()
        .jvm_arg("-Dzookeeper.throttled_op_wait_time=20")
        .jvm_arg("-Dzookeeper.request_throttle_max_requests=8")
        .jvm_arg("-Dzookeeper.request_throttle_stall_time=1");
    let server = Server::with(options);
    // On the default backend, a single client would batch its requests into too few to be
    // throttled.
    let clients: Vec<_> = (0..16).map(|_| connect_with_long_timeout(&server.hosts())).collect();
    let _cpu_guard = CPU_LOCK.write();
    // Each lock has two threads, so that listings and hand-overs are throttled too.
    let mutexes = (0..64).map(|n| create_mutex(&clients[n / 4], &format!("/t/{}", n / 2)));
    let load = Load::start(mutexes, Call::Lock);
    let mut pause_count = 0;
    wait_until("the server has throttled requests", TEST_TIMEOUT, || {
        server.pause();
        thread::sleep(SECOND / 10);
        server.resume();
        pause_count += 1;
        pause_count >= 10 && server.metric("zk_throttled_ops") >= 100
    });
    let results = load.finish();
    let throttled = server.metric("zk_throttled_ops");
    println!("{} grants, with {throttled} requests throttled", results.grants.len());
    assert!(results.grants.len() >= 64);
    wait_until("no node is left", TEST_TIMEOUT, || server.metric("zk_ephemerals_count") == 0);
}

#[test]
fn try_lock_request_cost_is_bounded_under_high_latency() {
    let relay = Relay::to(Server::shared().addr());
    let (client, root) = (connect_with_long_timeout(&relay.hosts()), unique_path("high-latency"));
    let _cpu_guard = CPU_LOCK.write();
    relay.set_round_trip(SECOND / 10);
    let measure = |call, warm_up| {
        let load =
            Load::start((0..500).map(|n| create_mutex(&client, &format!("{root}/{n}"))), call);
        wait_until("the locks are in use", TEST_TIMEOUT, || load.grants() >= 500);
        thread::sleep(warm_up);
        let (requests, grants) = (relay.requests(), load.grants());
        let rate = load.rate(3 * SECOND);
        wait_until("500 more locks are granted", TEST_TIMEOUT, || load.grants() >= grants + 500);
        let cost = (relay.requests() - requests) as f64 / (load.grants() - grants) as f64;
        load.finish();
        println!("{call:?}: {rate:.0} grants a second, at {cost:.1} requests each");
        cost
    };
    let lock_cost = measure(Call::Lock, Duration::ZERO);
    // The warm-up leaves time for a backlog of timed-out calls to build up.
    let try_lock_cost = measure(Call::TryLock { pause_after_failure: SECOND / 10 }, 3 * SECOND);
    // The test compares request counts, which depend on the machine less than rates do.
    assert!(try_lock_cost < 4.0 * lock_cost);
}

#[test]
fn timed_out_call_sends_no_create() {
    const ROUND_TRIP: Duration = Duration::from_secs(4);
    let relay = Relay::to(Server::shared().addr());
    let (client, root) = (connect_with_long_timeout(&relay.hosts()), unique_path("ended"));
    // A directory whose parents are missing is finished even for a call that has ended.
    Admin::connect(Server::shared().hosts()).create(&root, "");
    let creates = Arc::<Mutex<Vec<(Instant, String)>>>::default();
    let (recorded_creates, prefix) = (creates.clone(), root.clone());
    relay.on_request(move |request| {
        if request.op == Op::Create && request.path.starts_with(&prefix) {
            recorded_creates.lock().push((Instant::now(), request.path.to_owned()));
        }
        RelayAction::Pass
    });

    relay.set_round_trip(ROUND_TRIP);
    let first_reply = Instant::now() + ROUND_TRIP;
    thread::scope(|scope| {
        for n in 0..200 {
            let mutex = create_mutex(&client, &format!("{root}/{n}"));
            scope.spawn(move || drop(mutex.try_lock_for(SECOND / 2)));
        }
    });
    // Every request that was sent before its call timed out reaches the relay before `ended`.
    let ended = first_reply.max(Instant::now() + SECOND);
    thread::sleep(ROUND_TRIP / 2);
    relay.set_round_trip(Duration::ZERO);

    // The requests of this call queue behind any that are still pending.
    create_mutex(&client, &unique_path("ended")).try_lock_for(TEST_TIMEOUT).map(drop).unwrap();
    let creates = creates.lock();
    assert!(!creates.is_empty());
    let late: Vec<_> = creates.iter().filter(|(sent, _)| *sent > ended).collect();
    assert!(late.is_empty(), "{late:?}");
}

#[test]
fn clients_polling_one_lock_do_not_livelock() {
    let relay = Relay::to(Server::shared().addr());
    let clients: Vec<_> = (0..50).map(|_| connect_with_long_timeout(&relay.hosts())).collect();
    let path = unique_path("polled");
    let _cpu_guard = CPU_LOCK.write();
    relay.set_round_trip(Duration::from_millis(2));
    let poll = Call::TryLock { pause_after_failure: Duration::from_millis(1) };
    let load = Load::start(clients.iter().map(|client| create_mutex(client, &path)), poll);
    let rate = load.rate(3 * SECOND);
    wait_until("enough calls have ended", TEST_TIMEOUT, || load.grants() + load.failures() >= 3000);
    let results = load.finish();

    let gap = results.grants.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default();
    let (grants, failures) = (results.grants.len(), results.failures);
    println!(
        "{rate:.0} grants a second, at most {gap:.0?} apart; {grants} against {failures} failures"
    );
    assert!(failures < 300 * grants, "{grants} grants against {failures} failures");
}
