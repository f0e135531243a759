//! Fault injection. Faults are injected when a packet arrives, so they occur between the steps of
//! the protocol.

use std::time::Duration;

use super::context::Context;
use super::endurance::get_remaining_outage;
use super::event_queue::{CloseStage, Step};
use super::fault_kind::FaultKind;
use super::hosts::Hosts;
use super::ids::SimConnectionId;
use super::network::Network;
use super::quorum::{FIRST_UNUSABLE_SEQUENCE, Quorum};
use super::servers::Servers;
use crate::clock::Time;

const MAX_FAULTS: usize = 6;

#[derive(Default)]
pub struct Faults {
    /// The kind and duration of each fault drawn so far.
    injected: Vec<(FaultKind, Duration)>,
    /// The time at which all faults so far have ended.
    end_time: Time,
}

/// The components that a fault can affect.
pub struct FaultTargets<'a> {
    pub hosts: &'a mut Hosts,
    pub network: &'a mut Network,
    pub servers: &'a mut Servers,
    pub quorum: &'a mut Quorum,
}

/// What a fault would put at risk. A fault is more probable where more is at risk.
pub enum Exposure {
    Idle,
    LockNodes,
    Resume,
}

impl Faults {
    /// Randomly returns the kind and duration of a new fault.
    pub fn draw_fault(
        &mut self,
        exposure: Exposure,
        cx: &mut Context,
    ) -> Option<(FaultKind, Duration)> {
        let scenario = cx.scenario();
        let is_disabled = !cx.is_injecting_faults()
            || self.injected.len() == MAX_FAULTS
            || scenario.fault_kinds.is_empty();
        let packets_per_fault = match exposure {
            Exposure::Idle => scenario.packets_per_fault * 4,
            Exposure::LockNodes => scenario.packets_per_fault,
            Exposure::Resume => 4,
        };
        if is_disabled || cx.rng().u32(..packets_per_fault) != 0 {
            return None;
        }
        let max_duration = scenario.timeout * 2;
        let duration = match cx.rng().u8(..8) {
            0..3 => cx.draw_duration(max_duration),
            3..6 => max_duration / 32 * cx.rng().u32(..=32),
            _ => get_remaining_outage(&self.injected, scenario),
        };
        cx.count_event("faults");
        self.injected.push((cx.choose(&scenario.fault_kinds), duration));
        self.injected.last().copied()
    }

    pub fn inject_fault(
        &mut self,
        fault_kind: FaultKind,
        connection: SimConnectionId,
        duration: Duration,
        targets: FaultTargets,
        cx: &mut Context,
    ) {
        let FaultTargets { hosts, network, servers, quorum } = targets;
        let (now, host, dir) =
            (cx.now(), network.get_host(connection), cx.choose(cx.scenario().dirs));
        let until = now + duration;
        cx.trace(format_args!(
            "{fault_kind:?} for {duration:?}: host {host}, connection {connection}, {dir}"
        ));
        self.end_time = self.end_time.max(until);

        match fault_kind {
            FaultKind::Reset => network.reset_connection(connection, cx),
            FaultKind::LateRequests => {
                network.delay_requests(connection, until);
                network.reset_connection(connection, cx);
            }
            FaultKind::LostReplies => network.delay_replies(connection, until),
            FaultKind::UnresponsiveConnection => {
                network.delay_requests(connection, until);
                network.delay_replies(connection, until);
            }
            FaultKind::Partition => {
                network.refuse_new_connections(host, until);
                network.delay_host_packets(host, until);
            }
            FaultKind::Election => {
                hosts.engines().for_each(|(host, _)| network.refuse_new_connections(host, until));
                network
                    .connection_ids()
                    .for_each(|connection| network.reset_connection(connection, cx));
            }
            FaultKind::Stall => network.stall_servers(until),
            FaultKind::Refusals => network.refuse_new_connections(host, until),
            FaultKind::UnresponsiveAndRefusals => {
                network.delay_requests(connection, until);
                network.delay_replies(connection, until);
                self.end_time = self.end_time.max(until + cx.scenario().timeout * 2);
                network.refuse_new_connections(host, self.end_time);
            }
            FaultKind::Throttling => servers.throttle(until),
            FaultKind::FullQuota => servers.fill_quota(until),
            FaultKind::FullQuotaAndReset => {
                servers.fill_quota(until);
                network.reset_connection(connection, cx);
            }
            FaultKind::Pause => hosts.pause_process(host, until),
            FaultKind::FollowerLosesQuorum => {
                servers.lose_quorum(connection, quorum);
                cx.schedule_after(duration, Step::Reset(connection));
            }
            FaultKind::PauseThenOutage => {
                let (pause, outage) =
                    (servers.get_timeout(connection) / 2, servers.get_timeout(connection));
                hosts.pause_process(host, now + pause);
                let delay = pause + cx.draw_latency() * 4;
                for fault_kind in [FaultKind::FollowerLosesQuorum, FaultKind::Partition] {
                    cx.schedule_after(delay, Step::InjectFault(fault_kind, connection, outage));
                }
                self.end_time = self.end_time.max(now + delay + outage);
            }
            FaultKind::NodeDeleted => {
                if let Some((path, _)) = cx.rng().choice(quorum.list_lock_nodes(dir)) {
                    quorum.delete_as_operator(path, cx);
                }
            }
            FaultKind::DirectoryDeleted => delete_directory(dir, quorum, cx),
            FaultKind::Overflow => {
                let limit = cx.choose(&[FIRST_UNUSABLE_SEQUENCE, i32::MAX, i32::MAX]);
                quorum.set_sequence_counter(dir, limit - cx.rng().i32(0..4));
            }
            // A client that has seen no zxid cannot distinguish two ensembles.
            FaultKind::OtherEnsemble if !hosts.engine(host).has_seen_zxid() => {}
            FaultKind::OtherEnsemble => {
                servers.misroute(host, until);
                network.reset_connection(connection, cx);
            }
            FaultKind::Shutdown if hosts.paused_until(host) > now => {}
            FaultKind::Shutdown => hosts.call_engine(host, |engine| engine.shutdown(now)),
            FaultKind::Close => {
                cx.schedule_after(Duration::ZERO, Step::Close(host, CloseStage::Revoke));
                self.end_time = self.end_time.max(now + CloseStage::MAX_DURATION * 2);
            }
        }
    }

    pub fn injected(&self) -> &[(FaultKind, Duration)] {
        &self.injected
    }

    pub fn end_time(&self) -> Time {
        self.end_time
    }
}

fn delete_directory(dir: &str, quorum: &mut Quorum, cx: &mut Context) {
    quorum
        .list_lock_nodes(dir)
        .into_iter()
        .for_each(|(path, _)| quorum.delete_as_operator(path, cx));
    quorum.delete_as_operator(dir.to_owned(), cx);
    if cx.rng().bool() {
        quorum.create_directory(dir, cx);
    }
}
