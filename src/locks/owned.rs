//! The part of an owned guard that is independent of its value.

use std::mem::DropGuard;
use std::ops::Deref;
use std::time::Duration;

use super::call::{Call, TryLockResult};
use super::held_locks::ensure_may_lock;
use super::raw::{RawGuard, RawLock};
use crate::layout::name::Kind;
use crate::{Client, Error};

/// A raw guard that keeps its client open. A wrapper drops its lock first, so if the guard holds
/// the last reference to the client, `client` decides whether closing it blocks.
pub(super) struct OwnedRawGuard {
    raw: RawGuard,
    client: ClientHandle,
}

/// A reference to a client that may be the last one, and may be dropped on an async executor.
pub(super) struct ClientHandle(DropGuard<ClientOwner, fn(ClientOwner)>);

struct ClientOwner {
    client: Client,
    on_drop: OnDrop,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnDrop {
    Wait,
    NeverBlock,
}

impl OwnedRawGuard {
    pub fn new(raw: RawGuard, client: &Client, on_drop: OnDrop) -> Self {
        Self { raw, client: ClientHandle::new(client, on_drop) }
    }

    /// Blocks for `lock`, for a guard that belongs to no thread.
    pub fn acquire(lock: &RawLock, kind: Kind, call: Call) -> TryLockResult<Self> {
        ensure_may_lock(lock.dir())?;
        Ok(Self::new(lock.acquire(kind, false, call)?, &lock.client, OnDrop::Wait))
    }

    pub fn unlock(self) -> Result<(), Error> {
        self.raw.release_and_report()
    }

    pub fn release_in_background(mut self) {
        self.client.0.on_drop = OnDrop::NeverBlock;
    }
}

impl Deref for OwnedRawGuard {
    type Target = RawGuard;

    fn deref(&self) -> &RawGuard {
        &self.raw
    }
}

impl Drop for OwnedRawGuard {
    fn drop(&mut self) {
        if self.client.0.on_drop == OnDrop::NeverBlock {
            self.raw.release(Duration::ZERO);
        }
    }
}

impl ClientHandle {
    pub fn new(client: &Client, on_drop: OnDrop) -> Self {
        Self(DropGuard::new(ClientOwner { client: client.clone(), on_drop }, |owner| {
            if owner.on_drop == OnDrop::NeverBlock {
                owner.client.drop_in_background();
            }
        }))
    }
}
