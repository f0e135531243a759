//! The job ends before another client can acquire the lock, and keeps running while the lock is
//! held.

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use crate::harness::{HOLD, Launch, Process, admin, run};
use crate::support::{Admin, Ensemble, Relay, Server, unique_path, wait_until_reconnected};

/// Prints a line on SIGTERM and continues, with a child that ignores SIGTERM.
const IGNORE_SIGTERM_SCRIPT: &str = "trap '' TERM; sleep 100 & trap 'echo got SIGTERM' TERM
    echo grandchild=$!. pid=$$.; wait; wait";

fn start_job_through_relay(session_timeout: &str, path: &str, script: &str) -> (Relay, Process) {
    let relay = Relay::to(Server::shared().addr());
    let options = ["--hosts", &relay.hosts(), "--session-timeout", session_timeout];
    let job = run(&options, path, script).start_holder();
    (relay, job)
}

#[test]
fn partitioned_job_gets_sigterm_and_sigkill_before_the_next_holder_starts() {
    let path = unique_path("partition");
    let (relay, job) = start_job_through_relay("16s", &path, IGNORE_SIGTERM_SCRIPT);
    let successor = job.queue_successor(&path, ["pid", "grandchild"]);
    relay.silence();
    assert_eq!(successor.wait().assert_success(), "");
    assert!(job.wait().assert_exit_code(76, &path).stdout.contains("got SIGTERM"));
}

#[test]
fn clean_exit_after_sigterm_still_gives_76() {
    let script = "trap 'echo cleaned up; exit 0' TERM; sleep 100 & echo pid=$$.; wait";
    let (relay, job) = start_job_through_relay("16s", &unique_path("cleanup"), script);
    relay.refuse();
    assert!(job.wait().assert_exit_code(76, "SIGTERM").stdout.contains("cleaned up"));
}

#[test]
fn node_deletion_kills_the_job_without_sigterm() {
    let path = unique_path("deleted");
    let job = run(&[], &path, IGNORE_SIGTERM_SCRIPT).start_holder();
    admin().delete_all(&path);
    assert!(!job.wait().assert_exit_code(76, "lost").stdout.contains("got SIGTERM"));
}

#[test]
fn job_is_killed_before_expiry_while_zk_mutex_is_stopped() {
    let path = unique_path("stopped");
    let job = run(&["--session-timeout", "4s"], &path, IGNORE_SIGTERM_SCRIPT).start_holder();
    let successor = job.queue_successor(&path, ["pid", "grandchild"]);
    job.signal(SIGSTOP);
    assert_eq!(successor.wait().assert_success(), "");
    job.signal(SIGCONT);
    job.wait().assert_exit_code(76, "lost");
}

#[test]
fn job_outlives_its_session_timeout() {
    run(&["--session-timeout", "8s"], &unique_path("long"), "sleep 9").finish().assert_success();
}

#[test]
fn job_survives_a_reset_or_unresponsive_connection() {
    let path = unique_path("reconnect");
    let (relay, job) = start_job_through_relay("15s", &path, HOLD);
    for fault in [Relay::cut, Relay::silence_open_connections] {
        let (node, connections) = (admin().children(&path).remove(0), relay.connections());
        fault(&relay);
        // The relay counts a connection when it accepts it, which is too early for the next fault
        // to affect it.
        let requests = relay.requests();
        let is_connected = || relay.connections() > connections && relay.requests() > requests;
        wait_until_reconnected(admin(), &path, &node, is_connected);
    }
    job.finish().assert_success();
}

#[test]
fn job_survives_a_leader_election() {
    let (ensemble, path) = (Ensemble::start(), unique_path("election"));
    let admin = Admin::connect(ensemble.hosts());
    // The lease must outlast a failed round of the election, which takes 5 s.
    let options = ["--hosts", &ensemble.hosts(), "--session-timeout", "60s"];
    let job = run(&options, &path, HOLD).start_holder();
    let node = admin.children(&path).remove(0);
    ensemble.kill(ensemble.leader());
    // By the time that there is a new leader, every server has dropped its connections.
    ensemble.leader();
    wait_until_reconnected(&admin, &path, &node, || {
        let stat = admin.stat(&format!("{path}/{}", admin.children(&path)[0]));
        stat.is_some_and(|stat| {
            ensemble.servers().iter().any(|server| server.serves(stat.ephemeral_owner))
        })
    });
    job.finish().assert_success();
}
