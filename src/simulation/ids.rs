//! The identifiers that several modules share.

pub type SimAcquisitionId = usize;

/// The id of a group's first acquisition.
pub type GroupId = SimAcquisitionId;

/// Identifies one store. It is also the byte that the store appends to the value.
pub type StoreId = u8;

/// Holders use the ids below this one, and update calls the rest.
pub const FIRST_UPDATE_STORE_ID: StoreId = 128;

/// Identifies one attempt to connect, and the resulting connection.
pub type SimConnectionId = usize;

/// A lock's directory and key, and whether it is the naive lock.
pub type SimLockId = (&'static str, Option<&'static str>, bool);
