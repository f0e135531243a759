//! `zk-mutex completions` and `zk-mutex man`: files that clap generates from the options.

use std::fs;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Args;
use crate::exit::{Exit, Failure};
use crate::output;

pub fn print_completions(shell: Shell) -> Result<Exit, Failure> {
    // The generator panics if a write fails, as on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), env!("CARGO_BIN_NAME"), &mut script);
    // For a name with a hyphen, clap_complete 4.6 gives bash's `case` labels that never match.
    let script = String::from_utf8_lossy(&script).replace("zk__subcmd__mutex", "zk__mutex");
    output::print_bytes(script.as_bytes())?;
    Ok(Exit::Status(0))
}

pub fn write_manual(directory: &Path) -> Result<Exit, Failure> {
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Args::command(), directory))
        .map_err(Failure::system(&format!("write to {}", directory.display())))?;
    Ok(Exit::Status(0))
}
