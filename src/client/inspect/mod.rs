//! The methods of [`Client`](crate::Client) that read or maintain locks without joining a queue.
//!
//! All except the holder watcher send their requests through `reader`.

mod contenders;
mod deadlock;
mod evict;
mod holder_watcher;
mod last_start;
mod prune;
mod reader;
#[cfg(feature = "serde")]
mod records;
mod survey;
mod wait_graph;

pub use self::contenders::Contender;
pub use self::deadlock::{BlockedCall, Deadlock};
pub use self::holder_watcher::HolderWatcher;
pub use self::last_start::Start;
pub use self::prune::{PruneMode, PruneReport};
#[cfg(feature = "serde")]
pub use self::records::{LockRecords, StartRecord, ValueRecord};
pub use self::survey::Survey;
