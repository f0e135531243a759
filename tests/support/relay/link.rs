//! One direction of the network, whose bandwidth all connections through a relay share.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The transmission time of one packet. Connections take turns packet by packet.
const PACKET_TIME: Duration = Duration::from_millis(10);
/// How much unused time a later packet can use, so that a late wake-up costs no bandwidth.
const MAX_BURST_TIME: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Link {
    /// Zero means no limit.
    bytes_per_second: AtomicU64,
    busy_until: Mutex<Option<Instant>>,
    byte_count: AtomicU64,
}

impl Link {
    pub fn set_bandwidth(&self, bytes_per_second: Option<u64>) {
        self.bytes_per_second.store(bytes_per_second.unwrap_or(0), SeqCst);
    }

    pub fn byte_count(&self) -> u64 {
        self.byte_count.load(SeqCst)
    }

    /// Blocks for the transmission of the first packet of `bytes`, and returns that packet.
    pub fn transmit_packet<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        let packet = match self.bytes_per_second.load(SeqCst) as f64 {
            0.0 => bytes,
            rate => {
                let max_length = (rate * PACKET_TIME.as_secs_f64()).ceil() as usize;
                let packet = &bytes[..bytes.len().min(max_length)];
                let end = self.reserve_time(Duration::from_secs_f64(packet.len() as f64 / rate));
                thread::sleep(end.saturating_duration_since(Instant::now()));
                packet
            }
        };
        self.byte_count.fetch_add(packet.len() as u64, SeqCst);
        packet
    }

    /// Reserves the link for `duration`, and returns the end of that period.
    fn reserve_time(&self, duration: Duration) -> Instant {
        let mut busy_until = self.busy_until.lock();
        let earliest = Instant::now() - MAX_BURST_TIME;
        let start = busy_until.map_or(earliest, |busy_until| busy_until.max(earliest));
        *busy_until.insert(start + duration)
    }
}
