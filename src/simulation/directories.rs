//! The check that clients keep directories.

use super::fault_kind::FaultKind;
use super::invariant::{CheckResult, Invariant};
use super::quorum::Quorum;
use super::scenario::Scenario;
use crate::layout::path::ancestors_and_self;

/// A client may delete a directory only to renew it at sequence overflow, and only one that a
/// client created.
pub fn check_removals(quorum: &Quorum, scenario: &Scenario) -> CheckResult {
    // Once an operator has deleted a directory, a client may create it again as its own.
    let may_change_owner = scenario.fault_kinds.contains(&FaultKind::DirectoryDeleted);
    for dir in quorum.removed_directories() {
        let is_operator_dir =
            ancestors_and_self(scenario.operator_dir).any(|operator_dir| operator_dir == dir);
        let may_renew = scenario.fault_kinds.contains(&FaultKind::Overflow)
            && scenario.dirs.contains(&dir)
            && !scenario.keeps_directories
            && (may_change_owner || !is_operator_dir);
        Invariant::Directories.require(may_renew, || format!("a client removed {dir}"))?;
    }
    Ok(())
}
