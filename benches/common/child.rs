//! A child process with a line protocol, which exits when its standard input is closed.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{panic, thread};

/// The timeout for a reply, long enough for the largest case on a slow machine.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub struct Child {
    name: String,
    process: process::Child,
    lines: Receiver<String>,
}

impl Child {
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = spawned.unwrap_or_else(|error| {
            panic!("cannot start {name} ({:?}): {error}", command.get_program())
        });
        let output = BufReader::new(process.stdout.take().expect("a pipe"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        Self { name: name.to_owned(), process, lines }
    }

    pub fn send_line(&mut self, line: &str) {
        let input = self.process.stdin.as_mut().expect("a pipe");
        let sent = input.write_all(format!("{line}\n").as_bytes());
        sent.unwrap_or_else(|error| panic!("{} has ended: {error}", self.name));
    }

    pub fn receive_line(&mut self) -> String {
        let line = self.lines.recv_timeout(REPLY_TIMEOUT);
        line.unwrap_or_else(|error| panic!("{} sent no reply: {error}", self.name))
    }

    pub fn expect_line(&mut self, line: &str) {
        assert_eq!(self.receive_line(), line, "{} sent an unexpected line", self.name);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        let _ = self.process.wait();
    }
}

/// The child's end of the line protocol.
pub struct Parent(Receiver<String>);

impl Parent {
    /// Makes the process exit when its standard input is closed or any thread panics, so that
    /// neither process waits for the other indefinitely.
    pub fn attach() -> Self {
        let default_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            default_hook(panic);
            process::exit(1);
        }));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let _ = io::stdin().lines().map_while(Result::ok).try_for_each(|l| sender.send(l));
            process::exit(0);
        });
        Self(lines)
    }

    pub fn receive_line(&self) -> String {
        self.0.recv().expect("the reader lasts as long as the process")
    }
}
