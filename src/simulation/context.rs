//! The state that all components share: scenario, event queue, random generator and counters.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use super::event_queue::{EventQueue, Step};
use super::scenario::{Scenario, TIME_RESOLUTION, choose, draw_duration};
use crate::clock::Time;

/// The number of occurrences of each named event.
pub type Counters = BTreeMap<&'static str, u64>;

pub struct Context<'a> {
    scenario: &'a Scenario,
    rng: Rng,
    event_queue: EventQueue,
    is_injecting_faults: bool,
    counters: Counters,
    is_tracing: bool,
}

impl<'a> Context<'a> {
    pub fn new(scenario: &'a Scenario, rng: Rng, is_tracing: bool) -> Self {
        Self {
            scenario,
            rng,
            event_queue: EventQueue::default(),
            is_injecting_faults: true,
            counters: Counters::new(),
            is_tracing,
        }
    }

    pub fn scenario(&self) -> &'a Scenario {
        self.scenario
    }

    pub fn now(&self) -> Time {
        self.event_queue.now()
    }

    pub fn schedule_after(&mut self, delay: Duration, step: Step) {
        self.event_queue.schedule(delay, step);
    }

    pub fn schedule_within(&mut self, max: Duration, step: Step) {
        let delay = self.draw_duration(max);
        self.schedule_after(delay, step);
    }

    pub fn pop_next_step(&mut self, timer: (Time, Step)) -> Step {
        self.event_queue.pop_next_step(timer)
    }

    /// Whether the fault injection period is running, in which threads also act on their own.
    pub fn is_injecting_faults(&self) -> bool {
        self.is_injecting_faults
    }

    pub fn end_fault_injection(&mut self) {
        self.is_injecting_faults = false;
    }

    pub fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    /// Draws no random number in a scenario without keys.
    pub fn choose_key(&mut self) -> Option<&'static str> {
        let keys = self.scenario().keys;
        if keys.is_empty() {
            return None;
        }
        self.count_event("keyed acquisitions");
        Some(self.choose(keys))
    }

    pub fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        choose(&mut self.rng, options)
    }

    pub fn draw_duration(&mut self, max: Duration) -> Duration {
        draw_duration(&mut self.rng, max)
    }

    /// Returns a random delay for one message.
    pub fn draw_latency(&mut self) -> Duration {
        TIME_RESOLUTION
            + self.draw_duration(if self.is_injecting_faults {
                self.scenario.max_latency
            } else {
                TIME_RESOLUTION * 8
            })
    }

    pub fn count_event(&mut self, name: &'static str) {
        *self.counters.entry(name).or_default() += 1;
    }

    pub fn trace(&self, message: fmt::Arguments<'_>) {
        if self.is_tracing {
            // The limit cuts off the padding of a large message.
            let text = message.to_string();
            println!("{:>9.4} {text:.1500}", (self.now() - Time::ZERO).as_secs_f64());
        }
    }

    pub fn into_counters(self) -> Counters {
        self.counters
    }
}
