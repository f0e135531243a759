//! 300 threads each add 1 a hundred times to a counter that only a ZooKeeper lock protects.
//!
//! It runs with `ZkMutex`, whose waiters form a chain, and with `NaiveMutex`, whose waiters wake as
//! a herd; first in one process, then in several with the counter in a file. The herd would take
//! minutes, so it is stopped early unless `--full` is given. Last, several processes count with no
//! file, in a `StoredMutex`. The program starts a temporary server, and fails unless every sum is
//! right. Run it with `scripts/demo`.

#[path = "../tests/support/mod.rs"]
mod support;

use std::error::Error;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use clap::{Parser, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use zk_mutex::naive::NaiveMutex;
use zk_mutex::{Backend, Client, StoredMutex, ZkMutex};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// How long each run of the herd lasts without `--full`.
const HERD_TIME: Duration = Duration::from_secs(5);

const STORED_PATH: &str = "/counter/stored";

/// Many threads add to a counter that only a ZooKeeper lock protects.
#[derive(Parser)]
#[command(name = "counter", bin_name = "scripts/demo")]
struct Arguments {
    /// The total number of threads, across all processes
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u32).range(1..=10_000))]
    threads: u32,
    /// The number of additions by each thread
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..))]
    additions: u32,
    /// The number of processes in the multi-process runs
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(2..=100))]
    processes: u32,
    #[arg(long, alias = "lock", default_value = "chain,herd,stored", value_delimiter = ',')]
    locks: Vec<Lock>,
    /// Let the herd finish too, which takes minutes
    #[arg(long)]
    full: bool,
    /// zookeeper-client or zookeeper
    #[arg(long, default_value_t)]
    backend: Backend,
    /// Runs this process as a child that connects to these hosts.
    #[arg(long, hide = true, requires = "file")]
    hosts: Option<String>,
    #[arg(long, hide = true, requires = "hosts")]
    file: Option<PathBuf>,
}

impl Arguments {
    fn connect(&self, hosts: &str) -> Result<Client> {
        Ok(Client::builder(hosts).backend(self.backend).connect()?)
    }

    fn expected_sum(&self) -> u64 {
        u64::from(self.threads) * u64::from(self.additions)
    }

    fn stops_early(&self, lock: Lock) -> bool {
        lock == Lock::Herd && !self.full
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Lock {
    /// ZkMutex: a release wakes the next waiter
    Chain,
    /// NaiveMutex: a release wakes every waiter, which is inherently slow
    Herd,
    /// StoredMutex::update: the counter is in ZooKeeper, and a process's waiting threads share a store
    Stored,
}

impl Lock {
    fn name(self) -> &'static str {
        match self {
            Self::Chain => "chain",
            Self::Herd => "herd",
            Self::Stored => "stored",
        }
    }
}

/// Reading and writing are separate steps, so two holders at once would lose an addition.
enum Counter {
    Memory(AtomicU64),
    File(File),
    Stored(StoredMutex<u64>),
}

impl Counter {
    /// Opens the counter that several processes share.
    fn open(client: &Client, lock: Lock, file: &Path) -> Result<Self> {
        if lock == Lock::Stored {
            return Ok(Self::Stored(StoredMutex::new(client, STORED_PATH)?));
        }
        let file = File::options().read(true).write(true).create(true).truncate(false).open(file);
        Ok(Self::File(file?))
    }

    fn read(&self) -> Result<u64> {
        let mut bytes = [0; 8];
        match self {
            Self::Memory(value) => Ok(value.load(SeqCst)),
            Self::File(file) => {
                file.read_exact_at(&mut bytes, 0)?;
                Ok(u64::from_le_bytes(bytes))
            }
            Self::Stored(mutex) => Ok(mutex.load()?),
        }
    }

    fn write(&self, new: u64) -> Result<()> {
        match self {
            Self::Memory(value) => value.store(new, SeqCst),
            Self::File(file) => file.write_all_at(&new.to_le_bytes(), 0)?,
            Self::Stored(mutex) => mutex.lock()?.store(new)?,
        }
        Ok(())
    }

    fn add_one(&self) -> Result<()> {
        let value = self.read()?;
        thread::yield_now();
        self.write(value + 1)
    }
}

/// The additions that the threads counted, and their clients' traffic with the server.
#[derive(Default, Serialize, Deserialize)]
struct Counts {
    additions: u64,
    watch_events: u64,
    requests: u64,
}

/// One row of the table.
struct Row {
    lock: Lock,
    processes: u32,
    counts: Counts,
    sum: u64,
    seconds: f64,
}

impl Row {
    const HEADING: &str =
        "lock    processes  additions      sum  seconds  locks/s  watch events/lock  requests/lock";

    fn locks_per_second(&self) -> f64 {
        self.counts.additions as f64 / self.seconds
    }

    fn print(&self) {
        let Self { processes, sum, seconds, .. } = self;
        let (name, additions) = (self.lock.name(), self.counts.additions);
        let rate = self.locks_per_second();
        let events = self.counts.watch_events as f64 / additions as f64;
        let requests = self.counts.requests as f64 / additions as f64;
        println!(
            "{name:6}  {processes:9}  {additions:9}  {sum:7}  {seconds:7.1}  {rate:7.0}  \
             {events:17.2}  {requests:13.2}"
        );
    }

    fn check(&self, arguments: &Arguments) -> Result<()> {
        let name = self.lock.name();
        let expected = if arguments.stops_early(self.lock) {
            self.counts.additions
        } else {
            arguments.expected_sum()
        };
        if expected == 0 {
            return Err(format!("the {name} made no addition in time: try --full").into());
        }
        if self.sum != expected {
            return Err(format!("the {name}'s sum is {}, not {expected}", self.sum).into());
        }
        Ok(())
    }
}

/// Runs one thread's additions. Returns their count, which is lower after a shutdown.
fn run_thread(client: &Client, lock: Lock, additions: u32, counter: &Counter) -> Result<u64> {
    // Each thread has its own mutex objects, so only the path is shared.
    let chain = ZkMutex::new(client, "/counter/chain", ())?;
    let herd = NaiveMutex::new(client, "/counter/herd", ())?;
    let stored = StoredMutex::<u64>::new(client, STORED_PATH)?;
    for completed in 0..additions {
        let locked = match lock {
            Lock::Chain => chain.lock().map(|_guard| counter.add_one()),
            Lock::Herd => herd.lock().map(|_guard| counter.add_one()),
            Lock::Stored => stored.update(|sum| *sum += 1).map(Ok),
        };
        match locked {
            Ok(added) => added?,
            Err(zk_mutex::Error::Shutdown) => return Ok(completed.into()),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(additions.into())
}

/// Runs one process's threads.
fn count_in_threads(
    client: &Client,
    lock: Lock,
    arguments: &Arguments,
    counter: &Counter,
) -> Result<Counts> {
    let work = || run_thread(client, lock, arguments.additions, counter);
    let additions = thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        if arguments.stops_early(lock) {
            scope.spawn(move || {
                let _ = ended.recv_timeout(HERD_TIME);
                client.shutdown();
            });
        }
        let threads: Vec<_> = (0..arguments.threads).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).sum::<Result<u64>>()
    })?;
    let stats = client.stats();
    Ok(Counts { additions, watch_events: stats.watch_events, requests: stats.requests })
}

/// Distributes the threads over child processes.
fn count_in_processes(
    hosts: &str,
    lock: Lock,
    arguments: &Arguments,
    file: &Path,
) -> Result<Counts> {
    let mut children = Vec::new();
    let thread_counts =
        (0..arguments.processes).map(|i| (arguments.threads + i) / arguments.processes);
    for threads in thread_counts.filter(|&threads| threads > 0) {
        let child = Command::new(env::current_exe()?)
            .args([
                "--threads",
                &threads.to_string(),
                "--additions",
                &arguments.additions.to_string(),
            ])
            .args(arguments.full.then_some("--full"))
            .args(["--backend", &arguments.backend.to_string()])
            .args(["--locks", lock.name(), "--hosts", hosts, "--file"])
            .arg(file)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        children.push(child);
    }
    let mut total = Counts::default();
    for mut child in children {
        let _stdin = child.stdin.take();
        let output = child.wait_with_output()?;
        if !output.status.success() {
            return Err(format!("a counting process failed: {}", output.status).into());
        }
        let child_counts: Counts = serde_json::from_slice(&output.stdout)?;
        total.additions += child_counts.additions;
        total.watch_events += child_counts.watch_events;
        total.requests += child_counts.requests;
    }
    Ok(total)
}

/// Shows the counter while `work` runs: on one updated line on a terminal, otherwise as periodic
/// lines.
fn with_progress<T>(counter: &Counter, expected_sum: u64, work: impl FnOnce() -> T) -> T {
    let (period, end, erase) =
        if io::stderr().is_terminal() { (200, "\r", "\x1b[K") } else { (20_000, "\n", "") };
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(period))
                == Err(RecvTimeoutError::Timeout)
            {
                eprint!("  {} of {expected_sum}{end}", counter.read().unwrap_or(0));
            }
            eprint!("{erase}");
        });
        let _running = running;
        work()
    })
}

fn run_one(
    hosts: &str,
    lock: Lock,
    processes: u32,
    arguments: &Arguments,
    file: &Path,
) -> Result<Row> {
    let client = arguments.connect(hosts)?;
    let counter = if processes == 1 {
        Counter::Memory(0.into())
    } else {
        Counter::open(&client, lock, file)?
    };
    counter.write(0)?;
    let started = Instant::now();
    let counts = with_progress(&counter, arguments.expected_sum(), || match counter {
        Counter::Memory(_) => count_in_threads(&client, lock, arguments, &counter),
        Counter::File(_) | Counter::Stored(_) => count_in_processes(hosts, lock, arguments, file),
    })?;
    let seconds = started.elapsed().as_secs_f64();
    Ok(Row {
        lock,
        processes: processes.min(arguments.threads),
        counts,
        sum: counter.read()?,
        seconds,
    })
}

/// Prints nothing unless both locks have run.
fn print_comparison(rows: &[Row]) {
    let runs_of = |lock| rows.iter().filter(move |row| row.lock == lock);
    let mut ratios = Vec::new();
    for (chain, herd) in runs_of(Lock::Chain).zip(runs_of(Lock::Herd)) {
        let ratio = chain.locks_per_second() / herd.locks_per_second();
        let unit = if chain.processes == 1 { "process" } else { "processes" };
        ratios.push(format!("{ratio:.1} times in {} {unit}", chain.processes));
    }
    if !ratios.is_empty() {
        println!("\nThe chain's speed against the herd's: {}.", ratios.join(", "));
    }
}

fn run_all(arguments: &Arguments) -> Result<()> {
    // With this many requests, the JVM's optimising compiler saves time.
    let options = support::Options::default().jvm_arg("-XX:TieredStopAtLevel=4");
    let (server, directory) =
        (support::Server::with(options), support::process::TemporaryDirectory::create());
    let (hosts, file) = (server.hosts(), directory.path().join("counter"));
    let Arguments { threads, additions, backend, .. } = arguments;
    println!("Backend: {backend}");
    println!(
        "{threads} threads add 1, {additions} times each: the sum must be {}.",
        arguments.expected_sum()
    );
    if arguments.locks.iter().any(|&lock| arguments.stops_early(lock)) {
        println!(
            "Without --full the herd stops after {HERD_TIME:?}, and its sum must equal its additions."
        );
    }
    println!("\n{}", Row::HEADING);

    let mut rows = Vec::new();
    for &lock in &arguments.locks {
        let process_counts = if lock == Lock::Stored {
            vec![arguments.processes]
        } else {
            vec![1, arguments.processes]
        };
        for processes in process_counts {
            let row = run_one(&hosts, lock, processes, arguments, &file)?;
            row.print();
            row.check(arguments)?;
            rows.push(row);
        }
    }
    print_comparison(&rows);
    Ok(())
}

fn run_child(arguments: &Arguments, hosts: &str, file: &Path) -> Result<()> {
    // This pipe closes when the parent exits. Without its server, `lock` would block indefinitely.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });
    let (client, lock) = (arguments.connect(hosts)?, arguments.locks[0]);
    let counts = count_in_threads(&client, lock, arguments, &Counter::open(&client, lock, file)?)?;
    println!("{}", serde_json::to_string(&counts)?);
    Ok(())
}

fn main() -> ExitCode {
    env_logger::init();
    let arguments = Arguments::parse();
    let outcome = match (&arguments.hosts, &arguments.file) {
        (Some(hosts), Some(file)) => run_child(&arguments, hosts, file),
        _ => run_all(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("counter: {error}");
            ExitCode::FAILURE
        }
    }
}
