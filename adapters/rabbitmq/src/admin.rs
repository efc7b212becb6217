use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::{options::QueueDeclareOptions, types::ShortString};
use sendoff_consumer::{GroupAdmin, GroupState, internal::headers};
use sendoff_outbox::{Entry, Error, PublishError, Publisher, internal::covers};
use tokio::time::{Instant, sleep};

use crate::{
    RabbitMq,
    directory::Feed,
    topology::{Exchange, GroupNames, short, text},
    turn::POLLS,
    unsettled::WAITING_ROOMS,
};

#[async_trait]
impl GroupAdmin for RabbitMq {
    fn kind(&self) -> &'static str {
        "rabbitmq"
    }

    async fn groups(&self, only: Option<&str>) -> Result<Vec<GroupState>, Error> {
        let states = stream::iter(self.feeds(only).await?).map(|(name, it)| self.state(name, it));
        let states: Vec<_> = states.buffered(16).try_collect().await?;
        Ok(states.into_iter().flatten().collect())
    }

    async fn delayed(&self, group: &str) -> Result<u64, Error> {
        let (names, mut count) = (GroupNames::new(&self.0.exchange, group)?, 0);
        let rooms = WAITING_ROOMS.map(|millis| names.waiting_room(millis).name);
        for queue in rooms.into_iter().chain([names.way_back]) {
            count += self.depth(queue).await?.map_or(0, |(messages, _)| messages);
        }
        Ok(count)
    }

    async fn send_to(&self, group: &str, entries: &[Entry]) -> Result<(), Error> {
        let feeds = self.feeds(Some(group)).await?.remove(group).unwrap_or_default();
        let own_queue = GroupNames::new(&self.0.exchange, group)?.queue;
        let to_queue = |entry: &Entry| {
            let mut message = self.message(entry).map_err(|it| Error::backend(entry.id(), it))?;
            let feed = feeds.iter().find(|feed| covers(&feed.topic, entry.topic()));
            let queue = feed.map_or(own_queue.as_str(), |feed| &feed.queue);
            let mut all = message.properties.headers().clone().unwrap_or_default();
            all.insert(headers::TOPIC.into(), text(entry.topic()));
            (message.exchange, message.routing_key) =
                (Exchange::to_queues(), short("queue", queue)?);
            message.properties = message.properties.with_headers(all);
            Ok(message)
        };
        let messages: Vec<_> = entries.iter().map(to_queue).collect::<Result<_, Error>>()?;
        self.0.sender.send_all(&messages).await
    }

    async fn republish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        self.publish(entries).await
    }

    async fn remove_group(&self, group: &str) -> Result<(), Error> {
        let (link, names) = (&self.0.receiver, GroupNames::new(&self.0.exchange, group)?);
        let feeds = self.feeds(Some(group)).await?.remove(group).unwrap_or_default();
        let rooms = WAITING_ROOMS.map(|millis| names.waiting_room(millis).name);
        let queues = feeds.iter().filter(|feed| feed.is_own).map(|it| short("queue", &it.queue));
        let mut queues = queues.collect::<Result<Vec<_>, _>>()?;
        queues.extend(rooms.clone());
        queues.extend([names.queue, names.way_back, names.turnstile, names.dead_letter_queue]);

        let channel = link.call(link.channel()).await?;
        for queue in queues {
            link.run(channel.queue_delete(queue, Default::default())).await?;
        }
        for exchange in rooms.into_iter().chain([names.dead_letter_exchange.name]) {
            link.run(channel.exchange_delete(exchange, Default::default())).await?;
        }
        // Last, so that a removal which is interrupted can be repeated.
        let Some(directory) = self.directory().await? else { return Ok(()) };
        directory.remove(group).await?;
        directory.close().await
    }
}

impl RabbitMq {
    /// A group that is asked for by name is there even if it has no record.
    async fn feeds(&self, only: Option<&str>) -> Result<BTreeMap<String, BTreeSet<Feed>>, Error> {
        let mut feeds = BTreeMap::from_iter(only.map(|name| (name.to_owned(), BTreeSet::new())));
        if let Some(directory) = self.directory().await? {
            let wanted = directory.groups().into_iter().filter(|it| only.is_none_or(|o| o == it));
            feeds.extend(wanted.map(|group| (group.clone(), directory.feeds_of(&group))));
            directory.close().await?;
        }
        Ok(feeds)
    }

    async fn state(
        &self,
        name: String,
        feeds: BTreeSet<Feed>,
    ) -> Result<Option<GroupState>, Error> {
        let names = GroupNames::new(&self.0.exchange, &name)?;
        let dead = self.count_dead(&names).await?;
        let mut queues = BTreeSet::from_iter(feeds.iter().map(|feed| feed.queue.clone()));
        match (queues.is_empty(), dead) {
            (true, None) => return Ok(None),
            (true, _) => queues.extend([names.queue.to_string()]),
            _ => {}
        }
        let (mut queued, mut is_running) = (Some(0), false);
        for queue in queues {
            let depth = self.depth(short("queue", &queue)?).await?;
            queued = queued.zip(depth).map(|(so_far, (messages, _))| so_far + messages);
            is_running |= depth.is_some_and(|(_, consumers)| consumers > 0);
        }
        let topics = feeds.into_iter().map(|feed| feed.topic).collect();
        let dead = dead.unwrap_or(0);
        Ok(Some(GroupState { name, topics, queued, dead, is_running }))
    }

    /// Whoever reads dead letters hides them meanwhile, so this waits a moment for a reader to finish.
    async fn count_dead(&self, names: &GroupNames) -> Result<Option<u64>, Error> {
        let (began, mut most) = (Instant::now(), None);
        for polls in 1.. {
            let depth = self.depth(names.dead_letter_queue.clone()).await?.map(|it| it.0);
            let readers = self.depth(names.turnstile.clone()).await?.map_or(0, |it| it.1);
            most = most.max(depth);
            if readers == 0 || began.elapsed() > Duration::from_secs(1) {
                break;
            }
            sleep(POLLS.delay(polls)).await;
        }
        Ok(most)
    }

    /// A queue's ready messages and its consumers, if it exists.
    pub(crate) async fn depth(&self, queue: ShortString) -> Result<Option<(u64, u32)>, Error> {
        let (link, passive) = (&self.0.receiver, QueueDeclareOptions::default().passive());
        let channel = link.call(link.channel()).await?;
        let queue = link.find(channel.queue_declare(queue, passive, Default::default())).await?;
        Ok(queue.map(|queue| (queue.message_count().into(), queue.consumer_count())))
    }
}
