//! The command line.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use zk_mutex::Backend;

use crate::exit::{self, Failure};
use crate::lock_name::LockName;

const CREDENTIALS_HELP: &str = "\
Credentials are never arguments. Put USER:PASSWORD in ZK_AUTH (digest) or ZK_SASL (DIGEST-MD5),
or in a file.";

const STATUS_HELP: &str = "\
The command gets the fencing token in ZK_MUTEX_TOKEN. The exit status is the command's, or:
   64 bad usage
   69 ZooKeeper is unreachable
   70 any other failure
   75 the lock is busy
   76 the lock was lost
   77 access or TLS refused
   78 permit count mismatch
  126 cannot execute
  127 command not found";

/// Run a command under a ZooKeeper lock, see who holds one, or break it.
#[derive(clap::Parser)]
#[command(version, args_override_self = true, after_help = CREDENTIALS_HELP)]
pub struct Args {
    #[command(subcommand)]
    pub subcommand: Subcommand,
    /// Log connection and session events to standard error
    #[arg(short, long, global = true)]
    pub verbose: bool,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Acquire a lock, run a command, and release the lock when all of its processes have ended
    #[command(after_help = format!("{CREDENTIALS_HELP}\n\n{STATUS_HELP}"))]
    Run(RunArgs),
    /// Show the holders, queues and deadlocks of a lock, and of every lock below it
    #[command(after_help = CREDENTIALS_HELP)]
    Status(StatusArgs),
    /// Delete the node of a lock's holder, which may still be working, so that the next waiter acquires it
    #[command(after_help = CREDENTIALS_HELP)]
    Break(BreakArgs),
    /// Remove the empty lock directories below a path that have been idle for a long time
    #[command(after_help = CREDENTIALS_HELP)]
    Prune(PruneArgs),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    Man {
        /// Where to write, such as /usr/local/share/man/man1
        #[arg(value_hint = clap::ValueHint::DirPath)]
        directory: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// Exit with 75 if the lock is busy, even if --timeout is given
    #[arg(short, long)]
    #[arg(visible_alias = "nonblock", aliases = ["nb", "nonblocking"])]
    no_wait: bool,
    /// Wait at most this long, including the time to connect, such as 30s or 5m
    #[arg(short = 'w', long, visible_alias = "wait", value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Exit with this status if the lock is busy; with 0, print nothing either
    #[arg(short = 'E', long = "conflict-exit-code", value_name = "STATUS")]
    #[arg(default_value_t = exit::BUSY)]
    pub busy_status: u8,
    /// Acquire the lock exclusively, which is the default
    #[arg(
        short = 'x',
        long,
        short_alias = 'e',
        overrides_with = "shared",
        conflicts_with = "permits"
    )]
    exclusive: bool,
    /// Share the lock with other --shared runs
    #[arg(short, long, conflicts_with = "permits")]
    pub shared: bool,
    /// Let up to N runs hold the lock at once; all must give the same N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub permits: Option<u32>,
    /// Lock one key of the many at PATH, such as an order's id
    #[arg(long)]
    pub key: Option<String>,
    /// Count as busy if a run with this option started on the path less than this long ago
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    #[arg(conflicts_with_all = ["shared", "permits"])]
    pub min_interval: Option<Duration>,
    /// Wait for and signal only the command's process group, so that daemons keep running
    #[arg(short = 'o', long)]
    pub close: bool,
    /// Describe this run in `status` and to waiting runs
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// Have $SHELL, or else /bin/sh, run this line in place of a COMMAND
    #[arg(short = 'c', long = "command", value_name = "LINE", conflicts_with = "command")]
    pub shell_line: Option<OsString>,
    /// The lock, such as /locks/backup
    #[arg(value_parser = parse_path)]
    pub path: String,
    /// The program and its arguments; no shell reads them
    #[arg(trailing_var_arg = true, required_unless_present = "shell_line")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Keep running, and print the status again whenever it changes
    #[arg(long)]
    pub watch: bool,
    /// With --json, also list PATH and the free locks that have a stored value or a last start
    #[arg(long, requires = "json")]
    pub all: bool,
    /// Show only this key of the lock at PATH
    #[arg(long, conflicts_with = "all")]
    pub key: Option<String>,
    /// A lock, or a directory of locks
    #[arg(value_parser = parse_path)]
    pub path: String,
}

#[derive(clap::Args)]
pub struct BreakArgs {
    /// Delete the node of every holder without confirmation
    #[arg(short, long)]
    pub yes: bool,
    /// Break this key of the lock at PATH
    #[arg(long)]
    pub key: Option<String>,
    /// The lock
    #[arg(value_parser = parse_path)]
    pub path: String,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The servers, such as zk1:2181,zk2:2181/chroot
    #[arg(long, global = true, env = "ZK_HOSTS")]
    pub hosts: Option<String>,
    /// The client crate, zookeeper-client or zookeeper, where both are built
    #[arg(long, global = true, value_name = "NAME", env = "ZK_BACKEND")]
    pub backend: Option<Backend>,
    /// How long the lock outlives a holder that has died [default: 15s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_connection_timeout)]
    pub session_timeout: Option<Duration>,
    /// How long to try to connect to a server [default: 10s, or the --timeout of a run]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_connection_timeout)]
    pub connect_timeout: Option<Duration>,
    /// A file with USER:PASSWORD for digest authentication
    #[arg(long, global = true, value_name = "FILE", env = "ZK_AUTH_FILE")]
    pub auth_file: Option<PathBuf>,
    /// A file with USER:PASSWORD for SASL
    #[arg(long, global = true, value_name = "FILE", env = "ZK_SASL_FILE")]
    pub sasl_file: Option<PathBuf>,
    /// Use TLS, and trust the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE", env = "ZK_TLS_CA")]
    pub tls_ca: Option<PathBuf>,
    /// A PEM file with the client's certificate
    #[arg(long, global = true, value_name = "FILE", env = "ZK_TLS_CERT")]
    pub tls_cert: Option<PathBuf>,
    /// A PEM file with the client's private key
    #[arg(long, global = true, value_name = "FILE", env = "ZK_TLS_KEY", hide_env_values = true)]
    pub tls_key: Option<PathBuf>,
}

impl RunArgs {
    /// Returns the lock to acquire, or why `--key` cannot be used.
    pub fn validate_lock_name(&self) -> Result<LockName, Failure> {
        match self.key.as_deref() {
            Some("") => Err(Failure::usage(
                "--key is empty, as from an unset variable: all such runs would share one lock",
            )),
            Some(_) if self.min_interval.is_some() => Err(Failure::usage(
                "--key cannot be used with --min-interval, which would leave a node for each key",
            )),
            key => Ok(LockName::new(&self.path, key)),
        }
    }

    /// The timeout for acquiring the lock, if there is one.
    pub fn wait_timeout(&self) -> Option<Duration> {
        if self.no_wait { Some(Duration::ZERO) } else { self.timeout }
    }

    /// Cron mails any output, and with status 0 the caller treats a busy lock as success.
    pub fn is_quiet_if_busy(&self) -> bool {
        self.busy_status == 0
    }

    /// The program to run, and its arguments.
    pub fn command(&self) -> Vec<OsString> {
        let Some(line) = &self.shell_line else { return self.command.clone() };
        let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
        vec![shell.unwrap_or_else(|| "/bin/sh".into()), "-c".into(), line.clone()]
    }
}

#[derive(clap::Args)]
pub struct PruneArgs {
    /// Remove what has not been used for this long, such as 7d; at least 1h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub idle: Duration,
    /// Count what would be removed, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The directory below which to prune, such as /locks
    #[arg(value_parser = parse_path)]
    pub path: String,
}

/// Parses a duration such as `500ms`, `1h 30m` or `7d`. A number without a unit is seconds, as for
/// `flock` and `sleep`.
fn parse_duration(text: &str) -> Result<Duration, String> {
    if let Ok(seconds) = text.trim().parse() {
        return Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string());
    }
    // humantime would read `4M` as four months, and `1 30m` as 130 minutes.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("the unit M is ambiguous: write m for minutes, or months".into());
    }
    let words: Vec<_> = text.split_whitespace().collect();
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    for [word, next_word] in words.array_windows() {
        if word.ends_with(is_numeric) && next_word.starts_with(is_numeric) {
            return Err(format!("{word} has no unit: write a duration such as 1h 30m"));
        }
    }
    humantime::parse_duration(text).map_err(|error| error.to_string())
}

/// Like [`parse_duration`], but refuses a number that is probably milliseconds, which is the unit of
/// these timeouts in ZooKeeper's own configuration.
fn parse_connection_timeout(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(number @ 1000.0..) => {
            Err(format!("the unit is ambiguous: write {number}ms or {number}s"))
        }
        _ => parse_duration(text),
    }
}

/// Removes surrounding white space and a trailing slash. The library validates the rest of the path.
fn parse_path(text: &str) -> Result<String, !> {
    let text = text.trim();
    Ok(text.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(text).trim_end().to_owned())
}
