//! Finds the contenders that can never leave their queues, and the cycles among them. Does no I/O.
//!
//! A waiter is *stuck* if it has no timeout, and the stuck contenders ahead of it suffice to block
//! it. A holder is stuck if a stuck waiter *pins* it: that waiter's node lists it as held by the
//! same thread, or by a parent. The search assumes that all are stuck, and removes those that
//! break these rules until none does.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use super::contenders::Contender;
use super::deadlock::{BlockedCall, Deadlock};
use crate::layout::data::{self, CallInfo};
use crate::layout::sharing::{self, BlockReason};
use crate::{Mode, Owner};

pub(super) struct WaitGraph<'a> {
    /// The contenders of this library, in the order of their queues.
    entries: Vec<Entry<'a>>,
    /// The range of `entries` of each queue.
    queues: Vec<Range<usize>>,
}

struct Entry<'a> {
    path: &'a str,
    contender: &'a Contender,
    owner: &'a Owner,
    call: CallInfo,
    /// For a waiter, the indexes of the holders that it pins.
    pinned: Vec<usize>,
    is_stuck: bool,
}

/// A host, a pid and a call's number.
type CallId<'a> = (&'a str, u32, u64);

impl<'a> WaitGraph<'a> {
    pub fn new(queues: &'a [(String, Vec<Contender>)]) -> Self {
        Self::with_candidates(queues, |_| true)
    }

    /// As [`Self::new`], but only a contender that is stuck in `earlier` can be stuck.
    pub fn confirm(queues: &'a [(String, Vec<Contender>)], earlier: &WaitGraph) -> Self {
        let stuck = earlier.entries.iter().filter(|entry| entry.is_stuck);
        let positions: HashSet<_> = stuck.map(Entry::get_position).collect();
        Self::with_candidates(queues, |entry| positions.contains(&entry.get_position()))
    }

    pub fn list_stuck_contenders(&self) -> impl Iterator<Item = (&'a str, &'a Contender)> {
        let stuck = self.entries.iter().filter(|entry| entry.is_stuck);
        stuck.map(|entry| (entry.path, entry.contender))
    }

    /// Returns one deadlock for each strongly connected component of the stuck contenders.
    pub fn find_cycles(&self) -> Vec<Deadlock> {
        let mut edges = Vec::new();
        for (queue_index, queue) in self.queues.iter().enumerate() {
            let stuck = queue.clone().filter(|&index| self.entries[index].is_stuck);
            let (holders, waiters): (Vec<_>, Vec<_>) =
                stuck.partition(|&index| self.entries[index].contender.holds);
            // One vertex stands for all holders, so that each waiter needs one edge to them.
            let all_holders = self.entries.len() + queue_index;
            edges.extend(holders.iter().map(|&holder| (all_holders, holder)));
            let get_mode = |index: usize| self.entries[index].contender.mode;
            // All holders of a queue have one mode.
            let held = holders.first().map(|&holder| (get_mode(holder), holders.len()));
            let first_conflict = |mode| {
                waiters
                    .iter()
                    .copied()
                    .find(|&other| !sharing::is_compatible(get_mode(other), mode))
            };
            let mut first_conflicts = HashMap::new();
            for &waiter in &waiters {
                // The holders come first, so a call that is only queued between two others is not
                // part of their cycle.
                let mode = get_mode(waiter);
                let blocker = if is_blocked(mode, held) {
                    Some(all_holders)
                } else {
                    let first =
                        *first_conflicts.entry(mode).or_insert_with(|| first_conflict(mode));
                    first.filter(|&first| first < waiter)
                };
                edges.extend(blocker.map(|blocker| (waiter, blocker)));
                edges.extend(self.entries[waiter].pinned.iter().map(|&holder| (holder, waiter)));
            }
        }
        let components = kosaraju_scc(&DiGraph::<(), (), usize>::from_edges(edges));
        let mut cycles = BTreeMap::new();
        for component in components.into_iter().filter(|component| component.len() > 1) {
            let mut indexes: Vec<_> = component.into_iter().map(NodeIndex::index).collect();
            indexes.retain(|&index| index < self.entries.len());
            indexes.sort_unstable();
            cycles.insert(indexes[0], self.describe_cycle(&indexes));
        }
        cycles.into_values().collect()
    }

    fn with_candidates(
        queues: &'a [(String, Vec<Contender>)],
        is_candidate: impl Fn(&Entry<'a>) -> bool,
    ) -> Self {
        let mut graph = Self { entries: Vec::new(), queues: Vec::new() };
        for (path, contenders) in queues {
            let start = graph.entries.len();
            graph.entries.extend(contenders.iter().filter_map(|found| Entry::parse(path, found)));
            graph.queues.push(start..graph.entries.len());
        }
        graph.link_waiters();
        graph.entries.iter_mut().for_each(|entry| entry.is_stuck &= is_candidate(entry));
        graph.unmark_until_stable();
        graph
    }

    /// Sets `pinned` for each waiter, and unmarks the waiters that can leave by themselves.
    fn link_waiters(&mut self) {
        let mut by_call = HashMap::new();
        let mut holders_by_thread: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, entry) in self.entries.iter().enumerate() {
            by_call.insert(entry.get_call_id(entry.call.number), index);
            if entry.contender.holds {
                holders_by_thread.entry(&entry.owner.thread).or_default().push(index);
            }
        }
        let find_pinned = |waiter: &Entry<'a>| {
            let held_calls = waiter.call.held_calls.as_ref()?.iter();
            let held = held_calls.filter_map(|&number| by_call.get(&waiter.get_call_id(number)));
            let mut pinned: Vec<usize> = held.copied().collect();
            // `lock_all` queues on all its locks at once, and withdraws the nodes after a busy one.
            if pinned.iter().any(|&index| !self.entries[index].contender.holds) {
                return None;
            }
            for parent in data::parse_parents(waiter.contender.data.as_deref()?) {
                pinned.extend(holders_by_thread.get(&*parent).into_iter().flatten());
            }
            Some(pinned)
        };
        let waiters = self.entries.iter().enumerate().filter(|(_, entry)| !entry.contender.holds);
        let links: Vec<_> = waiters.map(|(index, waiter)| (index, find_pinned(waiter))).collect();
        for (index, pinned) in links {
            self.entries[index].is_stuck = pinned.is_some();
            self.entries[index].pinned = pinned.unwrap_or_default();
        }
    }

    /// Checks each queue, and checks it again whenever one of its holders loses its last pin.
    fn unmark_until_stable(&mut self) {
        let mut pin_counts = vec![0_usize; self.entries.len()];
        let stuck = self.entries.iter().filter(|entry| entry.is_stuck);
        stuck.flat_map(|entry| &entry.pinned).for_each(|&holder| pin_counts[holder] += 1);

        let mut unchecked_queues = BTreeSet::from_iter(0..self.queues.len());
        while let Some(queue_index) = unchecked_queues.pop_first() {
            for unmarked in self.unmark_in_queue(queue_index, &pin_counts) {
                for &holder in &self.entries[unmarked].pinned {
                    pin_counts[holder] -= 1;
                    if pin_counts[holder] == 0 {
                        unchecked_queues
                            .insert(self.queues.partition_point(|queue| queue.end <= holder));
                    }
                }
            }
        }
    }

    /// Unmarks the holders without a pin and the waiters without a stuck blocker. Returns their indexes.
    fn unmark_in_queue(&mut self, queue_index: usize, pin_counts: &[usize]) -> Vec<usize> {
        let mut unmarked = Vec::new();
        let mut stuck_ahead: Vec<(Mode, usize)> = Vec::new();
        for index in self.queues[queue_index].clone() {
            let Entry { contender, is_stuck, .. } = &mut self.entries[index];
            if !*is_stuck {
                continue;
            }
            *is_stuck = match contender.holds {
                true => pin_counts[index] > 0,
                false => is_blocked(contender.mode, stuck_ahead.iter().copied()),
            };
            match stuck_ahead.last_mut() {
                _ if !*is_stuck => unmarked.push(index),
                Some((last_mode, count)) if *last_mode == contender.mode => *count += 1,
                _ => stuck_ahead.push((contender.mode, 1)),
            }
        }
        unmarked
    }

    /// `indexes` must be sorted.
    fn describe_cycle(&self, indexes: &[usize]) -> Deadlock {
        let describe = |entry: &Entry| (entry.path.to_owned(), entry.contender.clone());
        let entries = indexes.iter().map(|&index| &self.entries[index]);
        let calls = entries.filter(|entry| !entry.contender.holds).map(|entry| {
            let held = entry.pinned.iter().filter(|holder| indexes.binary_search(holder).is_ok());
            let (path, waiter) = describe(entry);
            let held = held.map(|&holder| describe(&self.entries[holder])).collect();
            BlockedCall { path, waiter, held }
        });
        Deadlock { calls: calls.collect() }
    }
}

impl<'a> Entry<'a> {
    /// Returns `None` for another library's node, and for one that could not be read.
    fn parse(path: &'a str, contender: &'a Contender) -> Option<Self> {
        let (owner, call) = (contender.owner.as_ref()?, CallInfo::parse(contender.data.as_ref()?)?);
        Some(Self { path, contender, owner, call, pinned: Vec::new(), is_stuck: true })
    }

    /// The id of the call `number` of this entry's process.
    fn get_call_id(&self, number: u64) -> CallId<'a> {
        (&self.owner.host, self.owner.pid, number)
    }

    /// A migration keeps this value, and a call that queues again gets another.
    fn get_position(&self) -> (CallId<'a>, i32) {
        (self.get_call_id(self.call.number), self.contender.sequence)
    }
}

/// Whether a contender of `mode` waits behind `ahead`. With another permit count it fails instead.
fn is_blocked(mode: Mode, ahead: impl IntoIterator<Item = (Mode, usize)>) -> bool {
    let reason = sharing::find_block_reason(mode, ahead);
    matches!(reason, Some(BlockReason::Conflict | BlockReason::NoPermit))
}
