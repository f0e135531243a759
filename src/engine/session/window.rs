//! How much may be in flight on one connection.
//!
//! A heartbeat waits behind all of it, so on a slow network too much would expire the lease. The limit
//! follows the measured throughput. Large and small requests each have that limit to themselves, so
//! that a backlog of large ones does not hold up the locks.

use std::time::Duration;

use super::timing::SessionTimeout;
use crate::clock::Time;

/// The least limit for small requests, so that a high latency alone does not slow them.
const MIN_WINDOW_BYTES: usize = 64 << 10;
pub const MAX_WINDOW_BYTES: usize = 1 << 20;
/// The limit is at most this multiple of the bytes measured, because a few can pass in a burst.
const MAX_GROWTH: u32 = 16;
/// A transfer that is slower than this must stall once before it gets all of the lease.
const MIN_BYTES_PER_SECOND: f64 = 20e3;

pub struct Window {
    timeout: SessionTimeout,
    max_requests: usize,
    /// What the connection carries in `window_transfer_time`, by the last measurement.
    max_bytes: usize,
    request_count: usize,
    small_bytes: usize,
    large_bytes: usize,
    /// How many of the requests have stalled an earlier connection.
    stalled_count: usize,
    /// Since when a large request has been in flight without one being answered.
    transfer_started_at: Time,
    /// The size of all answered requests and their replies.
    delivered_bytes: u64,
}

/// What a request is expected to cost.
#[derive(Clone, Copy)]
pub struct Estimate {
    /// The size of the request and its reply.
    pub byte_count: usize,
    pub is_large: bool,
    /// It has stalled an earlier connection, so `byte_count` may be far too low.
    pub has_stalled: bool,
}

/// The part of the window that one request occupies, and the start of its throughput measurement.
pub struct Reservation {
    estimate: Estimate,
    delivered_bytes: u64,
    measured_from: Time,
}

impl Estimate {
    pub const HEARTBEAT: Self = Self { byte_count: 0, is_large: false, has_stalled: false };
}

impl Window {
    pub fn new(max_requests: usize, timeout: SessionTimeout) -> Self {
        Self {
            timeout,
            max_requests,
            max_bytes: 0,
            request_count: 0,
            small_bytes: 0,
            large_bytes: 0,
            stalled_count: 0,
            transfer_started_at: Time::ZERO,
            delivered_bytes: 0,
        }
    }

    pub fn has_room_for_small(&self) -> bool {
        self.request_count < self.max_requests
            && self.small_bytes < self.max_bytes.max(MIN_WINDOW_BYTES)
    }

    /// One large request is always allowed, or small ones could take every free slot first.
    pub fn has_room_for_large(&self, estimate: Estimate) -> bool {
        !self.has_large_request()
            || self.request_count < self.max_requests
                && self.large_bytes + estimate.byte_count <= self.max_bytes
    }

    pub fn get_max_transfer_time(&self) -> Duration {
        if self.stalled_count > 0 {
            return Duration::MAX;
        }
        Duration::from_secs_f64(self.large_bytes as f64 / MIN_BYTES_PER_SECOND)
    }

    fn has_large_request(&self) -> bool {
        self.large_bytes > 0
    }

    /// The measurement starts at `last_progress`, or with the current large transfer, because it
    /// counts all the bytes of each earlier request that is answered during this one.
    pub fn reserve(&mut self, estimate: Estimate, last_progress: Time) -> Reservation {
        if !self.has_large_request() {
            self.transfer_started_at = last_progress;
        }
        self.request_count += 1;
        self.stalled_count += usize::from(estimate.has_stalled);
        *self.select_byte_count(estimate) += estimate.byte_count;
        let delivered_bytes = self.delivered_bytes;
        Reservation { estimate, delivered_bytes, measured_from: self.transfer_started_at }
    }

    /// `byte_count` is the actual size of the request and its reply.
    pub fn release(&mut self, reservation: Reservation, byte_count: usize, now: Time) {
        let Reservation { estimate, delivered_bytes, measured_from } = reservation;
        self.request_count -= 1;
        self.stalled_count -= usize::from(estimate.has_stalled);
        *self.select_byte_count(estimate) -= estimate.byte_count;
        if estimate.is_large {
            self.transfer_started_at = now;
        }

        self.delivered_bytes += byte_count as u64;
        let target = self.timeout.window_transfer_time();
        let elapsed = (now - measured_from).max(target / MAX_GROWTH);
        let bytes_in_target_time =
            (self.delivered_bytes - delivered_bytes) as f64 * target.div_duration_f64(elapsed);
        self.max_bytes = (bytes_in_target_time as usize).min(MAX_WINDOW_BYTES);
    }

    fn select_byte_count(&mut self, estimate: Estimate) -> &mut usize {
        if estimate.is_large { &mut self.large_bytes } else { &mut self.small_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const T: Duration = Duration::from_secs(16);
    const REQUEST: Estimate = Estimate { byte_count: 16 << 10, is_large: true, has_stalled: false };

    /// Keeps the window full for 100 replies, and returns the most bytes that were then in flight.
    fn measure_bytes_in_flight(bytes_per_second: f64, round_trip: Duration) -> usize {
        let mut window = Window::new(512, SessionTimeout(T));
        let mut in_flight = std::collections::VecDeque::new();
        let transfer_time = Duration::from_secs_f64(REQUEST.byte_count as f64 / bytes_per_second);
        let (mut now, mut link_free_at, mut max_bytes) = (Time::ZERO, Time::ZERO, 0);
        for _ in 0..100 {
            while window.has_room_for_large(REQUEST) {
                link_free_at = link_free_at.max(now + round_trip) + transfer_time;
                in_flight.push_back((link_free_at, window.reserve(REQUEST, now)));
            }
            max_bytes = max_bytes.max(window.large_bytes);
            let (answered_at, reservation) = in_flight.pop_front().unwrap();
            now = answered_at;
            window.release(reservation, REQUEST.byte_count, now);
        }
        max_bytes
    }

    #[test]
    fn limit_follows_the_bandwidth() {
        let round_trip = Duration::from_millis(100);
        assert_eq!(measure_bytes_in_flight(20e3, round_trip), REQUEST.byte_count);
        assert!((200_000..300_000).contains(&measure_bytes_in_flight(250e3, round_trip)));
        assert_eq!(measure_bytes_in_flight(100e6, round_trip), MAX_WINDOW_BYTES);
    }
}
