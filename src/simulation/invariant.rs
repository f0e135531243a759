//! The invariants, and the result of checking one.

pub type CheckResult = Result<(), Violation>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    Exclusion,
    EarlyWarning,
    Order,
    RequestOrder,
    NoOrphans,
    Endurance,
    Fencing,
    Progress,
    Directories,
    LossNotification,
    Watching,
    StoredValue,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
}

impl Invariant {
    pub fn create_violation(self, detail: impl Into<String>) -> Violation {
        Violation { invariant: self, detail: detail.into() }
    }

    pub fn require(self, condition: bool, detail: impl FnOnce() -> String) -> CheckResult {
        if condition { Ok(()) } else { Err(self.create_violation(detail())) }
    }
}
