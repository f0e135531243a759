//! Keyed locks: the bucket directory and the hash by which a key's nodes are found.
//!
//! The hash, the number of buckets and their names are a stored format.

use std::fmt;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::Error;

const MAX_KEY_BYTES: usize = 1024;

/// A bucket's number is this many leading bits of the hash.
const BUCKET_BITS: u32 = 10;
/// No result of `path_segment` contains `%k`.
const BUCKET_PREFIX: &str = "%key-";
const BUCKET_DIGITS: usize = 3;
const HASH_DIGITS: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct Key {
    text: Arc<str>,
    hash: KeyHash,
}

/// The first eight bytes of a key's SHA-256. Keys with equal hashes are one lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KeyHash(u64);

impl Key {
    pub fn new(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_KEY_BYTES {
            let start = &text[..text.floor_char_boundary(40)];
            return Err(Error::InvalidInput(format!(
                "key {start:?}… has {} bytes, and the limit is {MAX_KEY_BYTES}",
                text.len()
            )));
        }
        let digest: [u8; 32] = Sha256::digest(text).into();
        let hash = KeyHash(u64::from_be_bytes(digest.as_chunks().0[0]));
        Ok(Self { text: text.into(), hash })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn hash(&self) -> KeyHash {
        self.hash
    }
}

impl KeyHash {
    /// The directory below the lock's `path` that holds this key's nodes.
    pub fn get_bucket_path(self, path: &str) -> String {
        let bucket = self.0 >> (u64::BITS - BUCKET_BITS);
        format!("{path}/{BUCKET_PREFIX}{bucket:0BUCKET_DIGITS$x}")
    }

    /// Splits a node's `name` into the hash that it starts with, and the name of a plain lock's node.
    pub fn split_node_name(name: &str) -> Option<(Self, &str)> {
        let (digits, rest) = name.split_at_checked(HASH_DIGITS)?;
        let rest = rest.strip_prefix('-').filter(|rest| rest.starts_with("_c_"))?;
        Some((Self(parse_lowercase_hex(digits)?), rest))
    }
}

impl fmt::Display for KeyHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:0HASH_DIGITS$x}", self.0)
    }
}

pub(crate) fn is_bucket(segment: &str) -> bool {
    let digits = segment.strip_prefix(BUCKET_PREFIX).filter(|rest| rest.len() == BUCKET_DIGITS);
    digits.and_then(parse_lowercase_hex).is_some_and(|bucket| bucket < 1 << BUCKET_BITS)
}

/// The path of the keyed locks, if `dir` is one of their buckets.
pub(crate) fn get_bucket_parent(dir: &str) -> Option<&str> {
    dir.rsplit_once('/').filter(|(_, segment)| is_bucket(segment)).map(|(parent, _)| parent)
}

/// The path that the caller gave for the lock whose nodes are in `dir`.
pub(crate) fn get_lock_path(dir: &str) -> &str {
    get_bucket_parent(dir).unwrap_or(dir)
}

/// Names a lock in a message: its path and, quoted and escaped, its key.
pub(crate) fn describe_lock(dir: &str, key: Option<&Key>) -> impl fmt::Display {
    fmt::from_fn(move |f| match key {
        Some(key) => write!(f, "{} with key {:?}", get_lock_path(dir), key.text),
        None => f.write_str(dir),
    })
}

fn parse_lowercase_hex(digits: &str) -> Option<u64> {
    let is_valid = digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    u64::from_str_radix(digits, 16).ok().filter(|_| is_valid)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// The expected hashes are from `sha256sum`.
    #[test]
    fn stored_hashes_and_buckets_are_stable() {
        for (text, hash, bucket) in
            [("", "e3b0c44298fc1c14", "/p/%key-38e"), ("abc", "ba7816bf8f01cfea", "/p/%key-2e9")]
        {
            let actual = Key::new(text).unwrap().hash();
            assert_eq!((&*actual.to_string(), &*actual.get_bucket_path("/p")), (hash, bucket));
        }
    }

    #[test]
    fn keys_use_every_bucket_and_no_other_directory() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut buckets = HashSet::new();
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(1..8)).map(|_| rng.char(..)).collect();
            let hash = Key::new(&text).unwrap().hash();
            assert_eq!(KeyHash::split_node_name(&format!("{hash}-_c_")), Some((hash, "_c_")));
            let bucket = hash.get_bucket_path("/p");
            assert_eq!(get_bucket_parent(&bucket), Some("/p"));
            buckets.insert(bucket);
        }
        assert_eq!(buckets.len(), 1024);
    }

    #[test]
    fn similar_segments_are_not_buckets() {
        for segment in ["%key-400", "%key-+01", "%key-00A", "%key-01", "%key-0001", "key-001"] {
            assert!(!is_bucket(segment), "{segment}");
        }
    }

    #[test]
    fn error_for_long_key_names_the_limit_and_escapes_the_key() {
        assert!(Key::new(&"é".repeat(512)).is_ok());
        let error = Key::new(&"\u{1b}".repeat(1025)).unwrap_err().to_string();
        assert!(error.contains("1025 bytes") && !error.contains(char::is_control), "{error}");
    }
}
