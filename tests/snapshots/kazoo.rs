//! The control: kazoo keeps its lock directories, and the same hand-over leaves its lock intact.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::fixture::Fixture;
use crate::support::{TEST_TIMEOUT, java, wait_until};

const LOCK_PATH: &str = "/locks/job";

/// A process with one kazoo `Lock` on [`LOCK_PATH`].
struct KazooLock {
    process: Child,
    replies: Receiver<String>,
}

impl KazooLock {
    /// Starts the process, and has it call `acquire`.
    fn request(hosts: &str) -> Self {
        let mut process = Command::new(java::PYTHON)
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/kazoo_peer.py"), hosts])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("start kazoo: run scripts/install");
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        let lock = Self { process, replies };
        lock.send_command("acquire");
        lock
    }

    fn send_command(&self, verb: &str) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{verb} default {LOCK_PATH}").unwrap();
    }

    #[track_caller]
    fn wait_for_reply(&self) {
        assert_eq!(self.replies.recv_timeout(TEST_TIMEOUT).as_deref(), Ok("done"));
    }
}

impl Drop for KazooLock {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn kazoo_handover_during_snapshot_excludes_waiter_after_restart() {
    let fixture = Fixture::start();
    let hosts = fixture.relay.hosts();
    let first_holder = KazooLock::request(&hosts);
    first_holder.wait_for_reply();

    let snapshot = fixture.start_snapshot();
    first_holder.send_command("release");
    first_holder.wait_for_reply();
    let second_holder = KazooLock::request(&hosts);
    second_holder.wait_for_reply();
    let waiter = KazooLock::request(&hosts);
    let waiter_node = fixture.admin.wait_for_children(LOCK_PATH, 2).remove(1);
    let waiter_session = fixture.admin.owner(&format!("{LOCK_PATH}/{waiter_node}"));
    snapshot.finish();

    fixture.assert_restart_preserves_tree();
    wait_until("the waiter has reconnected", TEST_TIMEOUT, || {
        fixture.server.serves(waiter_session)
    });
    let early_reply = waiter.replies.recv_timeout(Duration::from_secs(1));
    assert_eq!(early_reply, Err(RecvTimeoutError::Timeout));

    second_holder.send_command("release");
    waiter.wait_for_reply();
}
