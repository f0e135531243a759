//! What each holder knows of the value that is stored beside its lock, as bytes.
//!
//! A holder reads only while the current session owns its node. That session's server has then
//! applied the deletion of all earlier holders' nodes, and so their stores too.

mod store;
mod watch;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::store::StoreOutcome;
use self::store::{Store, ValueWrite};
pub(super) use self::store::{StoreEvent, VersionedValue, WriteCondition};
pub(super) use self::watch::{Subscriber, ValueWatches, WokenUpdate};
use super::ids::AcquisitionId;
use super::io::Io;
use super::reply_target::ReplyTarget;
use super::session::Priority;
use crate::Error;
use crate::connection::{Reply, ServerRequest};
use crate::layout::path::value_path;

#[derive(Default)]
pub(super) struct Values {
    values: FxHashMap<AcquisitionId, HeldValue>,
    /// The releases that wait for a store to finish.
    deferred_releases: FxHashSet<AcquisitionId>,
}

struct HeldValue {
    path: String,
    state: ValueState,
}

enum ValueState {
    Unread,
    Reading,
    Read(Result<VersionedValue, Error>),
    /// The latest store, which may have finished.
    Storing(Store),
    /// The holder is part of this other holder's store, and will only release afterwards.
    Joined(AcquisitionId),
}

impl Values {
    /// Starts to track the value of the lock at `dir` for a holder, unless it is tracked already.
    /// Without a `known` value, [`Self::send_read`] reads it.
    pub fn add_holder(&mut self, id: AcquisitionId, dir: &str, known: Option<VersionedValue>) {
        let state = known.map_or(ValueState::Unread, |known| ValueState::Read(Ok(known)));
        self.values.entry(id).or_insert_with(|| HeldValue { path: value_path(dir), state });
    }

    /// Returns the value that the holder has stored last, if that store was applied.
    pub fn remove_holder(&mut self, id: AcquisitionId) -> Option<VersionedValue> {
        self.deferred_releases.remove(&id);
        let ValueState::Storing(store) = self.values.remove(&id)?.state else { return None };
        matches!(store.outcome(), Some(StoreOutcome::Applied { .. })).then(|| store.known().clone())
    }

    /// Starts one store of all `writes`, which needs the locks of `readers` too. The holder of the
    /// first write owns it. Each value must have been read, and any earlier store must have finished.
    pub fn start_store(
        &mut self,
        writes: &[(AcquisitionId, Arc<[u8]>)],
        readers: &[AcquisitionId],
        is_last: bool,
        io: &mut Io,
    ) {
        let value_writes = writes.iter().map(|(id, data)| {
            let (path, known) = (self.values.get(id)?.path.clone(), self.get_known(*id)?.ok()?);
            Some(ValueWrite { path, known, data: data.clone() })
        });
        let (Some(&(owner, _)), Some(value_writes)) = (writes.first(), value_writes.collect())
        else {
            return io.effects.report_bug("a store without a known value");
        };
        let holders: Vec<_> = writes.iter().map(|(id, _)| id).chain(readers).copied().collect();
        for &id in &holders[1..] {
            self.set_state(id, ValueState::Joined(owner));
        }
        self.set_state(owner, ValueState::Storing(Store::new(holders, value_writes, is_last)));
    }

    /// Sends the read of a holder's unread value. The current session must own the holder's node.
    pub fn send_read(&mut self, id: AcquisitionId, io: &mut Io) {
        if let Some(value) = self.values.get_mut(&id) {
            let request = ServerRequest::Get { path: value.path.clone(), watch: false };
            io.send(request, ReplyTarget::Value(id), Priority::Urgent);
            value.state = ValueState::Reading;
        }
    }

    /// Sends the write of the store of `owner`, if it is due and there are `conditions`.
    pub fn send_write(
        &mut self,
        owner: AcquisitionId,
        is_held: bool,
        conditions: Option<Vec<WriteCondition>>,
        io: &mut Io,
    ) {
        if let Some(HeldValue { state: ValueState::Storing(store), .. }) =
            self.values.get_mut(&owner)
        {
            // A caller that has released waits for no store, so none is sent again.
            let is_released = store.holders().iter().any(|id| self.deferred_releases.contains(id));
            store.send_write(is_held && !is_released, conditions, io);
        }
    }

    pub fn handle_reply(
        &mut self,
        id: AcquisitionId,
        reply: Reply,
        io: &mut Io,
    ) -> Option<StoreEvent> {
        // The holder may have released.
        let value = self.values.get_mut(&id)?;
        if let ValueState::Storing(store) = &mut value.state {
            return store.handle_reply(reply, io);
        }
        let result =
            VersionedValue::parse(reply).map_err(|code| code.to_error("read", &value.path));
        value.state = ValueState::Read(result);
        io.wake(id);
        None
    }

    pub fn on_connected(&mut self, io: &mut Io) -> Vec<(AcquisitionId, StoreEvent)> {
        let mut events = Vec::new();
        for (&id, value) in &mut self.values {
            match &mut value.state {
                ValueState::Reading => value.state = ValueState::Unread,
                ValueState::Storing(store) => {
                    events.extend(store.on_connected(io).map(|event| (id, event)))
                }
                ValueState::Unread | ValueState::Read(_) | ValueState::Joined(_) => {}
            }
        }
        events
    }

    pub fn defer_release(&mut self, id: AcquisitionId) {
        self.deferred_releases.insert(id);
    }

    /// A deferred release whose store has finished.
    pub fn find_due_release(&self) -> Option<AcquisitionId> {
        self.deferred_releases.iter().copied().find(|&id| !self.pins_node(id))
    }

    pub fn is_unread(&self, id: AcquisitionId) -> bool {
        self.values.get(&id).is_some_and(|value| matches!(value.state, ValueState::Unread))
    }

    /// The holders of the latest store that `id` is part of, its owner first. Empty without a store.
    pub fn list_store_holders(&self, id: AcquisitionId) -> Vec<AcquisitionId> {
        self.get_store(id).map_or_default(|store| store.holders().to_vec())
    }

    /// `None` while the value is being read or stored.
    pub fn get_known(&self, id: AcquisitionId) -> Option<Result<VersionedValue, Error>> {
        match &self.values.get(&id)?.state {
            ValueState::Unread | ValueState::Reading | ValueState::Joined(_) => None,
            ValueState::Read(result) => Some(result.clone()),
            ValueState::Storing(store) => store.outcome().map(|_| Ok(store.known().clone())),
        }
    }

    pub fn get_store_outcome(&self, id: AcquisitionId) -> Option<StoreOutcome> {
        self.get_store(id)?.outcome().cloned()
    }

    /// Whether a write may still be applied, so that the holder must neither migrate nor release.
    pub fn pins_node(&self, id: AcquisitionId) -> bool {
        self.get_store(id).is_some_and(Store::pins_node)
    }

    pub fn may_have_deleted_node(&self, id: AcquisitionId) -> bool {
        self.get_store(id).is_some_and(Store::may_have_deleted_node)
    }

    #[cfg(test)]
    pub fn holders(&self) -> impl Iterator<Item = AcquisitionId> {
        self.values.keys().chain(&self.deferred_releases).copied()
    }

    fn set_state(&mut self, id: AcquisitionId, state: ValueState) {
        if let Some(value) = self.values.get_mut(&id) {
            value.state = state;
        }
    }

    fn get_store(&self, id: AcquisitionId) -> Option<&Store> {
        match &self.values.get(&id)?.state {
            ValueState::Storing(store) => Some(store),
            ValueState::Joined(owner) => self.get_store(*owner),
            ValueState::Unread | ValueState::Reading | ValueState::Read(_) => None,
        }
    }
}
