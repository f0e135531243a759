//! The safety checks of each step, which compare the clients' state with the quorum's tree.

use std::collections::BTreeMap;

use super::acquisition::{Participant, SimAcquisition, is_compatible_with};
use super::callers::Callers;
use super::context::Context;
use super::hosts::Hosts;
use super::ids::SimLockId;
use super::invariant::{CheckResult, Invariant};
use super::network::Network;
use super::quorum::Quorum;
use super::scenario::Scenario;
use crate::layout::name::Kind;
use crate::layout::sharing;
use crate::{Error, Mode, TryLockError};

#[derive(Default)]
pub struct Oracle {
    /// The mode and expected fencing token of each grant so far, by lock.
    history: BTreeMap<SimLockId, Vec<(Mode, i64)>>,
}

impl Oracle {
    pub fn check_grant(
        &mut self,
        acquisition: &SimAcquisition,
        callers: &Callers,
        hosts: &Hosts,
        quorum: &Quorum,
    ) -> CheckResult {
        let (id, mode) = (acquisition.id, acquisition.kind.mode());
        let Some(rank) = quorum.get_rank(acquisition).filter(|_| !quorum.is_tampered(acquisition))
        else {
            return Ok(());
        };
        let ahead = callers.list_contenders(acquisition).filter(|other| {
            // A later request can give up its node and ask for a new one within one engine call.
            let may_be_requeuing = other.is_later_request() && !hosts.has_current_node(other.id);
            let may_have_left =
                !callers.is_holder(other) && (quorum.was_rejected(other) || may_be_requeuing);
            !may_have_left && quorum.get_rank(other).is_some_and(|theirs| theirs < rank)
        });
        Invariant::Order
            .require(is_compatible_with(mode, ahead.map(|other| other.kind.mode())), || {
                format!("acquisition {id} was granted before a conflicting one with a lower rank")
            })?;
        let grants = self.history.entry(acquisition.lock_id()).or_default();
        let is_increasing = grants
            .iter()
            .all(|&(earlier, token)| token < rank || sharing::is_compatible(mode, earlier));
        grants.push((mode, rank));
        Invariant::Fencing.require(is_increasing, || {
            format!("acquisition {id} has a lower token than an earlier holder")
        })
    }
}

/// A request is granted only after each earlier request of its thread was granted or has ended.
pub fn check_request_order(
    granted: &SimAcquisition,
    callers: &Callers,
    hosts: &Hosts,
) -> CheckResult {
    callers.earlier_requests(granted).try_for_each(|earlier| {
        Invariant::RequestOrder.require(!hosts.is_waiting(earlier.id), || {
            format!(
                "request {} was granted before request {} of its thread",
                granted.id, earlier.id
            )
        })
    })
}

pub fn check_holders(callers: &Callers, quorum: &Quorum, cx: &Context) -> CheckResult {
    for holder in callers.holders() {
        let (id, mode) = (holder.id, holder.kind.mode());
        let is_valid_holder = |acquisition: &SimAcquisition| {
            callers.is_valid(acquisition, cx.now()) && relies_on_node(acquisition, callers, quorum)
        };
        // The guards of one client protect its memory, so they exclude each other even when lost.
        let local = |other: &&SimAcquisition| {
            callers.is_holder(other) && other.participant == holder.participant
        };
        let locals = callers.list_contenders(holder).filter(local).map(|other| other.kind.mode());
        Invariant::Exclusion.require(
            holder.participant == Participant::ForeignClient || is_compatible_with(mode, locals),
            || format!("acquisition {id} conflicts with another guard of its client"),
        )?;
        if is_valid_holder(holder) {
            let valid = callers.list_contenders(holder).filter(|other| is_valid_holder(other));
            Invariant::Exclusion
                .require(is_compatible_with(mode, valid.map(|o| o.kind.mode())), || {
                    format!("acquisition {id} conflicts with another valid holder")
                })?;
            Invariant::EarlyWarning.require(quorum.get_rank(holder).is_some(), || {
                format!("acquisition {id} passes ensure_held, but its node is gone")
            })?;
        }
    }
    Ok(())
}

/// A client without an overdue timer must have reported exactly its lost holders.
pub fn check_loss_notifications(callers: &Callers, hosts: &Hosts, cx: &Context) -> CheckResult {
    for holder in callers.holders() {
        let Some(host) = holder.participant.host() else { continue };
        let (is_notified, is_lost) =
            (callers.is_notified_of_loss(holder), !callers.is_valid(holder, cx.now()));
        let is_overdue = hosts.engine(host).poll_timeout() <= cx.now();
        Invariant::LossNotification.require(
            is_notified == is_lost || is_lost && is_overdue,
            || {
                format!(
                    "acquisition {} has is_lost={is_lost} but is_notified={is_notified}",
                    holder.id
                )
            },
        )?;
    }
    Ok(())
}

/// Holders that conflict with `granted` must already know of their loss, unless their process is
/// paused.
pub fn check_loss_notified_before_grant(
    granted: &SimAcquisition,
    callers: &Callers,
    hosts: &Hosts,
    quorum: &Quorum,
    cx: &Context,
) -> CheckResult {
    let unnotified = callers.list_contenders(granted).filter(|other| {
        let is_running =
            other.participant.host().is_none_or(|host| hosts.paused_until(host) < cx.now());
        let holds = callers.is_holder(other) && !callers.is_notified_of_loss(other);
        is_running && holds && relies_on_node(other, callers, quorum)
    });
    let is_compatible =
        is_compatible_with(granted.kind.mode(), unnotified.map(|other| other.kind.mode()));
    Invariant::LossNotification.require(is_compatible || quorum.is_tampered(granted), || {
        format!("acquisition {} is granted before a lost holder was notified", granted.id)
    })
}

fn relies_on_node(holder: &SimAcquisition, callers: &Callers, quorum: &Quorum) -> bool {
    !quorum.is_tampered(holder) && !callers.is_releasing_by_store(holder)
}

/// Checks that no lock or queue position was lost, in a run whose faults must all be tolerated. A
/// naive lock is exempt, since it ends with its connection.
pub fn check_endurance(callers: &Callers, quorum: &Quorum, cx: &Context) -> CheckResult {
    for acquisition in callers.acquisitions().filter(|acquisition| acquisition.kind != Kind::Naive)
    {
        let holds = callers.is_holder(acquisition) && !callers.is_releasing_by_store(acquisition);
        let is_lost = holds && !callers.is_valid(acquisition, cx.now());
        // A request deletes its lock node if that overtook an earlier request of its thread.
        let may_requeue = acquisition.is_later_request();
        Invariant::Endurance
            .require(!is_lost && (may_requeue || !quorum.has_requeued(acquisition)), || {
                format!("acquisition {} lost its lock or rank to a tolerable fault", acquisition.id)
            })?;
    }
    Ok(())
}

/// A connection that is neither used nor closed keeps its lock nodes alive, which blocks others.
pub fn check_connections(network: &Network, hosts: &Hosts, cx: &Context) -> CheckResult {
    // One session timeout after the last reply, which may be one heartbeat after the last use.
    let limit = cx.scenario().timeout * 9 / 8;
    for connection in network.connection_ids() {
        let Some(since) = network.idle_since(connection) else { continue };
        let since = since.max(hosts.paused_until(network.get_host(connection)));
        Invariant::Progress.require(cx.now() <= since + limit, || {
            format!("connection {connection} is neither used nor closed")
        })?;
    }
    Ok(())
}

pub fn check_token(
    acquisition: &SimAcquisition,
    token: &Result<i64, Error>,
    quorum: &Quorum,
    scenario: &Scenario,
) -> CheckResult {
    let has_cause =
        |error| scenario.may_refuse_requests() || scenario.explains_transfer_error(error);
    if token.as_ref().is_err_and(has_cause) {
        return Ok(());
    }
    let expected = quorum.get_current_node(acquisition).map(|current_node| current_node.rank);
    Invariant::Fencing.require(token.as_ref().ok() == expected.as_ref(), || {
        format!("acquisition {} has the token {token:?}, not {expected:?}", acquisition.id)
    })
}

/// An acquisition may fail only with an `error` that its parameters or the `scenario` explain.
pub fn check_failure(
    acquisition: &SimAcquisition,
    error: &TryLockError,
    scenario: &Scenario,
) -> CheckResult {
    let has_cause = match error {
        TryLockError::WouldBlock => acquisition.fail_fast,
        TryLockError::Error(Error::Deadlock) => acquisition.nested,
        TryLockError::Error(Error::Shutdown) => scenario.may_shut_down(),
        TryLockError::Error(Error::PermitMismatch { .. }) => scenario.mixes_permit_counts(),
        TryLockError::Error(error) if scenario.explains_transfer_error(error) => true,
        TryLockError::Error(Error::LimitExceeded(_)) => scenario.may_exhaust_sequence_numbers(),
        TryLockError::Error(error) if scenario.explains_zxid_error(error) => true,
        TryLockError::Error(Error::Server(_)) => scenario.may_refuse_requests(),
        TryLockError::Error(_) => false,
    };

    Invariant::Progress
        .require(has_cause, || format!("acquisition {} failed: {error}", acquisition.id))
}
