//! Clients reconnect, and report a loss, in a process that can start no thread.

use std::io::{BufRead, BufReader};
use std::mem::DropGuard;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Uid, setuid};
use zk_mutex::testing::FakeEnsemble;
use zk_mutex::{Client, ClientBuilder, ZkMutex};

use crate::run_in_subprocess;
use crate::support::{self, Relay, Server, TEST_TIMEOUT};
use crate::support::{process, unique_path, wait_until};

const NOBODY: Uid = Uid::from_raw(65534);
const READY: &str = "no thread can start";
/// The name lookups of this many clients overlap, so that a pool of threads tries to grow.
const CLIENT_COUNT: usize = 16;
const REJECTION_COUNT: u64 = 6 * CLIENT_COUNT as u64;

#[test]
fn reconnect_needs_no_new_thread() {
    if let Some(hosts) = process::rerun_task() {
        return hold_locks_at_thread_limit(&support::builder(hosts));
    }
    if !support::uses_zookeeper_crate() {
        let relay = Relay::opaque(Server::shared().addr());
        let hosts = format!("localhost:{}", relay.addr().port());
        interrupt_subprocess(
            "threads::reconnect_needs_no_new_thread",
            &hosts,
            &relay,
            REJECTION_COUNT,
        );
    }
}

#[test]
#[cfg(feature = "tls")]
fn tls_reconnect_needs_no_new_thread() {
    if let Some(task) = process::rerun_task() {
        hold_locks_at_thread_limit(&create_tls_builder(&task));
        return assert_lookup_pool_can_grow();
    }
    interrupt_tls_subprocess("threads::tls_reconnect_needs_no_new_thread", REJECTION_COUNT);
}

#[test]
#[cfg(feature = "tls")]
fn tls_reconnect_follows_a_thread_shortage_in_a_blocked_pool() {
    const TEST: &str = "threads::tls_reconnect_follows_a_thread_shortage_in_a_blocked_pool";
    if let Some(task) = process::rerun_task() {
        let client = connect_client(create_tls_builder(&task));

        // Other code blocks every thread of the pool on which the crate resolves names.
        let (sender, receiver) = mpsc::channel();
        for _ in 0..4 {
            let sender = sender.clone();
            blocking::unblock(move || {
                sender.send(()).unwrap();
                thread::sleep(Duration::MAX);
            })
            .detach();
            receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        }
        let limit = forbid_new_threads();
        println!("{READY}");
        let is_reconnecting = || client.state() == zk_mutex::State::Reconnecting;
        wait_until("the connection is closed", TEST_TIMEOUT, is_reconnecting);
        drop(limit);
        return wait_until("the client reconnects", TEST_TIMEOUT, || !is_reconnecting());
    }
    interrupt_tls_subprocess(TEST, 0);
}

#[test]
fn loss_callback_needs_no_new_thread_and_delays_no_later_one() {
    const TEST: &str = "threads::loss_callback_needs_no_new_thread_and_delays_no_later_one";
    run_in_subprocess(TEST, || {
        let ensemble = FakeEnsemble::new();
        let client = ensemble.client();
        let mutexes = ["/first", "/second"].map(|path| ZkMutex::new(&client, path, ()).unwrap());
        let wait_for_blocking_callback = |mutex: &ZkMutex<()>| {
            let guard = mutex.lock().unwrap();
            let (sender, receiver) = mpsc::channel();
            guard.on_lost(move || {
                sender.send(()).unwrap();
                thread::sleep(Duration::MAX);
            });
            assert!(ensemble.delete_holder(&client, mutex.path()));
            receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        };

        let limit = forbid_new_threads();
        wait_for_blocking_callback(&mutexes[0]);
        drop(limit);
        wait_for_blocking_callback(&mutexes[1]);
    });
}

/// No thread can start until the result is dropped.
fn forbid_new_threads() -> impl Drop {
    // Temporary and idle threads exit within this time, unless they are kept alive.
    thread::sleep(Duration::from_secs(1));

    // The limit does not apply to root.
    if Uid::current().is_root() {
        setuid(NOBODY).unwrap();
    }
    let limits = getrlimit(Resource::RLIMIT_NPROC).unwrap();
    setrlimit(Resource::RLIMIT_NPROC, 1, limits.1).unwrap();
    assert!(thread::Builder::new().spawn(|| ()).is_err());
    DropGuard::new(limits, |(soft_limit, hard_limit)| {
        setrlimit(Resource::RLIMIT_NPROC, soft_limit, hard_limit).unwrap();
    })
}

/// The subprocess's task is the connection string, a space, and the CA certificate.
#[cfg(feature = "tls")]
fn interrupt_tls_subprocess(test: &str, rejection_count: u64) {
    use crate::support::secure::{SecureServer, Security};

    if !support::uses_zookeeper_crate() {
        let server = SecureServer::with(Security::default());
        let relay = Relay::opaque(server.tls_addr());
        let task = format!("localhost:{} {}", relay.addr().port(), server.authority.pem());
        interrupt_subprocess(test, &task, &relay, rejection_count);
    }
}

/// Runs `test` in a subprocess. Closes its connections, and rejects the next `rejection_count`.
fn interrupt_subprocess(test: &str, task: &str, relay: &Relay, rejection_count: u64) {
    let mut child = process::rerun(test, task).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains(READY)));

    relay.hang_up_on(relay.connections()..relay.connections() + rejection_count);
    relay.cut();
    let output: String = lines.collect();
    assert!(child.wait().unwrap().success() && output.contains("1 passed"));
}

/// `task` comes from [`interrupt_tls_subprocess`].
#[cfg(feature = "tls")]
fn create_tls_builder(task: &str) -> ClientBuilder {
    let (hosts, ca_pem) = task.split_once(' ').unwrap();
    support::builder(hosts).tls(zk_mutex::Tls::new(ca_pem))
}

fn connect_client(builder: ClientBuilder) -> Client {
    builder.session_timeout(TEST_TIMEOUT).connect_timeout(TEST_TIMEOUT).connect().unwrap()
}

fn hold_locks_at_thread_limit(builder: &ClientBuilder) {
    let clients = [(); CLIENT_COUNT].map(|()| connect_client(builder.clone()));
    let create_mutex = |client: &Client| ZkMutex::new(client, unique_path("limit"), ()).unwrap();
    let mutexes = clients.each_ref().map(create_mutex);
    let guards = mutexes.each_ref().map(|mutex| mutex.lock().unwrap());

    let _limit = forbid_new_threads();
    println!("{READY}");

    wait_until("every client reconnects", TEST_TIMEOUT, || {
        clients.iter().all(|client| client.stats().connections > 1)
    });
    for (client, guard) in clients.iter().zip(&guards) {
        drop(create_mutex(client).try_lock_for(TEST_TIMEOUT).unwrap());
        assert_eq!(guard.ensure_held(), Ok(()));
    }
}

/// Other libraries share the pool on which the crate resolves names under TLS.
#[cfg(feature = "tls")]
fn assert_lookup_pool_can_grow() {
    use std::sync::{Arc, Barrier};

    const TASK_COUNT: usize = 4 * CLIENT_COUNT;
    let barrier = Arc::new(Barrier::new(TASK_COUNT));
    let tasks = [(); TASK_COUNT].map(|()| {
        let barrier = barrier.clone();
        blocking::unblock(move || barrier.wait())
    });
    wait_until("all tasks run at once", TEST_TIMEOUT, || {
        tasks.iter().all(|task| task.is_finished())
    });
}
