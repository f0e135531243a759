//! The locks. `queue.rs` has the recipe, and is the file to read first.
//!
//! Each file calls only those below it:
//!
//! | File | Job |
//! |---|---|
//! | `queues` | finds the queue that an event belongs to |
//! | `queue`, `naive` | decide whom to grant |
//! | `watch_plan` | chooses what a blocked waiter watches |
//! | `queue_cache`, `thread_fifo`, `local_guards` | the parts of a queue |
//! | `listing`, `prefetch` | classify a directory's children, and keep a value that was read with them |
//! | `lifecycle` | grants, fails and releases an acquisition |
//! | `migration` | moves a queue position to another session |
//! | `nodes` | creates, reads and discards an acquisition's nodes |
//! | `hold` | tracks a holder's lease, and reports its loss |
//! | `context` | the state that all queues share |
//! | `table`, `acquisition`, `node`, `cleanup`, `counters`, `precheck` | the records in that state |

pub(super) mod acquisition;
pub(super) mod context;
pub(super) mod hold;
pub(super) mod lifecycle;
pub(super) mod listing;
pub(super) mod migration;
pub(super) mod nodes;
pub(super) mod prefetch;
pub(super) mod queues;

mod cleanup;
mod counters;
mod local_guards;
mod naive;
mod node;
mod precheck;
mod queue;
mod queue_cache;
mod table;
mod thread_fifo;
mod watch_plan;
