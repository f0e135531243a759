//! The single-node lock, where a release wakes the whole herd, against the chain of `ZkMutex`.
//!
//! Contenders loop for the whole of a case, and criterion times a number of consecutive grants, so
//! no sample includes the filling or the draining of the queue.

mod common;
mod plot;
#[path = "../tests/support/mod.rs"]
mod support;

use std::cell::LazyCell;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Barrier};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use zk_mutex::naive::NaiveMutex;
use zk_mutex::{Client, ZkMutex};

use common::shape::Shape;
use common::table;
use support::{Server, TEST_TIMEOUT};

const SAMPLES: usize = 10;
const SERVER_WARM_UP: Duration = Duration::from_secs(10);
/// The number of grants after which every contender has queued, and timing starts.
const RAMP_UP: u64 = 150;
const CLIENTS: [usize; 7] = [2, 4, 8, 16, 32, 64, 128];
const THREADS: [usize; 4] = [8, 32, 100, 300];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Recipe {
    Herd,
    Chain,
}

impl Recipe {
    const BOTH: [Self; 2] = [Self::Herd, Self::Chain];

    fn name(self) -> &'static str {
        match self {
            Self::Herd => "herd",
            Self::Chain => "chain",
        }
    }
}

/// One case's cost per acquisition.
struct Outcome {
    recipe: Recipe,
    shape: Shape,
    seconds: f64,
    requests: f64,
    events: f64,
}

struct Sample {
    time: Duration,
    grants: u64,
    requests: u64,
    events: u64,
}

/// The state that the contenders share with the timing thread.
struct SharedCounters {
    grants: AtomicU64,
    /// The grant count at which to wake `timer`.
    target_grants: AtomicU64,
    timer: Thread,
    stopping: AtomicBool,
}

impl SharedCounters {
    /// Counts a grant while `_guard` is held.
    fn count<Guard>(&self, _guard: Guard) {
        if self.grants.fetch_add(1, SeqCst) + 1 == self.target_grants.load(SeqCst) {
            self.timer.unpark();
        }
    }

    fn wait_for(&self, target_grants: u64) {
        self.target_grants.store(target_grants, SeqCst);
        while let grants = self.grants.load(SeqCst)
            && grants < target_grants
        {
            let parked = Instant::now();
            thread::park_timeout(TEST_TIMEOUT);
            let is_stuck = parked.elapsed() >= TEST_TIMEOUT && self.grants.load(SeqCst) == grants;
            assert!(!is_stuck, "no lock was granted in {TEST_TIMEOUT:?}");
        }
    }
}

/// Contenders that acquire and release locks until this value is dropped.
struct Load {
    counters: Arc<SharedCounters>,
    clients: Vec<Client>,
    threads: Vec<JoinHandle<()>>,
}

impl Load {
    fn start(server: &Server, recipe: Recipe, shape: Shape) -> Self {
        let (grants, target_grants, stopping) = Default::default();
        let counters =
            Arc::new(SharedCounters { grants, target_grants, timer: thread::current(), stopping });
        let connect = |_| support::builder(server.hosts()).connect().expect("a session");
        let clients: Vec<_> = (0..shape.clients).map(connect).collect();
        let directory = support::unique_path(recipe.name());
        let start = Arc::new(Barrier::new(shape.contenders()));
        let contend = |(client, lock): (usize, usize)| {
            let (counters, start) = (Arc::clone(&counters), Arc::clone(&start));
            let path = format!("{directory}/{lock}");
            let herd = NaiveMutex::new(&clients[client], &path, ()).expect("a valid path");
            let chain = ZkMutex::new(&clients[client], &path, ()).expect("a valid path");
            thread::spawn(move || {
                start.wait();
                while !counters.stopping.load(SeqCst) {
                    match recipe {
                        Recipe::Herd => counters.count(herd.lock().expect("the lock")),
                        Recipe::Chain => counters.count(chain.lock().expect("the lock")),
                    }
                }
            })
        };
        let threads = shape.assignments().map(contend).collect();
        counters.wait_for(RAMP_UP);
        Self { counters, clients, threads }
    }

    /// Times the next `grants` grants. The counts include any further grants before this thread
    /// wakes.
    fn sample(&self, grants: u64) -> Sample {
        let counts = || {
            let stats = self.clients.iter().map(Client::stats);
            let (requests, events) =
                stats.fold((0, 0), |sum, s| (sum.0 + s.requests, sum.1 + s.watch_events));
            (self.counters.grants.load(SeqCst), requests, events)
        };
        let (before, started) = (counts(), Instant::now());
        self.counters.wait_for(before.0 + grants);
        let (time, after) = (started.elapsed(), counts());
        Sample {
            time,
            grants: after.0 - before.0,
            requests: after.1 - before.1,
            events: after.2 - before.2,
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.counters.stopping.store(true, SeqCst);
        if !thread::panicking() {
            self.threads.drain(..).for_each(|thread| thread.join().expect("no panic"));
        }
    }
}

fn start_warm_server() -> Server {
    let server = Server::with(common::create_production_options());
    let _loads = Recipe::BOTH.map(|recipe| Load::start(&server, recipe, Shape::new(4, 8).on(8)));
    thread::sleep(SERVER_WARM_UP);
    server
}

/// Sums the samples that criterion kept: the last ones, after its warm-up.
fn summarize_samples(recipe: Recipe, shape: Shape, samples: &[Sample]) -> Option<Outcome> {
    let kept = samples.last_chunk::<SAMPLES>()?;
    let sum = |metric: fn(&Sample) -> f64| kept.iter().map(metric).sum::<f64>();
    let per_grant = |metric| sum(metric) / sum(|sample| sample.grants as f64);
    Some(Outcome {
        recipe,
        shape,
        seconds: per_grant(|sample| sample.time.as_secs_f64()),
        requests: per_grant(|sample| sample.requests as f64),
        events: per_grant(|sample| sample.events as f64),
    })
}

fn print_report(outcomes: &[Outcome]) {
    let row = |outcome: &Outcome| {
        vec![
            outcome.shape.to_string(),
            outcome.recipe.name().into(),
            table::time(outcome.seconds),
            format!("{:.0}", outcome.seconds.recip()),
            format!("{:.2}", outcome.events),
            format!("{:.2}", outcome.requests),
        ]
    };
    let header = ["Clients × threads", "Lock", "Time", "Locks/s", "Watch events", "Requests"];
    table::print("For each lock taken", &header, &outcomes.iter().map(row).collect::<Vec<_>>());
}

fn main() {
    common::start();
    let mut criterion = Criterion::default()
        .sample_size(SAMPLES)
        .warm_up_time(Duration::from_millis(700))
        .measurement_time(Duration::from_millis(2500))
        .configure_from_args();
    let server = LazyCell::new(start_warm_server);
    let groups = [
        ("uncontended", vec![Shape::new(1, 1)]),
        ("clients", CLIENTS.map(|clients| Shape::new(clients, 1)).to_vec()),
        ("threads", THREADS.map(|threads| Shape::new(1, threads)).to_vec()),
    ];
    let mut outcomes = Vec::new();
    for (name, shapes) in &groups {
        let mut group = criterion.benchmark_group(*name);
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(1));
        for (shape, recipe) in shapes.iter().flat_map(|&s| Recipe::BOTH.map(|recipe| (s, recipe))) {
            // Lazy, so that a case that is filtered out costs nothing.
            let load = LazyCell::new(|| Load::start(&server, recipe, shape));
            let mut samples = Vec::new();
            group.bench_function(BenchmarkId::new(recipe.name(), shape.contenders()), |bencher| {
                let load: &Load = &load;
                bencher.iter_custom(|grants| {
                    let sample = samples.push_mut(load.sample(grants));
                    sample.time.mul_f64(grants as f64 / sample.grants as f64)
                });
            });
            outcomes.extend(summarize_samples(recipe, shape, &samples));
        }
        group.finish();
    }
    criterion.final_summary();

    if !outcomes.is_empty() {
        print_report(&outcomes);
    }
    let cases: usize = groups.iter().map(|(_, shapes)| shapes.len() * Recipe::BOTH.len()).sum();
    if outcomes.len() == cases {
        let default = Path::new(env!("CARGO_TARGET_TMPDIR")).join("herd-vs-chain.svg");
        let file = std::env::var_os("PLOT").map_or(default, Into::into);
        plot::draw(&outcomes, &file).expect("the plot");
        println!("\nThe plot is in {}", file.display());
    }
}
