//! What is stored in ZooKeeper: paths, node names and node data.
//!
//! Releases exclude each other only as long as they agree on all of this.

#[cfg(feature = "serde")]
pub(crate) mod codec;
pub(crate) mod contender;
pub(crate) mod data;
pub(crate) mod directory;
pub(crate) mod key;
pub(crate) mod last_start;
pub(crate) mod name;
pub(crate) mod path;
pub(crate) mod queue_path;
pub(crate) mod sharing;
#[cfg(feature = "serde")]
pub(crate) mod value;
