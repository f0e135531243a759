//! The blocking calls on the bytes that are stored beside a lock.

use std::sync::Arc;
use std::time::Instant;

use super::{RawGuard, RawLock};
use crate::Error;
use crate::client::get_time_left;
use crate::engine::{Engine, StoreOutcome};

impl RawLock {
    /// Reads the value without the lock, from a server that has every store acknowledged before the
    /// call.
    pub fn load_value(&self) -> Result<Arc<[u8]>, Error> {
        let (driver, dir) = (self.client.driver(), self.dir());
        let query_id = driver.update_engine(|engine, now| engine.start_load(now, dir));
        let loaded = driver.wait_for_query(query_id, self.client.connect_timeout(), |engine| {
            engine.loaded_value(query_id, dir)
        });
        driver.update_engine(|engine, now| {
            engine.end_query(now, query_id);
            loaded.unwrap_or_else(|| Err(engine.explain_timeout(self.path())))
        })
    }
}

impl RawGuard {
    /// Starts to read the value, and does not block.
    pub fn fetch_value(&self) {
        self.driver.update_engine(|engine, now| engine.fetch_value(now, self.acquisition_id));
    }

    /// Blocks until the fetched value is read, the lock is lost or the deadline has come.
    pub fn await_value(&self, deadline: Option<Instant>) -> Result<Arc<[u8]>, Error> {
        let value = self.wait_while_held(
            || get_time_left(deadline),
            |engine| engine.value(self.acquisition_id),
        );
        self.ensure_held()?;
        value.unwrap_or_else(|| Err(self.explain_timeout()))
    }

    /// Runs `Engine::store_values`. The first of `writes` must be this guard's. Blocks while all
    /// leases last, and then for up to the connect timeout if a write is unanswered.
    pub fn store_values(
        &self,
        writes: &[(&Self, Arc<[u8]>)],
        readers: &[&Self],
        is_last: bool,
    ) -> StoreOutcome {
        let get_lease_remaining = || {
            let guards = writes.iter().map(|(guard, _)| guard).chain(readers);
            guards.map(|guard| guard.lease_remaining()).min().unwrap_or_default()
        };
        // An earlier store can only be unfinished if the lock is lost, so this check prevents an
        // overlap.
        if get_lease_remaining().is_zero() {
            return StoreOutcome::Refused(Error::Lost);
        }
        let write_ids: Vec<_> =
            writes.iter().map(|(guard, data)| (guard.acquisition_id, data.clone())).collect();
        let reader_ids: Vec<_> = readers.iter().map(|guard| guard.acquisition_id).collect();
        self.driver.update_engine(|engine, now| {
            engine.store_values(now, &write_ids, &reader_ids, is_last)
        });
        let poll_outcome = |engine: &Engine| engine.store_outcome(self.acquisition_id);
        if let Some(outcome) = self.wait_while_held(get_lease_remaining, poll_outcome) {
            return outcome;
        }
        self.driver.update_engine(|engine, now| engine.withdraw_store(now, self.acquisition_id));
        let deadline = Instant::now().checked_add(self.connect_timeout);
        self.driver
            .wait(self.acquisition_id, deadline, poll_outcome)
            .unwrap_or_else(|| StoreOutcome::Unknown(self.explain_timeout().to_string()))
    }

    pub fn change_writer_id(&self) {
        self.driver.update_engine(|engine, _| engine.change_writer_id());
    }

    /// Waits for the delete of a released guard's node, or until `deadline`.
    pub fn await_deletes(&self, deadline: Instant) {
        self.driver.await_deletes(self.acquisition_id, deadline);
    }
}
