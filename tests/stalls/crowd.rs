//! A group of clients, of this library or of kazoo, that hold and wait on default settings during a
//! fault.
//!
//! Each client holds a lock of its own. The first also holds the shared lock `gate`, for which the
//! others queue in order.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use serde::Deserialize;
use zk_mutex::Client;

use crate::support::{self, TEST_TIMEOUT, java, wait_until};
use crate::{SESSION_TIMEOUT, create_mutex};

#[derive(Clone, Copy, Debug)]
pub enum Library {
    Ours,
    Kazoo,
}

impl Library {
    /// Whether the library resumes its session on a new connection.
    pub fn resumes_sessions(self) -> bool {
        matches!(self, Self::Kazoo) || !support::uses_zookeeper_crate()
    }
}

pub struct ClientGroup<'a> {
    pub library: Library,
    pub hosts: &'a str,
    /// The parent path of all locks.
    pub root: &'a str,
    pub size: usize,
}

#[derive(Debug, Deserialize, PartialEq)]
pub struct Outcome {
    /// The number of clients that lost their own lock.
    pub lost: usize,
    /// The indexes of the clients that acquired `gate`, in the order of their grants.
    pub granted: Vec<usize>,
}

impl ClientGroup<'_> {
    #[track_caller]
    pub fn assert_survives(&self, fault: impl FnOnce()) {
        let expected = Outcome { lost: 0, granted: (1..self.size).collect() };
        assert_eq!(self.run_with_fault(fault), expected);
    }

    /// Runs `fault` once all clients hold and wait, and then releases `gate`.
    pub fn run_with_fault(&self, fault: impl FnOnce()) -> Outcome {
        let _cpu_guard = crate::CPU_LOCK.read();
        match self.library {
            Library::Ours => self.run_ours(fault),
            Library::Kazoo => self.run_kazoo(fault),
        }
    }

    fn run_ours(&self, fault: impl FnOnce()) -> Outcome {
        let connect =
            |_| support::builder(self.hosts).connect_timeout(TEST_TIMEOUT).connect().unwrap();
        let clients: Vec<_> = (0..self.size).map(connect).collect();
        assert_eq!(clients[0].session_timeout(), SESSION_TIMEOUT);
        let own_lock =
            |(index, client)| create_mutex(client, &format!("{}/own-{index}", self.root));
        let own_locks: Vec<_> = clients.iter().enumerate().map(own_lock).collect();
        let guards: Vec<_> =
            own_locks.iter().map(|m| m.try_lock_for(TEST_TIMEOUT).unwrap()).collect();
        let gate = create_mutex(&clients[0], &format!("{}/gate", self.root));
        let gate_guard = gate.try_lock_for(TEST_TIMEOUT).unwrap();
        let grants = enqueue_waiters(&clients, gate.path());

        fault();

        let released_at = Instant::now();
        drop(gate_guard);
        let next_grant = |_| grants.recv_timeout(2 * SESSION_TIMEOUT).ok();
        let granted: Vec<_> = (1..self.size).map_while(next_grant).collect();
        println!("{} granted in {:.2?}", granted.len(), released_at.elapsed());
        let lost = guards.iter().filter(|guard| guard.ensure_held().is_err()).count();
        Outcome { lost, granted }
    }

    fn run_kazoo(&self, fault: impl FnOnce()) -> Outcome {
        let kazoo = Kazoo::start(self);
        fault();
        kazoo.finish()
    }
}

/// Queues all clients but the first on `gate`. Each sends its index while it holds that lock.
fn enqueue_waiters(clients: &[Client], gate: &str) -> Receiver<usize> {
    let (sender, grants) = mpsc::channel();
    for (index, client) in clients.iter().enumerate().skip(1) {
        let (mutex, sender) = (create_mutex(client, gate), sender.clone());
        thread::spawn(move || {
            match mutex.lock() {
                Ok(_guard) => _ = sender.send(index),
                Err(error) => println!("client {index}: {error}"),
            };
        });
        // An operator's connection would count against the server's limit.
        wait_until("the client has queued", TEST_TIMEOUT, || {
            clients[0].contenders(gate).is_ok_and(|all| all.len() == index + 1)
        });
    }
    grants
}

pub struct Kazoo {
    process: Child,
    lines: Receiver<String>,
}

impl Kazoo {
    /// Returns once all clients of `group` hold and wait.
    pub fn start(group: &ClientGroup<'_>) -> Self {
        let mut process = Command::new(java::PYTHON)
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stalls/kazoo_crowd.py"))
            .args([
                group.hosts,
                group.root,
                &group.size.to_string(),
                &SESSION_TIMEOUT.as_secs().to_string(),
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("start kazoo: run scripts/install");
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || output.try_for_each(|line| sender.send(line)));
        let kazoo = Self { process, lines };
        assert_eq!(kazoo.next_line(), "ready");
        kazoo
    }

    /// Makes the first client run the script's function `operation` on a thread for each path.
    #[cfg(feature = "serde")]
    pub fn start_operation(&mut self, operation: &str, paths: &[String]) {
        self.send_line(&format!("{operation} {}", paths.join(" ")));
    }

    /// Waits for the operations, and then releases `gate`.
    pub fn finish(mut self) -> Outcome {
        self.send_line("open");
        serde_json::from_str(&self.next_line()).unwrap()
    }

    fn send_line(&mut self, line: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    fn next_line(&self) -> String {
        self.lines.recv_timeout(2 * TEST_TIMEOUT).expect("kazoo hangs, or has failed")
    }
}

impl Drop for Kazoo {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// Defines a test and its kazoo control for each function that takes a [`Library`].
macro_rules! with_control {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use crate::crowd::Library;

            #[test]
            fn ours() {
                super::$scenario(Library::Ours);
            }

            #[test]
            #[ignore = "a control"]
            fn kazoo() {
                super::$scenario(Library::Kazoo);
            }
        }
    )*};
}
pub(crate) use with_control;
