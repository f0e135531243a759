//! The transitions of an acquisition's [`Phase`]: grant, failure, release, and a request's return to waiting.

use std::mem;
use std::sync::Arc;

use super::acquisition::{Hold, HoldStatus, Phase};
use super::context::LockContext;
use super::{hold, nodes};
use crate::TryLockError;
use crate::engine::ids::AcquisitionId;
use crate::engine::session::GuardLease;
use crate::layout::data::ADMITTED;
use crate::layout::name::Kind;

/// Whether the current session's lease is long enough for a new holder.
pub fn is_lease_sufficient(cx: &LockContext) -> bool {
    cx.io.session.lease().is_some_and(|lease| lease.allows_grant(cx.io.now()))
}

/// Makes the waiter a holder, and wakes its thread. The caller has checked the grant rule.
pub fn grant(cx: &mut LockContext, id: AcquisitionId) {
    let now = cx.io.now();
    let (Some(session_lease), Some(waiter)) = (cx.io.session.lease(), cx.acquisitions.get_mut(id))
    else {
        return cx.io.effects.report_bug("a grant without a session or an acquisition");
    };
    let lease = Arc::new(GuardLease::new(session_lease));
    waiter.phase = Phase::Granted(Hold { lease, status: HoldStatus::Active });
    cx.counters.record_grant(now - mem::replace(&mut waiter.phase_started_at, now));
    if let Kind::Permit(_) = waiter.params.kind {
        waiter.params.data += ADMITTED;
    }
    cx.trace(id, format_args!("is granted"));
    cx.io.wake(id);
    announce_permit(cx, id);
    hold::check_lease(cx, id);
    hold::schedule_own_node_watch(cx, id);
}

/// Rewrites a permit holder's node. No node is deleted when a permit is granted, so only this tells
/// the next waiter that it is now the first.
pub fn announce_permit(cx: &mut LockContext, id: AcquisitionId) {
    if let Some(holder) = cx.acquisitions.get(id)
        && let (Kind::Permit(_), Some(current)) = (holder.params.kind, holder.node_state.current())
    {
        cx.io.send_and_ignore_reply(current.node.build_rewrite(&holder.params.data));
    }
}

/// Makes a request wait again whose grant nobody has collected, and deletes its nodes.
pub fn revoke_grant(cx: &mut LockContext, id: AcquisitionId) {
    hold::end_hold(cx, id);
    let Some(request) = cx.acquisitions.get_mut(id) else { return };
    request.phase = Phase::Waiting;
    request.phase_started_at = cx.io.now();
    if let Kind::Permit(_) = request.params.kind {
        let data = &mut request.params.data;
        data.truncate(data.len().saturating_sub(ADMITTED.len()));
    }
    cx.counters.record_wait_started();
    nodes::withdraw_waiter(cx, id);
}

/// Records that another contender blocks the waiter, which fails one that must not wait.
pub fn mark_blocked_or_fail(cx: &mut LockContext, id: AcquisitionId) {
    let Some(acquisition) = cx.acquisitions.get_mut(id) else { return };
    acquisition.was_blocked = true;
    if acquisition.params.fail_fast {
        fail_waiter(cx, id, TryLockError::WouldBlock);
    } else if acquisition.reports_blocks {
        cx.io.wake(id);
    }
}

/// Wakes a waiter with `error`, and deletes its nodes. It does nothing to a holder.
pub fn fail_waiter(cx: &mut LockContext, id: AcquisitionId, error: impl Into<TryLockError>) {
    if cx.acquisitions.is_waiting(id) {
        let error = error.into();
        cx.trace(id, format_args!("has failed: {error}"));
        end_wait(cx, id, Phase::Failed(error));
        cx.io.wake(id);
    }
}

/// Deletes every node that the acquisition has created.
pub fn release(cx: &mut LockContext, id: AcquisitionId) {
    cx.trace(id, format_args!("is released"));
    if cx.acquisitions.is_waiting(id) {
        end_wait(cx, id, Phase::Released(None));
    } else {
        hold::end_hold(cx, id);
        let Some(acquisition) = cx.acquisitions.get_mut(id) else { return };
        if let Phase::Granted(hold) = mem::replace(&mut acquisition.phase, Phase::Released(None)) {
            acquisition.phase = Phase::Released(Some(hold));
        }
        cx.io.session.cancel_unsent(id);
        nodes::discard_nodes(cx, id);
    }
}

fn end_wait(cx: &mut LockContext, id: AcquisitionId, phase: Phase) {
    let Some(waiter) = cx.acquisitions.get_mut(id) else { return };
    waiter.phase = phase;
    cx.counters.record_give_up(cx.io.now() - waiter.phase_started_at);
    cx.directories.unpark(&waiter.params.dir, id);
    cx.io.session.cancel_unsent(id);
    cx.io.session.withdraw_creates(id, &mut cx.io.effects);
    nodes::discard_nodes(cx, id);
}
