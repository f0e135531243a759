//! The timed window, and what each contender records in it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use super::Job;
use crate::common::child::Parent;

pub struct Meter {
    hold: Duration,
    pause: Duration,
    awaiting_first_grant: AtomicUsize,
    recording: AtomicBool,
    stopping: AtomicBool,
}

impl Meter {
    /// Runs `load`, which returns every contender's waits, through one round of the protocol.
    pub fn run_round(
        parent: &Parent,
        job: &Job<'_>,
        load: impl FnOnce(&Arc<Self>) -> Vec<f32> + Send,
    ) -> String {
        let meter = Arc::new(Self {
            hold: job.hold,
            pause: job.pause,
            awaiting_first_grant: AtomicUsize::new(job.load.shape.contenders()),
            recording: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let await_command = |word: &str, flag: &AtomicBool, value: bool| {
            assert_eq!(parent.receive_line(), word);
            flag.store(value, Relaxed);
            Instant::now()
        };
        thread::scope(|scope| {
            let load = scope.spawn(|| load(&meter));
            let opened = await_command("open", &meter.recording, true);
            let closed = await_command("shut", &meter.recording, false);
            await_command("stop", &meter.stopping, true);

            let mut waits = load.join().expect("a panic ends the process");
            waits.sort_unstable_by(f32::total_cmp);
            let percentile = |p: usize| waits.get(waits.len() * p / 100).copied().unwrap_or(0.0);
            let seconds = (closed - opened).as_secs_f64();
            format!("{} {seconds} {} {}", waits.len(), percentile(50), percentile(99))
        })
    }

    pub fn recorder(&self) -> Recorder<'_> {
        Recorder { meter: self, requested_at: Instant::now(), has_held: false, waits: Vec::new() }
    }
}

/// The measurements of one contender.
pub struct Recorder<'a> {
    meter: &'a Meter,
    requested_at: Instant,
    has_held: bool,
    pub waits: Vec<f32>,
}

impl Recorder<'_> {
    /// Starts timing the next wait, and returns whether the contender should acquire again.
    pub fn start_acquisition(&mut self) -> bool {
        self.requested_at = Instant::now();
        !self.meter.stopping.load(Relaxed)
    }

    /// The time to sleep after a release, if any.
    pub fn pause(&self) -> Option<Duration> {
        Some(self.meter.pause).filter(|pause| !pause.is_zero())
    }

    /// Records a grant, and spins for a short critical section. Returns the duration of a long one,
    /// for the caller to sleep.
    pub fn record_grant(&mut self) -> Option<Duration> {
        let (meter, now) = (self.meter, Instant::now());
        if meter.recording.load(Relaxed) {
            self.waits.push((now - self.requested_at).as_secs_f32());
        }
        if !self.has_held {
            self.has_held = true;
            if meter.awaiting_first_grant.fetch_sub(1, Relaxed) == 1 {
                println!("steady");
            }
        }
        if meter.hold.is_zero() || meter.stopping.load(Relaxed) {
            return None;
        }
        if meter.hold >= Duration::from_millis(1) {
            return Some(meter.hold);
        }
        while now.elapsed() < meter.hold {
            std::hint::spin_loop();
        }
        None
    }
}
