//! The only module that calls the program's logger.
//!
//! A logger may block, as on a full pipe, or panic, as `eprintln!` does on a closed one. So lines go
//! through a bounded queue to one process-wide thread, on which no lease depends.

use std::collections::VecDeque;
use std::fmt::Display;
use std::panic::catch_unwind;
use std::thread;
use std::time::Instant;

use log::Level;
use parking_lot::{Condvar, Mutex, MutexGuard};

const TARGET: &str = "zk_mutex";

/// The maximum number of queued lines.
const CAPACITY: usize = 1024;

static QUEUE: Mutex<LogQueue> = Mutex::new(LogQueue::new());
static LINE_QUEUED: Condvar = Condvar::new();
static LINE_WRITTEN: Condvar = Condvar::new();

struct LogQueue {
    lines: VecDeque<(Level, String)>,
    /// Lines that were dropped because the queue was full, and that are not reported yet.
    dropped_count: u64,
    /// The total number of lines queued, and of lines that the logger has processed.
    queued_count: u64,
    written_count: u64,
    has_writer: bool,
}

/// Queues a line without waiting for the logger. `text` is formatted only if `level` is enabled.
pub(crate) fn log(level: Level, text: &(impl Display + ?Sized)) {
    if !catch_unwind(|| log::log_enabled!(target: TARGET, level)).unwrap_or(false) {
        return;
    }
    let text = text.to_string();
    let mut queue = QUEUE.lock();
    queue.push_or_drop(level, text);
    queue.start_writer();
    LINE_QUEUED.notify_one();
}

/// Waits until the logger has processed the lines that are queued now, or until `deadline`.
pub(crate) fn flush(deadline: Instant) {
    let mut queue = QUEUE.lock();
    queue.start_writer();
    let queued = queue.queued_count;
    LINE_WRITTEN.wait_while_until(&mut queue, |queue| queue.written_count < queued, deadline);
}

fn write_lines() {
    let mut queue = QUEUE.lock();
    loop {
        let Some((level, text)) = queue.pop_line() else {
            LINE_QUEUED.wait(&mut queue);
            continue;
        };
        MutexGuard::unlocked(&mut queue, || {
            _ = catch_unwind(|| log::log!(target: TARGET, level, "{text}"));
        });
        queue.written_count += 1;
        LINE_WRITTEN.notify_all();
    }
}

impl LogQueue {
    const fn new() -> Self {
        Self {
            lines: VecDeque::new(),
            dropped_count: 0,
            queued_count: 0,
            written_count: 0,
            has_writer: false,
        }
    }

    /// Starts the thread if a line waits for it. If that fails, the next line or flush retries.
    fn start_writer(&mut self) {
        if !self.has_writer && !self.lines.is_empty() {
            let writer = thread::Builder::new().name("zk-mutex-log".to_owned());
            self.has_writer = writer.spawn(write_lines).is_ok();
        }
    }

    fn push_or_drop(&mut self, level: Level, text: String) {
        // Half of the capacity is reserved, so that debug lines cannot displace a lost-lock warning.
        let limit = if level <= Level::Warn { CAPACITY } else { CAPACITY / 2 };
        if self.lines.len() < limit {
            self.push_line(level, text);
        } else {
            self.dropped_count += 1;
        }
    }

    fn pop_line(&mut self) -> Option<(Level, String)> {
        // The report waits until the queue has drained, or a slow logger would get mostly reports.
        if self.dropped_count > 0 && self.lines.len() < CAPACITY / 4 {
            let dropped = std::mem::take(&mut self.dropped_count);
            self.push_line(
                Level::Warn,
                format!("{dropped} log lines were dropped: the logger is slow"),
            );
        }
        self.lines.pop_front()
    }

    fn push_line(&mut self, level: Level, text: String) {
        self.lines.push_back((level, text));
        self.queued_count += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_queue_reserves_capacity_for_warnings_and_reports_dropped_lines() {
        let mut queue = LogQueue::new();
        for level in [Level::Debug, Level::Warn] {
            (0..CAPACITY).for_each(|_| queue.push_or_drop(level, String::new()));
        }
        let lines: Vec<_> = std::iter::from_fn(|| queue.pop_line()).take(2 * CAPACITY).collect();
        assert_eq!(lines.len(), CAPACITY + 1);
        assert_eq!(lines[CAPACITY / 2].0, Level::Warn);
        assert!(lines[CAPACITY].1.starts_with("1024 log lines were dropped:"));
    }
}
