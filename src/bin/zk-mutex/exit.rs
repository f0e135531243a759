//! Exit statuses and errors. The statuses follow `sysexits.h` and the shell.

use std::io;
use std::process::{self, ExitCode};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use zk_mutex::Error;

use crate::output::print_message;
use crate::signals::signal_own_group;

pub const DECLINED: u8 = 1;
pub const USAGE: u8 = 64;
pub const UNREACHABLE: u8 = 69;
pub const OTHER: u8 = 70;
pub const BUSY: u8 = 75;
pub const LOST: u8 = 76;
pub const REFUSED: u8 = 77;
pub const PERMIT_MISMATCH: u8 = 78;
pub const CANNOT_EXECUTE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

#[derive(Clone, Copy)]
pub enum Exit {
    Status(u8),
    /// Termination by this signal, which a shell distinguishes from any exit status.
    Signal(i32),
    /// Like `Signal`, but for the whole process group: the terminal sent the signal to the job
    /// only, so a calling script has not received it.
    Keyboard(Signal),
}

impl Exit {
    /// Call this last, because termination by a signal runs no destructor.
    pub fn finish(self) -> ExitCode {
        let signal = match self {
            Self::Status(status) => return status.into(),
            Self::Signal(signal) => signal,
            Self::Keyboard(signal) => {
                signal_own_group(signal);
                signal as i32
            }
        };
        // PID 1, as in a container, cannot be terminated by a signal that it sends to itself.
        if process::id() != 1 {
            // A core dump of this process would overwrite the job's.
            let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
        (128 | signal as u8).into()
    }
}

pub struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    pub fn new(status: u8, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(USAGE, message)
    }

    /// Returns a closure for `map_err` that reports a failed system call during `operation`.
    pub fn system<E: Into<io::Error>>(operation: &str) -> impl FnOnce(E) -> Self {
        move |error| Self::new(OTHER, format!("cannot {operation}: {}", error.into()))
    }

    pub fn report(self) -> Exit {
        print_message(&self.message);
        Exit::Status(self.status)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Lost => return Self::new(LOST, "the lock was lost before the command started"),
            Error::InvalidInput(_) => USAGE,
            Error::Unavailable(_) => UNREACHABLE,
            Error::PermissionDenied(_) | Error::Tls(_) => REFUSED,
            Error::PermitMismatch { .. } => PERMIT_MISMATCH,
            _ => OTHER,
        };
        Self::new(status, error.to_string())
    }
}
