//! `Survey::find_deadlocks`.

use std::sync::{Arc, Barrier, LazyLock, mpsc};
use std::time::Duration;

use zk_mutex::{
    BatchedMutex, Client, Deadlock, StoredMutex, ZkMutex, ZkRwLock, ZkSemaphore, lock_all,
};

use crate::support::{self, Admin, Op, Relay, RelayAction, Server, TEST_TIMEOUT, Task};
use crate::support::{unique_path, wait_until};
use crate::test_backend::{TestBackend, connect_admin};

on_both! {
    opposite_orders_are_reported_without_the_calls_behind_them,
    keys_of_one_path_form_a_cycle,
    reader_behind_a_waiting_writer_forms_a_cycle,
    reader_behind_a_writer_with_a_timeout_is_no_deadlock,
    semaphore_is_deadlocked_only_if_every_holder_is,
    permits_of_one_semaphore_form_a_cycle,
    lock_all_forms_a_cycle_with_a_call_in_another_order,
    thread_that_waits_for_itself_through_another_client_is_reported,
    call_with_a_timeout_is_no_deadlock,
    locks_that_belong_to_no_thread_are_no_deadlock,
    requests_and_updates_do_not_block_their_thread,
}

const HOUR: Duration = Duration::from_hours(1);

/// Threads with a client each, which are shut down at the end of the test.
struct Fixture<'a> {
    backend: &'a TestBackend,
    observer: Client,
    root: String,
    threads: Vec<(Client, Task<()>)>,
}

/// What a thread of a [`Fixture`] locks with.
struct Context {
    client: Client,
    root: String,
    barrier: Arc<Barrier>,
}

impl<'a> Fixture<'a> {
    fn new(backend: &'a TestBackend) -> Self {
        let (observer, root) = (backend.client(), unique_path("deadlock"));
        Self { backend, observer, root, threads: Vec::new() }
    }

    /// Runs each of `works` on a thread, and returns once there are `contender_count` contenders.
    fn spawn(&mut self, contender_count: usize, works: &[fn(&Context)]) {
        let barrier = Arc::new(Barrier::new(works.len()));
        for &work in works {
            let client = self.backend.client();
            let context = Context {
                client: client.clone(),
                root: self.root.clone(),
                barrier: barrier.clone(),
            };
            self.threads.push((client, Task::spawn(move || work(&context))));
        }
        wait_until("all calls have queued", TEST_TIMEOUT, || {
            let queues = self.observer.survey(&self.root).unwrap().queues;
            queues.iter().map(|(_, queue)| queue.len()).sum::<usize>() == contender_count
        });
    }

    fn find_deadlocks(&self) -> Vec<Deadlock> {
        self.observer.survey(&self.root).unwrap().find_deadlocks()
    }

    /// Each deadlock as its calls, in the form `held,held>awaited`.
    fn summarize_deadlocks(&self) -> Vec<Vec<String>> {
        let get_name = |path: &str, key: &Option<String>| {
            key.clone().unwrap_or_else(|| path[self.root.len() + 1..].to_owned())
        };
        let summarize = |deadlock: Deadlock| {
            let calls = deadlock.calls.iter().map(|call| {
                let held = call.held.iter().map(|(path, holder)| get_name(path, &holder.key));
                let held = held.collect::<Vec<_>>().join(",");
                format!("{held}>{}", get_name(&call.path, &call.waiter.key))
            });
            let mut calls: Vec<_> = calls.collect();
            calls.sort();
            calls
        };
        self.find_deadlocks().into_iter().map(summarize).collect()
    }
}

impl Drop for Fixture<'_> {
    fn drop(&mut self) {
        self.threads.iter().for_each(|(client, _)| client.shutdown());
        if !std::thread::panicking() {
            self.threads.drain(..).for_each(|(_, task)| task.join());
        }
    }
}

impl Context {
    fn get_path(&self, name: &str) -> String {
        format!("{}/{name}", self.root)
    }

    fn create_mutex(&self, name: &str) -> ZkMutex<()> {
        ZkMutex::new(&self.client, self.get_path(name), ()).unwrap()
    }

    fn create_rw_lock(&self) -> ZkRwLock<()> {
        ZkRwLock::new(&self.client, self.get_path("rw"), ()).unwrap()
    }

    fn create_semaphore(&self) -> ZkSemaphore {
        ZkSemaphore::new(&self.client, self.get_path("pool"), 2).unwrap()
    }

    /// Keeps `guard`, and runs `wait` once all threads have their first guard.
    fn hold_and_wait<G, R>(&self, _guard: G, wait: impl FnOnce() -> R) {
        self.barrier.wait();
        wait();
    }

    fn lock_in_order(&self, first: &str, second: &str) {
        let (first, second) = (self.create_mutex(first), self.create_mutex(second));
        self.hold_and_wait(first.lock().unwrap(), || second.lock());
    }

    fn wait_for_contenders(&self, name: &str, count: usize) {
        crate::test_backend::wait_for_contenders(&self.client, &self.get_path(name), count);
    }
}

fn opposite_orders_are_reported_without_the_calls_behind_them(backend: &TestBackend) {
    let mut fixture = Fixture::new(backend);
    fixture.spawn(
        6,
        &[
            |cx| cx.lock_in_order("a", "b"),
            |cx| {
                let (a, b) = (cx.create_mutex("a"), cx.create_mutex("b"));
                cx.hold_and_wait(b.lock().unwrap(), || {
                    cx.wait_for_contenders("a", 2);
                    a.lock()
                });
            },
            |cx| cx.lock_in_order("c", "a"),
        ],
    );
    assert_eq!(fixture.summarize_deadlocks(), [["a>b", "b>a"]]);

    let call = fixture.find_deadlocks().remove(0).calls.remove(0);
    let (waiter, holder) = (call.waiter.owner.unwrap(), call.held[0].1.owner.clone().unwrap());
    assert_eq!((waiter.pid, &waiter.thread), (std::process::id(), &holder.thread));
    assert!(waiter.caller.starts_with(file!()) && waiter.caller != holder.caller, "{waiter:?}");
}

fn keys_of_one_path_form_a_cycle(backend: &TestBackend) {
    fn lock_keys(cx: &Context, keys: [&str; 2]) {
        let [first, second] =
            keys.map(|key| ZkMutex::with_key(&cx.client, &cx.root, key, ()).unwrap());
        cx.hold_and_wait(first.lock().unwrap(), || second.lock());
    }
    let mut fixture = Fixture::new(backend);
    fixture.spawn(4, &[|cx| lock_keys(cx, ["x", "y"]), |cx| lock_keys(cx, ["y", "x"])]);
    fixture.spawn(8, &[|cx| cx.lock_in_order("a", "b"), |cx| cx.lock_in_order("b", "a")]);
    assert_eq!(fixture.summarize_deadlocks(), [["x>y", "y>x"], ["a>b", "b>a"]]);
}

/// Starts a reader that waits for `a`, and a holder of `a` that waits to read behind `writer`.
fn queue_reader_behind(backend: &TestBackend, writer: fn(&Context)) -> Fixture<'_> {
    let mut fixture = Fixture::new(backend);
    fixture.spawn(
        5,
        &[
            |cx| {
                let (lock, a) = (cx.create_rw_lock(), cx.create_mutex("a"));
                cx.hold_and_wait(lock.read().unwrap(), || a.lock());
            },
            writer,
            |cx| {
                let (lock, a) = (cx.create_rw_lock(), cx.create_mutex("a"));
                cx.hold_and_wait(a.lock().unwrap(), || {
                    cx.wait_for_contenders("rw", 2);
                    lock.read()
                });
            },
        ],
    );
    fixture
}

fn reader_behind_a_waiting_writer_forms_a_cycle(backend: &TestBackend) {
    let fixture = queue_reader_behind(backend, |cx| {
        cx.hold_and_wait((), || drop(cx.create_rw_lock().write()))
    });
    assert_eq!(fixture.summarize_deadlocks(), [[">rw", "a>rw", "rw>a"]]);
}

fn reader_behind_a_writer_with_a_timeout_is_no_deadlock(backend: &TestBackend) {
    let fixture = queue_reader_behind(backend, |cx| {
        cx.hold_and_wait((), || drop(cx.create_rw_lock().try_write_for(HOUR)));
    });
    assert_eq!(fixture.find_deadlocks(), []);
}

fn semaphore_is_deadlocked_only_if_every_holder_is(backend: &TestBackend) {
    let mut fixture = Fixture::new(backend);
    fixture.spawn(
        5,
        &[
            |cx| {
                let (pool, a) = (cx.create_semaphore(), cx.create_mutex("a"));
                cx.hold_and_wait(pool.acquire().unwrap(), || a.lock());
            },
            |cx| {
                let (pool, a) = (cx.create_semaphore(), cx.create_mutex("a"));
                cx.hold_and_wait(a.lock().unwrap(), || pool.acquire());
            },
            |cx| {
                let (pool, a) = (cx.create_semaphore(), cx.create_mutex("a"));
                cx.hold_and_wait(pool.acquire().unwrap(), || {
                    cx.wait_for_contenders("signal", 1);
                    a.lock()
                });
            },
        ],
    );
    assert_eq!(fixture.find_deadlocks(), []);

    fixture
        .spawn(7, &[|cx| _ = cx.create_mutex("signal").lock().map(|guard| guard.hold_for(HOUR))]);
    assert_eq!(fixture.summarize_deadlocks(), [["a>pool", "pool>a", "pool>a"]]);
}

fn permits_of_one_semaphore_form_a_cycle(backend: &TestBackend) {
    let acquire_twice: fn(&Context) = |cx| {
        let pool = cx.create_semaphore();
        cx.hold_and_wait(pool.acquire().unwrap(), || pool.acquire());
    };
    let mut fixture = Fixture::new(backend);
    fixture.spawn(4, &[acquire_twice; 2]);
    assert_eq!(fixture.summarize_deadlocks(), [["pool>pool"; 2]]);
}

fn lock_all_forms_a_cycle_with_a_call_in_another_order(backend: &TestBackend) {
    let mut fixture = Fixture::new(backend);
    fixture.spawn(
        4,
        &[
            |cx| {
                cx.hold_and_wait((), || {
                    drop(lock_all(&["a", "b"].map(|name| cx.create_mutex(name))))
                })
            },
            |cx| {
                let mutexes = ["b", "a"].map(|name| cx.create_mutex(name));
                cx.hold_and_wait(lock_all(&mutexes[..1]).unwrap(), || {
                    cx.wait_for_contenders("a", 1);
                    mutexes[1].lock()
                });
            },
        ],
    );
    assert_eq!(fixture.summarize_deadlocks(), [["a>b", "b>a"]]);
}

fn thread_that_waits_for_itself_through_another_client_is_reported(backend: &TestBackend) {
    let mut fixture = Fixture::new(backend);
    let path = format!("{}/a", fixture.root);
    let clients = [backend.client(), backend.client()];
    let [first, second] = clients.each_ref().map(|client| ZkMutex::new(client, &path, ()).unwrap());
    let task = Task::spawn(move || drop((first.lock().unwrap(), second.lock())));
    fixture.threads.push((clients[1].clone(), task));
    fixture.spawn(2, &[]);
    assert_eq!(fixture.summarize_deadlocks(), [["a>a"]]);
}

/// Asserts that there is no deadlock between `work` and a thread that holds `b` and waits for `a`.
fn assert_no_deadlock(backend: &TestBackend, work: fn(&Context)) {
    let mut fixture = Fixture::new(backend);
    fixture.spawn(4, &[work, |cx| cx.lock_in_order("b", "a")]);
    assert_eq!(fixture.find_deadlocks(), []);
}

fn call_with_a_timeout_is_no_deadlock(backend: &TestBackend) {
    assert_no_deadlock(backend, |cx| {
        let (a, b) = (cx.create_mutex("a"), cx.create_mutex("b"));
        cx.hold_and_wait(a.lock().unwrap(), || b.try_lock_for(HOUR));
    });
}

fn locks_that_belong_to_no_thread_are_no_deadlock(backend: &TestBackend) {
    assert_no_deadlock(backend, |cx| {
        let (a, b) = (Arc::new(cx.create_mutex("a")), cx.create_mutex("b"));
        cx.hold_and_wait(a.lock_owned().unwrap(), || b.lock());
    });
    assert_no_deadlock(backend, |cx| {
        let (a, b) = (Arc::new(cx.create_mutex("a")), cx.create_mutex("b"));
        cx.hold_and_wait(a.try_lock_owned_for(Duration::MAX).unwrap(), || b.lock());
    });
    // The node of a batch outlives its guard.
    assert_no_deadlock(backend, |cx| {
        let a =
            BatchedMutex::new(&cx.client, cx.get_path("a"), (), Duration::from_mins(1)).unwrap();
        drop(a.lock().unwrap());
        cx.hold_and_wait((), || drop(cx.create_mutex("b").lock()));
    });
}

fn requests_and_updates_do_not_block_their_thread(backend: &TestBackend) {
    assert_no_deadlock(backend, |cx| {
        let (a, b) = (cx.create_mutex("a"), Arc::new(cx.create_mutex("b")));
        let guard = a.lock().unwrap();
        cx.hold_and_wait((), || (b.request(), guard.hold_for(HOUR)));
    });
    assert_no_deadlock(backend, |cx| {
        let (a, b) =
            (cx.create_mutex("a"), StoredMutex::<u8>::new(&cx.client, cx.get_path("b")).unwrap());
        let guard = a.lock().unwrap();
        cx.hold_and_wait((), || (b.request_update(|n| *n += 1), guard.hold_for(HOUR)));
    });
}

#[test]
fn node_that_outlives_its_guard_is_no_deadlock() {
    let backend = TestBackend::fake().with_session_timeout(HOUR);
    let mut fixture = Fixture::new(&backend);
    let (client, network) = backend.client_with_network(HOUR);
    let other_client = backend.client();
    let a = ZkMutex::new(&client, format!("{}/a", fixture.root), ()).unwrap();
    let b = ZkMutex::new(&other_client, format!("{}/b", fixture.root), ()).unwrap();
    let ((held_sender, held), (resume, resume_receiver)) = (mpsc::channel(), mpsc::channel());
    let task = Task::spawn(move || {
        let guard = a.lock().unwrap();
        held_sender.send(()).unwrap();
        resume_receiver.recv().unwrap();
        zk_mutex::ZkMutexGuard::release_in_background(guard);
        drop(b.lock());
    });
    fixture.threads.push((other_client, task));
    held.recv().unwrap();
    network.cut_off();
    fixture.spawn(3, &[|cx| cx.lock_in_order("b", "a")]);
    resume.send(()).unwrap();
    fixture.spawn(4, &[]);
    assert_eq!(fixture.find_deadlocks(), []);
    network.heal();
}

/// The owner of the ephemeral nodes that tests create by hand.
static ADMIN: LazyLock<Admin> = LazyLock::new(connect_admin);

/// Creates the node of call `number` of process `pid`, and returns its path.
fn create_node(path: &str, pid: u32, number: u64, holding: &str) -> String {
    let data = format!(
        "zk-mutex host=h pid={pid} thread=t caller=f.rs:1 since=1 call={number} holding={holding}"
    );
    ADMIN.create_sequential(&format!("{path}/lock-"), data)
}

#[test]
fn lock_all_that_has_yet_to_withdraw_its_later_nodes_is_no_deadlock() {
    let root = unique_path("withdraw");
    let [a, b, c] = ["a", "b", "c"].map(|name| format!("{root}/{name}"));
    // Process 1 is in `lock_all` and blocked on `a`, so it is about to release `b` and `c`.
    let blocker = create_node(&a, 3, 1, "");
    create_node(&c, 2, 1, "");
    for (path, number, holding) in [(&a, 1, ""), (&b, 2, "1"), (&c, 3, "1,2")] {
        create_node(path, 1, number, holding);
    }
    create_node(&b, 2, 2, "1");
    let client = TestBackend::real().client();
    assert_eq!(client.survey(&root).unwrap().find_deadlocks(), []);

    assert!(ADMIN.delete(&blocker));
    let count_deadlocks = || client.survey(&root).unwrap().find_deadlocks().len();
    wait_until("the cycle is reported", TEST_TIMEOUT, || count_deadlocks() == 1);
}

#[test]
fn cycle_whose_parts_never_coexisted_is_no_deadlock() {
    let root = unique_path("torn");
    // The survey reads `b` one level after `a`.
    let (a, b) = (format!("{root}/a"), format!("{root}/deeper/b"));
    create_node(&a, 1, 1, "");
    let first_waiter = create_node(&a, 2, 2, "1");
    create_node(&b, 2, 1, "");
    let relay = Relay::to(Server::shared().addr());
    let (trigger, mut pending_change) = (format!("{root}/deeper"), Some(first_waiter));
    let (sender, receiver) = mpsc::channel();
    relay.on_request(move |request| {
        if request.op == Op::List
            && request.path.starts_with(&format!("{trigger}/"))
            && let Some(first_waiter) = pending_change.take()
        {
            assert!(ADMIN.delete(&first_waiter));
            sender.send(create_node(&b, 1, 2, "1")).unwrap();
        }
        RelayAction::Pass
    });
    let client = support::builder(relay.hosts()).connect_timeout(TEST_TIMEOUT).connect().unwrap();
    let survey = client.survey(&root).unwrap();
    assert!(receiver.try_recv().is_ok());
    assert_eq!(survey.queues.iter().map(|(_, queue)| queue.len()).collect::<Vec<_>>(), [2, 2]);
    assert_eq!(survey.find_deadlocks(), []);
}
