//! The data of a directory, which records whether this library may prune or renew it.

/// The data of a directory that this library created.
pub(crate) const DIRECTORY_MARK: &str = "zk-mutex-directory";

/// The mark that version 0.1 writes. That version deletes an empty directory that has it,
/// which is why new directories get another one.
const EARLIER_DIRECTORY_MARK: &str = "zk-mutex";

/// One client's rules for the directories that it creates.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DirectoryPolicy {
    pub chroot_len: usize,
    /// Omit the mark, so that no client prunes or renews the directory.
    pub keep: bool,
}

impl DirectoryPolicy {
    /// The data for `directory`, which is `lock_path` or one of its ancestors. The chroot and an
    /// ancestor directly below it get no mark.
    pub fn get_directory_data(self, directory: &str, lock_path: &str) -> Vec<u8> {
        let is_removable = directory == lock_path || self.is_below_first_segment(directory);
        if is_removable && !self.keep { DIRECTORY_MARK.into() } else { Vec::new() }
    }

    fn is_below_first_segment(self, directory: &str) -> bool {
        directory.get(self.chroot_len + 1..).is_some_and(|rest| rest.contains('/'))
    }
}

/// Whether this library created a directory, and nobody has changed its ACL since. Any other
/// directory must stay, because deleting it would lose its data or ACL.
pub(crate) fn is_ours(data: &[u8], acl_version: i32) -> bool {
    let is_marked = data == DIRECTORY_MARK.as_bytes() || data == EARLIER_DIRECTORY_MARK.as_bytes();
    is_marked && acl_version == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_stored_marks_are_recognized_until_the_acl_changes() {
        for mark in [&b"zk-mutex"[..], b"zk-mutex-directory"] {
            assert!(is_ours(mark, 0));
            assert!(!is_ours(mark, 1));
        }
        assert!(!is_ours(b"", 0));
    }
}
