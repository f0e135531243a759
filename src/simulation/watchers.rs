//! Threads that watch who holds a lock, and the checks of what they observe.

use super::acquisition::{is_compatible_with, parse_acquisition_id};
use super::context::Context;
use super::event_queue::Step;
use super::hosts::Hosts;
use super::ids::SimAcquisitionId;
use super::invariant::{CheckResult, Invariant};
use super::quorum::Quorum;
use crate::engine::WatcherId;
use crate::layout::contender::ContenderNode;
use crate::layout::key::Key;
use crate::layout::queue_path::QueuePath;
use crate::{Error, Mode};

/// The number of times that a watcher starts or stops in one run.
const TOGGLE_COUNT: usize = 6;

#[derive(Default)]
pub struct Watchers {
    watchers: Vec<Watcher>,
    /// The hosts and watchers that were woken since the last poll.
    woken: Vec<(usize, WatcherId)>,
}

struct Watcher {
    host: usize,
    id: WatcherId,
    queue: QueuePath,
    /// The last result. A watcher polls only when woken, so a missing wake-up leaves this stale.
    last_observed: Option<Result<Vec<Holder>, Error>>,
}

#[derive(Debug, PartialEq)]
struct Holder {
    sequence: i32,
    mode: Mode,
    /// `None` if the holder's node was not read.
    acquisition: Option<SimAcquisitionId>,
}

impl Watchers {
    pub fn new(cx: &mut Context) -> Self {
        let scenario = cx.scenario();
        for _ in (0..TOGGLE_COUNT).filter(|_| scenario.has_watchers) {
            let host = cx.rng().usize(..scenario.thread_counts.len());
            cx.schedule_within(scenario.max_hold_time * 4, Step::Watch(host));
        }
        Self::default()
    }

    /// Starts a watcher on `host`, or stops one.
    pub fn toggle_watcher(&mut self, host: usize, hosts: &mut Hosts, cx: &mut Context) {
        let running = self.watchers.iter().position(|watcher| watcher.host == host);
        if let Some(index) = running.filter(|_| cx.rng().bool()) {
            let watcher = self.watchers.swap_remove(index);
            return hosts.call_engine(host, |engine| engine.end_watcher(cx.now(), watcher.id));
        }
        let dir = cx.choose(cx.scenario().dirs);
        let key_hash = cx.choose_key().map(|key| Key::new(key).expect("a short key").hash());
        let queue = QueuePath { dir: dir.into(), key_hash };
        let id = hosts.call_engine(host, |engine| engine.start_watcher(cx.now(), queue.clone()));
        self.woken.push((host, id));
        self.watchers.push(Watcher { host, id, queue, last_observed: None });
    }

    pub fn wake_watcher(&mut self, host: usize, id: WatcherId) {
        if self.watchers.iter().any(|w| (w.host, w.id) == (host, id)) {
            self.woken.push((host, id));
        }
    }

    /// Polls the woken watchers. A migration or a resume must not wake one.
    pub fn poll_woken(&mut self, hosts: &Hosts, cx: &mut Context) -> CheckResult {
        let woken = std::mem::take(&mut self.woken);
        for watcher in self.watchers.iter_mut().filter(|w| woken.contains(&(w.host, w.id))) {
            let engine = hosts.engine(watcher.host);
            let Some(observed) = engine.holders(watcher.id) else { continue };
            let observed =
                observed.map(|observed| observed.iter().map(Holder::from).collect::<Vec<_>>());
            cx.trace(format_args!("{:?} of host {} sees {observed:?}", watcher.id, watcher.host));
            cx.count_event("watcher updates");
            let is_correct = match &observed {
                Ok(holders) if holders.iter().any(|holder| holder.acquisition.is_none()) => true,
                Ok(_) => watcher.last_observed.as_ref() != Some(&observed),
                Err(Error::Shutdown) => engine.is_shut_down() || !engine.is_open(),
                Err(error) if cx.scenario().explains_zxid_error(error) => true,
                Err(error) if cx.scenario().explains_transfer_error(error) => true,
                Err(_) => cx.scenario().may_refuse_requests(),
            };
            Invariant::Watching.require(is_correct, || {
                format!("a watcher was woken without cause, with {observed:?}")
            })?;
            watcher.last_observed = Some(observed);
        }
        Ok(())
    }

    /// At quiescence, each watcher must show the actual holders.
    pub fn check_holders(&self, quorum: &Quorum) -> CheckResult {
        for Watcher { host, queue, last_observed, .. } in &self.watchers {
            let expected = list_actual_holders(queue, quorum);
            let is_correct = match last_observed {
                Some(Ok(last_observed)) => {
                    last_observed.len() == expected.len()
                        && last_observed.iter().zip(&expected).all(|(s, t)| s.matches(t))
                }
                Some(Err(_)) => true,
                None => false,
            };
            Invariant::Watching.require(is_correct, || {
                format!("host {host} shows {last_observed:?} for {queue:?}, not {expected:?}")
            })?;
        }
        Ok(())
    }
}

impl Holder {
    fn matches(&self, other: &Self) -> bool {
        (self.sequence, self.mode) == (other.sequence, other.mode)
            && (self.acquisition.is_none() || self.acquisition == other.acquisition)
    }
}

impl From<&ContenderNode> for Holder {
    fn from(node: &ContenderNode) -> Self {
        let acquisition =
            node.content.as_ref().and_then(|content| parse_acquisition_id(&content.data));
        Self { sequence: node.name.sequence, mode: node.name.mode, acquisition }
    }
}

/// Returns the holders of the queue. No migration may be in progress, so that each acquisition has one
/// lock node.
fn list_actual_holders(queue_path: &QueuePath, quorum: &Quorum) -> Vec<Holder> {
    let mut queue = quorum.list_lock_nodes(&queue_path.dir);
    queue.retain(|(_, name)| name.key_hash == queue_path.key_hash);
    queue.sort_by_key(|(_, name)| name.sequence);
    let mut holders: Vec<Holder> = Vec::new();
    for (path, name) in queue {
        if !is_compatible_with(name.mode, holders.iter().map(|holder| holder.mode)) {
            break;
        }
        let acquisition = quorum.get_node(&path).and_then(|node| parse_acquisition_id(&node.data));
        holders.push(Holder { sequence: name.sequence, mode: name.mode, acquisition });
    }
    holders
}
