//! The protocol, as a state machine with no I/O, no thread and no clock.
//!
//! This file has [`Engine`], which owns the parts and is the only dispatcher. A part returns what
//! has happened, and the engine passes that on with ordinary calls.
//!
//! | Module | Job |
//! |---|---|
//! | `commands`, `status` | the methods with which callers change and read the engine |
//! | `storing`, `updating` | the engine's steps for a holder's value, and for update calls |
//! | `update` | update calls, and the batches in which they share a hold |
//! | `lock` | queues and acquisitions; start at `lock/queue.rs` |
//! | `value`, `watcher`, `query` | stored values, holder watchers, and requests outside a queue |
//! | `directory`, `consistency` | creating directories, and detecting an inconsistent replica |
//! | `io`, `reply_target` | how all of those send requests |
//! | `session` | the ZooKeeper session; start at `session/manager.rs` |
//! | `effects`, `timers`, `ids` | what every module shares |

mod commands;
mod consistency;
mod directory;
mod effects;
mod ids;
mod io;
mod lock;
mod query;
mod reply_target;
mod session;
mod status;
mod storing;
#[cfg(test)]
mod tests;
mod timers;
mod update;
mod updating;
mod value;
mod watcher;

use uuid::Uuid;

use self::consistency::ConsistencyFinding;
use self::directory::DirectoryEvent;
use self::effects::Effects;
pub(crate) use self::effects::Output;
use self::ids::SessionId;
#[cfg(any(test, feature = "serde"))]
pub(crate) use self::ids::UpdateId;
pub(crate) use self::ids::{AcquisitionId, ConnectionId, WaitKey, WatcherId};
use self::io::Io;
use self::lock::acquisition::{Acquisition, NodeState};
pub(crate) use self::lock::acquisition::{AcquisitionParams, Outcome};
use self::lock::context::LockContext;
use self::lock::listing::Listing;
use self::lock::nodes::NodeEvent;
use self::lock::queues::Queues;
use self::lock::{hold, lifecycle, migration, nodes, prefetch};
use self::query::Queries;
use self::reply_target::{ExistenceCheck, RenewalStep, ReplyTarget};
pub(crate) use self::session::GuardLease;
use self::session::{Session, SessionEvent, SessionTimeout};
use self::timers::Timer;
use self::update::Updates;
#[cfg(any(test, feature = "serde"))]
pub(crate) use self::update::{
    EncodedRecord, RecordFormat, Turn, TurnInput, TurnResult, UpdateParams, UpdateStatus,
};
#[cfg(any(test, feature = "serde"))]
pub(crate) use self::value::StoreOutcome;
use self::value::{ValueWatches, Values};
use self::watcher::Watchers;
use crate::Error;
use crate::clock::Time;
use crate::connection::{
    ConnectionEvent, ConnectionInfo, ErrorCode, Reply, RequestId, WatchEvent, WatchScope,
};
use crate::layout::directory::DirectoryPolicy;
use crate::layout::name::{NAIVE, Name};
use crate::layout::path::Dir;

/// One client's state machine.
///
/// # The driver's contract
///
/// There are four kinds of method, and the driver calls them under one mutex:
///
/// 1. **Commands** (`commands.rs`, `updating.rs`), such as [`Self::acquire`], for what callers do.
/// 2. [`Self::handle_input`], for what connections report, and for the timer.
/// 3. [`Self::poll_outputs`] and [`Self::poll_timeout`]. After each call of the first two kinds,
///    the driver takes the outputs, executes them in order, and sets its timer.
/// 4. **Status** methods (`status.rs`), such as [`Self::outcome`], which change nothing. A thread
///    calls one again each time an [`Output::Wake`] names its [`WaitKey`].
///
/// The first two kinds take the current time. An id that is no longer in use is ignored.
pub(crate) struct Engine {
    /// Includes the session, as `cx.io.session`.
    cx: LockContext,
    queues: Queues,
    values: Values,
    value_watches: ValueWatches,
    updates: Updates,
    watchers: Watchers,
    queries: Queries,
    last_id: u64,
    writer_id: u64,
    is_shut_down: bool,
}

#[derive(Debug)]
pub(crate) enum Input {
    /// The result of an [`Output::Connect`].
    ConnectResult(ConnectionId, Result<ConnectionInfo, Error>),
    Event(ConnectionId, ConnectionEvent),
    /// The time from [`Engine::poll_timeout`] has come.
    Timeout,
}

/// The driver's methods.
impl Engine {
    /// `client_id` must be random, because no other client may use the uuids that follow it.
    pub fn new(servers: Vec<String>, client_id: Uuid, policy: DirectoryPolicy) -> Self {
        let mut effects = Effects::new();
        let session = Session::new(servers, client_id, &mut effects);
        let (high, low) = client_id.as_u64_pair();
        Self {
            cx: LockContext::new(Io { session, effects }, client_id, policy),
            queues: Queues::default(),
            values: Values::default(),
            value_watches: ValueWatches::default(),
            updates: Updates::default(),
            watchers: Watchers::default(),
            queries: Queries::default(),
            last_id: 0,
            writer_id: high ^ low,
            is_shut_down: false,
        }
    }

    pub fn handle_input(&mut self, now: Time, input: Input) {
        match input {
            Input::ConnectResult(id, result) => self.run_step(now, |engine| {
                let Io { session, effects } = &mut engine.cx.io;
                session.handle_connect_result(id, result, effects);
            }),
            Input::Event(id, event) => self.run_step(now, |engine| {
                let Io { session, effects } = &mut engine.cx.io;
                session.handle_event(id, event, effects);
            }),
            Input::Timeout => {
                while let Some(timer) = self.cx.io.timers().take_due(now) {
                    self.run_step(now, |engine| engine.dispatch_timer(timer));
                }
            }
        }
    }

    /// Takes the outputs since the last call, in order.
    pub fn poll_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.cx.io.effects.outputs)
    }

    /// When the engine next needs [`Input::Timeout`].
    pub fn poll_timeout(&self) -> Time {
        let is_open = self.cx.io.session.connections().is_open();
        if is_open { self.cx.io.effects.timers.next_deadline() } else { Time::MAX }
    }
}

/// Dispatch.
impl Engine {
    /// Runs `action`, and then dispatches every event of the session that follows from it.
    fn run_step<R>(&mut self, now: Time, action: impl FnOnce(&mut Self) -> R) -> R {
        self.cx.io.effects.now = self.cx.io.now().max(now);
        let mut output_index = self.cx.io.effects.outputs.len();
        let result = action(self);
        loop {
            let LockContext { io: Io { session, effects }, acquisitions, .. } = &mut self.cx;
            if let Some(event) = session.poll_event(|id| acquisitions.count_nodes_on(id), effects) {
                self.dispatch_event(event);
            } else if let Some(id) = self.values.find_due_release() {
                self.release_acquisition(id);
            } else if let Some(dir) = self.find_woken_update_queue(&mut output_index) {
                self.advance_updates(&dir);
            } else {
                break;
            }
        }
        if self.is_shut_down && self.is_cleanup_done() {
            // A thread in `Client::close` waits for this.
            self.cx.io.wake(WaitKey::Client);
        }
        result
    }

    fn dispatch_event(&mut self, event: SessionEvent<ReplyTarget>) {
        match event {
            SessionEvent::Reply(target, request_id, reply) => {
                self.dispatch_reply(target, request_id, reply)
            }
            SessionEvent::Watch(path, event) => self.dispatch_watch_event(&path, event),
            SessionEvent::Connected(timeout) => self.on_connected(timeout),
            SessionEvent::Disconnected => self.on_disconnected(),
            SessionEvent::GrantsAllowed => self.queues.process_all(&mut self.cx),
            SessionEvent::LeaseShortened => hold::check_all_leases(&mut self.cx),
            SessionEvent::Refused(error) => self.fail_waiters_and_watchers(&error),
            SessionEvent::CreateSkipped(dir) => self.on_inconsistent_replica(&dir),
            SessionEvent::LateCreate(session, path) => self.on_late_create(session, path),
        }
    }

    fn dispatch_reply(&mut self, target: ReplyTarget, request_id: RequestId, reply: Reply) {
        let Self { cx, queues, .. } = self;
        match target {
            ReplyTarget::CreateNode(node) => {
                if let Some(id) = nodes::find_create_owner(cx, node, &reply) {
                    let event = nodes::handle_create_reply(cx, id, reply);
                    queues.handle_node_event(id, event, cx);
                }
            }
            ReplyTarget::ListQueue(path) => {
                queues.handle_listing_reply(&path, request_id, reply, cx)
            }
            ReplyTarget::Prefetch(path, id) => {
                let listing = prefetch::handle_reply(cx, id, reply);
                queues.handle_listing_reply(&path, request_id, listing, cx);
                self.read_value_if_due(id);
            }
            ReplyTarget::WatchContender(path, child) => {
                queues.handle_watch_reply(&path, &child, request_id, reply, cx)
            }
            ReplyTarget::DeleteNode(node) => {
                let finished =
                    cx.cleanup.handle_delete_reply(node, &reply, &mut cx.directories, &mut cx.io);
                nodes::finish_deletes(cx, finished);
            }
            ReplyTarget::Precheck(path, id) => {
                queues.handle_precheck_reply(&path, id, request_id, reply, cx)
            }
            ReplyTarget::ReadOwnNode(id, node) => {
                // If a store may have deleted the node, only its outcome tells whether that is a loss.
                let may_be_own_delete = matches!(reply, Err(ErrorCode::NoNode))
                    && self.values.may_have_deleted_node(id);
                if cx.acquisitions.find_owner(node).is_some() && !may_be_own_delete {
                    let event = nodes::handle_own_node_reply(cx, id, reply);
                    queues.handle_node_event(id, event, cx);
                }
            }
            ReplyTarget::CreateReplacement(node) => {
                if let Some(id) = nodes::find_create_owner(cx, node, &reply) {
                    let event = migration::handle_create_reply(cx, id, reply);
                    queues.handle_node_event(id, event, cx);
                }
            }
            ReplyTarget::VerifyOldNode(node) => {
                if let Some(id) = cx.acquisitions.find_owner(node) {
                    let event = migration::handle_verify_reply(cx, id, reply);
                    if matches!(event, Some(NodeEvent::Migrated)) {
                        // A read of the value or a downgrade may have waited for the migration.
                        self.send_due_requests(id);
                    }
                    self.queues.handle_node_event(id, event, &mut self.cx);
                }
            }
            ReplyTarget::OrphanSearch(dir, requested_at) => {
                match &reply {
                    Ok(_) => {}
                    Err(ErrorCode::NoNode) => cx.cleanup.check_search_directory(&dir, &mut cx.io),
                    Err(code) => cx.cleanup.abandon_search(&dir, code, &mut cx.io),
                }
                _ = queues.read_directory_listing(&dir, request_id, reply, cx);
                let finished = cx.cleanup.finish_search_listing(&dir, requested_at);
                nodes::finish_deletes(cx, finished);
                queues.process_directory(&dir, cx);
            }
            ReplyTarget::CreateDirectory { dir, path_length } => {
                let event =
                    cx.directories.handle_create_reply(&dir, path_length, reply, &mut cx.io);
                self.dispatch_directory_event(event);
            }
            ReplyTarget::CheckDeletePermission(dir) => {
                let event = cx.directories.handle_delete_check_reply(&dir, &reply);
                self.dispatch_directory_event(Some(event));
            }
            ReplyTarget::RenewDirectory(dir, RenewalStep::List) => {
                let listing = queues.read_directory_listing(&dir, request_id, reply, cx);
                self.handle_renewal_listing(&dir, listing);
            }
            ReplyTarget::RenewDirectory(dir, RenewalStep::Read | RenewalStep::Delete) => {
                let event = cx.directories.handle_renewal_reply(&dir, reply, &mut cx.io);
                self.dispatch_directory_event(event);
            }
            ReplyTarget::ExistenceCheck(check) => self.handle_existence_reply(check, reply),
            ReplyTarget::Value(id) => self.handle_value_reply(id, reply),
            ReplyTarget::ValueWatch(dir, step) => {
                let woken = self.value_watches.handle_reply(&dir, step, reply, &mut cx.io);
                self.resume_updates(woken);
            }
            ReplyTarget::Query(id) => self.queries.handle_reply(id, reply, &mut cx.io),
            ReplyTarget::Watcher(id, step) => {
                self.watchers.handle_reply(id, step, reply, &mut cx.io)
            }
        }
    }

    fn dispatch_watch_event(&mut self, path: &str, event: WatchEvent) {
        let woken = self.value_watches.handle_watch_event(path, &mut self.cx.io);
        self.resume_updates(woken);
        let cx = &mut self.cx;
        self.watchers.handle_watch_event(path, &mut cx.io);
        match Name::of_path(path).and_then(|name| cx.acquisitions.find_node_id(&name)) {
            Some(own_node) => {
                if let Some(id) = cx.acquisitions.find_owner(own_node) {
                    nodes::on_own_node_event(cx, id);
                }
            }
            None => self.queues.handle_watch_event(path, event, cx),
        }
    }

    fn dispatch_timer(&mut self, timer: Timer) {
        let cx = &mut self.cx;
        match timer {
            Timer::Session => {
                let needs_quorum = !cx.acquisitions.is_empty()
                    || self.watchers.is_any_active()
                    || !self.value_watches.is_empty();
                cx.io.session.handle_timeout(needs_quorum, &mut cx.io.effects);
            }
            Timer::Lease => hold::check_all_leases(cx),
            Timer::OwnNodeWatch => {
                while let Some(id) = hold::take_due_own_node_watch(cx) {
                    nodes::watch_own_node(cx, id);
                }
            }
            Timer::MigrationRetry => {
                let is_refused = |found: &Acquisition| {
                    matches!(found.node_state, NodeState::MigrationRefused(_))
                };
                for id in cx.acquisitions.find_ids(is_refused) {
                    self.send_due_requests(id);
                }
            }
            Timer::Directories => {
                while let Some(event) = self.cx.directories.poll_due(&mut self.cx.io) {
                    self.dispatch_directory_event(Some(event));
                }
            }
            Timer::OrphanSearch => cx.cleanup.search_for_orphans(&mut cx.io),
            Timer::Watchers => self.watchers.start_due_rounds(&mut cx.io),
            Timer::DeferredCreates => nodes::flush_deferred_creates(cx),
            Timer::SemaphoreRecheck => self.queues.recheck_semaphores(cx),
            Timer::ConsistencyCheck => {
                self.queues.start_consistency_round(cx);
                self.watchers.check_consistency(&mut cx.io);
                self.remove_unused_watches();
            }
            Timer::Updates => self.advance_all_updates(),
        }
    }

    fn dispatch_directory_event(&mut self, event: Option<DirectoryEvent>) {
        let Self { cx, queues, .. } = self;
        match event {
            Some(DirectoryEvent::Ready(ids)) => {
                ids.into_iter().for_each(|id| nodes::send_requested_create(cx, id));
            }
            Some(DirectoryEvent::Occupied(ids)) => {
                ids.into_iter()
                    .for_each(|id| queues.handle_node_event(id, Some(NodeEvent::Blocked), cx));
            }
            Some(DirectoryEvent::Failed(ids, error)) => {
                for id in ids {
                    queues.handle_node_event(id, Some(NodeEvent::CreateFailed(error.clone())), cx);
                }
            }
            None => {}
        }
    }
}

/// The steps that involve several parts.
impl Engine {
    /// Each part sends again what it still needs. On a new session, that starts the migrations.
    fn on_connected(&mut self, timeout: SessionTimeout) {
        self.cx.acquisitions.on_connected();
        self.cx.cleanup.on_connected(timeout, &mut self.cx.io);
        for (id, event) in self.values.on_connected(&mut self.cx.io) {
            self.dispatch_store_event(id, event);
        }
        for id in self.cx.acquisitions.find_ids(|_| true) {
            self.send_due_requests(id);
        }

        let cx = &mut self.cx;
        for id in cx.acquisitions.find_ids(Acquisition::is_granted) {
            if cx.get_live_node(id).is_some() {
                // The session was resumed, but the watch is gone, and the rewrite may be lost.
                lifecycle::announce_permit(cx, id);
                hold::schedule_own_node_watch(cx, id);
            }
        }
        cx.consistency.on_connected(timeout, &mut cx.io);
        self.queries.on_connected(&mut cx.io);
        self.watchers.on_connected(&mut cx.io);
        self.value_watches.on_connected(&mut cx.io);
        self.queues.process_all(cx);
    }

    fn on_disconnected(&mut self) {
        let cx = &mut self.cx;
        cx.directories.on_disconnected();
        self.queues.on_disconnected(cx);
        let finished = cx.cleanup.on_disconnected();
        nodes::finish_deletes(cx, finished);
    }

    /// Sends whichever of the acquisition's requests is due: for its value, a migration or a create.
    fn send_due_requests(&mut self, id: AcquisitionId) {
        self.read_value_if_due(id);
        self.write_value_if_due(id);
        if !self.values.pins_node(id) {
            migration::start_if_needed(&mut self.cx, id);
            nodes::send_requested_create(&mut self.cx, id);
        }
    }

    /// Whether the guard of `id` would pass `ensure_held`.
    fn is_held(&self, id: AcquisitionId) -> bool {
        self.cx.acquisitions.get(id).is_some_and(|holder| holder.is_held(self.cx.io.now()))
    }

    fn release_acquisition(&mut self, id: AcquisitionId) {
        if self.values.pins_node(id) {
            return self.values.defer_release(id);
        }
        let was_held = self.is_held(id);
        let stored = self.values.remove_holder(id).filter(|_| was_held);
        let successor = self.queues.release(id, &mut self.cx);
        // The holder's node has excluded other clients until now, so a successor need not read.
        if let (Some(stored), Some(successor)) =
            (stored, successor.and_then(|id| self.cx.acquisitions.get(id)))
        {
            self.values.add_holder(successor.id, &successor.params.dir, Some(stored));
        }
    }

    /// A watch on a node that does not change would stay for as long as the connection.
    fn remove_unused_watches(&mut self) {
        let Io { session, effects } = &mut self.cx.io;
        if let Some(connection) = session.connections().current() {
            let paths = self
                .queues
                .list_directories()
                .chain(self.watchers.list_watched_paths())
                .chain(self.value_watches.list_watched_paths());
            effects.emit(Output::RetainWatches(connection.id, WatchScope(paths.collect())));
        }
    }

    fn fail_waiters_and_watchers(&mut self, error: &Error) {
        self.queues.fail_all_waiters(error, &mut self.cx);
        self.fail_watchers(error);
    }

    /// Fails the watchers, and the update calls that wait for a change or may no longer run.
    fn fail_watchers(&mut self, error: &Error) {
        self.watchers.fail_all(error, &mut self.cx.io);
        let woken = self.value_watches.fail_all(error, &mut self.cx.io);
        self.resume_updates(woken);
        self.advance_all_updates();
    }

    fn handle_renewal_listing(&mut self, dir: &Dir, listing: Result<Listing, Error>) {
        let LockContext { directories, consistency, io, .. } = &mut self.cx;
        let event = match listing {
            Err(error) => Some(directories.fail_renewal(dir, error)),
            Ok(listing) if listing.has_other_children => {
                Some(directories.refuse_renewal(dir, "it has other children"))
            }
            Ok(listing) => {
                consistency.record_blocking_nodes(dir, &listing.foreign);
                let is_occupied = !listing.foreign.is_empty() || !listing.own.is_empty();
                directories.wait_until_empty(dir, is_occupied, io)
            }
        };
        self.dispatch_directory_event(event);
        self.queues.process_directory(dir, &mut self.cx);
    }

    fn handle_existence_reply(&mut self, check: ExistenceCheck, reply: Reply) {
        let unverified_node = check.unverified_node;
        match consistency::handle_reply(check, reply, &mut self.cx.io) {
            None => return,
            Some(ConsistencyFinding::InconsistentReplica(path)) => {
                return self.on_inconsistent_replica(&path);
            }
            Some(ConsistencyFinding::NodeDeleted(path)) => {
                self.queues.on_event_lost(&path, &mut self.cx)
            }
            Some(ConsistencyFinding::Inconclusive(ErrorCode::TooLarge))
                if let Some(node) = unverified_node =>
            {
                let LockContext { cleanup, directories, io, .. } = &mut self.cx;
                return cleanup.abandon_verification(node, directories, io);
            }
            Some(ConsistencyFinding::NoFault | ConsistencyFinding::Inconclusive(_)) => {}
        }
        if let Some(node) = unverified_node {
            self.cx.cleanup.confirm_failed_create(node);
        }
    }

    /// Moves to another server, and creates nothing at `path` while this one is excluded.
    fn on_inconsistent_replica(&mut self, path: &str) {
        let LockContext { directories, io, .. } = &mut self.cx;
        let reason =
            format!("its data is damaged: it differs from the quorum on whether {path:?} exists");
        let until = io.session.exclude_server(&reason, &mut io.effects);
        if directories.contains(path) || self.queues.count_acquisitions(path) > 0 {
            directories.pause(&path.into(), until, io);
        }
    }

    /// An unresponsive connection has recovered. Its session may stay open for another node's sake,
    /// so this may be the only chance to delete the node at `path`.
    fn on_late_create(&mut self, session: SessionId, path: String) {
        let LockContext { acquisitions, io, .. } = &mut self.cx;
        let is_unused = match Name::of_path(&path).and_then(|name| acquisitions.find_node_id(&name))
        {
            // A listing may have shown the node before this reply, and then it is in use.
            Some(node) => acquisitions.find_owner(node).is_none(),
            None => path.rsplit('/').next() == Some(NAIVE),
        };
        if is_unused {
            io.session.delete_on_retired(session, path, &mut io.effects);
        }
    }
}
