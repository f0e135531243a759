//! Deletes a directory that has run out of sequence numbers, once it is empty.
//!
//! This is the only case in which the engine deletes a directory: current servers corrupt their tree
//! if that happens during a snapshot.

use std::time::Duration;

use log::Level;

use super::{Directories, DirectoryEntry, DirectoryEvent, DirectoryState};
use crate::Error;
use crate::clock::Time;
use crate::connection::{ErrorCode, Reply, Response, ServerRequest, Stat};
use crate::engine::ids::AcquisitionId;
use crate::engine::io::Io;
use crate::engine::reply_target::{RenewalStep, ReplyTarget};
use crate::engine::session::Priority;
use crate::engine::timers::Timer;
use crate::layout::directory::is_ours;
use crate::layout::key::get_bucket_parent;
use crate::layout::path::Dir;

const RENEWAL_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a renewal waits for a bucket to become empty. The holder of another key may itself be
/// waiting for one of the parked waiters, so they must fail rather than wait for ever.
const BUCKET_RENEWAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A server's counter sticks at `i32::MAX`. The margin is for the creates that are in flight.
const MAX_SEQUENCE: i32 = i32::MAX - (1 << 20) - 1;

pub fn is_sequence_exhausted(sequence: i32) -> bool {
    !(0..=MAX_SEQUENCE).contains(&sequence)
}

impl Directories {
    /// The node of `id` has received one of the last sequence numbers.
    pub fn start_renewal(&mut self, dir: &Dir, id: AcquisitionId, io: &mut Io) {
        if let Some(DirectoryEntry {
            state: DirectoryState::Renewing { .. } | DirectoryState::Paused,
            parked,
            ..
        }) = self.entries.get_mut(dir)
        {
            parked.insert(id);
            return;
        }
        io.log(
            Level::Info,
            format_args!("{dir} is out of sequence numbers: waiting for it to empty"),
        );
        self.set_state(dir, DirectoryState::Renewing { started_at: io.now() }).insert(id);
        self.schedule_poll(dir, io.now() + RENEWAL_POLL_INTERVAL, io);
    }

    /// Handles [`Timer::Directories`]. Call it until it returns `None`.
    pub fn poll_due(&mut self, io: &mut Io) -> Option<DirectoryEvent> {
        while let Some((deadline, dir)) = self.polls.first().cloned() {
            if deadline > io.now() {
                io.timers().set(Timer::Directories, deadline);
                break;
            }
            self.polls.pop_first();
            match self.entries.get(&dir) {
                Some(DirectoryEntry { state: DirectoryState::Renewing { .. }, parked, .. })
                    if !parked.is_empty() =>
                {
                    send_renewal_step(&dir, RenewalStep::Read, io);
                }
                _ => return Some(DirectoryEvent::Ready(self.take_parked(&dir))),
            }
        }
        None
    }

    /// Handles the reply to [`RenewalStep::Read`] or [`RenewalStep::Delete`].
    pub fn handle_renewal_reply(
        &mut self,
        dir: &Dir,
        reply: Reply,
        io: &mut Io,
    ) -> Option<DirectoryEvent> {
        match reply {
            Ok(Response::Data(data, stat)) => self.continue_renewal(dir, &data, &stat, io),
            Ok(_) | Err(ErrorCode::NoNode) => Some(DirectoryEvent::Ready(self.take_parked(dir))),
            Err(ErrorCode::NotEmpty) => {
                self.schedule_poll(dir, io.now() + RENEWAL_POLL_INTERVAL, io);
                None
            }
            Err(ErrorCode::NoAuth) => {
                Some(self.refuse_renewal(dir, "this client may not read or delete it"))
            }
            Err(code) => Some(self.fail_renewal(dir, code.to_error("renew", dir))),
        }
    }

    /// The listing of [`RenewalStep::List`] has contenders only, if any. `is_occupied` tells whether
    /// one of them is in use.
    pub fn wait_until_empty(
        &mut self,
        dir: &Dir,
        is_occupied: bool,
        io: &mut Io,
    ) -> Option<DirectoryEvent> {
        if let DirectoryState::Renewing { started_at } = self.entries.get(dir)?.state
            && get_bucket_parent(dir).is_some()
            && io.now() >= started_at + BUCKET_RENEWAL_TIMEOUT
        {
            let error = Error::LimitExceeded(format!(
                "{dir} has run out of sequence numbers, and cannot be renewed while any of its \
                 keys is held: release this caller's other keys, and lock again"
            ));
            return Some(self.fail_renewal(dir, error));
        }
        self.schedule_poll(dir, io.now() + RENEWAL_POLL_INTERVAL, io);
        let entry = self.entries.get(dir).filter(|_| is_occupied)?;
        Some(DirectoryEvent::Occupied(entry.parked.clone()))
    }

    pub fn refuse_renewal(&mut self, dir: &Dir, reason: &str) -> DirectoryEvent {
        let error = Error::LimitExceeded(format!(
            "{dir} has run out of sequence numbers, and cannot be renewed because \
             {reason}: while nobody holds the lock, delete the directory and create it again"
        ));
        self.fail_renewal(dir, error)
    }

    pub fn fail_renewal(&mut self, dir: &Dir, error: Error) -> DirectoryEvent {
        DirectoryEvent::Failed(self.take_parked(dir), error)
    }

    fn continue_renewal(
        &mut self,
        dir: &Dir,
        data: &[u8],
        stat: &Stat,
        io: &mut Io,
    ) -> Option<DirectoryEvent> {
        let create_count = stat.get_create_count();
        if !is_sequence_exhausted(create_count.cast_signed()) {
            // Another client has renewed it.
            return Some(DirectoryEvent::Ready(self.take_parked(dir)));
        }
        if self.policy.keep {
            return Some(self.refuse_renewal(dir, "this client keeps its directories"));
        }
        if !is_ours(data, stat.aversion) {
            return Some(
                self.refuse_renewal(dir, "it lacks this library's mark, or its ACL was changed"),
            );
        }
        let step = if stat.num_children == 0 { RenewalStep::Delete } else { RenewalStep::List };
        send_renewal_step(dir, step, io);
        None
    }

    pub(super) fn schedule_poll(&mut self, dir: &Dir, deadline: Time, io: &mut Io) {
        self.polls.insert((deadline, dir.clone()));
        io.timers().set_no_later_than(Timer::Directories, deadline);
    }
}

fn send_renewal_step(dir: &Dir, step: RenewalStep, io: &mut Io) {
    let path = dir.to_string();
    let request = match step {
        RenewalStep::Read => ServerRequest::Get { path, watch: false },
        RenewalStep::List => ServerRequest::List { path, watch: false },
        RenewalStep::Delete => ServerRequest::Delete { path, version: None },
    };
    io.send(request, ReplyTarget::RenewDirectory(dir.clone(), step), Priority::Urgent);
}
