//! The `zk-mutex` command: `flock` across machines.

#[cfg(not(unix))]
compile_error!("the `cli` feature needs Unix process groups");

mod args;
mod break_lock;
mod busy;
mod connect;
mod describe;
mod exit;
mod generate;
mod job;
mod lock;
mod lock_name;
mod lock_node;
mod nesting;
mod output;
mod progress;
mod prune;
mod run;
mod run_id;
mod signals;
mod status;
mod supervise;

use std::process::ExitCode;

use clap::Parser;

use args::{Args, Subcommand};
use exit::{Exit, Failure};

fn main() -> ExitCode {
    job::run_subprocess_role()
        .unwrap_or_else(run_subcommand)
        .unwrap_or_else(Failure::report)
        .finish()
}

fn run_subcommand() -> Result<Exit, Failure> {
    let args = match Args::try_parse() {
        Ok(args) => args,
        Err(help_or_error) => {
            let _ = help_or_error.print();
            return Ok(Exit::Status(if help_or_error.use_stderr() { exit::USAGE } else { 0 }));
        }
    };
    if args.verbose {
        // RUST_LOG is ignored: it is meant for the job, and could make a dependency log a secret.
        env_logger::Builder::new().filter_module("zk_mutex", log::LevelFilter::Debug).init();
    }
    match &args.subcommand {
        Subcommand::Run(run) => run::run_job(&args.connection, run),
        Subcommand::Status(status) if status.watch => {
            status::watch_status(&args.connection, status)
        }
        Subcommand::Status(status) => status::show_status(&args.connection, status),
        Subcommand::Break(lock) => break_lock::evict_holders(&args.connection, lock),
        Subcommand::Prune(prune) => prune::run_prune(&args.connection, prune),
        Subcommand::Completions { shell } => generate::print_completions(*shell),
        Subcommand::Man { directory } => generate::write_manual(directory),
    }
}
