//! Access rules for the nodes and directories that a client creates.

use std::fmt;
use std::ops::BitOr;

/// One entry of a ZooKeeper access control list, for [`ClientBuilder::acl`](crate::ClientBuilder::acl).
#[derive(Clone, PartialEq, Eq)]
pub struct Acl {
    pub(crate) scheme: String,
    pub(crate) id: String,
    pub(crate) permissions: Permissions,
}

/// What an [`Acl`] entry allows. Combine them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions(u8);

impl Acl {
    /// Grants `permissions` to the identity `id` of a scheme such as `digest`, `sasl` or `x509`.
    ///
    /// A `digest` id is `user:hash`, with the Base64 hash of `user:password` that the server
    /// computes. A password in place of the hash makes `connect` fail.
    pub fn new(scheme: &str, id: &str, permissions: Permissions) -> Self {
        Self { scheme: scheme.to_owned(), id: id.to_owned(), permissions }
    }

    /// Grants `permissions` to everybody.
    pub fn anyone(permissions: Permissions) -> Self {
        Self::new("world", "anyone", permissions)
    }

    /// Grants everything to the identities that this client authenticated with.
    pub fn creator() -> Self {
        Self::new("auth", "", Permissions::ALL)
    }

    /// Whether this is a `digest` entry whose id cannot end in a hash. A server would store such an
    /// entry, which matches no client and may expose a password.
    pub(crate) fn lacks_digest_hash(&self) -> bool {
        // The hash is SHA-1 by default, and the server's `digestAlg` can select a longer one.
        const BASE64_HASH_LENGTHS: [usize; 5] = [28, 40, 44, 64, 88];
        let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=".contains(c);
        let is_hash =
            |text: &str| BASE64_HASH_LENGTHS.contains(&text.len()) && text.chars().all(is_base64);
        self.scheme == "digest" && !self.id.split_once(':').is_some_and(|(_, hash)| is_hash(hash))
    }
}

impl Permissions {
    /// Read a node's data and list its children.
    pub const READ: Self = Self(1);
    /// Set a node's data.
    pub const WRITE: Self = Self(2);
    /// Create children.
    pub const CREATE: Self = Self(4);
    /// Delete children.
    pub const DELETE: Self = Self(8);
    /// Change the ACL.
    pub const ADMIN: Self = Self(16);
    /// All of the above.
    pub const ALL: Self = Self(31);

    /// Whether all of `other` is allowed.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Converts to a backend's type, given its `flags` for read, write, create, delete and admin.
    #[cfg(any(feature = "zookeeper", feature = "zookeeper-client"))]
    pub(crate) fn translate<P: BitOr<Output = P>>(self, none: P, flags: [P; 5]) -> P {
        let granted = flags.into_iter().enumerate().filter(|(bit, _)| self.0 >> bit & 1 == 1);
        granted.fold(none, |union, (_, flag)| union | flag)
    }
}

impl BitOr for Permissions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

// A digest id contains a password hash, so the id is omitted.
impl fmt::Debug for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acl")
            .field("scheme", &self.scheme)
            .field("permissions", &self.permissions)
            .finish_non_exhaustive()
    }
}
