//! The sharing rule: which modes can hold one lock at the same time.

use super::key::get_lock_path;
use super::name::Mode;
use crate::Error;

/// Why a contender cannot hold the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlockReason {
    /// A contender ahead of it has an incompatible mode.
    Conflict,
    /// The contenders ahead of it take all permits.
    NoPermit,
    /// The semaphore is in use with another permit count.
    PermitMismatch { ours: u32, theirs: u32 },
}

/// Whether holders of the two modes can coexist, given enough permits.
pub(crate) fn is_compatible(first: Mode, second: Mode) -> bool {
    first == second && first != Mode::Exclusive
}

/// How many holders of `mode` can coexist.
pub(crate) fn get_capacity(mode: Mode) -> usize {
    match mode {
        Mode::Exclusive => 1,
        Mode::Shared => usize::MAX,
        Mode::Permit(permits) => permits as usize,
    }
}

/// What blocks a contender of `mode`. `ahead` has the contenders ahead of it in queue order, as
/// pairs of a mode and a count.
pub(crate) fn find_block_reason(
    mode: Mode,
    ahead: impl IntoIterator<Item = (Mode, usize)>,
) -> Option<BlockReason> {
    let mut compatible_count = 0;
    let mut has_conflict = false;
    for (other, count) in ahead.into_iter().filter(|&(_, count)| count > 0) {
        match (mode, other) {
            _ if is_compatible(mode, other) => compatible_count += count,
            // The first permit count in the queue applies. A later one that differs is about to fail.
            (Mode::Permit(ours), Mode::Permit(theirs)) if compatible_count == 0 => {
                return Some(BlockReason::PermitMismatch { ours, theirs });
            }
            (Mode::Permit(_), _) if compatible_count == 0 => has_conflict = true,
            _ => return Some(BlockReason::Conflict),
        }
    }
    if has_conflict {
        return Some(BlockReason::Conflict);
    }
    (compatible_count >= get_capacity(mode)).then_some(BlockReason::NoPermit)
}

impl BlockReason {
    /// The error for the lock whose nodes are in `dir`, if waiting cannot resolve this reason.
    pub fn to_error(self, dir: &str) -> Option<Error> {
        let Self::PermitMismatch { ours, theirs } = self else { return None };
        Some(Error::PermitMismatch { path: get_lock_path(dir).to_owned(), ours, theirs })
    }
}
