//! A backlog to a JetStream stream on file, with an ack for each message.

use std::time::Instant;

use anyhow::{Result, ensure};
use async_nats::{
    ConnectOptions, ServerAddr,
    jetstream::{self, Context, consumer::PullConsumer, message::PublishMessage},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use sendoff::{
    Entry, Event,
    adapter::{Subscriber, Subscription},
    nats::Nats,
};

use super::publish::drain_to;
use crate::{
    database,
    workload::{Arrivals, ENTRIES, Order, entries, rate},
};

/// Replaces the stream with an empty one that a group reads.
async fn reset() -> Result<(Nats, Context)> {
    let address: ServerAddr = std::env::var("NATS_URL")?.parse()?;
    let [user, password] = [address.username(), address.password()].map(Option::unwrap_or_default);
    let options = ConnectOptions::with_user_and_password(user.into(), password.into());
    let (broker, context) =
        (Nats::from_env().await?, jetstream::new(options.connect(address).await?));
    let subscription = Subscription::new("bench", [Order::TYPE], 1);
    broker.setup(&subscription).await?;
    context.delete_stream("sendoff").await?;
    broker.setup(&subscription).await?;
    Ok((broker, context))
}

async fn check(context: &Context) -> Result<()> {
    let consumer: PullConsumer = context.get_consumer_from_stream("bench", "sendoff").await?;
    ensure!(consumer.cached_info().num_pending == ENTRIES as u64, "the stream holds another count");
    let (mut messages, arrivals) =
        (consumer.messages().await?.take(ENTRIES), Arrivals::expect(ENTRIES));
    while let Some(message) = messages.try_next().await? {
        arrivals.note([Entry::from_envelope("", &message.payload)?.payload()]);
    }
    arrivals.check()
}

pub(super) async fn relay() -> Result<f64> {
    let ((_, store), (broker, context)) = (database::backlog(ENTRIES).await?, reset().await?);
    let rate = drain_to(&store, broker).await?;
    check(&context).await.map(|()| rate)
}

/// Sends envelopes that are already encoded, with the next batch handed over while the last awaits
/// its acks.
pub(super) async fn raw() -> Result<f64> {
    let ((_, context), entries) = (reset().await?, entries(0..ENTRIES)?);
    let message = |it: &Entry| {
        PublishMessage::build()
            .message_id([it.topic(), "#", it.id()].concat())
            .payload(it.to_envelope().into())
    };
    let batches =
        Vec::from_iter(entries.chunks(1000).map(|it| Vec::from_iter(it.iter().map(message))));
    let began = Instant::now();
    let sent = stream::iter(batches).then(async |batch| {
        let mut acks = Vec::with_capacity(batch.len());
        for message in batch {
            acks.push(context.send_publish("sendoff.order.placed", message).await?);
        }
        anyhow::Ok(async {
            for ack in acks {
                ack.await?;
            }
            Ok(())
        })
    });
    sent.try_buffered(2).try_collect::<()>().await?;
    let rate = rate(ENTRIES, began);
    check(&context).await.map(|()| rate)
}
