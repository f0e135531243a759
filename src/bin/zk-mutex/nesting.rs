//! Detects a run inside the job of a run that holds the same lock, where waiting could deadlock.

use zk_mutex::{Client, Contender, Error};

use crate::exit::Failure;
use crate::lock_name::LockName;
use crate::run_id::{self, RunId};

/// Returns the holder of the lock `name` whose job contains this process, if any.
///
/// The function searches the queue instead of comparing paths: with chroots one lock has several
/// paths, with several ensembles one path names several locks, and a daemon can outlive the run
/// that started it.
pub fn find_outer_holder(client: &Client, name: &LockName) -> Result<Option<Contender>, Error> {
    let outer_runs = RunId::read_inherited();
    if outer_runs.is_empty() {
        return Ok(None);
    }
    let mut queue = name.read_queue(client)?.into_iter();
    Ok(queue.find(|contender| outer_runs.iter().any(|run| run.owns(contender))))
}

pub fn build_nesting_failure(name: &LockName, outer: &Contender) -> Failure {
    Failure::usage(format!(
        "this run is nested in one that holds {name} ({outer}), so it could deadlock; \
         if that run's job does not wait for it, unset {}",
        run_id::VARIABLE
    ))
}
