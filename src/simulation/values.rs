//! The checks of stored values.
//!
//! Each store appends its id to the value that its holder last saw, so a value lists all stores
//! applied to it.

use std::collections::{BTreeMap, BTreeSet};

use super::acquisition::SimAcquisition;
use super::bandwidth::remove_padding;
use super::context::Context;
use super::ids::{FIRST_UPDATE_STORE_ID, StoreId};
use super::invariant::{CheckResult, Invariant};
use super::quorum::Quorum;
use super::scenario::Scenario;
use crate::Error;
use crate::engine::StoreOutcome;
use crate::layout::path::value_path;

#[derive(Default)]
pub struct Values {
    /// For each lock whose value a holder has read, the quorum's value after the last step.
    latest: BTreeMap<&'static str, Vec<StoreId>>,
    /// The stores that were reported to their callers as not applied.
    refused: BTreeSet<StoreId>,
    /// The locks whose values each `update_all` writes.
    transactions: BTreeMap<StoreId, Vec<&'static str>>,
}

impl Values {
    pub fn new(scenario: &Scenario) -> Self {
        let mut values = Self::default();
        if scenario.has_updates {
            scenario.dirs.iter().for_each(|dir| values.track_value(dir));
        }
        values
    }

    /// From now on the store `id` must never be applied.
    pub fn record_refusal(&mut self, id: StoreId) {
        self.refused.insert(id);
    }

    pub fn record_transaction(&mut self, id: StoreId, dirs: Vec<&'static str>) {
        self.transactions.insert(id, dirs);
    }

    /// Starts checking the value of `dir`. Must be called before that lock's first store.
    pub fn track_value(&mut self, dir: &'static str) {
        self.latest.entry(dir).or_default();
    }

    /// A value may change only by one new store, whose holder had seen all earlier stores. That
    /// store can add the ids of several update calls.
    pub fn check_changes(&mut self, quorum: &Quorum) -> CheckResult {
        for (dir, before) in &mut self.latest {
            let after = read_stored_value(dir, quorum);
            if after == before {
                continue;
            }
            let is_valid = after.strip_prefix(&before[..]).is_some_and(|added| {
                let is_new = |id: &StoreId| after.iter().filter(|&other| other == id).count() == 1;
                let is_one_store =
                    added.len() == 1 || added.iter().all(|&id| id >= FIRST_UPDATE_STORE_ID);
                is_one_store && added.iter().all(|id| is_new(id) && !self.refused.contains(id))
            });
            Invariant::StoredValue.require(is_valid, || {
                format!("{dir} went from {before:?} to {after:?}, with {:?} refused", self.refused)
            })?;
            *before = after.to_vec();
        }
        for (id, dirs) in &self.transactions {
            let applied_count = dirs.iter().filter(|dir| self.latest[*dir].contains(id)).count();
            Invariant::StoredValue.require([0, dirs.len()].contains(&applied_count), || {
                format!("store {id} has changed only {applied_count} of {dirs:?}")
            })?;
        }
        Ok(())
    }

    pub fn check_store_outcome(
        &mut self,
        acquisition: &SimAcquisition,
        id: StoreId,
        outcome: &StoreOutcome,
        quorum: &Quorum,
        cx: &mut Context,
    ) -> CheckResult {
        let (is_reported_applied, is_expected, counter) = match outcome {
            StoreOutcome::Applied { released: true } => (true, true, "stores that release"),
            StoreOutcome::Applied { released: false } => (true, true, "stores"),
            StoreOutcome::Overtaken(data) => {
                (remove_padding(data).contains(&id), true, "overtaken stores")
            }
            StoreOutcome::Refused(Error::Lost) => (false, true, "lost stores"),
            StoreOutcome::Refused(error) if cx.scenario().explains_transfer_error(error) => {
                (false, true, "stores failed by a transfer")
            }
            StoreOutcome::Unknown(reason) if cx.scenario().explains_transfer_error(reason) => {
                cx.count_event("fences failed by a transfer");
                return Ok(());
            }
            StoreOutcome::Refused(_) => {
                (false, cx.scenario().may_refuse_requests(), "refused stores")
            }
            StoreOutcome::Unknown(reason) => {
                return Invariant::StoredValue.require(cx.scenario().may_refuse_requests(), || {
                    format!("the outcome of store {id} is unknown: {reason}")
                });
            }
        };
        cx.count_event(counter);
        if !is_reported_applied {
            self.record_refusal(id);
        }
        let value = read_stored_value(acquisition.dir, quorum);
        Invariant::StoredValue
            .require(is_expected && value.contains(&id) == is_reported_applied, || {
                format!("store {id} is {outcome:?}, and the value is {value:?}")
            })
    }
}

/// Checks the value that a valid holder has `read`.
pub fn check_read(
    acquisition: &SimAcquisition,
    read: &Result<impl AsRef<[u8]>, Error>,
    quorum: &Quorum,
    cx: &Context,
) -> CheckResult {
    let (read, value) = (
        read.as_ref().map(|data| remove_padding(data.as_ref())),
        read_stored_value(acquisition.dir, quorum),
    );
    let is_correct = match read {
        // A holder whose node was deleted can still store, if its successor has not stored yet.
        Ok(read) if quorum.has_seen_tampering() => value.starts_with(read),
        Ok(read) => read == value,
        Err(error) => {
            cx.scenario().may_refuse_requests() || cx.scenario().explains_transfer_error(error)
        }
    };
    Invariant::StoredValue.require(is_correct, || {
        format!("acquisition {} read {read:?}, not {value:?}", acquisition.id)
    })
}

pub fn read_stored_value<'a>(dir: &str, quorum: &'a Quorum) -> &'a [StoreId] {
    quorum.get_node(&value_path(dir)).map_or(&[], |node| remove_padding(&node.data))
}
