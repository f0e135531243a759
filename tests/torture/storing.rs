//! Operations on the stored counter, which report each value that they read or store.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use zk_mutex::{Error, Request, TryLockError};

use crate::history::{
    Counter, Kind, Lock, Outcome, PaddedCounter, Reading, Report, Store, Time, now,
};
use crate::operations::WorkerThread;
use crate::workload::{is_failed_transfer, should_prolong_holds};

const PADDING_BYTES: usize = 40_000;

impl WorkerThread<'_> {
    pub fn access_counter(&mut self, timeout: Option<Duration>) -> Result<(), TryLockError> {
        match self.rng.u8(..4) {
            0 => Ok(self.load()?),
            1 => self.update_counter(),
            _ => self.lock_and_store(timeout),
        }
    }

    fn load(&self) -> Result<(), Error> {
        let requested_at = now();
        match self.locks.counter.load() {
            Ok(value) => report_reading(requested_at, value.counter),
            Err(Error::Unavailable(_)) => Report::Abandoned.send(),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Adds 1 through a random update call. Its closure may see a value that is never stored, so
    /// that value is a reading only if the call succeeds.
    pub fn update_counter(&mut self) -> Result<(), TryLockError> {
        let (requested_at, id, counter) = (now(), self.rng.u64(1..), &self.locks.counter);
        let found = Arc::new(Mutex::new(None));
        let increment = {
            let found = found.clone();
            move |value: &mut PaddedCounter| {
                *found.lock() = Some(value.counter);
                *value = increment_value(value.counter, id);
            }
        };
        let mut is_discarded = false;
        let result = match self.rng.u8(..6) {
            0 => counter.update(increment),
            // It accepts every value, since nothing could end its wait for another.
            1 => counter.update_when(|value| {
                increment(value);
                Some(())
            }),
            2 => {
                is_discarded = self.rng.bool();
                let increment_or_fail = |value: &mut PaddedCounter| {
                    increment(value);
                    if is_discarded { Err(()) } else { Ok(()) }
                };
                counter.try_update(increment_or_fail).map(drop)
            }
            3 => counter.request_update(increment).wait(),
            4 => self.cancel_after_delay(counter.request_update(increment)),
            // The call is cancelled in the end, since no other thread may be left to add 1.
            _ => self.cancel_after_delay(counter.request_update_when(move |value| {
                (value.counter.count % 2 == id % 2).then(|| increment(value))
            })),
        };

        let Some(found) = *found.lock() else {
            return match result {
                Err(Error::Cancelled) => Err(TryLockError::WouldBlock),
                result => Ok(result?),
            };
        };
        if result.is_ok() {
            report_reading(requested_at, found);
        }
        let result = if is_discarded { Err(Error::Cancelled) } else { result };
        report_store(increment_value(found, id).counter, result);
        Ok(())
    }

    fn cancel_after_delay(&mut self, mut request: Request<()>) -> Result<(), Error> {
        match request.wait_for(Duration::from_micros(1 << self.rng.u8(8..19))) {
            Ok(()) => Ok(()),
            Err(TryLockError::Error(error)) => Err(error),
            Err(TryLockError::WouldBlock) => {
                request.canceller().cancel();
                request.wait()
            }
        }
    }

    fn lock_and_store(&mut self, timeout: Option<Duration>) -> Result<(), TryLockError> {
        let (requested_at, counter) = (now(), &self.locks.counter);
        let mut guard = match timeout {
            Some(timeout) => counter.try_lock_for(timeout)?,
            None => counter.lock()?,
        };
        let from = now();
        report_reading(requested_at, guard.counter);
        loop {
            let value = increment_value(guard.counter, self.rng.u64(1..));
            let written = value.counter;
            let result =
                if self.rng.bool() { guard.store(value) } else { guard.update(|old| *old = value) };
            let outcome = report_store(written, result);
            if outcome != Outcome::Applied || !should_prolong_holds() {
                break;
            }
        }
        self.hold_guards(Kind::Stored, &[(Lock::Counter, &guard)], from);
        Ok(())
    }
}

fn increment_value(value: Counter, id: u64) -> PaddedCounter {
    let padding_bytes = if id.is_multiple_of(4) { PADDING_BYTES } else { 0 };
    PaddedCounter {
        counter: Counter { count: value.count + 1, id },
        padding: "x".repeat(padding_bytes),
    }
}

fn report_reading(requested_at: Time, value: Counter) {
    Report::Reading(Reading { requested_at, value }).send();
}

fn report_store(value: Counter, result: Result<(), Error>) -> Outcome {
    let outcome = match result {
        Ok(()) => Outcome::Applied,
        // Like a lost store, it must never be applied.
        Err(error) if is_failed_transfer(&error) => Outcome::Lost,
        Err(Error::Lost | Error::Cancelled) => Outcome::Lost,
        Err(Error::OutcomeUnknown(_)) => Outcome::Unknown,
        Err(error) => panic!("a store failed: {error}"),
    };
    Report::Store(Store { value, outcome, returned: now() }).send();
    outcome
}
