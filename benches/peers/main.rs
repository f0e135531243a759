//! Measures this library, its peers and the floor side by side, and prints Markdown tables.

#[path = "../common/mod.rs"]
mod common;
mod counters;
mod deployment;
mod driver;
mod load;
mod plan;
mod report;
#[path = "../../tests/support/mod.rs"]
mod support;
mod workers;

use std::num::NonZero;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum};

use common::table;
use driver::Driver;
use load::Load;
use plan::{Cell, Implementation, Plan, Suite, Topology, name};
use report::Entry;

/// Measures this library, Curator, zookeeper-client, kazoo and the floor on durable servers.
///
/// Each figure is the median of interleaved rounds. Requests and watch events are per acquisition,
/// from the servers' own counters. Lists are separated by commas, and replace those of the suites.
/// One cell of one implementation: --shapes 4x16 --links relay --contestants ours --warm-up 3
#[derive(Parser)]
#[command(name = "peers", bin_name = "scripts/bench", after_help = common::BACKEND_HELP)]
struct Arguments {
    /// [default: all but headline, sweep, and those from stored-shapes to notifications; or mutex if
    /// any other list is given]
    #[arg(long, alias = "suite", value_delimiter = ',')]
    suites: Vec<Suite>,
    #[arg(long = "links", alias = "link", value_delimiter = ',')]
    topologies: Vec<Topology>,
    /// CLIENTSxTHREADS or CLIENTSxTHREADS/LOCKS, such as 4x16 or 1x64/64. LOCKS can also be new (a
    /// new key each time), mixed (half new keys, half 16 hot ones) or zipf (10,000 skewed keys)
    #[arg(long, alias = "shape", value_delimiter = ',')]
    shapes: Vec<Load>,
    /// Critical sections, such as 0,100us,10ms. Under a millisecond they spin, else they sleep
    #[arg(long, alias = "hold", value_delimiter = ',', value_parser = humantime::parse_duration)]
    holds: Vec<Duration>,
    #[arg(long = "contestants", alias = "contestant", value_delimiter = ',')]
    implementations: Vec<Implementation>,
    /// A sleep between acquisitions, such as 20ms. Ratios then compare the median times of an
    /// acquire
    #[arg(long, value_parser = humantime::parse_duration)]
    pause: Option<Duration>,
    /// Another build's executable of this benchmark, to run as one more implementation
    #[arg(long, value_parser = parse_existing_file, required_if_eq("implementations", "baseline"))]
    baseline: Option<PathBuf>,
    #[arg(long, default_value = "3")]
    rounds: NonZero<usize>,
    /// The timed window of a round. It is extended to at least 100 critical sections and 50 pauses
    #[arg(long, default_value = "0.5", value_parser = parse_seconds)]
    seconds: Duration,
    /// Seconds of load for each JVM before it is measured, servers and Curator alike
    #[arg(long, default_value = "30", value_parser = parse_seconds)]
    warm_up: Duration,
    #[arg(long, hide = true)]
    worker: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn parse_seconds(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")))
}

fn parse_existing_file(text: &str) -> std::io::Result<PathBuf> {
    std::fs::canonicalize(text)
}

impl Arguments {
    /// Returns one plan for each table: a suite on one topology, with the given lists applied.
    fn plan_tables(&self) -> Vec<(Suite, Topology, Plan)> {
        let lists = self.topologies.len()
            + self.shapes.len()
            + self.holds.len()
            + self.implementations.len();
        let mut all = Suite::value_variants().to_vec();
        all.retain(
            |&suite| if lists == 0 { suite.is_in_full_run() } else { suite == Suite::Mutex },
        );
        let mut tables = Vec::new();
        for suite in given_or(&self.suites, &all) {
            let defaults = suite.plan();
            for topology in given_or(&self.topologies, &defaults.topologies) {
                let mut implementations =
                    given_or(&self.implementations, &defaults.implementations);
                if self.baseline.is_some() && !implementations.contains(&Implementation::Baseline) {
                    implementations.push(Implementation::Baseline);
                }
                implementations.retain(|implementation| {
                    let can_run = implementation.can_run(defaults.lock, topology);
                    if !can_run {
                        let (label, lock, topology) =
                            (name(*implementation), name(defaults.lock), name(topology));
                        eprintln!("skipped: {label} has no {lock} on the topology {topology}");
                    }
                    can_run
                });
                let loads = given_or(&self.shapes, &defaults.loads);
                let holds = given_or(&self.holds, &defaults.holds);
                let pause = self.pause.unwrap_or(defaults.pause);
                let plan = Plan {
                    lock: defaults.lock,
                    topologies: vec![topology],
                    loads,
                    holds,
                    pause,
                    implementations,
                };
                tables.push((suite, topology, plan));
            }
        }
        tables.retain(|(.., plan)| !plan.implementations.is_empty());
        tables
    }
}

fn given_or<T: Clone>(given: &[T], defaults: &[T]) -> Vec<T> {
    if given.is_empty() { defaults } else { given }.to_vec()
}

fn main() {
    let arguments = Arguments::parse();
    common::start();
    if arguments.worker {
        workers::serve();
    }
    let tables = arguments.plan_tables();
    if tables.is_empty() {
        Arguments::command()
            .error(ErrorKind::ArgumentConflict, "nothing is left to measure")
            .exit();
    }

    let implementations = tables.iter().flat_map(|(.., plan)| plan.implementations.iter().copied());
    let mut driver =
        Driver::start(implementations, arguments.baseline.as_deref(), arguments.warm_up);
    let started = Instant::now();
    for (suite, topology, plan) in tables {
        let title = format!("Suite {}, topology {}", name(suite), name(topology));
        let mut rows = Vec::new();
        for cell in plan.cells(topology) {
            eprintln!(
                "[{:3}s] {title}: {}, {:?}",
                started.elapsed().as_secs(),
                cell.load,
                cell.hold
            );
            let mut implementations = plan.implementations.clone();
            if arguments.implementations.is_empty() {
                implementations.retain(|implementation| implementation.is_default_for(cell.load));
            }
            implementations.retain(|&implementation| {
                let is_supported = driver.supports_cell(implementation, cell);
                if !is_supported {
                    eprintln!(
                        "skipped: {} supports only fixed locks, and no pause",
                        name(implementation)
                    );
                }
                is_supported
            });
            let entries = measure_cell(&mut driver, cell, &implementations, &arguments);
            rows.extend(report::rows(cell, &entries));
        }
        table::print(&title, report::HEADER, &rows);
    }
    eprintln!("[{:3}s] done", started.elapsed().as_secs());
}

/// Interleaves the implementations' rounds, so that a temporary slowdown of the machine affects all
/// of them.
fn measure_cell(
    driver: &mut Driver,
    cell: Cell,
    implementations: &[Implementation],
    arguments: &Arguments,
) -> Vec<Entry> {
    implementations.iter().for_each(|&implementation| driver.warm_up(implementation, cell));
    let window = arguments.seconds.max(cell.hold * 100).max(cell.pause * 50);
    let mut entries: Vec<_> = implementations
        .iter()
        .map(|&implementation| Entry { implementation, rounds: Vec::new() })
        .collect();
    for round in 0..arguments.rounds.get() {
        for offset in 0..implementations.len() {
            let entry = &mut entries[(round + offset) % implementations.len()];
            entry.rounds.push(driver.round(entry.implementation, cell, window));
        }
    }
    entries
}
