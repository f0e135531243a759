//! The processes of our clients. Each host has one engine and the threads that wait on it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::LazyLock;
use std::thread::{self, ThreadId};

use uuid::Uuid;

use super::acquisition::{Call, CallResult, SimAcquisition};
use super::bandwidth::remove_padding;
use super::context::Context;
use super::event_queue::{CloseStage, Step};
use super::ids::{SimAcquisitionId, StoreId};
use super::mutation::Mutation;
use crate::clock::Time;
use crate::engine::{self, AcquisitionId, Engine, Output};
use crate::layout::directory::DirectoryPolicy;
use crate::layout::key::Key;
use crate::layout::name::Kind;

/// A `ThreadId` for each `Requester::thread_index`. Only a real thread can supply one.
static THREAD_IDS: LazyLock<[ThreadId; 16]> =
    LazyLock::new(|| std::array::from_fn(|_| thread::spawn(|| ()).thread().id()));

pub struct Hosts {
    hosts: Vec<Host>,
    threads: BTreeMap<SimAcquisitionId, Thread>,
    /// The hosts whose engines were called since their outputs were taken.
    called: BTreeSet<usize>,
    /// A thread polls its engine only when woken, so a missing wake-up causes a hang.
    woken: VecDeque<SimAcquisitionId>,
    value_padding: usize,
    reads_values: bool,
    mutation: Option<Mutation>,
}

struct Host {
    engine: Engine,
    paused_until: Time,
}

struct Thread {
    host: usize,
    engine_id: AcquisitionId,
    is_granted: bool,
    awaits: Option<Awaited>,
    /// The number of loss notifications that the thread has not yet handled.
    pending_loss_count: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    Block,
    Value,
    StoreOutcome(StoreId),
}

impl Hosts {
    pub fn new(mutation: Option<Mutation>, cx: &mut Context) -> Self {
        let hosts = cx.scenario().thread_counts.iter().map(|_| {
            let servers = vec![String::new(); cx.rng().usize(1..=3)];
            let policy = DirectoryPolicy { chroot_len: 0, keep: cx.scenario().keeps_directories };
            let engine = Engine::new(servers, Uuid::from_u128(cx.rng().u128(..)), policy);
            Host { engine, paused_until: Time::ZERO }
        });
        let hosts = hosts.collect();
        Self {
            hosts,
            threads: BTreeMap::new(),
            called: BTreeSet::new(),
            woken: VecDeque::new(),
            value_padding: cx.scenario().slow_link.map_or(0, |link| link.value_padding),
            reads_values: cx.scenario().has_stores,
            mutation,
        }
    }

    pub fn engines(&self) -> impl Iterator<Item = (usize, &Engine)> {
        self.hosts.iter().map(|host| &host.engine).enumerate()
    }

    pub fn engine(&self, host: usize) -> &Engine {
        &self.hosts[host].engine
    }

    pub fn call_engine<R>(&mut self, host: usize, call: impl FnOnce(&mut Engine) -> R) -> R {
        let engine = &mut self.hosts[host].engine;
        let result = call(engine);
        engine.check_invariants();
        self.called.insert(host);
        result
    }

    /// Passes `call` to the engine of `host`. Returns a result if the call fails at once.
    pub fn handle_call(
        &mut self,
        host: usize,
        acquisition: SimAcquisition,
        call: Call,
        now: Time,
    ) -> Option<CallResult> {
        if call == Call::Enqueue {
            return self.enqueue_acquisition(host, acquisition, now);
        }
        let thread = self.threads.get_mut(&acquisition.id)?;
        let engine_id = thread.engine_id;
        match call {
            Call::ReportBlocks => thread.awaits = Some(Awaited::Block),
            Call::ReadValue => thread.awaits = Some(Awaited::Value),
            Call::Store { id, .. } | Call::StoreAll { id, .. } => {
                thread.awaits = Some(Awaited::StoreOutcome(id))
            }
            Call::Release => _ = self.threads.remove(&acquisition.id),
            _ => {}
        }
        if matches!(call, Call::ReportBlocks | Call::ReadValue | Call::ReadToken) {
            // The result may be available already.
            self.woken.push_back(acquisition.id);
        }
        let value_padding = self.value_padding;
        let get_engine_ids = |ids: &[_]| ids.iter().map(|id| self.threads[id].engine_id).collect();
        let (writers, readers): (Vec<_>, Vec<_>) = match &call {
            Call::StoreAll { writers, readers, .. } => {
                (get_engine_ids(writers), get_engine_ids(readers))
            }
            _ => Default::default(),
        };
        self.call_engine(host, |engine| match call {
            Call::Enqueue => unreachable!("Call::Enqueue is handled above"),
            Call::FailFast => engine.enable_fail_fast(now, engine_id),
            Call::ReadToken => engine.fetch_token(now, engine_id),
            Call::Downgrade => engine.downgrade(now, engine_id),
            Call::ReportBlocks => engine.report_blocks(now, engine_id),
            Call::ReadValue => engine.fetch_value(now, engine_id),
            Call::Store { id, is_last } => {
                let data = append_store_id(engine, engine_id, id, value_padding);
                engine.store_value(now, engine_id, &data, is_last);
            }
            Call::StoreAll { id, .. } => {
                let create_write = |&writer: &_| {
                    (writer, append_store_id(engine, writer, id, value_padding).into())
                };
                let writes: Vec<_> = writers.iter().map(create_write).collect();
                engine.store_values(now, &writes, &readers, true);
            }
            Call::WithdrawStore => engine.withdraw_store(now, engine_id),
            Call::Cancel => engine.cancel(now, engine_id),
            Call::Release => engine.release(now, engine_id),
        });
        None
    }

    /// Runs one `stage` of `Client::close`. The next may start before this one's requests complete.
    pub fn close_client(&mut self, host: usize, stage: CloseStage, cx: &mut Context) {
        let (call, next): (fn(&mut Engine, Time), _) = match stage {
            _ if !self.engine(host).is_open() => return,
            CloseStage::Revoke => (Engine::revoke, Some(CloseStage::End)),
            CloseStage::End => (Engine::close, None),
        };
        self.call_engine(host, |engine| call(engine, cx.now()));
        match next {
            Some(next) => cx.schedule_within(CloseStage::MAX_DURATION, Step::Close(host, next)),
            None => cx.count_event("closes"),
        }
    }

    pub fn report_loss(&mut self, host: usize, engine_id: AcquisitionId) {
        let mut threads = self.threads.iter_mut();
        if let Some((&id, thread)) =
            threads.find(|(_, t)| (t.host, t.engine_id) == (host, engine_id))
        {
            thread.pending_loss_count += 1;
            self.woken.push_back(id);
        }
    }

    /// Returns an acquisition of an open client that waits for its value or a store's outcome.
    pub fn find_pending_value_access(&self) -> Option<SimAcquisitionId> {
        let awaits = |thread: &Thread| {
            matches!(thread.awaits, Some(Awaited::Value | Awaited::StoreOutcome(_)))
                && self.engine(thread.host).is_open()
        };
        self.threads.iter().find(|(_, thread)| awaits(thread)).map(|(&id, _)| id)
    }

    /// Returns one host whose engine was called, and that engine's outputs.
    pub fn take_outputs(&mut self) -> Option<(usize, Vec<Output>)> {
        let host = self.called.pop_first()?;
        Some((host, self.hosts[host].engine.poll_outputs()))
    }

    /// Wakes the thread that waits for `engine_id`, or all threads of `host` if that is `None`.
    pub fn wake_threads(&mut self, host: usize, engine_id: Option<AcquisitionId>) {
        let woken = self.threads.iter().filter(|(_, thread)| {
            thread.host == host && engine_id.is_none_or(|engine_id| engine_id == thread.engine_id)
        });
        self.woken.extend(woken.map(|(&id, _)| id));
    }

    /// Polls the woken threads until one has a result.
    pub fn take_result(&mut self) -> Option<(SimAcquisitionId, CallResult)> {
        while let Some(id) = self.woken.pop_front() {
            if let Some(result) = self.poll_thread(id) {
                // One wake-up can cover several results. The token is polled last.
                if !matches!(result, CallResult::Token(_)) {
                    self.woken.push_front(id);
                }
                return Some((id, result));
            }
        }
        None
    }

    /// Returns the UUID of the current node of each acquisition of `host`, or `None` if it has
    /// withdrawn its node. Omits acquisitions that are between sessions.
    pub fn list_current_nodes(
        &self,
        host: usize,
    ) -> impl Iterator<Item = (SimAcquisitionId, Option<Uuid>)> {
        let engine = &self.hosts[host].engine;
        let threads = self.threads.iter().filter(move |(_, thread)| thread.host == host);
        threads.filter_map(|(&id, thread)| {
            let current_node = engine.current_node(thread.engine_id);
            (current_node.is_some() || engine.is_withdrawn(thread.engine_id))
                .then_some((id, current_node))
        })
    }

    /// Whether the engine has neither granted nor failed the acquisition.
    pub fn is_waiting(&self, id: SimAcquisitionId) -> bool {
        let thread = self.threads.get(&id);
        thread.is_some_and(|thread| self.engine(thread.host).outcome(thread.engine_id).is_none())
    }

    /// Whether the engine relies on a lock node of the live session for `id`.
    pub fn has_current_node(&self, id: SimAcquisitionId) -> bool {
        let thread = self.threads.get(&id);
        thread
            .is_some_and(|thread| self.engine(thread.host).current_node(thread.engine_id).is_some())
    }

    pub fn pause_process(&mut self, host: usize, until: Time) {
        self.hosts[host].paused_until = until;
    }

    pub fn paused_until(&self, host: usize) -> Time {
        self.hosts[host].paused_until
    }

    fn enqueue_acquisition(
        &mut self,
        host: usize,
        acquisition: SimAcquisition,
        now: Time,
    ) -> Option<CallResult> {
        let requester = acquisition
            .requester
            .filter(|_| self.mutation != Some(Mutation::RequestOrderIsIgnored));
        let request = engine::AcquisitionParams {
            dir: acquisition.dir.into(),
            key: acquisition.key.map(|key| Key::new(key).expect("a short key")),
            kind: acquisition.kind,
            data: acquisition.format_node_data(),
            fail_fast: acquisition.fail_fast,
            is_nested: acquisition.nested,
            requester: requester.map(|requester| THREAD_IDS[requester.thread_index]),
            reads_value: self.reads_values && acquisition.kind == Kind::Lock,
        };
        match self.call_engine(host, |engine| engine.acquire(now, request)) {
            Ok(engine_id) => {
                let thread = Thread {
                    host,
                    engine_id,
                    is_granted: false,
                    awaits: None,
                    pending_loss_count: 0,
                };
                self.threads.insert(acquisition.id, thread);
                self.woken.push_back(acquisition.id);
                None
            }
            Err(error) => Some(CallResult::Failed(error)),
        }
    }

    fn poll_thread(&mut self, id: SimAcquisitionId) -> Option<CallResult> {
        let thread = self.threads.get_mut(&id)?;
        let engine = &self.hosts[thread.host].engine;
        if thread.is_granted {
            thread.poll_as_holder(engine)
        } else {
            thread.poll_as_waiter(engine)
        }
    }
}

impl Thread {
    fn poll_as_waiter(&mut self, engine: &Engine) -> Option<CallResult> {
        let Some(outcome) = engine.outcome(self.engine_id) else {
            return self
                .awaits
                .take_if(|_| engine.was_blocked(self.engine_id))
                .map(|_| CallResult::Blocked);
        };
        (self.is_granted, self.awaits) = (outcome.is_ok(), None);
        Some(outcome.map_or_else(CallResult::Failed, |lease| CallResult::Granted(Some(lease))))
    }

    fn poll_as_holder(&mut self, engine: &Engine) -> Option<CallResult> {
        if self.pending_loss_count > 0 {
            self.pending_loss_count -= 1;
            self.awaits.take_if(|awaited| *awaited == Awaited::Value);
            return Some(CallResult::Lost);
        }
        let result = match self.awaits {
            Some(Awaited::Value) => engine.value(self.engine_id).map(CallResult::Value),
            Some(Awaited::StoreOutcome(id)) => {
                engine.store_outcome(self.engine_id).map(|outcome| CallResult::Stored(id, outcome))
            }
            Some(Awaited::Block) | None => None,
        };
        if result.is_some() {
            self.awaits = None;
        }
        result.or_else(|| engine.token(self.engine_id).map(CallResult::Token))
    }
}

/// The value that `holder` has read, followed by `id`.
fn append_store_id(
    engine: &Engine,
    holder: AcquisitionId,
    id: StoreId,
    padding: usize,
) -> Vec<StoreId> {
    let known = engine.value(holder).and_then(Result::ok).expect("the value was read");
    [remove_padding(&known), &[id], &vec![0; padding]].concat()
}
