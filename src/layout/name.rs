//! The names of contenders' nodes, from this library and from other clients.

use std::fmt;

use uuid::Uuid;

use super::key::KeyHash;

/// The one node of a naive lock, inside the lock's directory.
pub(crate) const NAIVE: &str = "naive";

/// Which other contenders can hold a lock at the same time as this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// No others: a mutex or a writer.
    Exclusive,
    /// Other readers.
    Shared,
    /// Other holders of a semaphore with this many permits.
    Permit(u32),
}

/// The kinds of node that this library creates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Lock,
    Read,
    Write,
    Permit(u32),
    Naive,
}

/// A contender's node name, parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    pub sequence: i32,
    pub mode: Mode,
    pub uuid: Option<Uuid>,
    /// Set for the node of a keyed lock.
    pub key_hash: Option<KeyHash>,
    /// No other node will ever have this name, even if the directory is deleted and created again.
    pub unique: bool,
    /// The node is a writer's, which a downgrade can replace by a reader's with the same sequence
    /// number.
    pub downgrades: bool,
}

impl Kind {
    pub fn mode(self) -> Mode {
        match self {
            Self::Lock | Self::Write | Self::Naive => Mode::Exclusive,
            Self::Read => Mode::Shared,
            Self::Permit(permits) => Mode::Permit(permits),
        }
    }

    /// A node's path in `dir`. Without a `sequence`, the prefix to which the server appends one.
    pub fn path(
        self,
        dir: &str,
        key_hash: Option<KeyHash>,
        uuid: Uuid,
        sequence: Option<i32>,
    ) -> String {
        let head = fmt::from_fn(|f| match key_hash {
            Some(key_hash) => write!(f, "{dir}/{key_hash}-_c_{uuid}"),
            None => write!(f, "{dir}/_c_{uuid}"),
        });
        let number = fmt::from_fn(|f| sequence.map_or(Ok(()), |number| write!(f, "{number:010}")));
        match self {
            Self::Naive => format!("{dir}/{NAIVE}"),
            Self::Lock => format!("{head}-lock-{number}"),
            Self::Read => format!("{head}-__READ__{number}"),
            Self::Write => format!("{head}-__WRIT__{number}"),
            // The name ends like a mutex's, so that other clients' mutexes wait for it.
            Self::Permit(permits) => format!("{head}-permits-{permits}-lock-{number}"),
        }
    }
}

/// What the paths of all nodes of one lock start with, given the `path` of one of them.
#[cfg(any(test, feature = "zookeeper-client"))]
pub(crate) fn get_queue_prefix(path: &str) -> &str {
    path.rsplit_once("_c_").map_or(path, |(prefix, _)| prefix)
}

impl Name {
    /// Returns `None` if the child `name` is not a contender.
    pub fn parse(name: &str) -> Option<Self> {
        // An overflowed counter can need an eleventh character for its sign.
        Self::parse_with_width(name, 10).or_else(|| Self::parse_with_width(name, 11))
    }

    /// As [`Self::parse`], for the last segment of a path.
    pub fn of_path(path: &str) -> Option<Self> {
        Self::parse(path.rsplit('/').next()?)
    }

    /// Whether `segment` is forbidden in a lock's path. `path_segment` depends on this set, so the
    /// set is the same in every release, and does not include the nodes of a `LeaderLatch`.
    pub fn is_reserved(segment: &str) -> bool {
        let head = segment.trim_end_matches(|c: char| c.is_ascii_digit());
        let head = head.strip_suffix("--").or(head.strip_suffix('-')).unwrap_or(head);
        Self::parse(segment).is_some() && !head.ends_with("-latch")
    }

    fn parse_with_width(name: &str, width: usize) -> Option<Self> {
        let (head, suffix) = name.split_at_checked(name.len().checked_sub(width)?)?;
        let sequence: i32 = suffix.parse().ok().filter(|_| !suffix.starts_with('+'))?;
        if width > 10 && sequence > -1_000_000_000 {
            return None;
        }
        let (key_hash, head) =
            KeyHash::split_node_name(head).map_or((None, head), |(hash, rest)| (Some(hash), rest));
        let protected = head.strip_prefix("_c_");
        let uuid = protected.and_then(|rest| Uuid::try_parse(rest.get(..36)?).ok());
        let latch = uuid.is_some() && head.get(39..) == Some("-latch-");
        let mode = if latch {
            Mode::Exclusive
        } else if let Some(rest) = head.strip_suffix("-lock-") {
            // A permit count is recognized only directly after the uuid, where `Kind::path` puts
            // it.
            let permits = rest.get(39..).and_then(|rest| rest.strip_prefix("-permits-"));
            permits.and_then(|count| count.parse().ok()).map_or(Mode::Exclusive, Mode::Permit)
        } else if head.ends_with("__READ__") || head.ends_with("__rlock__") {
            Mode::Shared
        } else if head.ends_with("__WRIT__") || head.ends_with("__lock__") || head == "lock-" {
            Mode::Exclusive
        } else {
            return None;
        };
        // go-zookeeper writes its uuids without hyphens. kazoo's have no `_c_`, and are not unique:
        // a `Lock` keeps one for all its nodes.
        let hex = protected.and_then(|rest| rest.get(..32));
        let unique = uuid.is_some() || hex.is_some_and(|hex| Uuid::try_parse(hex).is_ok());
        let downgrades = head.ends_with("__WRIT__");
        Some(Self { sequence, mode, uuid, key_hash, unique, downgrades })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::key::Key;

    #[test]
    fn stored_names_are_stable() {
        let head = "_c_00000000-0000-0000-0000-000000000001";
        for (kind, tail) in [
            (Kind::Lock, "-lock-0000000007"),
            (Kind::Read, "-__READ__0000000007"),
            (Kind::Write, "-__WRIT__0000000007"),
            (Kind::Permit(4), "-permits-4-lock-0000000007"),
        ] {
            let get_path = |key_hash| kind.path("/d", key_hash, Uuid::from_u128(1), Some(7));
            assert_eq!(get_path(None), format!("/d/{head}{tail}"));
            let key_hash = Key::new("abc").unwrap().hash();
            assert_eq!(get_path(Some(key_hash)), format!("/d/ba7816bf8f01cfea-{head}{tail}"));
        }
        assert_eq!(Kind::Naive.path("/d", None, Uuid::nil(), None), "/d/naive");
    }

    #[test]
    fn own_names_round_trip() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..10_000 {
            let kinds = [Kind::Lock, Kind::Read, Kind::Write, Kind::Permit(rng.u32(1..))];
            let kind = kinds[rng.usize(..4)];
            let (uuid, sequence) = (Uuid::from_u128(rng.u128(..)), rng.i32(..) >> rng.u32(..32));
            let (mode, downgrades) = (kind.mode(), kind == Kind::Write);
            let key_hash = rng.bool().then(|| Key::new(&uuid.to_string()).unwrap().hash());
            let expected =
                Name { sequence, mode, uuid: Some(uuid), key_hash, unique: true, downgrades };
            let path = kind.path("", key_hash, uuid, Some(sequence));
            assert_eq!(Name::parse(&path[1..]), Some(expected));
        }
    }

    #[test]
    fn other_clients_names_are_contenders() {
        let hex = "0123456789abcdef0123456789abcdef";
        for (name, mode, unique) in [
            (format!("{hex}__lock__0000000003"), Mode::Exclusive, false),
            (format!("{hex}__rlock__0000000003"), Mode::Shared, false),
            (format!("_c_{}-latch-0000000003", Uuid::nil()), Mode::Exclusive, true),
            (format!("_c_{hex}-lock-0000000003"), Mode::Exclusive, true),
            ("lock-0000000003".to_owned(), Mode::Exclusive, false),
        ] {
            let parsed = Name::parse(&name).unwrap();
            assert_eq!((parsed.sequence, parsed.mode, parsed.unique), (3, mode, unique), "{name}");
        }
    }

    #[test]
    fn other_children_are_not_contenders() {
        for name in [
            "",
            NAIVE,
            "0000000001",
            "block-0000000001",
            "door-latch-0000000001",
            "lock-1",
            "lock-+000000001",
            "lock-9999999999",
            "lock-00000000001",
            "lock-é00000001",
            "ééééééé",
        ] {
            assert_eq!(Name::parse(name), None, "{name}");
        }
    }
}
