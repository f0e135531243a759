//! Other ZooKeeper client libraries, each driven through the same line protocol.
//!
//! A request is the line `acquire RECIPE PATH` or `release RECIPE PATH`. The peer answers with a
//! line once that is done.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;

use parking_lot::{Mutex, MutexGuard};
use zookeeper_client::{Acls, LockOptions, LockPrefix};

use crate::BUSY_WAIT_TIMEOUT;
use crate::support::{Admin, Server, TEST_TIMEOUT, block_on, java};

#[derive(Clone, Copy)]
pub enum Library {
    Curator,
    Kazoo,
    ZookeeperClient,
}

struct Peer {
    requests: PipeWriter,
    responses: Receiver<String>,
    process: Option<Child>,
}

/// One peer per library, shared by the tests because a JVM is slow to start. A peer exits when its
/// input is closed.
static PEERS: [Mutex<Option<Peer>>; 3] = [const { Mutex::new(None) }; 3];

impl Peer {
    fn start(library: Library) -> Self {
        let ((input, requests), (replies, output)) = (io::pipe().unwrap(), io::pipe().unwrap());
        let hosts = Server::shared().hosts();
        let command = match library {
            Library::Curator => {
                Some(java::program("tests/interop/CuratorPeer.java", &java::curator_class_path()))
            }
            Library::Kazoo => {
                let mut python = Command::new(java::PYTHON);
                python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/kazoo_peer.py"));
                Some(python)
            }
            Library::ZookeeperClient => None,
        };
        let process = if let Some(mut command) = command {
            let child = command.arg(hosts).stdin(input).stdout(output).spawn();
            Some(child.expect("start the peer: run scripts/install"))
        } else {
            thread::spawn(move || serve_with_zookeeper_client(&hosts, input, output));
            None
        };
        let (sender, responses) = mpsc::channel();
        let mut lines = BufReader::new(replies).lines().map(Result::unwrap);
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Self { requests, responses, process }
    }
}

fn serve_with_zookeeper_client(hosts: &str, input: PipeReader, mut output: PipeWriter) {
    let client = Admin::connect(hosts).client();
    let mut held = HashMap::new();
    for line in BufReader::new(input).lines().map(Result::unwrap) {
        let (verb, path) = line
            .split_once(" mutex ")
            .expect("the zookeeper-client peer supports only the mutex recipe");
        if verb == "acquire" {
            let prefix = LockPrefix::new_curator(path, "lock-").unwrap();
            let lock = block_on(client.lock(
                prefix,
                b"zookeeper-client",
                LockOptions::new(Acls::anyone_all()),
            ));
            held.insert(path.to_owned(), lock.unwrap().into_owned());
        } else {
            // Dropping the lock spawns the delete.
            block_on(async { drop(held.remove(path).unwrap()) });
        }
        writeln!(output, "done").unwrap();
    }
}

/// The locks of a peer on one path.
pub struct PeerLocks {
    peer: MutexGuard<'static, Option<Peer>>,
    path: String,
}

impl PeerLocks {
    pub fn on(library: Library, path: &str) -> Self {
        let mut peer = PEERS[library as usize].lock();
        peer.get_or_insert_with(|| Peer::start(library));
        Self { peer, path: path.to_owned() }
    }

    #[track_caller]
    pub fn acquire(&self, recipe: &str) {
        self.start_acquiring(recipe);
        self.finish_acquiring();
    }

    pub fn start_acquiring(&self, recipe: &str) {
        self.send("acquire", recipe);
    }

    /// Asserts that the peer has not acquired its lock after `BUSY_WAIT_TIMEOUT`.
    #[track_caller]
    pub fn assert_waiting(&self) {
        thread::sleep(BUSY_WAIT_TIMEOUT);
        assert_eq!(self.peer().responses.try_recv(), Err(TryRecvError::Empty));
    }

    #[track_caller]
    pub fn finish_acquiring(&self) {
        self.wait_for_response();
    }

    #[track_caller]
    pub fn release(&self, recipe: &str) {
        self.send("release", recipe);
        self.wait_for_response();
    }

    fn send(&self, verb: &str, recipe: &str) {
        writeln!(&self.peer().requests, "{verb} {recipe} {}", self.path).unwrap();
    }

    #[track_caller]
    fn wait_for_response(&self) {
        assert_eq!(self.peer().responses.recv_timeout(TEST_TIMEOUT).as_deref(), Ok("done"));
    }

    fn peer(&self) -> &Peer {
        self.peer.as_ref().expect("the peer is removed only in drop")
    }
}

/// A failed test may leave its peer waiting for a lock, so the next test gets a new one.
impl Drop for PeerLocks {
    fn drop(&mut self) {
        let failed_peer = self.peer.take_if(|_| thread::panicking());
        if let Some(mut process) = failed_peer.and_then(|peer| peer.process) {
            _ = process.kill();
            _ = process.wait();
        }
    }
}
