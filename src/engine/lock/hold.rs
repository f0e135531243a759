//! A granted acquisition's lease, and the report of its loss.

use std::time::Duration;

use log::Level;

use super::acquisition::{Acquisition, HoldStatus};
use super::context::LockContext;
use crate::engine::effects::Output;
use crate::engine::ids::AcquisitionId;
use crate::engine::timers::Timer;

/// A holder watches its own node after one to two times this delay, so a short hold costs no request.
const OWN_NODE_WATCH_DELAY: Duration = Duration::from_millis(125);

/// Reports a lease that has expired, or else sets the timer for its expiry.
pub fn check_lease(cx: &mut LockContext, id: AcquisitionId) {
    let now = cx.io.now();
    let Some(hold) = cx.acquisitions.get_mut(id).and_then(Acquisition::hold_mut) else { return };
    if hold.status != HoldStatus::Active {
        return;
    }
    match hold.lease.remaining(now) {
        Duration::ZERO => report_loss(cx, id, "its lease ran out"),
        remaining => cx.io.timers().set_no_later_than(Timer::Lease, now + remaining),
    }
}

pub fn check_all_leases(cx: &mut LockContext) {
    for id in cx.acquisitions.find_ids(Acquisition::is_granted) {
        check_lease(cx, id);
    }
}

/// The holder's current node now belongs to the current session.
pub fn on_migrated(cx: &mut LockContext, id: AcquisitionId) {
    let Some(hold) = cx.acquisitions.get_mut(id).and_then(Acquisition::hold_mut) else { return };
    if let Some(session_lease) = cx.io.session.lease() {
        hold.lease.transfer_to(session_lease, cx.io.now());
    }
    check_lease(cx, id);
    schedule_own_node_watch(cx, id);
    // A thread may wait for the token, which the migration has read.
    cx.io.wake(id);
}

/// The holder's node is deleted, or can no longer be relied on.
pub fn mark_lost(cx: &mut LockContext, id: AcquisitionId, reason: &str) {
    if let Some(hold) = cx.acquisitions.get_mut(id).and_then(Acquisition::hold_mut) {
        hold.lease.mark_node_deleted();
        report_loss(cx, id, reason);
    }
}

/// Ends the hold because its owner has released it. A lease that has expired counts as a loss.
pub fn end_hold(cx: &mut LockContext, id: AcquisitionId) {
    check_lease(cx, id);
    end_if_active(cx, id);
}

/// Makes every holder lost, before the session is closed.
pub fn revoke_all(cx: &mut LockContext) {
    for id in cx.acquisitions.find_ids(Acquisition::is_granted) {
        if end_if_active(cx, id) {
            report_loss(cx, id, "the client was closed");
        }
    }
}

pub fn schedule_own_node_watch(cx: &mut LockContext, id: AcquisitionId) {
    let now = cx.io.now();
    cx.unwatched_holders.push_back((id, now));
    cx.io.timers().set_no_later_than(Timer::OwnNodeWatch, now + OWN_NODE_WATCH_DELAY);
}

/// Returns the next holder that is due to watch its own node, or else sets the timer.
pub fn take_due_own_node_watch(cx: &mut LockContext) -> Option<AcquisitionId> {
    let now = cx.io.now();
    let due = cx.unwatched_holders.pop_front_if(|(_, since)| *since + OWN_NODE_WATCH_DELAY <= now);
    if due.is_none() && !cx.unwatched_holders.is_empty() {
        cx.io.timers().set(Timer::OwnNodeWatch, now + OWN_NODE_WATCH_DELAY);
    }
    due.map(|(id, _)| id)
}

/// Reports each loss once.
fn report_loss(cx: &mut LockContext, id: AcquisitionId, reason: &str) {
    end_if_active(cx, id);
    let Some(acquisition) = cx.acquisitions.get_mut(id) else { return };
    if let Some(hold) = acquisition.hold_mut().filter(|hold| hold.status != HoldStatus::Lost) {
        hold.status = HoldStatus::Lost;
        cx.counters.record_loss();
        cx.io.effects.emit(Output::Lost(id));
        let params = &acquisition.params;
        cx.io.log(Level::Warn, format_args!("lost the lock {}: {reason}", params.describe_lock()));
        cx.trace(id, format_args!("is lost"));
    }
    cx.io.wake(id);
}

/// Makes the guard fail `ensure_held` from now on. Returns whether the hold was active.
fn end_if_active(cx: &mut LockContext, id: AcquisitionId) -> bool {
    let Some(acquisition) = cx.acquisitions.get_mut(id) else { return false };
    let time_held = cx.io.now() - acquisition.phase_started_at;
    let Some(hold) = acquisition.hold_mut().filter(|hold| hold.status == HoldStatus::Active) else {
        return false;
    };
    hold.status = HoldStatus::Ended;
    if !hold.lease.is_node_deleted() {
        hold.lease.mark_expired();
    }
    cx.counters.record_hold_ended(time_held);
    true
}
