//! Executes the steps of a run, and routes messages between the components.

use std::time::Duration;

use super::acquisition::{Action, Call, CallResult, Participant, SimAcquisition};
use super::callers::Callers;
use super::context::{Context, Counters};
use super::directories;
use super::endurance::must_endure;
use super::event_queue::{Step, ToClient, ToServer};
use super::fault_kind::FaultKind;
use super::faults::{Exposure, FaultTargets, Faults};
use super::foreign_clients::ForeignClients;
use super::hosts::Hosts;
use super::ids::{SimAcquisitionId, SimConnectionId};
use super::invariant::{CheckResult, Invariant, Violation};
use super::mutation::Mutation;
use super::network::{Network, SocketOperation, schedule_packet};
use super::oracle::{self, Oracle};
use super::progress::ProgressChecker;
use super::quorum::Quorum;
use super::scenario::TIME_RESOLUTION;
use super::servers::Servers;
use super::updaters::{UpdateChecks, Updaters};
use super::value_watchers::ValueWatchers;
use super::values::{self, Values};
use super::watchers::Watchers;
use crate::clock::Time;
use crate::connection::{RequestId, ServerRequest};
use crate::engine::{Input, Output, WaitKey};
use crate::testing::ensemble::SessionId;

/// More steps than any run needs, unless it is in a livelock.
const MAX_STEPS: u64 = 200_000;

pub struct Simulator<'a> {
    callers: Callers,
    updaters: Updaters,
    watchers: Watchers,
    value_watchers: ValueWatchers,
    hosts: Hosts,
    foreign_clients: ForeignClients,
    network: Network,
    servers: Servers,
    quorum: Quorum,
    faults: Faults,
    oracle: Oracle,
    values: Values,
    progress: ProgressChecker,
    cx: Context<'a>,
}

/// Step execution.
impl<'a> Simulator<'a> {
    pub fn new(mut cx: Context<'a>, mutation: Option<Mutation>) -> Self {
        cx.trace(format_args!("{:?}", cx.scenario()));
        cx.schedule_after(cx.scenario().timeout * 4, Step::EndFaultInjection);
        Self {
            callers: Callers::new(mutation, &mut cx),
            updaters: Updaters::new(mutation, &mut cx),
            watchers: Watchers::new(&mut cx),
            value_watchers: ValueWatchers::new(&mut cx),
            hosts: Hosts::new(mutation, &mut cx),
            foreign_clients: ForeignClients::default(),
            network: Network::new(mutation),
            servers: Servers::new(mutation),
            quorum: Quorum::new(&mut cx),
            faults: Faults::default(),
            oracle: Oracle::default(),
            values: Values::new(cx.scenario()),
            progress: ProgressChecker::new(),
            cx,
        }
    }

    pub fn run(mut self) -> Result<Counters, Violation> {
        for step_count in 0..MAX_STEPS {
            if self.progress.is_finished() {
                directories::check_removals(&self.quorum, self.cx.scenario())?;
                if self.must_endure() && !self.faults.injected().is_empty() {
                    self.cx.count_event("runs with tolerated faults");
                }
                let mut counters = self.cx.into_counters();
                counters.insert("steps", step_count);
                return Ok(counters);
            }
            let step = self.cx.pop_next_step(self.next_timer());
            let remaining_delay = self.get_delay_end(&step) - self.cx.now();
            if let Step::Touch(_) = step {
                // Touches are frequent, and change no state that is checked.
                self.execute_step(step)?;
                continue;
            }
            if remaining_delay.is_zero() {
                self.execute_step(step)?;
                self.process_pending_work()?;
            } else {
                let delay = remaining_delay + self.cx.draw_latency();
                self.cx.schedule_after(delay, step);
            }
            oracle::check_holders(&self.callers, &self.quorum, &self.cx)?;
            oracle::check_connections(&self.network, &self.hosts, &self.cx)?;
            oracle::check_loss_notifications(&self.callers, &self.hosts, &self.cx)?;
            if self.must_endure() {
                oracle::check_endurance(&self.callers, &self.quorum, &self.cx)?;
            }
        }
        Err(Invariant::Progress.create_violation("the run exceeds MAX_STEPS"))
    }

    fn must_endure(&self) -> bool {
        let (faults, scenario) = (self.faults.injected(), self.cx.scenario());
        // A transfer can use up the part of the lease that a fault would need.
        let is_link_tolerable = scenario.slow_link.is_none()
            || faults.is_empty() && scenario.has_sufficient_bandwidth();
        is_link_tolerable && must_endure(faults, self.servers.min_timeout(), scenario)
    }

    fn next_timer(&self) -> (Time, Step) {
        let ticks = self.hosts.engines().map(|(host, engine)| {
            (engine.poll_timeout().max(self.hosts.paused_until(host)), Step::Tick(host))
        });
        let expiry = self.quorum.ensemble().next_expiry().map(|due| (due, Step::Expire));
        expiry.into_iter().chain(ticks).min_by_key(|&(due, _)| due).expect("a host")
    }

    /// Returns the end of the pause or unresponsive period that delays `step`.
    fn get_delay_end(&self, step: &Step) -> Time {
        let paused = |participant: Participant| {
            participant.host().map_or(Time::ZERO, |h| self.hosts.paused_until(h))
        };
        let holds_through_faults =
            self.cx.scenario().holds_through_faults && self.cx.now() < self.faults.end_time();
        match *step {
            Step::StartCall(participant) => paused(participant),
            Step::Watch(host)
            | Step::WatchValue(host)
            | Step::Update(host, _)
            | Step::Close(host, _) => self.hosts.paused_until(host),
            Step::PerformAction(_, Action::Release) if holds_through_faults => {
                self.faults.end_time()
            }
            Step::PerformAction(id, _) => {
                self.callers.get(id).map_or(Time::ZERO, |a| paused(a.participant))
            }
            Step::ToServer(connection, _) => self.network.requests_delayed_until(connection),
            Step::ToClient(connection, _) => self
                .network
                .replies_delayed_until(connection)
                .max(self.hosts.paused_until(self.network.get_host(connection))),
            _ => Time::ZERO,
        }
    }

    fn execute_step(&mut self, step: Step) -> CheckResult {
        let (now, cx) = (self.cx.now(), &mut self.cx);
        cx.trace(format_args!("{step:?}"));
        match step {
            Step::StartCall(participant) => self.callers.on_thread_ready(participant, cx),
            // In the fault-free period, only the progress checker makes a thread act.
            Step::PerformAction(..)
            | Step::Watch(_)
            | Step::WatchValue(_)
            | Step::EndFaultInjection
                if !cx.is_injecting_faults() => {}
            Step::PerformAction(id, action) => self.callers.perform_action(id, action, cx),
            Step::ToServer(connection, packet) => {
                self.on_server_packet(connection, packet);
                self.values.check_changes(&self.quorum)?;
            }
            Step::ToClient(connection, packet) => self.on_client_packet(connection, packet)?,
            Step::Touch(connection) => {
                self.servers.touch_session(connection, &mut self.quorum, now)
            }
            Step::Reset(connection) => self.network.reset_connection(connection, cx),
            Step::InjectFault(fault_kind, connection, duration) => {
                self.inject_fault(fault_kind, connection, duration)
            }
            Step::WakeForeignClients => self.foreign_clients.wake_waiters(),
            Step::Watch(host) => self.watchers.toggle_watcher(host, &mut self.hosts, cx),
            Step::WatchValue(host) => {
                self.value_watchers.toggle_watcher(host, &mut self.hosts, &self.quorum, cx)
            }
            Step::Update(host, action) => self.run_updaters(|updaters, hosts, checks, cx| {
                updaters.perform_action(host, action, hosts, checks, cx)
            })?,
            Step::Close(host, stage) => self.hosts.close_client(host, stage, cx),
            Step::Tick(host) => {
                self.hosts.call_engine(host, |engine| engine.handle_input(now, Input::Timeout))
            }
            Step::Expire => self.expire_sessions(),
            Step::EndFaultInjection => self.progress.start_fault_free_period(&self.faults, cx),
            Step::CheckProgress => self.progress.run_round(
                (&mut self.callers, &mut self.updaters),
                (&self.watchers, &self.value_watchers),
                &mut self.hosts,
                &self.quorum,
                &self.network,
                cx,
            )?,
        }
        Ok(())
    }

    fn run_updaters(
        &mut self,
        step: impl FnOnce(&mut Updaters, &mut Hosts, UpdateChecks, &mut Context) -> CheckResult,
    ) -> CheckResult {
        let must_endure = self.must_endure();
        let Self { updaters, hosts, callers, quorum, values, cx, .. } = self;
        step(updaters, hosts, UpdateChecks { callers, quorum, values, must_endure }, cx)
    }

    fn on_server_packet(&mut self, connection: SimConnectionId, packet: ToServer) {
        match packet {
            ToServer::Connect(None) => self.on_open(connection),
            ToServer::Connect(Some(session)) => self.on_resume(connection, session),
            ToServer::Request(id, request) => self.on_request(connection, id, request),
            ToServer::Close if self.network.is_broken(connection) => {}
            ToServer::Close if self.servers.is_foreign(connection) => {
                self.network.reset_connection(connection, &mut self.cx)
            }
            ToServer::Close => self.servers.close_session(connection, &mut self.quorum),
        }
    }

    fn on_open(&mut self, connection: SimConnectionId) {
        if self.network.accept_connection(connection, &mut self.cx) {
            let (session, timeout) = if self.is_misrouted(connection) {
                self.servers.open_foreign_session(connection, &mut self.cx)
            } else {
                self.servers.open_session(connection, &mut self.quorum, &mut self.cx)
            };
            schedule_packet(
                Step::ToClient(connection, ToClient::Accepted(session, timeout)),
                &mut self.cx,
            );
        }
    }

    fn is_misrouted(&self, connection: SimConnectionId) -> bool {
        self.servers.is_misrouted(self.network.get_host(connection), self.cx.now())
    }

    fn on_resume(&mut self, connection: SimConnectionId, session: SessionId) {
        if self.maybe_inject_fault(connection, Exposure::Resume) && self.cx.rng().bool() {
            // The fault precedes the resume, which arrives when the connection recovers.
            self.cx.count_event("late resumes");
            return schedule_packet(
                Step::ToServer(connection, ToServer::Connect(Some(session))),
                &mut self.cx,
            );
        }
        if !self.network.accept_connection(connection, &mut self.cx) {
            return;
        }
        if self.is_misrouted(connection) {
            return self.network.refuse_connection(connection, &mut self.cx);
        }
        match self.servers.resume_session(connection, session, &mut self.quorum, &mut self.cx) {
            Some((former_connection, timeout)) => {
                self.network.reset_connection(former_connection, &mut self.cx);
                schedule_packet(
                    Step::ToClient(connection, ToClient::Accepted(session, timeout)),
                    &mut self.cx,
                );
            }
            None => self.network.refuse_connection(connection, &mut self.cx),
        }
    }

    fn on_request(&mut self, connection: SimConnectionId, id: RequestId, request: ServerRequest) {
        if self.maybe_inject_fault(connection, self.get_exposure(connection))
            && self.cx.rng().bool()
        {
            // The fault precedes the request, which is lost or arrives when the connection
            // recovers.
            if !self.network.is_broken(connection) || self.cx.rng().bool() {
                schedule_packet(
                    Step::ToServer(connection, ToServer::Request(id, request)),
                    &mut self.cx,
                );
            }
            return;
        }
        let is_slow = self.cx.scenario().is_slow(&request);
        if let Some(reply) =
            self.servers.handle_request(connection, request, &mut self.quorum, &mut self.cx)
        {
            self.network.send_reply(connection, id, reply, is_slow, &mut self.cx);
        }
    }

    fn on_client_packet(&mut self, connection: SimConnectionId, packet: ToClient) -> CheckResult {
        let (host, inputs) = (
            self.network.get_host(connection),
            self.network.receive_packet(connection, packet, &mut self.cx),
        );
        if inputs.is_empty() {
            return Ok(());
        }
        for input in inputs {
            self.hosts.call_engine(host, |engine| engine.handle_input(self.cx.now(), input));
            self.route_outputs();
            self.watchers.poll_woken(&self.hosts, &mut self.cx)?;
        }
        // The requests that the engine sends in response are in flight before the fault.
        self.network.flush(&mut self.cx);
        self.callers.maybe_cancel_waiter(host, &mut self.cx);
        self.maybe_inject_fault(connection, self.get_exposure(connection));
        Ok(())
    }

    fn expire_sessions(&mut self) {
        let now = self.cx.now();
        for connection in
            self.network.connection_ids().filter(|&connection| !self.network.is_broken(connection))
        {
            let paused_until = self.hosts.paused_until(self.network.get_host(connection));
            if self.cx.scenario().sends_pings
                && self.network.requests_delayed_until(connection).max(paused_until) <= now
            {
                self.servers.touch_session(connection, &mut self.quorum, now);
            }
        }
        self.quorum.expire_sessions(now);
    }

    fn get_exposure(&self, connection: SimConnectionId) -> Exposure {
        let participant = Participant::Host(self.network.get_host(connection));
        let is_queued = |a: &SimAcquisition| {
            a.participant == participant && self.quorum.get_current_node(a).is_some()
        };
        if self.callers.acquisitions().any(is_queued) {
            Exposure::LockNodes
        } else {
            Exposure::Idle
        }
    }

    /// Randomly injects a fault on `connection`, and returns whether it did.
    fn maybe_inject_fault(&mut self, connection: SimConnectionId, exposure: Exposure) -> bool {
        let Some((fault_kind, duration)) = self.faults.draw_fault(exposure, &mut self.cx) else {
            return false;
        };
        self.inject_fault(fault_kind, connection, duration);
        true
    }

    fn inject_fault(
        &mut self,
        fault_kind: FaultKind,
        connection: SimConnectionId,
        duration: Duration,
    ) {
        let Self { hosts, network, servers, quorum, faults, cx, .. } = self;
        faults.inject_fault(
            fault_kind,
            connection,
            duration,
            FaultTargets { hosts, network, servers, quorum },
            cx,
        );
    }
}

/// The immediate consequences of a step.
impl Simulator<'_> {
    fn process_pending_work(&mut self) -> CheckResult {
        loop {
            self.route_outputs();
            if let Some((acquisition, call)) = self.callers.take_call() {
                self.route_call(acquisition, call)?;
            } else if let Some((id, result)) = self.take_result() {
                self.route_result(id, result)?;
            } else if self.updaters.has_woken_call() {
                self.run_updaters(Updaters::poll_woken_call)?;
            } else {
                self.value_watchers.poll_woken(&self.hosts, &mut self.cx)?;
                self.network.flush(&mut self.cx);
                self.route_events();
                return self.watchers.poll_woken(&self.hosts, &mut self.cx);
            }
        }
    }

    fn route_call(&mut self, acquisition: SimAcquisition, call: Call) -> CheckResult {
        match &call {
            Call::Enqueue => self.quorum.add_acquisition(acquisition.id),
            Call::StoreAll { id, writers, .. } => {
                let writers = writers.iter().filter_map(|&writer| self.callers.get(writer));
                self.values.record_transaction(*id, writers.map(|writer| writer.dir).collect());
            }
            _ => {}
        }
        let is_release = call == Call::Release;
        match acquisition.participant {
            Participant::ForeignClient => {
                self.foreign_clients.handle_call(acquisition, call, &mut self.quorum, &mut self.cx)
            }
            Participant::Host(host) => {
                if let Some(result) = self.hosts.handle_call(host, acquisition, call, self.cx.now())
                {
                    self.route_result(acquisition.id, result)?;
                }
            }
        }
        if is_release {
            self.quorum.remove_acquisition(acquisition.id);
        }
        Ok(())
    }

    fn take_result(&mut self) -> Option<(SimAcquisitionId, CallResult)> {
        let ours = self.hosts.take_result();
        ours.or_else(|| self.foreign_clients.take_result(&mut self.quorum, &mut self.cx))
    }

    fn route_result(&mut self, id: SimAcquisitionId, result: CallResult) -> CheckResult {
        // The acquisition's group may have ended before this call was made.
        let Some(&acquisition) = self.callers.get(id) else { return Ok(()) };
        match result {
            CallResult::Granted(lease) => {
                self.callers.on_granted(id, lease, &mut self.cx);
                self.check_grant(&acquisition)?;
                if let Some(group) = acquisition.group {
                    self.callers.advance_group(group, &mut self.cx);
                }
                Ok(())
            }
            CallResult::Blocked => {
                self.callers.end_probe(id, &mut self.cx);
                Ok(())
            }
            CallResult::Lost => {
                let is_first_notification = !self.callers.is_notified_of_loss(&acquisition);
                self.callers.on_lost(acquisition, &mut self.cx);
                Invariant::LossNotification.require(is_first_notification, || {
                    format!("acquisition {id} was notified of its loss twice")
                })
            }
            CallResult::Value(_) if !self.callers.is_valid(&acquisition, self.cx.now()) => Ok(()),
            CallResult::Value(read) => {
                if read.is_ok() {
                    self.values.track_value(acquisition.dir);
                    self.callers.on_value_read(id, &mut self.cx);
                }
                values::check_read(&acquisition, &read, &self.quorum, &self.cx)
            }
            CallResult::Stored(store_id, outcome) => {
                self.callers.on_stored(id, &mut self.cx);
                self.values.check_store_outcome(
                    &acquisition,
                    store_id,
                    &outcome,
                    &self.quorum,
                    &mut self.cx,
                )
            }
            // Withdrawing a store also withdraws the holder's other unsent requests.
            CallResult::Token(Err(_)) if self.callers.is_notified_of_loss(&acquisition) => Ok(()),
            CallResult::Token(token) => {
                self.cx.count_event("tokens");
                oracle::check_token(&acquisition, &token, &self.quorum, self.cx.scenario())
            }
            CallResult::Failed(error) => {
                self.cx.trace(format_args!("acquisition {id} fails: {error}"));
                self.callers.finish_call(id, &mut self.cx);
                if self.cx.scenario().explains_transfer_error(&error) {
                    self.cx.count_event("calls failed by a transfer");
                    Invariant::Endurance.require(!self.must_endure(), || {
                        format!("acquisition {id} failed after tolerable faults: {error}")
                    })?;
                }
                oracle::check_failure(&acquisition, &error, self.cx.scenario())
            }
            CallResult::Evicted => {
                self.callers.finish_call(id, &mut self.cx);
                Ok(())
            }
        }
    }

    fn check_grant(&mut self, acquisition: &SimAcquisition) -> CheckResult {
        let Self { callers, hosts, quorum, oracle, cx, .. } = self;
        if acquisition.is_later_request() {
            cx.count_event("later requests granted");
            if quorum.has_requeued(acquisition) {
                cx.count_event("later requests requeued");
            }
        }
        oracle::check_request_order(acquisition, callers, hosts)?;
        oracle.check_grant(acquisition, callers, hosts, quorum)?;
        if !callers.is_valid(acquisition, cx.now()) {
            return Ok(());
        }
        oracle::check_holders(callers, quorum, cx)?;
        oracle::check_loss_notified_before_grant(acquisition, callers, hosts, quorum, cx)
    }

    /// Executes the outputs of the engines.
    fn route_outputs(&mut self) {
        while let Some((host, outputs)) = self.hosts.take_outputs() {
            for output in outputs {
                match output {
                    Output::Connect(engine_id, _, key) => {
                        self.network.connect(host, engine_id, key, &mut self.cx)
                    }
                    Output::Send(id, request_id, request) => {
                        let operation = SocketOperation::Send(vec![(request_id, request)]);
                        self.network.record_operation(host, id, operation);
                    }
                    Output::Withdraw(id, request_id) => {
                        self.network.record_operation(
                            host,
                            id,
                            SocketOperation::Withdraw(request_id),
                        );
                    }
                    Output::RetainWatches(..) => {}
                    Output::Close(id) => {
                        self.network.record_operation(host, id, SocketOperation::Close)
                    }
                    Output::Detach(id) => {
                        self.network.record_operation(host, id, SocketOperation::Detach)
                    }
                    Output::Wake(WaitKey::Acquisition(id)) => {
                        self.hosts.wake_threads(host, Some(id))
                    }
                    Output::Wake(WaitKey::Watcher(id)) => {
                        self.watchers.wake_watcher(host, id);
                        self.value_watchers.wake_watcher(host, id);
                    }
                    Output::Wake(WaitKey::UpdateTurn(id)) => self.updaters.wake_call(host, id),
                    Output::Wake(
                        WaitKey::Client | WaitKey::Query(_) | WaitKey::UpdateOutcome(_),
                    ) => {}
                    Output::Lost(engine_id) => self.hosts.report_loss(host, engine_id),
                    Output::WakeAll => self.hosts.wake_threads(host, None),
                    Output::Log(_, text) => self.cx.trace(format_args!("host {host}: {text}")),
                }
            }
            self.hosts
                .list_current_nodes(host)
                .for_each(|(id, uuid)| self.quorum.set_current_node(id, uuid));
        }
    }

    /// Schedules the delivery of the ensemble's events.
    fn route_events(&mut self) {
        for (session, event) in self.quorum.take_events() {
            if self.quorum.is_external_session(session) {
                self.cx.schedule_within(
                    self.cx.scenario().max_latency.min(TIME_RESOLUTION * 100),
                    Step::WakeForeignClients,
                );
            } else if let Some(connection) = self.servers.find_connection(session) {
                self.network.send_event(connection, event, &mut self.cx);
            }
        }
    }
}
