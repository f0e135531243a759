//! The processes that take the locks. Each lasts for the whole run, and all use one protocol:
//!
//! | The driver sends | The worker |
//! |---|---|
//! | | sends `ready for keys` |
//! | `RECIPE HOSTS DIRECTORY CLIENTS THREADS LOCKS HOLD_MICROS[/PAUSE_MICROS] [CA_FILE]` | connects client `i` to host `i` and sets contender `i` looping on `DIRECTORY/i`, both modulo their number; sends `steady` once each has had the lock |
//! | `open` | records each grant and its wait from now |
//! | `shut` | stops recording, and continues the load |
//! | `stop` | drains the queue and closes its clients; sends `GRANTS SECONDS P50 P99` |
//!
//! So neither the filling nor the draining of the queue is in any figure. A critical section spins
//! if it is shorter than a millisecond, and sleeps otherwise.
//!
//! `LOCKS` can also be `new`, `mixed` or `zipf`. A contender then chooses a key for each
//! acquisition, and the creation of its lock object counts as waiting. A worker that sends only
//! `ready`, as a baseline may, is given neither these nor a pause.

mod keys;
mod meter;
mod ours;
mod stored;
mod tasks;

use std::time::Duration;

use crate::common::child::Parent;
use crate::load::Load;
use keys::KeySource;
use meter::Meter;

pub const GREETING: &str = "ready for keys";
pub const PLAIN_GREETING: &str = "ready";

struct Job<'a> {
    recipe: &'a str,
    hosts: Vec<&'a str>,
    directory: &'a str,
    load: Load,
    hold: Duration,
    pause: Duration,
    /// The path of the CA certificate, if the hosts use TLS.
    ca: Option<&'a str>,
}

impl<'a> Job<'a> {
    fn parse(line: &'a str) -> Self {
        let words: Vec<&str> = line.splitn(8, ' ').collect();
        let [recipe, hosts, directory, clients, threads, locks, times, ..] = words[..] else {
            panic!("not a job: {line:?}");
        };
        let (hold, pause) = times.split_once('/').unwrap_or((times, "0"));
        let micros = |word: &str| Duration::from_micros(word.parse().expect("a number"));
        Self {
            recipe,
            hosts: hosts.split(',').collect(),
            directory,
            load: format!("{clients}x{threads}/{locks}").parse().expect("a shape"),
            hold: micros(hold),
            pause: micros(pause),
            ca: words.get(7).copied(),
        }
    }

    fn host_of_each_client(&self) -> impl Iterator<Item = &'a str> {
        self.hosts.iter().copied().cycle().take(self.load.shape.clients)
    }

    fn path(&self, lock: usize) -> String {
        format!("{}/{lock}", self.directory)
    }

    /// The index of the client, and the keys, for each contender.
    fn contenders(&self) -> impl Iterator<Item = (usize, KeySource)> {
        let assignments = self.load.shape.assignments().enumerate();
        assignments.map(|(i, (client, _))| (client, KeySource::new(self.directory, self.load, i)))
    }
}

/// Runs the implementations that are written in Rust.
pub fn serve() -> ! {
    let parent = Parent::attach();
    println!("{GREETING}");
    loop {
        let line = parent.receive_line();
        let job = Job::parse(&line);
        let results = Meter::run_round(&parent, &job, |meter| match job.recipe {
            "zookeeper-client" | "floor" => tasks::run(&job, meter),
            "transfer" | "notification" | "watch" => stored::run(&job, meter),
            recipe if recipe.starts_with("stored") => stored::run(&job, meter),
            _ => ours::run(&job, meter),
        });
        println!("{results}");
    }
}
