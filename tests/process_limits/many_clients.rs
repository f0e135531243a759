//! Hundreds of clients in one process, which all connect at once. They are leaked, because each drop
//! can take a second while no server answers.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use zk_mutex::ZkMutex;

use crate::run_in_subprocess;
use crate::support::{self, Ensemble, Options, Server, TEST_TIMEOUT, wait_until};

const CLIENT_COUNT: usize = 200;
const DEFAULT_SESSION_TIMEOUT: Duration = Duration::from_secs(15);

fn count_entries(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

fn raise_descriptor_limit() {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).unwrap();
}

/// Without `ZK_MUTEX_SCALE`, the session timeout allows for an election on a busy machine.
fn choose_client_count_and_timeout() -> (usize, Duration) {
    let (scale, timeout) = match env::var("ZK_MUTEX_SCALE") {
        Ok(scale) => (scale.parse().expect("a whole number"), DEFAULT_SESSION_TIMEOUT),
        Err(_) => (1, TEST_TIMEOUT),
    };
    // A connection of the `zookeeper` backend takes several threads, and megabytes of buffers.
    let divisor = if support::uses_zookeeper_crate() { 4 } else { 1 };
    (scale * CLIENT_COUNT / divisor, timeout)
}

#[test]
fn holders_keep_their_locks_through_a_leader_kill() {
    run_in_subprocess("many_clients::holders_keep_their_locks_through_a_leader_kill", || {
        raise_descriptor_limit();
        let (client_count, timeout) = choose_client_count_and_timeout();
        // With the default tick. Each half tick, a follower reports all its sessions to the leader.
        let ensemble = Ensemble::with(Options::default().tick(Duration::from_secs(2)));
        let builder = support::builder(ensemble.hosts()).session_timeout(timeout);
        let connect_lazily = |_| builder.clone().connect_lazily().unwrap();
        let clients = Vec::from_iter((0..client_count).map(connect_lazily)).leak();
        let request_lock = |(index, client)| {
            Arc::new(ZkMutex::new(client, format!("/{index}"), ()).unwrap()).request()
        };
        let requests: Vec<_> = clients.iter().enumerate().map(request_lock).collect();
        let guards = requests.into_iter().map(|mut request| request.wait_for(TEST_TIMEOUT));
        let guards = guards.collect::<Result<Vec<_>, _>>().unwrap().leak();

        let thread_count = count_entries("/proc/self/task");
        let (mut peak_thread_count, mut peak_descriptor_count) = (0, 0);
        let connection_counts = Vec::from_iter(clients.iter().map(|c| c.stats().connections));
        ensemble.kill(ensemble.leader());
        let killed_at = Instant::now();
        wait_until("each lease is renewed or lost", TEST_TIMEOUT, || {
            // Each pass takes much of a core from the clients and the servers.
            thread::sleep(Duration::from_millis(250));
            peak_thread_count = peak_thread_count.max(count_entries("/proc/self/task"));
            peak_descriptor_count = peak_descriptor_count.max(count_entries("/proc/self/fd"));
            (0..client_count).all(|index| {
                let has_reconnected = clients[index].stats().connections > connection_counts[index];
                // A lease from before the kill ends within two thirds of the timeout.
                let old_lease = (timeout * 2 / 3).saturating_sub(killed_at.elapsed());
                let is_renewed = guards[index].lease_remaining() > old_lease;
                has_reconnected && is_renewed || guards[index].ensure_held().is_err()
            })
        });

        let lost_count = guards.iter().filter(|guard| guard.ensure_held().is_err()).count();
        println!(
            "{client_count} clients recovered in {:.1?}, and {lost_count} lost their lock; threads \
             rose from {thread_count} to {peak_thread_count}, and descriptors to \
             {peak_descriptor_count}",
            killed_at.elapsed()
        );
        assert_eq!(lost_count, 0);
        assert!(support::uses_zookeeper_crate() || peak_thread_count <= thread_count);
    });
}

#[test]
fn silent_server_gets_few_attempts_and_delays_no_other_server() {
    const TEST: &str = "many_clients::silent_server_gets_few_attempts_and_delays_no_other_server";
    run_in_subprocess(TEST, || {
        raise_descriptor_limit();
        let server = Server::start();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let silent_host = listener.local_addr().unwrap().to_string();

        let start = Instant::now();
        let connect_lazily = |_| support::builder(&silent_host).connect_lazily().unwrap();
        Vec::from_iter((0..CLIENT_COUNT).map(connect_lazily)).leak();
        let mut sockets = Vec::new();
        wait_until("the server has as many attempts as clients", TEST_TIMEOUT, || {
            sockets.extend(listener.incoming().take(CLIENT_COUNT).map_while(Result::ok));
            sockets.len() >= CLIENT_COUNT
        });
        // The limit is 64 attempts at once, and then 40 a second. It starts again if this thread
        // pauses for so long that no attempt is waiting.
        let max_attempt_count = 144.0 + 40.0 * start.elapsed().as_secs_f64();
        assert!(sockets.len() as f64 <= max_attempt_count, "{} attempts", sockets.len());

        // The first host to be tried is chosen at random.
        for _ in 0..4 {
            let builder = support::builder(format!("{silent_host},{}", server.hosts()));
            builder.connect_timeout(TEST_TIMEOUT).connect().unwrap();
        }
    });
}
