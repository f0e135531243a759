//! Server crashes, standalone and in an ensemble of three.

use std::thread;
use std::time::{Duration, Instant};

use zk_mutex::{Client, Error, ZkMutexGuard};

use crate::fixture::{
    DEFAULT_TIMEOUT, Fixture, LONG_TIMEOUT, SECOND, SHORT_TIMEOUT, acquire,
    assert_lease_ends_before_grant, connect, create_mutex, spawn_lock_once,
};
use crate::load::Load;
use crate::support::{
    Admin, Ensemble, Options, Relay, Server, Task, WAIT_TIMEOUT, block_on, round_trip, wait_until,
    wait_until_reconnected,
};

/// A session timeout whose lease outlasts an election, or the startup of three JVMs, on a loaded
/// machine.
const ELECTION_SAFE_TIMEOUT: Duration = Duration::from_secs(40);

/// Runs `fault` while three clients are under load and one of them holds another lock throughout.
/// Returns the result of unlocking that lock, and the number of short holds that were lost.
fn run_under_load(
    hosts: &str,
    timeout: Duration,
    fault: impl FnOnce(&Load, &ZkMutexGuard<'_, ()>),
) -> (Result<(), Error>, usize) {
    let clients = [(); 3].map(|()| connect(hosts, timeout));
    let long_hold = create_mutex(&clients[0], "/long");
    let (guard, load) = (acquire(&long_hold), Load::start(&clients, "/load"));
    load.wait_for_progress();
    fault(&load, &guard);
    let (losses, held) = (load.finish(), ZkMutexGuard::unlock(guard));
    let admin = Admin::connect(hosts);
    for path in ["/long", "/load"] {
        wait_until("no node is left", WAIT_TIMEOUT, || admin.children(path).is_empty());
    }
    (held, losses)
}

/// Holds `guard` for longer than `timeout`. The `zookeeper` crate handles a disconnect differently
/// once a connection has been busy for a whole session timeout.
fn hold_longer_than(timeout: Duration, guard: &ZkMutexGuard<'_, ()>) {
    assert_eq!(guard.hold_for(timeout + SECOND), Ok(()));
}

#[test]
fn holder_and_waiters_survive_20_leader_kills() {
    let ensemble = Ensemble::start();
    let (admin, path) = (Admin::connect(ensemble.hosts()), "/lock");
    let clients = [(); 3].map(|()| connect(&ensemble.hosts(), ELECTION_SAFE_TIMEOUT));
    let holder = create_mutex(&clients[0], path);
    let guard = acquire(&holder);
    let token = guard.fencing_token().unwrap();
    let queue = |(ahead, client): (usize, &Client)| {
        let waiter = spawn_lock_once(client, path);
        admin.wait_for_children(path, ahead + 1);
        waiter
    };
    let waiters: Vec<_> = (1..=6).zip(clients.iter().cycle().skip(1)).map(queue).collect();
    // A waiter whose create is unanswered at a kill gets a new sequence number.
    assert!(clients.iter().all(round_trip));
    let mut nodes = admin.children(path);

    for kill in 1..=20 {
        let (leader, lease) = (ensemble.leader(), guard.lease_remaining());
        ensemble.kill(leader);
        let killed = Instant::now();
        ensemble.leader();
        println!("election {kill} took {:?}, of a lease of {lease:?}", killed.elapsed());
        ensemble.restart(leader);
        // Every server drops its connections in an election.
        for node in &mut nodes {
            *node = wait_until_reconnected(&admin, path, node, || clients.iter().all(round_trip));
        }
        assert_eq!(admin.children(path), nodes, "after kill {kill}");
        assert_eq!(guard.ensure_held(), Ok(()), "after kill {kill}");
        assert!(!waiters.iter().any(Task::is_done), "a waiter acquired the lock after kill {kill}");
    }

    assert_eq!(guard.fencing_token(), Ok(token));
    assert_eq!(ZkMutexGuard::unlock(guard), Ok(()));
    let grants: Vec<_> = waiters.into_iter().map(Task::join).collect();
    assert!(grants.is_sorted_by(|a, b| a.at < b.at && a.token < b.token), "{grants:?}");
    assert!(grants[0].token > token);
}

#[test]
fn long_lived_clients_survive_leader_kill_and_rolling_restart() {
    let ensemble = Ensemble::start();
    // The lease must outlast a failed round of an election, which takes 5 s.
    let timeout = 2 * DEFAULT_TIMEOUT;
    let outcome = run_under_load(&ensemble.hosts(), timeout, |load, guard| {
        hold_longer_than(timeout, guard);
        let leader = ensemble.leader();
        ensemble.kill(leader);
        load.wait_for_progress();
        for server in 0..3 {
            ensemble.restart((leader + server) % 3);
            load.wait_for_progress();
        }
    });
    assert_eq!(outcome, (Ok(()), 0));
}

/// Kills all `servers`, and restarts them after `length`.
fn simulate_outage(servers: &[Server], length: Duration) {
    servers.iter().for_each(Server::kill);
    thread::sleep(length);
    servers.iter().for_each(Server::launch);
    servers.iter().for_each(Server::wait_until_serving);
}

fn join_hosts(servers: &[Server]) -> String {
    servers.iter().map(Server::hosts).collect::<Vec<_>>().join(",")
}

fn assert_short_outage_loses_no_lock(servers: &[Server]) {
    let outcome = run_under_load(&join_hosts(servers), ELECTION_SAFE_TIMEOUT, |_, _| {
        simulate_outage(servers, SECOND)
    });
    assert_eq!(outcome, (Ok(()), 0));
}

fn assert_long_outage_loses_held_locks(servers: &[Server]) {
    let (held, _) = run_under_load(&join_hosts(servers), SHORT_TIMEOUT, |_, guard| {
        hold_longer_than(SHORT_TIMEOUT, guard);
        simulate_outage(servers, SHORT_TIMEOUT + SECOND);
    });
    assert_eq!(held, Err(Error::Lost));
}

#[test]
fn short_ensemble_outage_loses_no_lock() {
    assert_short_outage_loses_no_lock(Ensemble::start().servers());
}

#[test]
fn short_standalone_outage_loses_no_lock() {
    assert_short_outage_loses_no_lock(&[Server::start()]);
}

/// A relay recovers immediately, so this test can use a shorter timeout than a JVM restart needs.
#[test]
fn long_lived_clients_survive_short_outage() {
    let server = Server::start();
    let relay = Relay::to(server.addr());
    let outcome = run_under_load(&relay.hosts(), 2 * SHORT_TIMEOUT, |_, guard| {
        hold_longer_than(2 * SHORT_TIMEOUT, guard);
        relay.refuse();
        assert_eq!(guard.hold_for(SECOND), Ok(()));
        relay.heal();
    });
    assert_eq!(outcome, (Ok(()), 0));
}

#[test]
fn long_ensemble_outage_loses_held_locks_and_waiters_continue() {
    assert_long_outage_loses_held_locks(Ensemble::start().servers());
}

#[test]
fn long_standalone_outage_loses_held_locks_and_waiters_continue() {
    assert_long_outage_loses_held_locks(&[Server::start()]);
}

#[test]
fn follower_without_a_quorum_renews_no_lease() {
    // The follower serves for a minute without its leader.
    let ensemble = Ensemble::partitionable(Options::default().config("syncLimit=300"));
    let (leader, follower) = (ensemble.leader(), (ensemble.leader() + 1) % 3);
    let stale = ensemble.servers()[follower].hosts();
    let fixture = Fixture::on(&ensemble.servers()[leader], LONG_TIMEOUT);
    let reader = Admin::connect(&stale).client();

    // One holder has only the follower in its host list. The other has a second host to fail over
    // to.
    fixture.relay.refuse();
    let single_host = create_mutex(&connect(&stale, SHORT_TIMEOUT), &fixture.path);
    let failover = create_mutex(
        &connect(&format!("{stale},{}", fixture.relay.hosts()), DEFAULT_TIMEOUT),
        "/free",
    );
    let (single_host_guard, failover_guard) = (acquire(&single_host), acquire(&failover));
    let single_host_node = format!("{}/{}", fixture.path, fixture.list_nodes()[0]);
    let (failover_nodes, other_waiter) =
        (fixture.admin.children("/free"), fixture.spawn_waiter(&fixture.other_client));
    fixture.relay.heal();
    ensemble.isolate(follower);

    assert_lease_ends_before_grant(&single_host_guard, other_waiter);
    let observed = block_on(reader.check_stat(&single_host_node)).unwrap();
    assert!(observed.is_some(), "the follower no longer answers from its stale copy");

    wait_until_reconnected(&fixture.admin, "/free", &failover_nodes[0], || {
        let holder = format!("/free/{}", fixture.admin.children("/free")[0]);
        // The migration may delete the node after the listing.
        let stat = fixture.admin.stat(&holder);
        stat.is_some_and(|stat| ensemble.servers()[leader].serves(stat.ephemeral_owner))
    });
    assert_eq!(ZkMutexGuard::unlock(failover_guard), Ok(()));
}
