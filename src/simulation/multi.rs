//! Uniform access to single requests and to the parts of a `multi`.

use crate::connection::{Reply, Response, ServerRequest};

/// Returns the parts of a `multi`, or else `request` itself.
pub fn split_request(request: &ServerRequest) -> &[ServerRequest] {
    match request {
        ServerRequest::Multi(parts) | ServerRequest::MultiRead(parts) => parts,
        single => std::slice::from_ref(single),
    }
}

/// Returns the replies to the parts of a `multi`, or else `reply` itself.
pub fn split_reply(reply: &Reply) -> &[Reply] {
    match reply {
        Ok(Response::Many(replies)) => replies,
        single => std::slice::from_ref(single),
    }
}
