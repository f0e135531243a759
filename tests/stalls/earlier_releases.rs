//! This library against the command of an earlier release, which `ZK_MUTEX_EARLIER_RELEASE` names.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::{env, thread};

use zk_mutex::{Client, StoredMutex};

use crate::support::{
    Admin, Relay, RelayAction, Server, TEST_TIMEOUT, process, unique_path, wait_until,
};
use crate::{connect_with_long_timeout, create_mutex};

const ROUND_COUNT: usize = 5;
const DISCONNECT_COUNT: usize = 3;

#[test]
#[ignore = "run by scripts/test-earlier-releases"]
fn releases_exclude_each_other_through_dropped_connections() {
    let server = Server::shared();
    let (admin, relay) = (Admin::connect(server.hosts()), Relay::to(server.addr()));
    let (client, path) = (connect_with_long_timeout(&relay.hosts()), unique_path("releases"));
    let drop_connections = || {
        for _ in 0..DISCONNECT_COUNT {
            admin.wait_for_children(&path, 2);
            let connection_count = relay.connections();
            relay.cut();
            // A contender migrates to a new node, or resumes the session that owns its node.
            let is_connected = |name: &String| {
                let stat = admin.stat(&format!("{path}/{name}"));
                stat.is_some_and(|stat| server.serves(stat.ephemeral_owner))
            };
            wait_until("both contenders have reconnected", TEST_TIMEOUT, || {
                let nodes = admin.children(&path);
                relay.connections() >= connection_count + 2
                    && nodes.len() == 2
                    && nodes.iter().all(is_connected)
            });
            create_mutex(&client, &unique_path("back"))
                .try_lock_for(TEST_TIMEOUT)
                .map(drop)
                .unwrap();
        }
    };

    let mut holder = Contender::start_earlier_release(&relay, &path);
    let mut token = holder.wait_for_token();
    for round_index in 0..2 * ROUND_COUNT {
        admin.wait_for_children(&path, 1);
        let waiter = match holder.release {
            Release::Command(_) => Contender::start_this_release(&client, &path),
            Release::Thread(..) => Contender::start_earlier_release(&relay, &path),
        };
        drop_connections();
        assert!(waiter.tokens.try_recv().is_err(), "two holders in round {round_index}");
        // This disconnect overlaps the hand-over.
        relay.cut();
        holder.release();
        let next = waiter.wait_for_token();
        assert!(next > token, "token {next} follows {token}");
        (holder, token) = (waiter, next);
    }
    holder.release();
    admin.wait_for_children(&path, 0);
}

#[test]
#[ignore = "run by scripts/test-earlier-releases"]
fn earlier_release_keeps_directories_of_this_release() {
    let server = Server::shared();
    let (admin, relay) = (Admin::connect(server.hosts()), Relay::to(server.addr()));
    let lock_with_earlier_release = |path: &str| {
        let holder = Contender::start_earlier_release(&relay, path);
        holder.wait_for_token();
        holder.release();
    };
    let parent = format!("{}/tenant", unique_path("releases"));
    let (our_directory, their_directory) = (format!("{parent}/ours"), format!("{parent}/theirs"));
    let get_czxid = |path: &str| admin.stat(path).map(|stat| stat.czxid);

    let client = connect_with_long_timeout(&server.hosts());
    drop(create_mutex(&client, &our_directory).try_lock_for(TEST_TIMEOUT).unwrap());
    client.close();
    let directory_czxid = get_czxid(&our_directory).expect("this release removed its directory");
    let parent_czxid = get_czxid(&parent);

    lock_with_earlier_release(&our_directory);
    assert_eq!(get_czxid(&our_directory), Some(directory_czxid));

    // With only its own directory below the parent, the earlier release considers the parent too.
    assert!(admin.delete(&our_directory));
    lock_with_earlier_release(&their_directory);
    assert!(!admin.exists(&their_directory), "the earlier release does not remove directories");
    assert_eq!(get_czxid(&parent), parent_czxid);
}

#[test]
#[ignore = "run by scripts/test-earlier-releases"]
fn releases_count_together_through_lost_replies() {
    const THREAD_COUNT: u64 = 4;
    const INCREMENTS_PER_THREAD: u64 = 50;
    const CUT_INTERVAL: u64 = 25;
    let program =
        env::var_os("ZK_MUTEX_EARLIER_COUNTER").expect("use scripts/test-earlier-releases");
    let (relay, path) = (Relay::to(Server::shared().addr()), unique_path("releases"));
    let mut store_count = 0_u64;
    relay.on_request(move |request| {
        store_count += u64::from(request.is_store());
        let is_cut = request.is_store() && store_count.is_multiple_of(CUT_INTERVAL);
        if is_cut { RelayAction::CutAfter } else { RelayAction::Pass }
    });
    let counter =
        StoredMutex::<u64>::new(&connect_with_long_timeout(&relay.hosts()), &path).unwrap();
    let mut child = process::create_supervised_command(program)
        .args([relay.hosts(), path])
        .args([THREAD_COUNT, INCREMENTS_PER_THREAD].map(|count| count.to_string()))
        .spawn()
        .unwrap();

    // This release adds in batches for as long as the earlier one runs.
    let mut our_count = 0;
    wait_until("the earlier release exits", 2 * TEST_TIMEOUT, || {
        for mut request in [(); 3].map(|()| counter.request_update(|count| *count += 1)) {
            request.wait_for(TEST_TIMEOUT).unwrap();
            our_count += 1;
        }
        child.try_wait().unwrap().is_some()
    });
    assert!(child.wait().unwrap().success() && relay.faults() > 0);
    assert_eq!(counter.load(), Ok(THREAD_COUNT * INCREMENTS_PER_THREAD + our_count));
}

/// Acquires the lock once, and sends its fencing token.
struct Contender {
    tokens: Receiver<i64>,
    release: Release,
}

enum Release {
    /// Holds the lock until its standard input is closed.
    Command(Child),
    /// Holds the lock until the sender is dropped.
    Thread(Sender<()>, thread::JoinHandle<()>),
}

impl Contender {
    fn start_earlier_release(relay: &Relay, path: &str) -> Self {
        let program =
            env::var_os("ZK_MUTEX_EARLIER_RELEASE").expect("use scripts/test-earlier-releases");
        let mut command = Command::new(program)
            .args(["run", path, "--", "sh", "-c", "echo $ZK_MUTEX_TOKEN; cat"])
            .env("ZK_HOSTS", relay.hosts())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(command.stdout.take().unwrap()).lines().map(Result::unwrap);
        let (sender, tokens) = mpsc::channel();
        thread::spawn(move || lines.try_for_each(|line| sender.send(line.parse().unwrap())));
        Self { tokens, release: Release::Command(command) }
    }

    fn start_this_release(client: &Client, path: &str) -> Self {
        let mutex = create_mutex(client, path);
        let ((sender, tokens), (release_sender, released)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::spawn(move || {
            let guard = mutex.lock().unwrap();
            sender.send(guard.fencing_token().unwrap()).unwrap();
            _ = released.recv();
            guard.ensure_held().unwrap();
        });
        Self { tokens, release: Release::Thread(release_sender, thread) }
    }

    #[track_caller]
    fn wait_for_token(&self) -> i64 {
        self.tokens.recv_timeout(TEST_TIMEOUT).expect("the waiter is not granted")
    }

    /// Releases the lock, and panics if it was lost.
    #[track_caller]
    fn release(self) {
        match self.release {
            Release::Command(mut command) => assert!(command.wait().unwrap().success()),
            Release::Thread(release_sender, thread) => {
                drop(release_sender);
                thread.join().unwrap();
            }
        }
    }
}
