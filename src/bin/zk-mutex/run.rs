//! `zk-mutex run`: acquires the lock, and applies `--min-interval`.

use std::path::Path;
use std::process;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use zk_mutex::{Start, TryLockError};

use crate::args::{Connection, RunArgs};
use crate::busy::{self, report_busy};
use crate::connect::Settings;
use crate::exit::{Exit, Failure};
use crate::job::{self, Watchdog};
use crate::lock::Lock;
use crate::lock_node::LockNodeLocator;
use crate::nesting;
use crate::progress;
use crate::run_id::RunId;
use crate::signals::Signals;
use crate::supervise::{HeldLock, supervise_job};

pub fn run_job(connection: &Connection, args: &RunArgs) -> Result<Exit, Failure> {
    let start_time = Instant::now();
    let name = args.validate_lock_name()?;
    let mut settings = Settings::read(connection)?;
    settings.label = args.label.clone();
    settings.program = get_program_name(args);
    settings.parent_threads = RunId::list_waiting_parents();
    // A host that cannot run the program must not make the lock busy for the other hosts.
    check_program(args)?;
    // --timeout replaces the default connect timeout, whether it is longer or shorter.
    if let Some(timeout) = args.timeout.filter(|timeout| !timeout.is_zero()) {
        settings.connect_timeout.get_or_insert(timeout.max(Duration::from_secs(1)));
    }
    let run_id = RunId::random(!args.close && job::can_list_descendants());
    let locator = LockNodeLocator { settings, name, run_id };
    let signals = Signals::block().map_err(Failure::system("block signals"))?;
    let outcome = locator
        .run_id
        .run_on_named_thread(|| lock_and_supervise(&locator, args, start_time, &signals));
    outcome.map_err(Failure::system("start a thread"))?
}

fn lock_and_supervise(
    locator: &LockNodeLocator,
    args: &RunArgs,
    start_time: Instant,
    signals: &Signals,
) -> Result<Exit, Failure> {
    let LockNodeLocator { settings, name, run_id } = locator;
    // Spawned first, so that the watchdog's start-up overlaps the connection handshake.
    let watchdog = Watchdog::spawn().map_err(Failure::system("start the watchdog"))?;
    let (client, _) = signals.run_interruptible(|| settings.connect_quietly(), exit_by_signal);
    let client = Arc::new(client?);
    if !args.is_quiet_if_busy() {
        settings.report_granted_timeout(&client);
    }
    let lock = Lock::new(&client, args)?;

    let outer_holder = match args.wait_timeout() {
        Some(Duration::ZERO) => None,
        _ => {
            let find_outer_holder = || nesting::find_outer_holder(&client, name);
            signals.run_interruptible(find_outer_holder, exit_by_signal).0?
        }
    };
    let remaining_timeout = || match (&outer_holder, args.wait_timeout()) {
        // A nested run never waits, but can share the lock with the outer run if no waiter is
        // between them.
        (Some(_), _) => Duration::ZERO,
        (None, Some(timeout)) => timeout.saturating_sub(start_time.elapsed()),
        (None, None) => Duration::MAX,
    };
    loop {
        let progress_line = progress::show_queue(&client, name, run_id);
        let (acquisition, signal) = signals
            .run_interruptible(|| lock.try_acquire_for(remaining_timeout()), |_| client.shutdown());
        drop(progress_line);
        if let Some(signal) = signal {
            return Ok(Exit::Signal(signal as i32));
        }
        let guard = match (acquisition, &outer_holder) {
            (Ok(guard), _) => guard,
            (Err(TryLockError::Error(error)), _) => return Err(error.into()),
            (Err(TryLockError::WouldBlock), Some(outer_holder)) => {
                return Err(nesting::build_nesting_failure(name, outer_holder));
            }
            (Err(TryLockError::WouldBlock), None) => {
                let describe_holders = || busy::describe_holders(&client, name);
                let find_cause = || signals.run_interruptible(describe_holders, exit_by_signal).0;
                return report_busy(args, name, find_cause);
            }
        };
        let held_lock = HeldLock { client: &client, guard: &*guard };
        let Start::TooSoon(remaining_interval) = record_start(&held_lock, args)? else {
            if args.is_quiet_if_busy() {
                settings.report_granted_timeout(&client);
            }
            return supervise_job(watchdog, &held_lock, locator, args, signals);
        };
        drop(guard);
        let interval = args.min_interval.unwrap_or_default();
        if remaining_interval > remaining_timeout() {
            return report_busy(args, name, || {
                Some(busy::describe_interval(interval, remaining_interval))
            });
        }
        let sleep_start = Instant::now();
        let _progress_line = progress::show_line(name, move || {
            let time_left = remaining_interval.saturating_sub(sleep_start.elapsed());
            Some(busy::describe_interval(interval, time_left))
        });
        signals.run_interruptible(|| thread::sleep(remaining_interval), exit_by_signal);
    }
}

/// Applies `--min-interval`. The checks that can prevent the job from starting come first, so that
/// a failure does not consume the interval for the other hosts.
fn record_start(held_lock: &HeldLock, args: &RunArgs) -> Result<Start, Failure> {
    let Some(interval) = args.min_interval else { return Ok(Start::Recorded) };
    // The program may have been removed during the wait.
    check_program(args)?;
    held_lock.guard.token()?;
    held_lock.wait_for_sufficient_lease()?;
    Ok(held_lock.client.record_start(&args.path, interval)?)
}

fn check_program(args: &RunArgs) -> Result<(), Failure> {
    job::ensure_executable(&args.command()[0])?;
    let shell_line_program = args.shell_line.as_deref().and_then(job::find_shell_line_program);
    shell_line_program.map_or(Ok(()), job::ensure_executable)
}

/// The file name of the job's program. Its arguments, and the rest of a `-c` line, may be secret.
fn get_program_name(args: &RunArgs) -> Option<String> {
    let command = args.command();
    let shell_line_program = args.shell_line.as_deref().and_then(job::find_shell_line_program);
    let program = Path::new(shell_line_program.unwrap_or(&command[0]));
    Some(program.file_name()?.to_string_lossy().into_owned())
}

/// Exits at once. At its call sites no lock node exists, and the blocked call cannot be cancelled.
fn exit_by_signal(signal: Signal) {
    _ = Exit::Signal(signal as i32).finish();
    process::exit(128 + signal as i32);
}
