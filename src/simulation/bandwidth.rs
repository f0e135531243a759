//! Limited bandwidth, and the padding that makes messages large enough for it to matter.

use std::time::Duration;

use fastrand::Rng;

use super::multi::{split_reply, split_request};
use super::scenario::choose;
use crate::clock::Time;
use crate::connection::{Reply, Response, ServerRequest};

/// The padding of a large value or listing.
const LARGE_BYTES: usize = 100_000;
/// How long a message without padding takes. The progress checks need those to be fast.
const SMALL_TRANSFER_TIME: Duration = Duration::from_micros(200);

/// The bandwidth of each direction of each connection, and the sizes of the messages.
#[derive(Clone, Copy, Debug)]
pub struct SlowLink {
    /// How long [`LARGE_BYTES`] take.
    pub large_transfer_time: Duration,
    /// The number of zero bytes at the end of each stored value.
    pub value_padding: usize,
    /// The length of an additional child's name in each listing.
    pub listing_padding: usize,
}

/// One direction of one connection, which transmits one message at a time.
#[derive(Default)]
pub struct Channel {
    busy_until: Time,
    /// When the last message with padding has been transmitted.
    last_transfer_end: Option<Time>,
}

impl SlowLink {
    pub fn new(timeout: Duration, rng: &mut Rng) -> Self {
        let paddings =
            [(LARGE_BYTES, 0), (0, LARGE_BYTES), (LARGE_BYTES, LARGE_BYTES), (0, LARGE_BYTES / 6)];
        let (value_padding, listing_padding) = choose(rng, &paddings);
        let times = [timeout / 30, timeout / 6, timeout / 3, timeout / 3, timeout * 3 / 2];
        Self { large_transfer_time: choose(rng, &times), value_padding, listing_padding }
    }

    /// Whether a value and the listings of `dir_count` directories together take at most a third of
    /// `timeout`. A client cannot know the size of a listing before the first has arrived.
    pub fn is_sufficient(&self, timeout: Duration, dir_count: usize) -> bool {
        let max_bytes = self.value_padding + self.listing_padding * dir_count;
        self.get_transfer_time(max_bytes) <= timeout / 3
    }

    /// Adds the padding to each listing in `reply`. It is a child that is no contender.
    pub fn pad_listings(&self, reply: &mut Reply) {
        match reply {
            Ok(Response::Children(names)) if self.listing_padding > 0 => {
                names.push("x".repeat(self.listing_padding));
            }
            Ok(Response::Many(replies)) => replies.iter_mut().for_each(|r| self.pad_listings(r)),
            _ => {}
        }
    }

    fn get_transfer_time(&self, byte_count: usize) -> Duration {
        self.large_transfer_time * byte_count as u32 / LARGE_BYTES as u32
    }
}

impl Channel {
    /// Returns how long it takes until the earlier messages, and then one with `content_bytes`, have
    /// been transmitted.
    pub fn transmit(&mut self, content_bytes: usize, link: &SlowLink, now: Time) -> Duration {
        let start = self.busy_until.max(now);
        if is_padded(content_bytes) {
            self.busy_until = start + link.get_transfer_time(content_bytes);
            self.last_transfer_end = Some(self.busy_until);
        } else {
            self.busy_until = start + SMALL_TRANSFER_TIME;
        }
        self.busy_until - now
    }

    pub fn last_transfer_end(&self) -> Option<Time> {
        self.last_transfer_end
    }
}

pub fn is_padded(content_bytes: usize) -> bool {
    content_bytes > LARGE_BYTES / 10
}

/// The stored value `data` without its padding. No store has the id zero.
pub fn remove_padding(data: &[u8]) -> &[u8] {
    data.split(|&byte| byte == 0).next().unwrap_or_default()
}

pub fn count_request_content(request: &ServerRequest) -> usize {
    let count_part = |part: &ServerRequest| match part {
        ServerRequest::Create { data, .. } | ServerRequest::Set { data, .. } => data.len(),
        _ => 0,
    };
    split_request(request).iter().map(count_part).sum()
}

pub fn count_reply_content(reply: &Reply) -> usize {
    let count_part = |part: &Reply| match part {
        Ok(Response::Data(data, _)) => data.len(),
        Ok(Response::Children(names)) => names.iter().map(String::len).sum(),
        _ => 0,
    };
    split_reply(reply).iter().map(count_part).sum()
}
