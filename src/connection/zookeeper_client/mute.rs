//! Discards the crate's `tracing` events. A subscriber runs on the thread of the event, so one that
//! blocks, as on a full pipe, would stop the connections of all clients.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::LazyLock;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Event, Metadata, Subscriber, dispatcher, span};

/// `Dispatch::none` would disable each callsite that it sees first for the whole process.
static DISCARDING_DISPATCH: LazyLock<Dispatch> =
    LazyLock::new(|| Dispatch::new(DiscardingSubscriber));

/// `future` must not call the engine, whose log lines may also be filtered by the subscriber.
pub(super) async fn mute_tracing<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|cx| {
        // The first subscriber of a process, even a scoped one, stops `tracing` from passing the
        // program's own events to `log`.
        let has_subscriber = dispatcher::get_default(|current| !current.is::<NoSubscriber>());
        let _guard = has_subscriber.then(|| dispatcher::set_default(&DISCARDING_DISPATCH));
        future.as_mut().poll(cx)
    })
    .await
}

/// Unlike `NoSubscriber`, it does not raise the process's maximum level.
struct DiscardingSubscriber;

impl Subscriber for DiscardingSubscriber {
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::OFF)
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        false
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn event(&self, _: &Event<'_>) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
