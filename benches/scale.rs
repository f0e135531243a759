//! What the client costs at a large size and at a tenth of it. Linux only: it reads `/proc`.
//!
//! Each case runs in a process of its own, so that its memory, threads and CPU time are those of
//! the library and its callers alone. The server and the relay stay with the parent.

mod common;
#[path = "../tests/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::process::{Command, ExitCode};
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use clap::{Parser, ValueEnum};
use cpu_time::ProcessTime;
use zk_mutex::{Client, ZkMutex};

use common::child::{Child, Parent};
use common::shape::Shape;
use common::table;
use support::{Relay, Server, TEST_TIMEOUT, wait_until};

/// How many threads share the work of the case `measure_paths`.
const PATH_THREADS: usize = 32;
/// How many locks each of the waiting cases takes, at either size.
const WAITING_LOCKS: usize = 6000;
const IDLE_TIME: Duration = Duration::from_secs(20);

/// Measures the client's CPU time, memory and threads at a large size and at a tenth of it.
#[derive(Parser)]
#[command(name = "scale", bin_name = "scripts/bench scale", after_help = common::BACKEND_HELP)]
struct Arguments {
    /// [default: all]
    #[arg(value_delimiter = ',')]
    cases: Vec<Case>,
    /// Runs one case at this size, as a child.
    #[arg(long, hide = true)]
    size: Option<usize>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// 3,000 waiting threads on one client
    Threads,
    /// 500 waiting clients
    Clients,
    /// 10,000 locks held at once, and kept through a dropped connection
    Held,
    /// 100,000 paths locked once each
    Paths,
    /// A client with nothing to do, and the time of ensure_held
    Idle,
}

impl Case {
    fn sizes(self) -> Vec<usize> {
        let size = match self {
            Self::Threads => 3000,
            Self::Clients => 500,
            Self::Held => 10_000,
            Self::Paths => 100_000,
            Self::Idle => return vec![1],
        };
        vec![size / 10, size]
    }
}

fn main() -> ExitCode {
    let Arguments { mut cases, size, .. } = Arguments::parse();
    common::start();
    if let (Some(size), [case]) = (size, &cases[..]) {
        run_case(*case, size);
        return ExitCode::SUCCESS;
    }
    if cases.is_empty() {
        cases = Case::value_variants().to_vec();
    }
    let (mut cost_rows, mut idle_rows, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    let server = Server::with(common::create_production_options());
    for (case, size) in cases.iter().flat_map(|&c| c.sizes().into_iter().map(move |s| (c, s))) {
        let rows = supervise_case(&server, case, size, &mut failures);
        if case == Case::Idle { &mut idle_rows } else { &mut cost_rows }.extend(rows);
    }
    let header =
        ["Case", "Size", "Time", "CPU a lock", "Memory", "Memory / size", "Library threads"];
    for (title, header, rows) in [
        ("At scale", &header[..], cost_rows),
        ("At rest", &["Figure", "Measured", "Target"], idle_rows),
    ] {
        if !rows.is_empty() {
            table::print(title, header, &rows);
        }
    }
    failures.iter().for_each(|failure| println!("\n{failure}"));
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs `case` in a child process, executes its commands to the server and relay, and returns its
/// rows.
fn supervise_case(
    server: &Server,
    case: Case,
    size: usize,
    failures: &mut Vec<String>,
) -> Vec<Vec<String>> {
    let name = case.to_possible_value().expect("no case is skipped").get_name().to_owned();
    eprintln!("{name}: {size}");
    let mut command = Command::new(env::current_exe().expect("this program"));
    let mut child = Child::spawn(&name, command.args([&name, "--size", &size.to_string()]));
    let relay = Relay::opaque(server.addr());
    child.send_line(&if case == Case::Held { relay.hosts() } else { server.hosts() });
    let mut rows = Vec::new();
    loop {
        match child.receive_line().as_str() {
            "done" => return rows,
            "cut" => relay.cut(),
            "wait for the queue" => {
                let is_full = || server.metric("zk_ephemerals_count") > size as u64;
                wait_until("every waiter has its node", TEST_TIMEOUT, is_full);
                child.send_line("full");
            }
            line if line.starts_with("failed") => failures.push(line.to_owned()),
            row => {
                eprintln!("  {row}");
                rows.push(row.split('\t').map(String::from).collect());
            }
        }
    }
}

fn run_case(case: Case, size: usize) {
    let parent = Parent::attach();
    let hosts = parent.receive_line();
    let connect = || support::builder(&hosts).connect().expect("a session");
    match case {
        Case::Threads => measure_waiters("waiting threads", Shape::new(1, size), connect, &parent),
        Case::Clients => measure_waiters("waiting clients", Shape::new(size, 1), connect, &parent),
        Case::Held => measure_held_locks(&connect(), size),
        Case::Paths => measure_paths(&connect(), size),
        Case::Idle => measure_idle_client(connect),
    }
    println!("done");
}

fn create_mutex(client: &Client, path: &str) -> ZkMutex<()> {
    ZkMutex::new(client, path, ()).expect("a valid path")
}

/// Queues all contenders behind one holder, and then has each acquire the lock repeatedly.
fn measure_waiters(name: &str, shape: Shape, connect: impl Fn() -> Client, parent: &Parent) {
    let size = shape.contenders();
    let memory = resident_bytes();
    let mutexes: Vec<_> =
        (0..shape.clients).map(|_| create_mutex(&connect(), "/waiting")).collect();
    let first_guard = mutexes[0].lock().expect("the lock");
    let (acquisition_count, barrier) = (WAITING_LOCKS / size, Barrier::new(size + 1));
    let contend = |mutex: &ZkMutex<()>| {
        barrier.wait();
        (0..acquisition_count).for_each(|_| drop(mutex.lock().expect("the lock")));
        barrier.wait();
        barrier.wait();
    };
    thread::scope(|scope| {
        for mutex in shape.assignments().map(|(client, _)| &mutexes[client]) {
            scope.spawn(move || contend(mutex));
        }
        // The measured memory includes the clients and the stacks of the waiting threads.
        let measurement = Measurement { memory, ..Measurement::start(size) };
        barrier.wait();
        println!("wait for the queue");
        parent.receive_line();
        drop(first_guard);
        barrier.wait();
        measurement.report(name, size, acquisition_count * size);
        barrier.wait();
    });
}

fn measure_held_locks(client: &Client, size: usize) {
    let measurement = Measurement::start(0);
    let mutexes: Vec<_> = (0..size).map(|i| create_mutex(client, &format!("/h/{i}"))).collect();
    let guards: Vec<_> = mutexes.iter().map(|mutex| mutex.lock().expect("the lock")).collect();
    measurement.report("locks held at once", size, size);

    let session = |mutex: &ZkMutex<()>| mutex.contenders().expect("a listing")[0].session;
    let old_session = session(&mutexes[0]);
    let mut measurement = Measurement { memory: measurement.memory, ..Measurement::start(0) };
    println!("cut");
    wait_until("the client has reconnected", TEST_TIMEOUT, || client.stats().connections > 1);
    measurement.started += wait_until_idle(client);
    measurement.report("kept through a dropped connection", size, size);
    let lost = guards.iter().filter(|guard| guard.ensure_held().is_err()).count();
    if lost > 0 {
        return println!("failed: {lost} of {size} locks were lost with the connection");
    }
    let is_migrating = client.stats().sessions > 1;
    if is_migrating && mutexes.iter().any(|mutex| session(mutex) == old_session) {
        println!("failed: the migration of {size} locks stalled, so its figures cover only a part");
    }
}

/// Waits until `client` sends only heartbeats, and returns the time since its last other request.
fn wait_until_idle(client: &Client) -> Duration {
    let (mut requests, mut last_busy) = (0, Instant::now());
    wait_until("the client is idle", TEST_TIMEOUT, || {
        let now = client.stats().requests;
        if now > requests + 2 {
            (requests, last_busy) = (now, Instant::now());
        }
        last_busy.elapsed() > Duration::from_secs(1)
    });
    last_busy.elapsed()
}

fn measure_paths(client: &Client, size: usize) {
    let measurement = Measurement::start(0);
    thread::scope(|scope| {
        let share = |first| {
            scope.spawn(move || {
                for i in (first..size).step_by(PATH_THREADS) {
                    drop(create_mutex(client, &format!("/paths/{i}")).lock().expect("the lock"));
                }
            })
        };
        // Unlike the end of the scope, a join waits until the thread has exited.
        let threads: Vec<_> = (0..PATH_THREADS).map(share).collect();
        threads.into_iter().for_each(|thread| thread.join().expect("no panic"));
    });
    measurement.report("paths locked once", size, size);
}

fn measure_idle_client(connect: impl Fn() -> Client) {
    let memory = resident_bytes();
    let mutex = create_mutex(&connect(), "/idle");
    drop(mutex.lock().expect("the lock"));
    let cpu = ProcessTime::now();
    thread::sleep(IDLE_TIME);
    let share = cpu.elapsed().div_duration_f64(IDLE_TIME) * 100.0;
    println!("memory of an idle client\t{}\tunder 5 MB", format_bytes(resident_bytes() - memory));
    println!("its share of a core\t{share:.3}%\tunder 0.1%");
    println!("its threads\t{}\t", count_library_threads(0));

    let guard = mutex.lock().expect("the lock");
    let (calls, started) = (10_000_000, Instant::now());
    (0..calls).for_each(|_| black_box(&guard).ensure_held().expect("a held lock"));
    println!("ensure_held\t{:?}\tunder 100 ns", started.elapsed() / calls);
}

/// The process's CPU time and memory at the start of a measurement.
struct Measurement {
    started: Instant,
    cpu: ProcessTime,
    memory: f64,
    /// The number of the case's own threads at the time of the report, excluding the main thread.
    callers: usize,
}

impl Measurement {
    fn start(callers: usize) -> Self {
        Self { started: Instant::now(), cpu: ProcessTime::now(), memory: resident_bytes(), callers }
    }

    /// Prints a row. Memory is the growth to its peak. Threads are counted before idle ones exit.
    fn report(&self, name: &str, size: usize, locks: usize) {
        let (time, cpu) = (self.started.elapsed(), self.cpu.elapsed());
        let memory = read_process_status("VmHWM") as f64 * 1024.0 - self.memory;
        let row = [
            name.to_owned(),
            size.to_string(),
            table::time(time.as_secs_f64()),
            table::time(cpu.as_secs_f64() / locks as f64),
            format_bytes(memory),
            format_bytes(memory / size as f64),
            count_library_threads(self.callers).to_string(),
        ];
        println!("{}", row.join("\t"));
    }
}

/// Counts the threads other than the callers, the main thread and the reader of standard input.
fn count_library_threads(callers: usize) -> usize {
    read_process_status("Threads") - callers - 2
}

fn resident_bytes() -> f64 {
    read_process_status("VmRSS") as f64 * 1024.0
}

fn read_process_status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").expect("Linux's /proc");
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.and_then(|value| value.split_whitespace().next()?.parse().ok()).expect("a number")
}

fn format_bytes(count: f64) -> String {
    if count < 1e6 { format!("{:.2} kB", count / 1e3) } else { format!("{:.1} MB", count / 1e6) }
}
