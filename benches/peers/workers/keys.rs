//! The keys that one contender locks. The Java and Python workers choose theirs in the same way.

use crate::load::{Keys, Load};

pub struct Key {
    pub name: String,
    /// The directory of a peer's lock for this key.
    pub path: String,
    /// Whether the key's directory does not exist yet.
    pub is_new: bool,
}

pub struct KeySource {
    directory: String,
    load: Load,
    contender: usize,
    key_count: u64,
}

impl KeySource {
    pub fn new(directory: &str, load: Load, contender: usize) -> Self {
        Self { directory: directory.to_owned(), load, contender, key_count: 0 }
    }

    pub fn draw(&mut self) -> Key {
        self.key_count += 1;
        let count = self.load.known_keys();
        let known = match self.load.keys {
            Keys::Fixed => Some(self.contender % count),
            Keys::New => None,
            Keys::Mixed => fastrand::bool().then(|| fastrand::usize(..count)),
            // A uniform logarithm is the continuous form of Zipf's law.
            Keys::Zipf => Some(((count + 1) as f64).powf(fastrand::f64()) as usize - 1),
        };
        let name = match known {
            Some(number) => number.to_string(),
            None => format!("{}-{}", self.contender, self.key_count),
        };
        Key { path: format!("{}/{name}", self.directory), name, is_new: known.is_none() }
    }
}
