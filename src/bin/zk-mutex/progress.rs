//! The progress line on the terminal, which shows what a run is waiting for.

use std::io::{self, IsTerminal, Write};
use std::mem::DropGuard;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::unistd::{getpgrp, tcgetpgrp};
use parking_lot::Mutex;
use zk_mutex::{Client, Contender};

use crate::describe::summarize_contender;
use crate::lock_name::LockName;
use crate::output::escape_controls;
use crate::run_id::RunId;

/// A lock that is acquired within this time shows no line and costs no extra request.
const INITIAL_DELAY: Duration = Duration::from_millis(250);
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
enum LineState {
    Blank,
    Drawn,
    Finished,
}

/// Shows the holder and the run's queue position until the returned guard is dropped.
pub fn show_queue(client: &Arc<Client>, name: &LockName, run_id: &RunId) -> impl Sized + use<> {
    let (client, queue_name, run_id) = (Arc::downgrade(client), name.clone(), run_id.clone());
    show_line(name, move || match queue_name.read_queue(&*client.upgrade()?) {
        Ok(queue) => Some(describe_queue(&queue, &run_id)),
        Err(error) => Some(error.to_string()),
    })
}

/// Shows the result of `describe` until that is `None`, or until the returned guard is dropped.
pub fn show_line<F>(name: &LockName, describe: F) -> impl Sized + use<F>
where
    F: Fn() -> Option<String> + Send + 'static,
{
    let state = Arc::new(Mutex::new(LineState::Blank));
    if io::stderr().is_terminal() {
        // The thread is never joined, so that a slow listing cannot delay the job or the exit.
        let (name, state) = (name.clone(), state.clone());
        let _ = thread::Builder::new().spawn(move || refresh_line(&name, describe, &state));
    }
    DropGuard::new(state, |state| {
        let mut state = state.lock();
        if *state == LineState::Drawn {
            draw_line("");
        }
        *state = LineState::Finished;
    })
}

fn refresh_line(name: &LockName, describe: impl Fn() -> Option<String>, state: &Mutex<LineState>) {
    thread::sleep(INITIAL_DELAY);
    while *state.lock() != LineState::Finished {
        let Some(description) = describe() else { return };
        let mut state = state.lock();
        if *state != LineState::Finished {
            draw_line(&format!("waiting for {name}: {description}"));
            *state = LineState::Drawn;
        }
        drop(state);
        thread::sleep(REFRESH_INTERVAL);
    }
}

fn describe_queue(queue: &[Contender], run_id: &RunId) -> String {
    let ahead_count = queue.iter().take_while(|contender| !run_id.owns(contender)).count();
    let Some(first) = queue.first().filter(|_| ahead_count > 0) else {
        return "nobody ahead".to_owned();
    };
    format!("{ahead_count} ahead, held by {}", summarize_contender(first))
}

fn draw_line(text: &str) {
    // A background process would overwrite the user's input.
    if tcgetpgrp(io::stderr()).is_ok_and(|foreground| foreground != getpgrp()) {
        return;
    }
    // Line wrapping is disabled during the write, because a carriage return moves within one row
    // only.
    let line = format!("\r\x1b[K\x1b[?7l{}\x1b[?7h", escape_controls(text));
    let _ = io::stderr().write_all(line.as_bytes());
}
