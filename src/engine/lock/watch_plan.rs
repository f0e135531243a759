//! What the first local waiter watches, so that it learns when other clients stop blocking it.
//!
//! Safety does not depend on this file: only a listing and the known-gone rule justify a grant.

use std::time::Duration;

use super::queue_cache::QueueCache;
use crate::engine::io::Io;
use crate::layout::contender::{ContenderNode, group_positions};
use crate::layout::name::Mode;
use crate::layout::sharing;

/// A *run* is a sequence of adjacent nodes of one client. This is the longest that is watched whole.
const MAX_RUN_LENGTH: usize = 8;
/// A client of this library counts its uuids up, so they differ by less than this.
const MAX_UUID_DISTANCE: u128 = 1 << 48;

/// A semaphore's waiter lists again after this long for each waiter ahead of it, up to the maximum.
const RECHECK_DELAY_PER_WAITER: Duration = Duration::from_millis(250);
const MAX_RECHECK_DELAY: Duration = Duration::from_secs(5);

/// For a waiter behind conflicting nodes: watches the run directly ahead, and the node before it.
/// That node's deletion triggers a listing, so the run's deletion hands the lock over with no read.
pub fn watch_conflicting_nodes(cache: &mut QueueCache, sequence: i32, mode: Mode, io: &mut Io) {
    let ahead = cache.get_nodes_ahead(sequence).iter().rev();
    let conflicting = ahead.filter(|node| !sharing::is_compatible(mode, node.name.mode));
    let nearest: Vec<_> = conflicting.take(MAX_RUN_LENGTH + 1).collect();
    if nearest.is_empty() {
        // Only local guards block the waiter.
        return;
    }
    if cache.has_unreadable_node() {
        return cache.watch_directory(io);
    }

    let run_length = nearest.iter().take_while(|node| is_same_client(node, nearest[0])).count();
    let is_last_run_watched =
        run_length == nearest.len() && nearest.iter().all(|node| cache.is_watched(&node.text));
    let can_skip_listing = is_last_run_watched && cache.will_stay_fresh(io.now());
    if cache.is_outdated() || cache.has_advanced() && !can_skip_listing {
        return cache.request_listing(io);
    }

    // Many readers wait for the same run, and each deletion in it would wake them all.
    let watches_run = run_length <= MAX_RUN_LENGTH && mode != Mode::Shared;
    let watch_count = if watches_run { run_length + 1 } else { 2 };
    let children: Vec<_> = nearest.iter().take(watch_count).map(|node| node.text.clone()).collect();
    for child in children {
        cache.watch_node(child, io);
    }
}

/// For a waiter that needs a permit. Any holder's release admits the first waiter, so only that one
/// watches the directory. Each other watches the node ahead, which is rewritten when it is admitted.
///
/// Returns the delay after which to list again, in case the waiter ahead is unresponsive.
pub fn watch_for_permit(
    cache: &mut QueueCache,
    sequence: i32,
    mode: Mode,
    local_holder_count: usize,
    io: &mut Io,
) -> Option<Duration> {
    let ahead = cache.get_nodes_ahead(sequence);
    let nearest = ahead.last()?.text.clone();
    let contender_count = group_positions(ahead).count() + local_holder_count;
    let waiter_count = contender_count.saturating_sub(sharing::get_capacity(mode));
    if waiter_count == 0 || cache.has_permit(&nearest) {
        cache.watch_directory(io);
        return None;
    }
    if cache.has_unreadable_node() {
        cache.watch_directory(io);
    } else if cache.is_outdated() || cache.has_advanced() {
        cache.request_watching_listing(io);
    } else {
        cache.watch_node(nearest, io);
    }
    Some(RECHECK_DELAY_PER_WAITER.saturating_mul(waiter_count as u32).min(MAX_RECHECK_DELAY))
}

fn is_same_client(first: &ContenderNode, second: &ContenderNode) -> bool {
    let uuids = first.name.uuid.zip(second.name.uuid);
    let is_close =
        uuids.is_some_and(|(a, b)| a.as_u128().abs_diff(b.as_u128()) < MAX_UUID_DISTANCE);
    is_close || std::ptr::eq(first, second)
}
