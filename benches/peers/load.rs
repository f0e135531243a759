//! The contenders of a load, and their keys.

use std::fmt;
use std::str::FromStr;

use crate::common::shape::Shape;

const MIXED_HOT_KEYS: usize = 16;
const ZIPF_KEYS: usize = 10_000;

/// How a contender chooses the key for its next acquisition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    /// Always the lock that the shape assigns to the contender.
    Fixed,
    /// A key that was never used before.
    New,
    /// With equal probability, a new key or one of a few hot keys.
    Mixed,
    /// One of many keys, the nth about n times rarer than the first.
    Zipf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub shape: Shape,
    pub keys: Keys,
}

impl Load {
    pub const fn one_lock(clients: usize, threads: usize) -> Self {
        Self::locks(clients, threads, 1)
    }

    pub const fn locks(clients: usize, threads: usize, locks: usize) -> Self {
        Self { shape: Shape::new(clients, threads).on(locks), keys: Keys::Fixed }
    }

    pub const fn keys(clients: usize, threads: usize, keys: Keys) -> Self {
        Self { shape: Shape::new(clients, threads), keys }
    }

    /// The number of reused keys, numbered from 0. Their directories are created beforehand.
    pub fn known_keys(self) -> usize {
        match self.keys {
            Keys::Fixed => self.shape.locks,
            Keys::New => 0,
            Keys::Mixed => MIXED_HOT_KEYS,
            Keys::Zipf => ZIPF_KEYS,
        }
    }

    pub fn has_new_keys(self) -> bool {
        matches!(self.keys, Keys::New | Keys::Mixed)
    }

    /// The text after the slash on the command line: a number of locks, or the kind of keys.
    pub fn keys_word(self) -> String {
        match self.keys {
            Keys::Fixed => self.shape.locks.to_string(),
            Keys::New => "new".into(),
            Keys::Mixed => "mixed".into(),
            Keys::Zipf => "zipf".into(),
        }
    }
}

impl FromStr for Load {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (contenders, word) = text.split_once('/').unwrap_or((text, ""));
        let (shape, keys) = match word.trim().to_lowercase().as_str() {
            "new" => (contenders, Keys::New),
            "mixed" => (contenders, Keys::Mixed),
            "zipf" => (contenders, Keys::Zipf),
            _ => (text, Keys::Fixed),
        };
        match shape.parse() {
            Ok(shape) => Ok(Self { shape, keys }),
            Err(usage) => Err(format!("{usage}; LOCKS can also be new, mixed or zipf")),
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.keys {
            Keys::Fixed => self.shape.fmt(f),
            _ => write!(f, "{}, {} keys", self.shape, self.keys_word()),
        }
    }
}
