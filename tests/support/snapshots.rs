//! Pauses a server's snapshot, so that a test decides which transactions are both in the snapshot
//! and replayed on top of it.
//!
//! Each pause is one TCP connection to `PausableServer.java`:
//!
//! 1. The test sends a command byte, which the server acknowledges with one byte.
//! 2. The server sends another byte when a snapshot has written its ACL table and has paused.
//! 3. The test shuts down its sending side, which resumes the snapshot.
//! 4. The server closes the connection when the nodes are written.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::LazyLock;

use super::process::TemporaryDirectory;
use super::{MainClass, Options, Port, TEST_TIMEOUT, java};

const START_SNAPSHOT: u8 = b'S';
const AWAIT_SNAPSHOT: u8 = b'A';

/// The control port of one ensemble member.
pub struct SnapshotControl {
    port: Port,
}

/// A snapshot that has written its ACL table, and none of its nodes.
#[must_use = "call `finish`"]
pub struct PausedSnapshot {
    connection: TcpStream,
}

impl SnapshotControl {
    pub fn reserve() -> Self {
        Self { port: Port::reserve() }
    }

    /// Returns `options` changed to start the server that this value controls.
    pub fn configure_server(&self, options: Options) -> Options {
        static CLASSES: LazyLock<TemporaryDirectory> = LazyLock::new(|| {
            java::compile_source("tests/support/PausableServer.java", &java::zookeeper_class_path())
        });
        let main_class = MainClass { name: "PausableServer", directory: CLASSES.path().into() };
        Options { main_class: Some(main_class), ..options }
            .jvm_arg(format!("-Dcontrol.port={}", self.port.number()))
    }

    /// Starts a snapshot to disk, and blocks until it has paused.
    pub fn start_snapshot(&self) -> PausedSnapshot {
        self.pause_snapshot(START_SNAPSHOT, || {})
    }

    /// Calls `start_follower`, and blocks until the snapshot that this leader sends in the
    /// follower's SNAP sync has paused.
    pub fn start_snap_sync(&self, start_follower: impl FnOnce()) -> PausedSnapshot {
        self.pause_snapshot(AWAIT_SNAPSHOT, start_follower)
    }

    fn pause_snapshot(&self, command: u8, trigger: impl FnOnce()) -> PausedSnapshot {
        let mut connection = TcpStream::connect(self.port.addr()).expect("connect to control.port");
        connection.set_read_timeout(Some(TEST_TIMEOUT)).expect("set the read timeout");
        connection.write_all(&[command]).expect("send the command");
        connection.read_exact(&mut [0]).expect("the server did not acknowledge the command");
        trigger();
        connection.read_exact(&mut [0]).expect("the server did not start a snapshot");
        PausedSnapshot { connection }
    }
}

impl PausedSnapshot {
    /// Resumes the snapshot, and blocks until it is written.
    pub fn finish(mut self) {
        self.connection.shutdown(Shutdown::Write).expect("resume the snapshot");
        self.connection.read_to_end(&mut Vec::new()).expect("the snapshot did not finish");
    }
}
