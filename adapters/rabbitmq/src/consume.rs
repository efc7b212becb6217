use std::sync::Arc;

use async_trait::async_trait;
use futures_util::StreamExt;
use lapin::{BasicProperties, Channel, types::FieldTable};
use sendoff_consumer::{Acker, Cause, DeadLetter, Deliveries, Delivery, Subscriber, Subscription};
use sendoff_outbox::{Check, Error};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    RabbitMq,
    acks::{Settlement, keep_settling},
    dead_letters::{dead_letter, number_header, topic_of},
    topology::{GroupNames, declare_group, short},
};

#[async_trait]
impl Subscriber for RabbitMq {
    async fn setup(&self, subscription: &Subscription) -> Result<(), Error> {
        self.declare(subscription).await.map(drop)
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<Box<dyn Deliveries>, Error> {
        let (channel, names) = self.declare(subscription).await?;
        let link = &self.0.receiver;
        let consume = async {
            channel.basic_qos(subscription.prefetch, Default::default()).await?;
            channel
                .basic_consume(
                    names.queue.clone(),
                    "".into(),
                    Default::default(),
                    FieldTable::default(),
                )
                .await
        };
        let consumer = link.run(consume).await?;
        let (settlements, queue) = mpsc::unbounded_channel();
        Ok(Box::new(Flow {
            _settling: AbortOnDropHandle::new(tokio::spawn(keep_settling(
                self.clone(),
                channel.clone(),
                queue,
            ))),
            origin: Arc::new(Origin { broker: self.clone(), names, settlements }),
            channel,
            consumer,
        }))
    }

    async fn dead_letters(&self, group: &str, limit: usize) -> Result<Vec<DeadLetter>, Error> {
        self.peek(&GroupNames::new(&self.0.exchange, group)?, limit).await
    }

    async fn redrive(&self, group: &str) -> Result<u64, Error> {
        self.move_back(&GroupNames::new(&self.0.exchange, group)?).await
    }

    fn is_durable(&self) -> bool {
        true
    }

    fn health(&self) -> Option<Check> {
        Some(self.check(&self.0.receiver))
    }
}

impl RabbitMq {
    async fn declare(&self, subscription: &Subscription) -> Result<(Channel, GroupNames), Error> {
        let (link, exchange) = (&self.0.receiver, &self.0.exchange);
        let names = GroupNames::new(exchange, &subscription.group)?;
        let topics = subscription.topics.iter().map(|topic| short("topic", topic.clone()));
        let topics = topics.collect::<Result<_, _>>()?;
        let channel = link.call(link.channel()).await?;
        link.run(declare_group(&channel, exchange, &names, topics)).await?;
        Ok((channel, names))
    }
}

struct Origin {
    broker: RabbitMq,
    names: GroupNames,
    settlements: mpsc::UnboundedSender<Settlement>,
}

struct Flow {
    origin: Arc<Origin>,
    channel: Channel,
    consumer: lapin::Consumer,
    _settling: AbortOnDropHandle<()>,
}

#[async_trait]
impl Deliveries for Flow {
    async fn next(&mut self) -> Result<Delivery, Error> {
        let link = &self.origin.broker.0.receiver;
        let cancelled =
            || Error::backend(&link.server, "the subscription has ended; was the queue deleted?");
        let delivery =
            self.consumer.next().await.ok_or_else(cancelled)?.map_err(|error| link.error(error))?;
        let topic = topic_of(&delivery);
        let redeliveries = number_header(&delivery.properties, "x-delivery-count").unwrap_or(0);
        let body = Arc::new(delivery.data);
        let acker = Unsettled {
            origin: self.origin.clone(),
            tag: Some(delivery.delivery_tag),
            body: body.clone(),
            topic: topic.clone(),
            properties: delivery.properties,
        };
        Ok(Delivery { body, topic, redeliveries, acker: Box::new(acker) })
    }

    async fn stop_intake(&mut self) -> Result<(), Error> {
        let link = &self.origin.broker.0.receiver;
        let cancel = self.channel.basic_cancel(self.consumer.tag(), Default::default());
        link.run(cancel).await
    }

    async fn close(self: Box<Self>) -> Result<(), Error> {
        let link = &self.origin.broker.0.receiver;
        let close = self.channel.close(200, "stopping".into());
        link.run(close).await
    }
}

struct Unsettled {
    origin: Arc<Origin>,
    tag: Option<u64>,
    body: Arc<Vec<u8>>,
    topic: String,
    properties: BasicProperties,
}

impl Unsettled {
    async fn settle(mut self: Box<Self>, requeue: bool) -> Result<(), Error> {
        let (written, result) = oneshot::channel();
        self.enqueue(requeue, Some(written));
        let written = result.await.unwrap_or_else(|_| Err("its channel has closed".to_owned()));
        written.map_err(|problem| Error::backend("settling a delivery", problem))
    }

    fn enqueue(&mut self, requeue: bool, written: Option<oneshot::Sender<Result<(), String>>>) {
        if let Some(tag) = self.tag.take() {
            // If the channel is gone, the broker has taken the delivery back already.
            let _ = self.origin.settlements.send(Settlement { tag, requeue, written });
        }
    }
}

#[async_trait]
impl Acker for Unsettled {
    async fn ack(self: Box<Self>) -> Result<(), Error> {
        self.settle(false).await
    }

    async fn requeue(self: Box<Self>) -> Result<(), Error> {
        self.settle(true).await
    }

    // The broker's own rejection cannot carry a cause, so a confirmed copy goes first.
    async fn reject(self: Box<Self>, cause: &Cause) -> Result<(), Error> {
        let Origin { broker, names, settlements } = &*self.origin;
        let message = dead_letter(names, &self.topic, &self.properties, &self.body, cause);
        broker.bury(names, message, || settlements.is_closed()).await?;
        self.settle(false).await
    }
}

impl Drop for Unsettled {
    fn drop(&mut self) {
        self.enqueue(true, None);
    }
}
