//! The requests in flight, in the order in which the server answers them.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Waker};

use futures::FutureExt;
use futures::future::{LocalBoxFuture, MaybeDone};
use zookeeper_client as zk;

use super::request;
use super::watches::{Watch, Watches};
use crate::connection::batch::{self, Unpacked, WireRequest, Withdrawn};
use crate::connection::{ConnectionEvent, Events, RequestId, Response, ServerRequest};

/// This limit is well below the request size of 1 MiB at which a server disconnects.
const MAX_MULTI_BYTES: usize = 768 << 10;
const MAX_PATH_AND_DATA_BYTES: usize = 12 << 10;

type CallResult = Result<(Response, Option<Watch>), zk::Error>;

pub(super) struct Calls<'a> {
    client: &'a zk::Client,
    acl: &'a [zk::Acl],
    max_parts: usize,
    in_flight: VecDeque<Call<'a>>,
    withdrawn: Withdrawn,
}

struct Call<'a> {
    future: MaybeDone<LocalBoxFuture<'a, (CallResult, WireRequest)>>,
    /// The directory in which the request creates a node, if any.
    creates_in: Option<String>,
}

impl<'a> Calls<'a> {
    pub fn new(client: &'a zk::Client, acl: &'a [zk::Acl]) -> Self {
        let acl_bytes: usize = acl.iter().map(|acl| acl.scheme().len() + acl.id().len() + 12).sum();
        let max_parts = MAX_MULTI_BYTES / (MAX_PATH_AND_DATA_BYTES + acl_bytes);
        Self { client, acl, max_parts, in_flight: VecDeque::new(), withdrawn: Withdrawn::default() }
    }

    pub fn send(&mut self, requests: Vec<(RequestId, ServerRequest)>) {
        batch::pack(requests, self.max_parts)
            .into_iter()
            .for_each(|wire_request| self.start_call(wire_request));
    }

    pub fn withdraw(&mut self, id: RequestId) {
        self.withdrawn.add(id);
    }

    /// Reports the replies that have arrived. Fails if a request's outcome is unknown.
    pub fn report_replies(
        &mut self,
        watches: &mut Watches,
        events: &Events,
    ) -> Result<(), zk::Error> {
        while let Some((outcome, wire_request)) =
            self.in_flight.front_mut().and_then(Call::take_output)
        {
            self.in_flight.pop_front();
            let reply = match outcome {
                Ok((response, watch)) => {
                    watch.into_iter().for_each(|watch| watches.add(watch));
                    Ok(response)
                }
                Err(error) => Err(request::to_error_code(&error).ok_or(error)?),
            };
            let replies = match wire_request.unpack(reply) {
                Unpacked::Replies(replies) => replies,
                Unpacked::SendAgain(mut singles) => {
                    let cancelled = self.withdrawn.cancel(&mut singles);
                    singles.into_iter().for_each(|single| self.start_call(single));
                    cancelled
                }
            };
            replies.into_iter().for_each(|(id, reply)| events(ConnectionEvent::Reply(id, reply)));
        }
        if let Some(dir) = self.find_skipped_create() {
            events(ConnectionEvent::CreateSkipped(dir));
        }
        Ok(())
    }

    /// Returns the directory of the oldest call, if that is a create and the server has already
    /// replied to a later request. A replica that lacks a directory which the quorum has sends no
    /// reply to a create in it, because it has no `Stat` to return.
    fn find_skipped_create(&mut self) -> Option<String> {
        self.in_flight.front()?.creates_in.as_ref()?;
        // The reply from an eager ACL check arrives out of order, so it is no evidence.
        let (outcome, _) = self.in_flight.back_mut()?.poll_output()?;
        let is_in_order = matches!(outcome, Ok(_) | Err(zk::Error::NoNode | zk::Error::BadVersion));
        self.in_flight.front_mut()?.creates_in.take_if(|_| is_in_order)
    }

    fn start_call(&mut self, wire_request: WireRequest) {
        let (client, acl, creates_in) =
            (self.client, self.acl, get_create_directory(wire_request.request()));
        let future = async move {
            (request::send_request(client, acl, wire_request.request()).await, wire_request)
        };
        let mut call = Call { future: MaybeDone::Future(future.boxed_local()), creates_in };
        // The first poll queues the request.
        call.poll_output();
        self.in_flight.push_back(call);
    }
}

impl Call<'_> {
    /// Only the poll of the session's task completes a call, so a call need not wake its thread.
    fn poll_output(&mut self) -> Option<&mut (CallResult, WireRequest)> {
        let _ = self.future.poll_unpin(&mut Context::from_waker(Waker::noop()));
        Pin::new(&mut self.future).output_mut()
    }

    fn take_output(&mut self) -> Option<(CallResult, WireRequest)> {
        self.poll_output()?;
        Pin::new(&mut self.future).take_output()
    }
}

fn get_create_directory(request: &ServerRequest) -> Option<String> {
    match request {
        ServerRequest::Create { path, .. } => Some(path.rsplit_once('/')?.0.to_owned()),
        ServerRequest::Multi(parts) => parts.iter().find_map(get_create_directory),
        _ => None,
    }
}
