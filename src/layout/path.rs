//! Validates lock paths, and encodes any key as a path segment.

use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::key;
use super::name::{NAIVE, Name};
use crate::Error;

/// A lock's directory on the server, chroot included.
pub(crate) type Dir = Arc<str>;

const MAX_PATH_BYTES: usize = 4096;

/// The server's own subtree.
const RESERVED: &str = "zookeeper";

/// The suffix that turns a lock's path into its stored value's path. No encoded key contains `%s`.
const VALUE_SUFFIX: &str = "%stored-value";

/// The suffix that turns a lock's path into the path of its last-start record.
const LAST_START_SUFFIX: &str = "%last-start";

/// Turns any string into one path segment. Different keys always give different segments.
///
/// Use it where an [`Error::InvalidInput`] says to percent-encode a segment. Each lock path keeps a
/// directory on the server, so for an unbounded set of keys use [`ZkMutex::with_key`](crate::ZkMutex::with_key).
///
/// ASCII letters, digits and `-_.@` mostly stay as they are, and the rest is percent-encoded. Keys
/// are compared byte by byte, so fold case first where case should not matter. The encoding is
/// the same in every release.
///
/// ```
/// use zk_mutex::path_segment;
///
/// assert_eq!(path_segment("ana@example.com"), "ana@example.com");
/// assert_eq!(path_segment("a/b 🔒"), "a%2Fb%20%F0%9F%94%92");
/// ```
pub fn path_segment(key: &str) -> String {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'@');
    let mut segment = utf8_percent_encode(key, ESCAPED).to_string();
    if matches!(&*segment, "" | "." | ".." | NAIVE | RESERVED) || Name::is_reserved(&segment) {
        // No encoded key ends in a bare `%`, so the result collides with no other key's.
        segment.push('%');
    }
    segment
}

/// Validates the user's path `input`, and returns it under `chroot`. For `/`, returns `chroot`.
pub(crate) fn resolve(chroot: &str, input: &str) -> Result<String, Error> {
    let path = input.trim();
    if chroot.len() + path.len() > MAX_PATH_BYTES {
        let start = &path[..path.floor_char_boundary(40)];
        let reason =
            format!("path {start:?}… is longer than {MAX_PATH_BYTES} bytes, chroot included");
        return Err(Error::InvalidInput(reason));
    }
    let invalid = |reason: &str| Error::InvalidInput(format!("path {input:?} {reason}"));
    if !path.starts_with('/') {
        return Err(invalid("must start with /"));
    }
    let path = path.strip_suffix('/').unwrap_or(path);
    if let Some(c) = path.chars().find(|c| c.is_control() || is_forbidden(*c)) {
        return Err(invalid(&format!(
            "contains {c:?}, which ZooKeeper forbids: percent-encode the segment"
        )));
    }
    for segment in path.split('/').skip(1) {
        if segment.is_empty() {
            return Err(invalid("has an empty segment"));
        } else if matches!(segment, "." | "..") {
            return Err(invalid("has a relative segment, . or .."));
        } else if Name::is_reserved(segment) {
            return Err(invalid(
                "has a segment that looks like a lock's node: percent-encode the segment",
            ));
        } else if is_record(segment) {
            return Err(invalid(
                "has a segment that names a stored value or start: percent-encode the segment",
            ));
        }
    }
    Ok(format!("{chroot}{path}"))
}

/// Like [`resolve`], for a path that is to be locked.
pub(crate) fn resolve_lock(chroot: &str, input: &str) -> Result<Dir, Error> {
    let dir = resolve(chroot, input)?;
    let reason = if dir == chroot {
        "is the root: give the lock a directory of its own, such as /locks/name"
    } else if dir.split('/').nth(1) == Some(RESERVED) {
        "lies in /zookeeper, which belongs to the server"
    } else if dir.split('/').any(key::is_bucket) {
        "has a segment that names a bucket of keyed locks: percent-encode the segment"
    } else {
        return Ok(dir.into());
    };
    Err(Error::InvalidInput(format!("path {input:?} {reason}")))
}

/// The ancestors of `path` below the root, outermost first, and then `path` itself.
pub(crate) fn ancestors_and_self(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').skip(1).map(|(end, _)| &path[..end]).chain([path])
}

/// The node of the value that is stored beside the lock at `dir`.
pub(crate) fn value_path(dir: &str) -> String {
    format!("{dir}{VALUE_SUFFIX}")
}

/// The inverse of [`value_path`].
pub(crate) fn get_lock_of_value(path: &str) -> Option<&str> {
    path.strip_suffix(VALUE_SUFFIX).filter(|dir| !dir.ends_with('/'))
}

pub(crate) fn is_stored_value(path: &str) -> bool {
    path.ends_with(VALUE_SUFFIX)
}

pub(crate) fn last_start_path(dir: &str) -> String {
    format!("{dir}{LAST_START_SUFFIX}")
}

/// Whether `name` is that of a stored value or a last-start record.
pub(crate) fn is_record(name: &str) -> bool {
    strip_record_suffix(name).is_some()
}

/// The name of the lock whose stored value or last-start record is called `name`.
pub(crate) fn strip_record_suffix(name: &str) -> Option<&str> {
    name.strip_suffix(VALUE_SUFFIX).or_else(|| name.strip_suffix(LAST_START_SUFFIX))
}

fn is_forbidden(c: char) -> bool {
    matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..)
}

/// Returns `/` for the root, which is otherwise the empty string.
pub(crate) fn to_request_path(path: &str) -> &str {
    if path.is_empty() { "/" } else { path }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_variants_resolve_to_the_canonical_form() {
        for input in ["/a/é b", "/a/é b/", "  /a/é b \r\n"] {
            assert_eq!(resolve_lock("/root", input).as_deref(), Ok("/root/a/é b"));
        }
    }

    #[test]
    fn segment_may_have_the_name_of_a_latch_node() {
        for sequence in ["0000000001", "-000000001", "-2000000000"] {
            let key = format!("_c_{}-latch-{sequence}", uuid::Uuid::nil());
            assert_eq!(path_segment(&key), key);
            assert!(resolve_lock("", &format!("/a/{key}")).is_ok());
        }
    }

    #[test]
    fn invalid_path_error_names_the_cause() {
        for (input, cause) in [
            ("", "start with /"),
            ("a", "start with /"),
            ("/", "root"),
            ("/a//b", "empty segment"),
            ("/a/..", "relative"),
            ("/a\u{1b}", "forbids"),
            ("/🔒", "percent-encode"),
            ("/zookeeper/a", "server"),
            ("/a/lock-0000000001", "looks like"),
            ("/a%stored-value", "stored value"),
            ("/a/%key-001", "bucket"),
            (&"/é".repeat(2000), "4096"),
        ] {
            let error = resolve_lock("", input).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains(char::is_control), "{error}");
        }
    }

    #[test]
    fn every_key_gives_a_valid_unique_segment() {
        let pieces = [
            ".",
            "/",
            "%",
            "2E",
            " ",
            "\0",
            "🔒",
            "a",
            "A",
            "lock-",
            "0000000001",
            "key-001",
            RESERVED,
            VALUE_SUFFIX,
        ];
        let mut rng = fastrand::Rng::with_seed(3);
        let mut keys = std::collections::HashMap::new();
        for _ in 0..20_000 {
            let key: String = (0..rng.usize(..5)).filter_map(|_| rng.choice(pieces)).collect();
            let path = format!("/{}", path_segment(&key));
            assert_eq!(resolve_lock("", &path).as_deref(), Ok(&*path));
            assert_eq!(path.matches('/').count(), 1);
            assert_eq!(*keys.entry(path).or_insert(key.clone()), key);
        }
    }
}
