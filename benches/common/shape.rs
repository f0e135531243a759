//! The number of contenders, and their distribution over clients and locks.

use std::fmt;
use std::num::NonZero;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub clients: usize,
    /// The number of threads on each client.
    pub threads: usize,
    /// The number of locks, to which contenders are assigned in round-robin order.
    pub locks: usize,
}

impl Shape {
    pub const fn new(clients: usize, threads: usize) -> Self {
        Self { clients, threads, locks: 1 }
    }

    pub const fn on(self, locks: usize) -> Self {
        Self { locks, ..self }
    }

    pub const fn contenders(self) -> usize {
        self.clients * self.threads
    }

    /// The index of the client and of the lock, for each contender.
    pub fn assignments(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.contenders()).map(move |i| (i / self.threads, i % self.locks))
    }
}

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "write CLIENTSxTHREADS or CLIENTSxTHREADS/LOCKS with numbers from 1 \
                             to 65535, as in 4x16 or 1x64/64";
        let count = |text: &str| match text.trim().parse::<NonZero<u16>>() {
            Ok(count) => Ok(usize::from(count.get())),
            Err(_) => Err(USAGE),
        };
        let (contenders, locks) = text.split_once('/').unwrap_or((text, "1"));
        let (clients, threads) = contenders.split_once(['x', 'X', '×']).ok_or(USAGE)?;
        Ok(Self::new(count(clients)?, count(threads)?).on(count(locks)?))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}", self.clients, self.threads)?;
        if self.locks > 1 {
            write!(f, " on {} locks", self.locks)?;
        }
        Ok(())
    }
}
