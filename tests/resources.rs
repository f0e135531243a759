//! A client's resource usage returns to its baseline. Each test runs in its own process.
//!
//! `ZK_MUTEX_SCALE` multiplies the sizes: 10 gives 1,000 reconnects and 100,000 paths.

// The counts come from /proc.
#![cfg(target_os = "linux")]

mod support;

use std::alloc::System;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use async_executor::LocalExecutor;
use cap::Cap;
use cpu_time::ProcessTime;
use support::{
    Admin, Relay, Server, TEST_TIMEOUT, process, round_trip, wait_until, wait_until_reconnected,
};
use zk_mutex::{Client, StoredMutex, ZkMutex};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

#[derive(Debug)]
struct ResourceUsage {
    threads: usize,
    descriptors: usize,
    heap_bytes: usize,
    watches: u64,
    nodes: u64,
}

impl ResourceUsage {
    fn measure(server: &Server) -> Self {
        let count = |directory| fs::read_dir(directory).unwrap().count();
        Self {
            watches: server.metric("zk_watch_count"),
            nodes: server.metric("zk_znode_count"),
            threads: count("/proc/self/task"),
            descriptors: count("/proc/self/fd"),
            heap_bytes: HEAP.allocated(),
        }
    }

    /// Waits until usage is at most `self`, allowing `heap_slack` bytes for tables that have grown.
    #[track_caller]
    fn wait_for_baseline(&self, description: &str, server: &Server, heap_slack: usize) {
        let start = Instant::now();
        wait_until(description, 2 * TEST_TIMEOUT, || {
            let now = Self::measure(server);
            let returned = now.threads <= self.threads
                && now.descriptors <= self.descriptors
                && compute_heap_growth(self.heap_bytes, now.heap_bytes) <= heap_slack
                && now.watches <= self.watches
                && now.nodes <= self.nodes;
            assert!(
                returned || start.elapsed() < TEST_TIMEOUT,
                "{description}: from {self:?} to {now:?}"
            );
            if returned {
                println!("{description}:\n  from {self:?}\n  to   {now:?}");
            }
            returned
        });
    }
}

/// Returns the heap growth without the `zookeeper` crate's receive buffers. Each is 2 MiB or 4 MiB,
/// depending on the last reply, and a test has at most two.
fn compute_heap_growth(before: usize, after: usize) -> usize {
    const BUFFER: usize = 2 << 20;
    let growth = after.saturating_sub(before);
    let doubled = ((growth + BUFFER / 16) / BUFFER).min(2);
    growth.saturating_sub(doubled * BUFFER)
}

fn run_in_subprocess(name: &str, test: impl FnOnce(&Server)) {
    if process::rerun_task().is_some() {
        return test(&Server::start());
    }
    let mut child = process::rerun(name, "measure").spawn().unwrap();
    let output = io::read_to_string(child.stdout.take().unwrap()).unwrap();
    print!("{output}");
    assert!(child.wait().unwrap().success() && output.contains("1 passed"));
}

fn scale_size(size: usize) -> usize {
    size * env::var("ZK_MUTEX_SCALE").map_or(1, |scale| scale.parse().expect("a whole number"))
}

fn connect(hosts: &str) -> Client {
    support::builder(hosts).connect_timeout(TEST_TIMEOUT).connect().unwrap()
}

#[test]
fn reconnects_leak_no_resources() {
    run_in_subprocess("reconnects_leak_no_resources", |server| {
        let (relay, admin) = (Relay::to(server.addr()), Admin::connect(server.hosts()));
        let predecessor = admin.create_sequential("/awaited/lock-", "");
        admin.create("/held", "");
        let without_client = ResourceUsage::measure(server);

        let client = connect(&relay.hosts());
        let mutex = |path| ZkMutex::new(&client, path, ()).unwrap();
        let (held, awaited) = (mutex("/held"), mutex("/awaited"));
        let guard = held.lock().unwrap();
        let waiter = thread::spawn(move || drop(awaited.lock().unwrap()));
        admin.wait_for_children("/awaited", 2);
        // One watch on the holder's own node, and one on the node ahead of the waiter.
        wait_until("both watch", TEST_TIMEOUT, || server.metric("zk_watch_count") >= 2);
        let with_client = ResourceUsage::measure(server);

        let reconnects = scale_size(100);
        let mut node = admin.children("/held").remove(0);
        for _ in 0..reconnects {
            relay.cut();
            node = wait_until_reconnected(&admin, "/held", &node, || round_trip(&client));
        }
        assert_eq!(guard.ensure_held(), Ok(()));
        assert!(relay.connections() > reconnects as u64);
        with_client.wait_for_baseline(&format!("after {reconnects} reconnects"), server, 32 << 10);

        admin.delete(&predecessor);
        waiter.join().unwrap();
        drop(guard);
        drop((held, client));
        without_client.wait_for_baseline("after the client is dropped", server, 64 << 10);
    });
}

#[test]
fn distinct_paths_leak_no_resources() {
    const THREADS: usize = 16;
    const CACHED_PATHS: usize = 4096;
    run_in_subprocess("distinct_paths_leak_no_resources", |server| {
        Admin::connect(server.hosts()).create("/keys", "");
        let (client, other_client) = (connect(&server.hosts()), connect(&server.hosts()));
        let lock_one = |key: usize| {
            let mutex = |client| ZkMutex::new(client, format!("/keys/{key}"), ()).unwrap();
            let ours = mutex(&client);
            let _guard = ours.lock().unwrap();
            // A waiter that times out has set a watch.
            if key.is_multiple_of(20) {
                let error = mutex(&other_client).try_lock_for(Duration::from_millis(20)).err();
                assert!(error.is_some(), "two holders");
            }
        };
        let lock_range = |keys: Range<usize>| {
            thread::scope(|scope| {
                for first in keys.start..keys.start + THREADS {
                    scope.spawn(move || (first..keys.end).step_by(THREADS).for_each(lock_one));
                }
            });
        };
        let empty = ResourceUsage::measure(server);
        // The cache of directories has its full size after these paths.
        lock_range(0..CACHED_PATHS);
        let heap_bytes = ResourceUsage::measure(server).heap_bytes;
        let idle = ResourceUsage { heap_bytes, ..empty };

        let paths = CACHED_PATHS + scale_size(10_000);
        lock_range(CACHED_PATHS..paths);
        // Each path leaves its directory, and nothing else.
        let expected = ResourceUsage { nodes: idle.nodes + paths as u64, ..idle };
        expected.wait_for_baseline(&format!("after {paths} paths"), server, 1280 << 10);
    });
}

#[test]
fn distinct_keys_leave_only_their_buckets() {
    const THREADS: usize = 16;
    const BUCKET_COUNT: u64 = 1024;
    run_in_subprocess("distinct_keys_leave_only_their_buckets", |server| {
        Admin::connect(server.hosts()).create("/keys", "");
        let client = connect(&server.hosts());
        let empty = ResourceUsage::measure(server);
        let key_count = scale_size(10_000);
        let lock_one = |key: usize| {
            drop(ZkMutex::with_key(&client, "/keys", key.to_string(), ()).unwrap().lock().unwrap());
        };
        thread::scope(|scope| {
            for first in 0..THREADS {
                scope.spawn(move || (first..key_count).step_by(THREADS).for_each(lock_one));
            }
        });
        let expected = ResourceUsage { nodes: empty.nodes + BUCKET_COUNT, ..empty };
        expected.wait_for_baseline(&format!("after {key_count} keys"), server, 640 << 10);
    });
}

#[test]
fn unused_watches_are_removed() {
    // The `zookeeper` crate cannot remove a watch.
    if support::uses_zookeeper_crate() {
        return;
    }
    run_in_subprocess("unused_watches_are_removed", |server| {
        let admin = Admin::connect(server.hosts());
        let builder = support::builder(server.hosts()).session_timeout(Duration::from_secs(6));
        let client = builder.connect_timeout(TEST_TIMEOUT).connect().unwrap();
        let start_watcher = |path: &str| {
            let mut watcher = client.watch_holders(path).unwrap();
            watcher.next_timeout(TEST_TIMEOUT).unwrap().expect("the first holders");
            watcher
        };
        let count_watches = || server.metric("zk_watch_count");
        // Leaves a watch on an idle directory, on the parent of a missing one, and on a holder.
        let abandon_watches = |key: usize| {
            admin.create(&format!("/idle/{key}"), "");
            drop(start_watcher(&format!("/idle/{key}")));
            admin.create(&format!("/parents/{key}"), "");
            drop(start_watcher(&format!("/parents/{key}/missing")));
            admin.create_sequential(&format!("/busy/{key}/lock-"), "");
            let mutex = ZkMutex::new(&client, format!("/busy/{key}"), ()).unwrap();
            assert!(mutex.try_lock_for(Duration::from_millis(5)).is_err());
        };

        // The watches of this watcher and this waiter stay in use.
        let mut watcher = start_watcher("/parents/missing");
        let predecessor = admin.create_sequential("/awaited/lock-", "");
        let mut waiter = Arc::new(ZkMutex::new(&client, "/awaited", ()).unwrap()).request();
        wait_until("both watch", TEST_TIMEOUT, || count_watches() == 2);
        let baseline = ResourceUsage::measure(server);

        let key_count = scale_size(100);
        (0..key_count).for_each(abandon_watches);
        let nodes = server.metric("zk_znode_count");
        // The crate keeps the last 1,000 paths, and its tables keep their capacity.
        let expected = ResourceUsage { nodes, ..baseline };
        expected.wait_for_baseline(&format!("after {key_count} keys"), server, key_count * 3000);

        admin.delete(&predecessor);
        drop(waiter.wait_for(TEST_TIMEOUT).unwrap());
        admin.create_sequential("/parents/missing/lock-", "");
        assert_eq!(
            watcher.next_timeout(TEST_TIMEOUT).unwrap().map(|holders| holders.len()),
            Some(1)
        );
    });
}

#[test]
fn ten_thousand_pending_requests_take_no_more_threads_than_one() {
    run_in_subprocess("ten_thousand_pending_requests_take_no_more_threads_than_one", |server| {
        let client = connect(&server.hosts());
        let mutex = Arc::new(ZkMutex::new(&client, "/lock", 0).unwrap());
        let guard = mutex.lock().unwrap();
        let executor = LocalExecutor::new();
        let start_tasks = |count| {
            let add_one = || async { *mutex.request().await.unwrap() += 1 };
            let tasks: Vec<_> = (0..count).map(|_| executor.spawn(add_one())).collect();
            (0..count).for_each(|_| assert!(executor.try_tick()));
            tasks
        };
        let wait_for_nodes = |count| {
            wait_until("all have a node", TEST_TIMEOUT, || {
                server.metric("zk_ephemerals_count") == count
            });
        };
        let threads = || ResourceUsage::measure(server).threads;

        let mut tasks = start_tasks(1);
        wait_for_nodes(2);
        let with_one = threads();
        tasks.extend(start_tasks(9_999));
        wait_for_nodes(10_001);
        // The `zookeeper` backend sends from a pool, whose threads end when they are idle.
        wait_until("no more threads run", TEST_TIMEOUT, || threads() <= with_one);

        drop(guard);
        tasks.into_iter().for_each(|task| support::block_on(executor.run(task)));
        assert_eq!(*mutex.lock().unwrap(), 10_000);
    });
}

#[test]
fn two_thousand_awaited_updates_take_no_more_threads_than_one() {
    run_in_subprocess("two_thousand_awaited_updates_take_no_more_threads_than_one", |server| {
        let client = connect(&server.hosts());
        let counter = StoredMutex::<u64>::new(&client, "/counter").unwrap();
        let guard = counter.lock().unwrap();
        let executor = LocalExecutor::new();
        let start_tasks = |count| {
            let add_one = || async { counter.request_update(|count| *count += 1).await.unwrap() };
            let tasks: Vec<_> = (0..count).map(|_| executor.spawn(add_one())).collect();
            (0..count).for_each(|_| assert!(executor.try_tick()));
            tasks
        };
        let count_threads = || ResourceUsage::measure(server).threads;

        let mut tasks = start_tasks(1);
        wait_until("the update has a node", TEST_TIMEOUT, || {
            server.metric("zk_ephemerals_count") == 2
        });
        let thread_count = count_threads();
        tasks.extend(start_tasks(1_999));
        // The `zookeeper` backend sends from a pool, whose threads end when they are idle.
        wait_until("no more threads run", TEST_TIMEOUT, || count_threads() <= thread_count);
        assert_eq!(server.metric("zk_ephemerals_count"), 2);

        drop(guard);
        tasks.into_iter().for_each(|task| support::block_on(executor.run(task)));
        assert_eq!(counter.load(), Ok(2_000));
        wait_until("no more threads run", TEST_TIMEOUT, || count_threads() <= thread_count);
    });
}

#[test]
fn outage_causes_no_busy_loop() {
    const OUTAGE: Duration = Duration::from_secs(5);
    run_in_subprocess("outage_causes_no_busy_loop", |server| {
        let relay = Relay::to(server.addr());
        let builder = support::builder(relay.hosts()).session_timeout(Duration::from_secs(4));
        let client = builder.connect_timeout(TEST_TIMEOUT).connect().unwrap();
        let mutex = ZkMutex::new(&client, "/lock", ()).unwrap();
        for (name, fault) in [("refused", Relay::refuse as fn(&Relay)), ("silent", Relay::silence)]
        {
            let guard = mutex.lock().unwrap();
            thread::scope(|scope| {
                for _ in 0..8 {
                    scope.spawn(|| drop(mutex.try_lock_for(TEST_TIMEOUT).unwrap()));
                }
                wait_until("all wait", TEST_TIMEOUT, || {
                    mutex.contenders().is_ok_and(|c| c.len() == 9)
                });
                let (start, connection_count) = (ProcessTime::now(), relay.connections());
                fault(&relay);
                thread::sleep(OUTAGE);
                let (used, attempt_count) =
                    (start.elapsed(), relay.connections() - connection_count);
                relay.heal();
                drop(guard);
                println!("{name} for {OUTAGE:?}: {used:?} of CPU, {attempt_count} connections");
                // An unoptimized build needs a few percent of a core, and a busy loop all of it.
                assert!(used < OUTAGE / 5 && attempt_count < 40 * OUTAGE.as_secs());
            });
        }
    });
}
