//! `zk-mutex break`: deletes the nodes of a lock's holders.

use std::io::{self, IsTerminal, Write};

use crate::args::{BreakArgs, Connection};
use crate::connect::Settings;
use crate::describe::format_contender;
use crate::exit::{self, Exit, Failure};
use crate::lock_name::LockName;
use crate::output::print_message;

pub fn evict_holders(connection: &Connection, args: &BreakArgs) -> Result<Exit, Failure> {
    let name = LockName::new(&args.path, args.key.as_deref());
    let is_interactive = io::stdin().is_terminal() && io::stderr().is_terminal();
    if !args.yes && !is_interactive {
        return Err(Failure::usage("there is no terminal on which to confirm: give --yes"));
    }
    let client = Settings::read(connection)?.connect()?;
    let mut holders = name.read_queue(&client)?;
    holders.retain(|contender| contender.holds);
    if holders.is_empty() {
        let hint = if name.key.is_none() { "; for a keyed lock, give --key" } else { "" };
        print_message(&format!("nobody holds {name}{hint}"));
    }
    let mut exit = Exit::Status(0);
    for holder in &holders {
        print_message(&format!("{name}:{}", format_contender(holder)));
        print_message(
            "this holder may still be working, and the next can start before it has stopped",
        );
        if !args.yes && !ask_confirmation()? {
            print_message("kept its node");
            exit = Exit::Status(exit::DECLINED);
        } else if client.evict(&name.path, holder)? {
            print_message("deleted its node");
        } else {
            print_message("its node no longer exists, so nothing was deleted");
        }
    }
    Ok(exit)
}

fn ask_confirmation() -> Result<bool, Failure> {
    io::stderr()
        .write_all(b"Delete its node? [y/N] ")
        .map_err(Failure::system("print the prompt"))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).map_err(Failure::system("read the answer"))?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
