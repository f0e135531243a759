//! Deletes another contender's lock node.

use super::contenders::Contender;
use super::reader::Reader;
use crate::connection::{ErrorCode, ServerRequest};
use crate::layout::{data, path};
use crate::{Client, Error};

impl Client {
    /// Deletes the node of `contender`, which is a contender of the lock at `path` or of one of
    /// its keys, and returns whether it was still in the queue. Blocks until it has left the queue.
    ///
    /// **This breaks exclusion** unless the holder has stopped: the next waiter acquires at once,
    /// and the holder is [`Lost`](Error::Lost) only a moment later. A waiter queues again.
    ///
    /// If the contender has since migrated to a replacement node, that node is deleted. A later
    /// contender with the same sequence number in a recreated directory is not affected.
    ///
    /// # Errors
    /// As [`Client::contenders`], and [`Error::PermissionDenied`] if the node may not be read or
    /// deleted. After [`Error::Unavailable`] the node may be gone or not.
    pub fn evict(&self, path: &str, contender: &Contender) -> Result<bool, Error> {
        let queue = contender.get_queue_path(path::resolve(self.chroot(), path)?);
        let (dir, reader) = (&queue.dir, Reader::new(self));
        if contender.data.is_none() {
            // The node was deleted between the listing and the read, or an ACL hides it. Without
            // its data, it cannot be distinguished from a later node with the same name.
            let node = format!("{dir}/{}", contender.name);
            let read = ServerRequest::Get { path: node.clone(), watch: false };
            return match reader.query(vec![read], dir)?.pop() {
                Some(Err(ErrorCode::NoNode)) => Ok(false),
                Some(Err(code)) => Err(code.to_error("read", &node)),
                _ => Err(ErrorCode::NoAuth.to_error("read", &node)),
            };
        }
        let mut was_queued = false;
        // During a migration a contender has two nodes, of which the queue shows one at a time.
        while let Some(found) =
            self.read_queue(&queue)?.iter().find(|c| is_same_acquisition(c, contender))
        {
            was_queued = true;
            let node = format!("{dir}/{}", found.name);
            let delete = ServerRequest::Delete { path: node.clone(), version: None };
            match reader.query(vec![delete], dir)?.pop() {
                Some(Err(code)) if code != ErrorCode::NoNode => {
                    return Err(code.to_error("delete", &node));
                }
                _ => {}
            }
        }
        Ok(was_queued)
    }
}

/// Whether `a` and `b` describe one acquisition. Only this library's contenders change their node
/// name and session.
fn is_same_acquisition(a: &Contender, b: &Contender) -> bool {
    let (Some(a_data), Some(b_data)) = (&a.data, &b.data) else { return false };
    let is_same_node = a.name == b.name && a.session == b.session && a.queued_at == b.queued_at;
    let is_replacement_node =
        a.sequence == b.sequence && data::is_same_call(a_data.as_bytes(), b_data.as_bytes());
    is_same_node || is_replacement_node
}
