//! Prints to the standard streams, and escapes the terminal control characters of untrusted text.

use std::io::{self, ErrorKind, Write};

use crate::exit::Failure;

#[derive(PartialEq)]
pub enum PrintOutcome {
    Complete,
    /// The reader has closed standard output.
    BrokenPipe,
}

pub fn print_lines(lines: &[String]) -> Result<PrintOutcome, Failure> {
    let text: String = lines.iter().map(|line| escape_controls(line) + "\n").collect();
    print_bytes(text.as_bytes())
}

/// Prints `bytes` on standard output as they are.
pub fn print_bytes(bytes: &[u8]) -> Result<PrintOutcome, Failure> {
    match io::stdout().write_all(bytes) {
        Ok(()) => Ok(PrintOutcome::Complete),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(PrintOutcome::BrokenPipe),
        Err(error) => Err(Failure::system("print")(error)),
    }
}

/// Prints one line on standard error. Never panics, because a closed pipe must not end the
/// supervision of the job.
pub fn print_message(message: &str) {
    let _ = io::stderr().write_all(format!("zk-mutex: {}\n", escape_controls(message)).as_bytes());
}

/// Replaces each control character, line separator and bidirectional control with `\uXXXX`, which
/// is also valid in a JSON string.
pub fn escape_controls(line: &str) -> String {
    let mut text = String::with_capacity(line.len());
    for c in line.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            text += &format!("\\u{:04x}", u32::from(c));
        } else {
            text.push(c);
        }
    }
    text
}
