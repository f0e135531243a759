//! Connections that stall, have high latency or carry only one direction.

use std::thread;
use std::time::{Duration, Instant};

use crate::crowd::{ClientGroup, Library, with_control};
use crate::support::{self, Admin, Direction, Relay, Server, TEST_TIMEOUT, unique_path};
use crate::{MAX_LEASE, SESSION_TIMEOUT, STALL_DURATION, connect_with_long_timeout, create_mutex};

with_control!(
    recovered_connection_is_used_while_new_ones_are_refused,
    repeatedly_stalled_connection_is_kept_while_new_ones_are_refused,
    connection_with_blocked_replies_is_replaced,
    connection_with_blocked_requests_is_replaced,
    dropped_connection_is_replaced_under_high_latency,
    dropped_connection_is_replaced_once_server_accepts_connections,
    stall_at_any_step_of_a_reconnect_loses_no_lock,
);

fn recovered_connection_is_used_while_new_ones_are_refused(library: Library) {
    assert_survives_relay_fault(library, |relay| {
        relay.hang_up_on(0..u64::MAX);
        stall_connections(relay, STALL_DURATION);
    });
}

fn repeatedly_stalled_connection_is_kept_while_new_ones_are_refused(library: Library) {
    assert_survives_relay_fault(library, |relay| {
        relay.hang_up_on(0..u64::MAX);
        for _ in 0..3 {
            stall_connections(relay, SESSION_TIMEOUT * 3 / 10);
            thread::sleep(Duration::from_secs(1));
        }
    });
}

fn connection_with_blocked_replies_is_replaced(library: Library) {
    assert_survives_relay_fault(library, |relay| {
        relay.silence_open_connections_toward(Direction::Client);
        thread::sleep(MAX_LEASE);
    });
}

fn connection_with_blocked_requests_is_replaced(library: Library) {
    assert_survives_relay_fault(library, |relay| {
        relay.silence_open_connections_toward(Direction::Server);
        thread::sleep(MAX_LEASE);
    });
}

fn dropped_connection_is_replaced_under_high_latency(library: Library) {
    assert_survives_relay_fault(library, |relay| {
        // A migration takes seven round trips.
        relay.set_round_trip(Duration::from_millis(if library.resumes_sessions() {
            1000
        } else {
            500
        }));
        relay.cut();
        thread::sleep(MAX_LEASE);
        relay.set_round_trip(Duration::ZERO);
    });
}

fn dropped_connection_is_replaced_once_server_accepts_connections(library: Library) {
    // The promised T/2, less some time for a busy machine.
    assert_survives_relay_fault(library, |relay| refuse_connections(relay, Duration::from_secs(7)));
}

#[test]
#[ignore = "needs an idle machine"]
fn forty_clients_survive_refused_connections_for_nearly_half_the_timeout() {
    let relay = Relay::to(Server::shared().addr());
    let (hosts, root) = (&relay.hosts(), &unique_path("refused"));
    let group = ClientGroup { library: Library::Ours, hosts, root, size: 40 };
    group.assert_survives(|| refuse_connections(&relay, Duration::from_millis(7400)));
}

fn stall_at_any_step_of_a_reconnect_loses_no_lock(library: Library) {
    let round_trip = Duration::from_millis(150);
    let stall_after = |round_trip_count| {
        assert_survives_relay_fault(library, |relay| {
            relay.set_round_trip(round_trip);
            relay.cut();
            thread::sleep(round_trip * round_trip_count + round_trip / 4);
            stall_connections(relay, Duration::from_millis(4500));
            relay.set_round_trip(Duration::ZERO);
            thread::sleep(MAX_LEASE / 2);
        });
    };
    thread::scope(|scope| {
        for round_trip_count in 0..6 {
            scope.spawn(move || stall_after(round_trip_count));
        }
    });
}

/// The waiter's requests still reach the server, where each would keep its session and node alive.
#[test]
fn waiter_without_replies_or_reconnects_does_not_block_queue() {
    const TIMEOUT: Duration = Duration::from_secs(6);
    let (server, path) = (Server::shared(), unique_path("no-replies"));
    let (admin, relay) = (Admin::connect(server.hosts()), Relay::to(server.addr()));
    let builder =
        support::builder(relay.hosts()).session_timeout(TIMEOUT).connect_timeout(TEST_TIMEOUT);
    let waiter = create_mutex(&builder.connect().unwrap(), &path);
    let other_mutex = create_mutex(&connect_with_long_timeout(&server.hosts()), &path);
    let guard = other_mutex.try_lock_for(TEST_TIMEOUT).unwrap();
    let waiting = thread::spawn(move || waiter.try_lock_for(TEST_TIMEOUT).map(drop));
    admin.wait_for_children(&path, 2);

    relay.hang_up_on(0..u64::MAX);
    relay.silence_open_connections_toward(Direction::Client);
    let blocked_at = Instant::now();
    drop(guard);
    other_mutex.try_lock_for(3 * TIMEOUT).map(drop).unwrap();
    println!("the queue was blocked for {:.1?}, with T = {TIMEOUT:?}", blocked_at.elapsed());

    relay.hang_up_on(0..0);
    waiting.join().unwrap().unwrap();
}

fn assert_survives_relay_fault(library: Library, fault: impl FnOnce(&Relay)) {
    let relay = Relay::to(Server::shared().addr());
    let group =
        ClientGroup { library, hosts: &relay.hosts(), root: &unique_path("stall"), size: 3 };
    group.assert_survives(|| fault(&relay));
}

fn refuse_connections(relay: &Relay, outage: Duration) {
    relay.hang_up_on(0..u64::MAX);
    relay.cut();
    thread::sleep(outage);
    relay.hang_up_on(0..0);
    thread::sleep(MAX_LEASE - outage);
}

fn stall_connections(relay: &Relay, duration: Duration) {
    relay.silence();
    thread::sleep(duration);
    relay.heal();
}
