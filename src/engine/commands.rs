//! What callers ask the engine to do.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::effects::Output;
use super::ids::{AcquisitionId, QueryId, WatcherId};
use super::io::Io;
use super::lock::acquisition::{Acquisition, AcquisitionParams, Outcome};
use super::lock::{hold, nodes};
use super::query::Query;
use super::value::Subscriber;
use crate::clock::Time;
use crate::connection::ServerRequest;
use crate::layout::name::Kind;
use crate::layout::path::{Dir, value_path};
use crate::layout::queue_path::QueuePath;
use crate::{Error, TryLockError};

/// Locks.
impl Engine {
    /// Joins a queue. The acquisition gets an [`Self::outcome`], and must be [`Self::release`]d.
    pub fn acquire(
        &mut self,
        now: Time,
        params: AcquisitionParams,
    ) -> Result<AcquisitionId, TryLockError> {
        self.run_step(now, |engine| engine.add_acquisition(params))
    }

    /// From now on the waiter fails with `WouldBlock` as soon as a contender is seen to block it.
    pub fn enable_fail_fast(&mut self, now: Time, id: AcquisitionId) {
        self.update_waiter(now, id, |waiter| waiter.params.fail_fast = true);
    }

    /// From now on the waiter's thread is woken as soon as it [was blocked](Self::was_blocked).
    pub fn report_blocks(&mut self, now: Time, id: AcquisitionId) {
        self.update_waiter(now, id, |waiter| waiter.reports_blocks = true);
    }

    /// Takes the [`Self::outcome`] of an acquisition that has a `requester`. If its grant is already
    /// lost, it waits again under the same id, which keeps it ahead of its thread's later requests.
    pub fn collect_request(&mut self, now: Time, id: AcquisitionId) -> Option<Outcome> {
        self.run_step(now, |Self { cx, queues, values, is_shut_down, .. }| {
            let request = cx.acquisitions.get_mut(id)?;
            if !request.is_granted() || request.is_held(cx.io.now()) {
                request.is_collected = request.is_granted();
                return request.outcome();
            }
            if *is_shut_down {
                return Some(Err(Error::Shutdown.into()));
            }
            for revoked in queues.revoke_grants(id, cx) {
                // An earlier holder may have passed its value on, which others can now change.
                values.remove_holder(revoked);
            }
            None
        })
    }

    /// Turns a granted writer into a reader.
    pub fn downgrade(&mut self, now: Time, id: AcquisitionId) {
        self.run_step(now, |engine| {
            let Some(holder) =
                engine.cx.acquisitions.get_mut(id).filter(|found| found.is_granted())
            else {
                return;
            };
            holder.params.kind = Kind::Read;
            engine.cx.trace(id, format_args!("is downgraded"));
            engine.send_due_requests(id);
            engine.queues.on_downgraded(id, &mut engine.cx);
        });
    }

    /// Reads the holder's [`Self::token`], unless it is known.
    pub fn fetch_token(&mut self, now: Time, id: AcquisitionId) {
        self.run_step(now, |engine| nodes::fetch_token(&mut engine.cx, id));
    }

    /// Leaves the queue, as a holder or a waiter. A second call does nothing.
    ///
    /// A holder whose store may still be applied leaves once the store's outcome is known.
    pub fn release(&mut self, now: Time, id: AcquisitionId) {
        self.run_step(now, |engine| engine.release_acquisition(id));
    }

    /// Releases an acquisition that another thread may be waiting for.
    pub fn cancel(&mut self, now: Time, id: AcquisitionId) {
        self.release(now, id);
        self.cx.io.wake(id);
    }

    pub(super) fn add_acquisition(
        &mut self,
        params: AcquisitionParams,
    ) -> Result<AcquisitionId, TryLockError> {
        let id = AcquisitionId(self.issue_id());
        self.cx.counters.record_wait_started();
        let result = if self.is_shut_down {
            Err(Error::Shutdown.into())
        } else {
            self.queues.add_acquisition(id, params, &mut self.cx)
        };
        result.inspect_err(|_| self.cx.counters.record_give_up(Duration::ZERO))?;
        Ok(id)
    }

    fn update_waiter(
        &mut self,
        now: Time,
        id: AcquisitionId,
        update: impl FnOnce(&mut Acquisition),
    ) {
        self.run_step(now, |Self { cx, queues, .. }| {
            if let Some(waiter) = cx.acquisitions.get_mut(id).filter(|found| found.is_waiting()) {
                update(waiter);
                queues.add_checked_waiter(id, cx);
            }
        });
    }

    pub(super) fn issue_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

/// The value that is stored beside a mutex, as bytes. A missing node counts as no bytes.
impl Engine {
    /// Reads the holder's [`Self::value`], unless it is known.
    pub fn fetch_value(&mut self, now: Time, id: AcquisitionId) {
        self.run_step(now, |engine| engine.start_value_read(id));
    }

    /// Replaces the [`Self::value`] of each holder in `writes`, which must be known, in one
    /// transaction that also needs the locks of `readers`. The first holder gets a
    /// [`Self::store_outcome`], and the others may then only be released.
    ///
    /// No other store may ever have the same data. One that `is_last` may end the holds.
    pub fn store_values(
        &mut self,
        now: Time,
        writes: &[(AcquisitionId, Arc<[u8]>)],
        readers: &[AcquisitionId],
        is_last: bool,
    ) {
        self.run_step(now, |engine| engine.start_store(writes, readers, is_last));
    }

    /// As [`Self::store_values`], for one holder.
    #[cfg(test)]
    pub fn store_value(&mut self, now: Time, id: AcquisitionId, data: &[u8], is_last: bool) {
        self.store_values(now, &[(id, data.into())], &[], is_last);
    }

    /// Refuses a lost holder's store at once, unless its write has been sent.
    pub fn withdraw_store(&mut self, now: Time, id: AcquisitionId) {
        self.run_step(now, |engine| engine.refuse_unsent_store(id));
    }

    /// Starts to follow the [`Self::watched_value`] of the lock at `dir`, without the lock.
    pub fn start_value_watcher(&mut self, now: Time, dir: &Dir) -> WatcherId {
        let id = WatcherId(self.issue_id());
        if self.accepts_calls() {
            self.run_step(now, |Self { cx, value_watches, .. }| {
                value_watches.subscribe(dir, Subscriber::Watcher(id), None, &mut cx.io);
            });
        }
        id
    }

    pub fn end_value_watcher(&mut self, id: WatcherId, dir: &Dir) {
        self.value_watches.unsubscribe(dir, Subscriber::Watcher(id));
    }

    /// Starts a query for the [`Self::loaded_value`] of the lock at `dir`, without the lock.
    pub fn start_load(&mut self, now: Time, dir: &Dir) -> QueryId {
        self.add_query(
            now,
            Query::Fresh(ServerRequest::Get { path: value_path(dir), watch: false }),
        )
    }

    /// Call it after a store whose outcome stays unknown. The next store may get the same number,
    /// and must not mistake the earlier one for itself if that is applied late.
    pub fn change_writer_id(&mut self) {
        self.writer_id = self.writer_id.wrapping_add(1);
    }
}

/// Queries and watchers.
impl Engine {
    /// Starts a request that is sent on each new connection until it has a [`Self::query_reply`].
    pub fn start_query(&mut self, now: Time, request: ServerRequest) -> QueryId {
        self.add_query(now, Query::Plain(request))
    }

    pub fn end_query(&mut self, now: Time, id: QueryId) {
        self.run_step(now, |engine| {
            engine.queries.remove(id);
            engine.cx.io.session.cancel_unsent(id);
        });
    }

    /// Starts to track the [`Self::holders`] of the queue at `path`.
    pub fn start_watcher(&mut self, now: Time, path: QueuePath) -> WatcherId {
        let id = WatcherId(self.issue_id());
        if self.accepts_calls() {
            self.run_step(now, |engine| engine.watchers.add(id, path, &mut engine.cx.io));
        }
        id
    }

    pub fn end_watcher(&mut self, now: Time, id: WatcherId) {
        self.run_step(now, |engine| {
            engine.watchers.remove(id);
            engine.cx.io.session.cancel_unsent(id);
        });
    }

    fn add_query(&mut self, now: Time, query: Query) -> QueryId {
        let id = QueryId(self.issue_id());
        self.run_step(now, |engine| engine.queries.start(id, query, &mut engine.cx.io));
        id
    }
}

/// The client as a whole.
impl Engine {
    /// Fails every waiter and watcher, now and later. Holders keep their locks.
    pub fn shutdown(&mut self, now: Time) {
        self.is_shut_down = true;
        self.run_step(now, |engine| engine.fail_waiters_and_watchers(&Error::Shutdown));
        self.cx.io.effects.emit(Output::WakeAll);
    }

    /// Shuts down, and makes every holder lost. The holders' nodes stay.
    pub fn revoke(&mut self, now: Time) {
        self.shutdown(now);
        self.run_step(now, |engine| hold::revoke_all(&mut engine.cx));
    }

    /// Closes every session of this client.
    pub fn close(&mut self, now: Time) {
        self.run_step(now, |engine| {
            let Io { session, effects } = &mut engine.cx.io;
            session.close(effects);
            engine.fail_watchers(&Error::Shutdown);
        });
        self.cx.io.effects.emit(Output::WakeAll);
    }

    /// Gives up the connection and every node, as if their sessions were known to have expired.
    #[cfg(feature = "testing")]
    pub fn abandon_session(&mut self, now: Time) {
        self.run_step(now, |Self { cx, .. }| {
            cx.io.session.end_session("its session is being ended", &mut cx.io.effects);
        });
        self.run_step(now, |Self { cx, queues, .. }| {
            for id in cx.acquisitions.find_ids(|found| found.node_state.nodes().next().is_some()) {
                let event = nodes::on_node_lost(cx, id, "its node is gone");
                queues.handle_node_event(id, Some(event), cx);
            }
        });
    }
}
