//! Makes the outcome of a client's store unknown.
//!
//! The server drops the connection at the store. After the reconnect the client writes the old data
//! again to learn the outcome, and the server denies that write. So no timeout has to pass.

use crate::connection::ServerRequest;
use crate::layout::path::is_stored_value;

/// What happens to a store that [`FakeEnsemble::fail_next_store`](super::FakeEnsemble::fail_next_store)
/// makes fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFault {
    /// The store is applied, and its reply is lost.
    Applied,
    /// The store is lost before it reaches the server.
    NotApplied,
}

/// The progress of one client's injected fault.
#[derive(Default)]
pub(super) struct StoreFaultState {
    pub next_fault: Option<StoreFault>,
    /// The value whose store was interrupted, until its fence has been denied.
    fenced_path: Option<String>,
}

pub(super) enum FaultAction {
    DropConnection(StoreFault),
    Deny,
}

impl StoreFaultState {
    /// Returns what the server must do with `request`, or `None` to answer it as usual.
    pub fn intercept(&mut self, request: &ServerRequest) -> Option<FaultAction> {
        match request {
            // A store shares a `multi` with a check of its holder's node, and a fence is sent alone.
            ServerRequest::Multi(parts) => {
                let path = parts.iter().find_map(get_written_value)?;
                let fault = self.next_fault.take()?;
                self.fenced_path = Some(path.to_owned());
                Some(FaultAction::DropConnection(fault))
            }
            _ => {
                let path = get_written_value(request)?;
                self.fenced_path.take_if(|fenced| fenced == path).map(|_| FaultAction::Deny)
            }
        }
    }
}

/// The path of the stored value that `request` writes.
fn get_written_value(request: &ServerRequest) -> Option<&str> {
    let (ServerRequest::Set { path, .. } | ServerRequest::Create { path, .. }) = request else {
        return None;
    };
    is_stored_value(path).then_some(path)
}
