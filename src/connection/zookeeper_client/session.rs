//! The one future of a connection: it polls the crate's session task, the replies and the watches.

use std::future::poll_fn;
use std::mem::DropGuard;
use std::sync::Arc;
use std::task::Poll;

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::future;
use futures::{FutureExt, StreamExt};
use log::Level;
use spawns_core::Task;
use zookeeper_client as zk;

use super::calls::Calls;
use super::io_thread::IoThread;
use super::mute::mute_tracing;
use super::watches::Watches;
use crate::connection::{
    Connection, ConnectionEvent, Events, RequestId, ServerRequest, WatchScope,
};
use crate::logging;

/// A new session, which does nothing until its task is polled.
pub(super) struct EstablishedSession {
    pub client: zk::Client,
    pub task: Task,
    #[cfg(feature = "tls")]
    pub uses_tls: bool,
}

pub(super) fn start_connection(
    io_thread: &Arc<IoThread>,
    established: EstablishedSession,
    acl: Vec<zk::Acl>,
    events: Events,
) -> Arc<dyn Connection> {
    let (sender, commands) = mpsc::unbounded();
    io_thread.spawn(move || async move {
        // The guard reports `Closed` even after a panic, which some malformed replies cause in the
        // crate.
        let events = DropGuard::new(events, |events| events(ConnectionEvent::Closed));
        #[cfg(feature = "tls")]
        if established.uses_tls {
            let state = established.client.state_watcher();
            let session = run_session(established, &acl, commands, &events);
            return super::lookup_pool::protect_reconnect(state, session).await;
        }
        run_session(established, &acl, commands, &events).await;
    });
    Arc::new(ConnectionHandle(sender))
}

enum Command {
    Send(Vec<(RequestId, ServerRequest)>),
    Withdraw(RequestId),
    RetainWatches(WatchScope),
    Close,
}

/// Sending fails only after the future has ended, which reports `Closed`.
struct ConnectionHandle(UnboundedSender<Command>);

impl Connection for ConnectionHandle {
    fn send(&self, id: RequestId, request: ServerRequest) {
        self.send_together(vec![(id, request)]);
    }

    fn send_together(&self, requests: Vec<(RequestId, ServerRequest)>) {
        let _ = self.0.unbounded_send(Command::Send(requests));
    }

    fn withdraw(&self, id: RequestId) {
        let _ = self.0.unbounded_send(Command::Withdraw(id));
    }

    fn retain_watches(&self, scope: WatchScope) {
        let _ = self.0.unbounded_send(Command::RetainWatches(scope));
    }

    fn close(&self) {
        let _ = self.0.unbounded_send(Command::Close);
    }
}

enum SessionDisposal {
    Close,
    /// Leave the session to expire.
    Abandon,
}

async fn run_session(
    EstablishedSession { client, task, .. }: EstablishedSession,
    acl: &[zk::Acl],
    commands: UnboundedReceiver<Command>,
    events: &Events,
) {
    // The task needs more than one poll to reconnect, and is not polled after a state change.
    let mut state = client.state_watcher();
    let muted_task = Box::pin(mute_tracing(Box::into_pin(task.future)));
    let mut session_task = future::select(muted_task, Box::pin(state.changed())).map(drop);
    let mut watches = Watches::default();
    if let SessionDisposal::Close =
        forward_messages(&client, acl, &mut session_task, &mut watches, commands, events).await
    {
        // Dropping the client makes the task close the session. The watches are dropped later,
        // because each would otherwise cost a request. On an unresponsive connection, the task
        // ends after the idle timeout that the connector has set.
        drop(client);
        session_task.await;
    }
}

/// Forwards requests and events while `session_task` is pending.
async fn forward_messages(
    client: &zk::Client,
    acl: &[zk::Acl],
    session_task: &mut (impl Future<Output = ()> + Unpin),
    watches: &mut Watches,
    mut commands: UnboundedReceiver<Command>,
    events: &Events,
) -> SessionDisposal {
    let mut calls = Calls::new(client, acl);
    poll_fn(|cx| {
        let mut ready = Vec::new();
        let disposal = loop {
            match commands.poll_next_unpin(cx) {
                Poll::Ready(Some(Command::Send(mut requests))) => ready.append(&mut requests),
                Poll::Ready(Some(Command::Withdraw(id))) => calls.withdraw(id),
                Poll::Ready(Some(Command::RetainWatches(scope))) => watches.mark_unused(&scope),
                Poll::Ready(Some(Command::Close)) => break Poll::Ready(SessionDisposal::Close),
                Poll::Ready(None) => break Poll::Ready(SessionDisposal::Abandon),
                Poll::Pending => break Poll::Pending,
            }
        };
        calls.send(ready);
        if disposal.is_ready() {
            return disposal;
        }
        if session_task.poll_unpin(cx).is_ready() {
            return Poll::Ready(SessionDisposal::Abandon);
        }
        if let Err(error) = calls.report_replies(watches, events) {
            logging::log(Level::Debug, &format_args!("abandoning a connection: {error}"));
            return Poll::Ready(SessionDisposal::Abandon);
        }
        watches.remove_unused(client, cx);
        while let Some(event) = watches.poll_event(cx) {
            events(event);
        }
        Poll::Pending
    })
    .await
}
