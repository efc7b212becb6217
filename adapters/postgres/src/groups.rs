//! Consumer groups that follow the journal, with no broker.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use sendoff_consumer::{
    Acker, Cause, Content, DeadLetter, Decision, Deliveries, Delivery, KeyOrder, OnDeadLetter,
    Subscriber, Subscription,
};
use sendoff_outbox::{Batch, Check, Error, Position, ReadLimit, internal::check_setting_name};
use sendoff_relay::internal::{Answer, Feed, FeedSettings, KeyWaits, Reply};
use tokio_postgres::types::Type;

use crate::{
    Postgres,
    rows::{self, bigint, bigints, entry_columns},
};

pub(crate) const PREFIX: &str = "group#";

fn follower(group: &str) -> Result<String, Error> {
    check_setting_name("group", group).map(|()| format!("{PREFIX}{group}"))
}

#[async_trait]
impl Subscriber for Postgres {
    async fn setup(
        &self,
        Subscription { group, topics, start, .. }: &Subscription,
    ) -> Result<(), Error> {
        self.check_schema().await?;
        let (connections, follower) = (&self.0.connections, follower(group)?);
        let known = "SELECT FROM @schema@.followers WHERE name = $1 AND topics @> $2";
        let mut params = vec![(&follower as _, Type::TEXT), (topics as _, Type::TEXT_ARRAY)];
        if !connections.query(known, &params).await?.is_empty() {
            return Ok(());
        }
        let start = self.start_argument(*start).await?;
        params.push((&start as _, Type::TEXT));
        // Looking for history takes time in proportion to the journal.
        let subscribe = "SELECT WHERE @schema@.subscribe($1, $2, $3)";
        let subscribed =
            connections.query_within(connections.timeout * 8, subscribe, &params).await?;
        if subscribed.is_empty() { Err(Error::StartRequired(group.clone())) } else { Ok(()) }
    }

    async fn subscribe(&self, subscription: &Subscription) -> Result<Box<dyn Deliveries>, Error> {
        self.setup(subscription).await?;
        let follower = follower(&subscription.group)?;
        let source = Arc::new((self.clone(), follower.clone()));
        let settings = FeedSettings {
            follower,
            read: Arc::new(move |after, limit| {
                let source = source.clone();
                Box::pin(async move { source.0.read_group(&source.1, after, limit).await })
            }),
            prefetch: subscription.prefetch.into(),
            key_waits: KeyWaits {
                for_retry: subscription.order.is_some(),
                for_dead: subscription.order == Some(OnDeadLetter::BlockKey),
            },
            retention: self.0.retention,
        };
        Ok(Box::new(Flow(Feed::start(Arc::new(self.clone()), settings))))
    }

    async fn sift_dead_letters(
        &self,
        group: &str,
        decide: &mut (dyn for<'a> FnMut(&'a DeadLetter) -> Decision + Send),
    ) -> Result<(), Error> {
        self.sift_dead(&follower(group)?, None, &[], decide).await
    }

    fn is_durable(&self) -> bool {
        true
    }

    fn key_order(&self) -> KeyOrder {
        KeyOrder::PerKey
    }

    fn health(&self) -> Option<Check> {
        Some(self.0.connections.health())
    }
}

impl Postgres {
    async fn read_group(
        &self,
        follower: &str,
        after: Position,
        limit: ReadLimit,
    ) -> Result<Batch, Error> {
        let read = concat!(
            "SELECT position, ",
            entry_columns!(),
            " FROM @schema@.read_group($1, $2, $3, $4)"
        );
        let (after, (entries, bytes)) = (bigint(after), bigints(limit));
        let mut params = vec![(&follower as _, Type::TEXT)];
        params.extend([&after, &entries, &bytes].map(|value| (value as _, Type::INT8)));
        rows::batch(self.0.connections.query(read, &params).await?)
    }
}

struct Flow(Feed);

#[async_trait]
impl Deliveries for Flow {
    async fn next(&mut self) -> Result<Delivery, Error> {
        let ended =
            || Error::backend("PostgreSQL", "this replica no longer holds the group's lease");
        let (entry, reply) = self.0.next().await.ok_or_else(ended)?;
        let (attempts, is_redelivery) = (entry.attempt() - 1, reply.is_redelivery);
        let acker = Box::new(Offered(reply));
        Ok(Delivery {
            content: Content::Entry(entry),
            attempts,
            is_redelivery,
            decision: None,
            acker,
        })
    }

    async fn stop_intake(&mut self) -> Result<(), Error> {
        Ok(())
    }

    async fn close(self: Box<Self>) -> Result<(), Error> {
        self.0.close().await
    }
}

struct Offered(Reply);

impl Offered {
    fn fail(mut self, retry_in: Option<Duration>, cause: &Cause) -> Result<(), Error> {
        let (attempts, reason, error) =
            (cause.attempts, cause.reason.as_str(), cause.error.clone());
        self.0.send(Answer::Failed { attempts, retry_in, reason, error })
    }
}

#[async_trait]
impl Acker for Offered {
    async fn ack(mut self: Box<Self>) -> Result<(), Error> {
        self.0.send(Answer::Done)
    }

    async fn requeue(mut self: Box<Self>) -> Result<(), Error> {
        self.0.send(Answer::Again)
    }

    async fn delay(self: Box<Self>, wait: Duration, cause: &Cause) -> Result<(), Error> {
        self.fail(Some(wait), cause)
    }

    async fn reject(self: Box<Self>, cause: &Cause) -> Result<(), Error> {
        self.fail(None, cause)
    }
}
