//! Times the `zk-mutex` command from start to exit, and prints a Markdown table.

mod common;
#[path = "../tests/support/mod.rs"]
mod support;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use clap::{Parser, ValueEnum};
use zookeeper_client::CreateMode;

use common::{ROUND_TRIP, table, tree};
use support::{Admin, Relay, Server, unique_path};

const STATUS_RUNS: usize = 3;

/// Times the command from start to exit, on loopback and over a 2 ms round trip.
#[derive(Parser)]
#[command(name = "command", bin_name = "scripts/bench command", after_help = common::BACKEND_HELP)]
struct Arguments {
    /// [default: all]
    #[arg(value_delimiter = ',')]
    cases: Vec<Case>,
    /// How many times to time `run`, after as many runs to warm up the server
    #[arg(long, default_value = "100")]
    runs: NonZero<usize>,
    /// How many held locks `status` finds
    #[arg(long, default_value = "20000")]
    locks: NonZero<usize>,
    /// The build of the command to time
    #[arg(long, default_value = env!("CARGO_BIN_EXE_zk-mutex"), hide_default_value = true)]
    program: PathBuf,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// The job `true` under a free lock with a new key
    Run,
    /// A directory of locks with one holder each
    Status,
}

struct Bench {
    arguments: Arguments,
    server: Server,
    relay: Relay,
    admin: Admin,
}

fn main() {
    let arguments = Arguments::parse();
    common::start();
    let server = Server::with(common::create_production_options());
    let relay = Relay::opaque(server.addr());
    relay.set_round_trip(ROUND_TRIP);
    let bench = Bench { admin: Admin::connect(server.hosts()), arguments, server, relay };

    let cases = &bench.arguments.cases;
    let mut rows = Vec::new();
    if cases.is_empty() || cases.contains(&Case::Run) {
        rows.extend(bench.time_run());
    }
    if cases.is_empty() || cases.contains(&Case::Status) {
        rows.extend(bench.time_status());
    }
    let header = ["Case", "Network", "Median", "Fastest", "Slowest", "Requests"];
    table::print("The command, from start to exit", &header, &rows);
}

impl Bench {
    fn time_run(&self) -> Vec<Vec<String>> {
        self.admin.create("/run", "");
        let runs = self.arguments.runs.get();
        let run_once = |hosts: &str| {
            self.execute(hosts, &["run", &format!("/run{}", unique_path("key")), "--", "true"]);
        };
        (0..runs).for_each(|_| run_once(&self.server.hosts()));
        self.time_on_each_connection("run, a new key", runs, run_once)
    }

    fn time_status(&self) -> Vec<Vec<String>> {
        let count = self.arguments.locks.get();
        let locks: Vec<_> = (0..count).map(|i| format!("/status/{i}")).collect();
        let holders: Vec<_> = locks.iter().map(|lock| format!("{lock}/lock-")).collect();
        self.admin.create("/status", "");
        tree::create(&self.admin, &locks, CreateMode::Persistent);
        // This many ephemeral nodes would approach the limit for one session.
        tree::create(&self.admin, &holders, CreateMode::PersistentSequential);
        self.time_on_each_connection(&format!("status, {count} locks"), STATUS_RUNS, |hosts| {
            let output = self.execute(hosts, &["status", "/status"]);
            assert_eq!(output.matches("1 holding").count(), count, "status missed some locks");
        })
    }

    fn time_on_each_connection(
        &self,
        case: &str,
        runs: usize,
        run_once: impl Fn(&str),
    ) -> Vec<Vec<String>> {
        let requests = || self.server.metric("zk_packets_received");
        let row = |(network, hosts): (&str, String)| {
            eprintln!("{case}: {network}");
            let requests_before = requests();
            let mut times = Vec::new();
            for _ in 0..runs {
                let started = Instant::now();
                run_once(&hosts);
                times.push(started.elapsed().as_secs_f64());
            }
            times.sort_by(f64::total_cmp);
            vec![
                case.to_owned(),
                network.to_owned(),
                table::time(times[runs / 2]),
                table::time(times[0]),
                table::time(times[runs - 1]),
                format!("{:.0}", (requests() - requests_before) as f64 / runs as f64),
            ]
        };
        [("loopback", self.server.hosts()), ("relay", self.relay.hosts())].map(row).to_vec()
    }

    /// Returns the command's standard output.
    fn execute(&self, hosts: &str, args: &[&str]) -> String {
        let program = &self.arguments.program;
        let mut command = Command::new(program);
        command.args(["--hosts", hosts, "--backend", &support::backend().to_string()]).args(args);
        let output = command.stderr(Stdio::inherit()).output();
        let output = output.unwrap_or_else(|error| panic!("{}: {error}", program.display()));
        assert!(output.status.success(), "{args:?} ended with {}", output.status);
        String::from_utf8_lossy_owned(output.stdout)
    }
}
