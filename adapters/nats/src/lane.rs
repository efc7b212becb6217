//! Pulls from one durable consumer, never more than there is room for.

use std::{sync::Arc, time::Duration};

use async_nats::{
    StatusCode, Subject, Subscriber,
    jetstream::{self, Context},
};
use futures_util::StreamExt;
use sendoff_outbox::{Error, RawMessage};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::{aside, topology::Durable, unsettled::Holdings};

/// A pull that is lost with a connection costs no more than this.
const PULL_LASTS: Duration = Duration::from_secs(2);

pub(crate) struct Pulled {
    pub(crate) subject: Subject,
    pub(crate) message: RawMessage,
    pub(crate) reply: Subject,
    pub(crate) in_stream: u64,
    /// Counts all of the consumer's deliveries, to any replica.
    pub(crate) in_consumer: u64,
    pub(crate) is_first_delivery: bool,
}

pub(crate) struct Lane {
    holdings: Arc<Holdings>,
    context: Context,
    next_subject: Subject,
    inbox: Subject,
    arrivals: Subscriber,
    /// How many the open pull may still bring, and until when.
    awaited: usize,
    pull_ends: Instant,
}

impl Lane {
    pub(crate) async fn open(
        holdings: Arc<Holdings>,
        Durable { stream, name }: &Durable,
    ) -> Result<Self, Error> {
        let (link, inbox) = (&holdings.broker.0.link, Subject::from(holdings.client.new_inbox()));
        Ok(Self {
            context: link.call(|context| std::future::ready(Ok(context.clone()))).await?,
            next_subject: format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}").into(),
            arrivals: link.send(holdings.client.subscribe(inbox.clone())).await?,
            inbox,
            awaited: 0,
            pull_ends: Instant::now(),
            holdings,
        })
    }

    /// Asks for up to `room` messages, unless a pull is open.
    pub(crate) async fn pull(&mut self, room: usize) -> Result<(), Error> {
        if self.awaited > 0 || room == 0 {
            return Ok(());
        }
        (self.awaited, self.pull_ends) = (room, Instant::now() + PULL_LASTS * 5 / 4);
        let request = json!({ "batch": room, "expires": PULL_LASTS.as_nanos() as u64 }).to_string();
        let (subject, inbox) = (self.next_subject.clone(), self.inbox.clone());
        let send = self.holdings.client.publish_with_reply(subject, inbox, request.into());
        self.holdings.broker.0.link.send(send).await
    }

    pub(crate) fn is_pulling(&self) -> bool {
        self.awaited > 0
    }

    /// The next message, or `None` when the open pull has ended. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Option<Pulled>, Error> {
        let link = &self.holdings.broker.0.link;
        let arrival = tokio::select! {
            biased;
            arrival = self.arrivals.next() => Some(arrival.ok_or_else(|| link.unreachable("the client has closed"))?),
            () = async { sleep_until(self.pull_ends).await }, if self.awaited > 0 => None,
        };
        match arrival.as_ref().map(|message| (message.status, &message.description)) {
            Some((None, _)) => self.awaited = self.awaited.saturating_sub(1),
            Some((Some(StatusCode::TIMEOUT), _)) | None => self.awaited = 0,
            Some((Some(status), description)) => {
                let description = description.as_deref().unwrap_or_default();
                return Err(Error::backend(
                    &link.server,
                    format!("a pull failed: {status} {description}"),
                ));
            }
        }
        Ok(arrival.and_then(|message| self.read(message)))
    }

    /// Pulls no more, and returns what was on its way.
    pub(crate) async fn drain(&mut self) -> Result<Vec<Pulled>, Error> {
        let link = &self.holdings.broker.0.link;
        link.send(self.arrivals.drain()).await?;
        let rest = self.arrivals.by_ref().collect::<Vec<_>>();
        let rest = link.call(|_| async { Ok(rest.await) }).await?;
        Ok(rest.into_iter().filter_map(|message| self.read(message)).collect())
    }

    fn read(&self, message: async_nats::Message) -> Option<Pulled> {
        let message = jetstream::Message { message, context: self.context.clone() };
        let info = message.info().ok()?;
        let (in_stream, in_consumer, is_first_delivery) =
            (info.stream_sequence, info.consumer_sequence, info.delivered == 1);
        let async_nats::Message { subject, reply, payload, headers, .. } = message.message;
        let message = aside::read("", headers.as_ref(), payload);
        Some(Pulled { subject, message, reply: reply?, in_stream, in_consumer, is_first_delivery })
    }
}
