//! What one client knows of a queue: its last listing, and what its watches have reported since.
//!
//! **The known-gone rule.** A contender counts as gone without a new listing if a watch saw its node
//! at version 0, and the next event was the node's deletion. A migration rewrites the old node
//! before it deletes it, so that contender has no replacement node.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::acquisition::CurrentNode;
use super::listing::Listing;
use crate::clock::Time;
use crate::connection::{ErrorCode, Reply, RequestId, Response, ServerRequest, WatchEvent};
use crate::engine::ids::{AcquisitionId, NodeId};
use crate::engine::io::Io;
use crate::engine::reply_target::ReplyTarget;
use crate::engine::session::Priority;
use crate::layout::contender::ContenderNode;
use crate::layout::data::{ADMITTED, MARK};
use crate::layout::name::Name;
use crate::layout::path::{Dir, value_path};
use crate::layout::queue_path::QueuePath;

/// How long after its arrival a listing can justify a grant. This bounds how long an operator's
/// deletion of a waiter's node goes unnoticed.
const MAX_LISTING_AGE: Duration = Duration::from_millis(100);

/// A second listing in flight saves two alternating threads a round trip. More only add load.
const MAX_PENDING_LISTINGS: usize = 2;

#[derive(Default)]
pub struct QueueCache {
    path: QueuePath,
    /// The last listing without the contenders that are known to be gone, and when it arrived.
    listing: Option<(Listing, Time)>,
    /// The listings in flight, oldest first. One that a later one has overtaken is removed.
    pending_listings: Vec<RequestId>,
    /// Something has changed that only a new listing can show.
    is_outdated: bool,
    /// A contender has become known gone since the listing arrived.
    has_advanced: bool,
    /// A watch is set on the directory's children.
    watches_children: bool,
    /// An ACL forbids reading some contender's node, so that node cannot be watched.
    has_unreadable_node: bool,
    watches: FxHashMap<Box<str>, NodeWatch>,
}

/// An event can overtake the reply that set its watch, so the two are accepted in either order.
struct NodeWatch {
    request_id: RequestId,
    observed: Option<ObservedNode>,
    first_event: Option<WatchEvent>,
    /// The newest listing that was in flight when `first_event` arrived.
    listing_at_event: Option<RequestId>,
}

#[derive(Clone, Copy)]
struct ObservedNode {
    /// If the next event is the node's deletion, its queue position is empty.
    is_deletion_final: bool,
    has_permit: bool,
}

/// Whether the cached listing contains an own node.
#[derive(Clone, Copy, PartialEq)]
pub enum ListingStatus {
    /// There is no listing, or it was requested too early to tell.
    Unknown,
    Missing,
    Listed,
}

impl QueueCache {
    pub fn new(path: QueuePath) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn path(&self) -> &QueuePath {
        &self.path
    }

    pub fn dir(&self) -> &Dir {
        &self.path.dir
    }

    /// Forgets the listing, the watches and the listings in flight.
    pub fn clear(&mut self) {
        *self = Self::new(self.path.clone());
    }

    pub fn get_listing_status(&self, current: &CurrentNode) -> ListingStatus {
        match &self.listing {
            Some((listing, _)) if listing.own.contains(&current.node.id) => ListingStatus::Listed,
            Some((listing, _)) if listing.request_id > current.listed_after => {
                ListingStatus::Missing
            }
            _ => ListingStatus::Unknown,
        }
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    pub fn has_advanced(&self) -> bool {
        self.has_advanced
    }

    pub fn has_unreadable_node(&self) -> bool {
        self.has_unreadable_node
    }

    pub fn is_fresh(&self, now: Time) -> bool {
        self.listing.as_ref().is_some_and(|(_, arrived_at)| now <= *arrived_at + MAX_LISTING_AGE)
    }

    /// Whether the listing has at least half of its time as a fresh one left.
    pub fn will_stay_fresh(&self, now: Time) -> bool {
        self.is_fresh(now + MAX_LISTING_AGE / 2)
    }

    pub fn is_watched(&self, child: &str) -> bool {
        self.watches.contains_key(child)
    }

    /// Whether the watch on this semaphore node found that it has a permit.
    pub fn has_permit(&self, child: &str) -> bool {
        self.watches.get(child).and_then(|watch| watch.observed).is_some_and(|node| node.has_permit)
    }

    /// Other clients' nodes with a sequence number up to `sequence`. An equal one is an orphaned
    /// replacement node from an earlier directory of the same name.
    pub fn get_nodes_ahead(&self, sequence: i32) -> &[ContenderNode] {
        let foreign = self.listing.as_ref().map_or(&[][..], |(listing, _)| &listing.foreign);
        &foreign[..foreign.partition_point(|node| node.name.sequence <= sequence)]
    }

    /// Requests a listing, unless one is in flight.
    pub fn request_listing(&mut self, io: &mut Io) {
        self.list_unless_pending(false, io);
    }

    /// Requests a listing that sets a watch on the children. While another listing is in flight it
    /// does nothing, and that listing's reply runs the recipe again.
    pub fn request_watching_listing(&mut self, io: &mut Io) {
        self.list_unless_pending(true, io);
    }

    fn list_unless_pending(&mut self, watch: bool, io: &mut Io) {
        if self.pending_listings.is_empty() {
            self.send_listing(watch, Priority::Urgent, io);
            self.watches_children = watch;
        }
    }

    /// Requests a listing directly behind a create, so that it contains the new node.
    pub fn request_listing_after_create(&mut self, priority: Priority, io: &mut Io) {
        // A listing that sets a watch must not be overtaken, or a change could go unnoticed.
        if self.watches_children {
            self.request_listing(io);
        } else if self.pending_listings.len() < MAX_PENDING_LISTINGS {
            self.send_listing(false, priority, io);
        }
    }

    /// As [`Self::request_listing_after_create`], and reads the stored value for `id` in the same
    /// request. Returns false if it has not sent that read.
    pub fn request_prefetch(&mut self, id: AcquisitionId, priority: Priority, io: &mut Io) -> bool {
        let request = ServerRequest::MultiRead(vec![
            ServerRequest::List { path: self.path.dir.to_string(), watch: false },
            ServerRequest::Get { path: value_path(&self.path.dir), watch: false },
        ]);
        let now = io.now();
        if self.watches_children
            || !self.pending_listings.is_empty()
            || !io.session.allows_speculative(&request, now)
        {
            self.request_listing_after_create(priority, io);
            return false;
        }
        let request_id = io.send(request, ReplyTarget::Prefetch(self.path.clone(), id), priority);
        self.pending_listings.push(request_id);
        true
    }

    /// Lists without a watch, with which the next release would wake every waiter that rechecked.
    pub fn recheck_listing(&mut self, io: &mut Io) {
        self.request_listing(io);
        self.is_outdated = true;
    }

    pub fn watch_directory(&mut self, io: &mut Io) {
        if !self.watches_children {
            self.request_watching_listing(io);
        }
    }

    pub fn watch_node(&mut self, child: Box<str>, io: &mut Io) {
        if self.is_watched(&child) {
            return;
        }
        io.trace(&self.path.dir, format_args!("watching {child}"));
        let request =
            ServerRequest::Get { path: format!("{}/{child}", self.path.dir), watch: true };
        let target = ReplyTarget::WatchContender(self.path.clone(), child.clone());
        let request_id = io.send(request, target, Priority::Urgent);
        let watch =
            NodeWatch { request_id, observed: None, first_event: None, listing_at_event: None };
        self.watches.insert(child, watch);
    }

    pub fn on_listing(&mut self, mut listing: Listing, now: Time) {
        // A reply to an earlier queue on this path may be older than what this one knows.
        let Ok(index) = self.pending_listings.binary_search(&listing.request_id) else { return };
        self.pending_listings.drain(..=index);

        // Only the watches on listed nodes are kept, and the nodes that are known gone are removed.
        let mut previous_watches = std::mem::take(&mut self.watches);
        let listed_count = listing.foreign.len();
        listing.foreign.retain(|node| {
            let Some((child, watch)) = previous_watches.remove_entry(&node.text) else {
                return true;
            };
            if watch.was_deleted_before(listing.request_id) {
                // This is another node with the same name.
                return true;
            }
            let is_known_gone = watch.is_known_gone();
            self.watches.insert(child, watch);
            !is_known_gone
        });
        self.is_outdated = false;
        self.has_advanced = listing.foreign.len() < listed_count;
        // The directory may be missing, and then the listing has set no watch.
        self.watches_children &= !listing.own.is_empty();
        self.listing = Some((listing, now));
    }

    /// A node with sequence number 0 is the first that its directory has ever had. For that node,
    /// this is as good as a listing.
    pub fn on_first_node_created(&mut self, node: NodeId, now: Time) {
        self.listing =
            Some((Listing { own: [node].into_iter().collect(), ..Listing::default() }, now));
    }

    pub fn on_listing_cancelled(&mut self, request_id: RequestId) {
        self.pending_listings.retain(|&pending| pending != request_id);
    }

    pub fn handle_watch_reply(&mut self, child: &str, request_id: RequestId, reply: Reply) {
        let Some(watch) =
            self.watches.get_mut(child).filter(|watch| watch.request_id == request_id)
        else {
            return;
        };
        match (reply, Name::parse(child)) {
            (Ok(Response::Data(data, stat)), Some(name)) => {
                // Curator's downgrade creates a replacement node without rewriting the old one.
                let may_be_curator_writer = name.downgrades && !data.starts_with(MARK.as_bytes());
                watch.observed = Some(ObservedNode {
                    is_deletion_final: name.unique && !may_be_curator_writer && stat.version == 0,
                    has_permit: data.ends_with(ADMITTED.as_bytes()),
                });
                self.apply_watch_result(child);
            }
            (reply, _) => {
                self.has_unreadable_node |= !matches!(reply, Err(ErrorCode::NoNode));
                self.watches.remove(child);
                self.is_outdated = true;
            }
        }
    }

    pub fn on_children_changed(&mut self) {
        self.watches_children = false;
    }

    pub fn on_node_event(&mut self, child: &str, event: WatchEvent) {
        if let Some(watch) = self.watches.get_mut(child)
            && watch.first_event.is_none()
        {
            watch.first_event = Some(event);
            watch.listing_at_event = self.pending_listings.last().copied();
            self.apply_watch_result(child);
        }
    }

    /// The node is deleted, but its event was lost. That justifies no grant, so the waiter lists again.
    pub fn on_event_lost(&mut self, child: &str) {
        self.watches.remove(child);
        self.watches_children = false;
        self.is_outdated = true;
    }

    fn send_listing(&mut self, watch: bool, priority: Priority, io: &mut Io) {
        let request = ServerRequest::List { path: self.path.dir.to_string(), watch };
        let request_id = io.send(request, ReplyTarget::ListQueue(self.path.clone()), priority);
        self.pending_listings.push(request_id);
    }

    /// Updates the listing once both the watch's reply and its event have arrived.
    fn apply_watch_result(&mut self, child: &str) {
        let Some(watch @ NodeWatch { observed: Some(_), first_event: Some(_), .. }) =
            self.watches.get(child)
        else {
            return;
        };
        if !watch.is_known_gone() {
            self.is_outdated = true;
            self.watches.remove(child);
        } else if let Some((listing, _)) = &mut self.listing {
            self.has_advanced = true;
            // The watch stays in the map, because a listing in flight may still contain the node.
            listing.foreign.retain(|node| *node.text != *child);
        }
    }
}

impl NodeWatch {
    /// Whether the deletion event had arrived when the listing with this id was requested.
    fn was_deleted_before(&self, listing: RequestId) -> bool {
        self.first_event == Some(WatchEvent::Deleted) && self.listing_at_event < Some(listing)
    }

    fn is_known_gone(&self) -> bool {
        self.observed.is_some_and(|node| node.is_deletion_final)
            && self.first_event == Some(WatchEvent::Deleted)
    }
}
