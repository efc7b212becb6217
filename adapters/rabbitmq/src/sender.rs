//! Persistent, mandatory, confirmed publishing, for entries and dead letters alike.

use std::{borrow::Cow, collections::HashSet, sync::Mutex};

use futures_util::future::join_all;
use lapin::{
    BasicProperties, Channel, Confirmation, ExchangeKind, options::BasicPublishOptions,
    types::ShortString,
};
use sendoff_outbox::{Error, PublishError, internal::lock};

use crate::{link::Link, topology::declare_exchange};

const IDLE_CHANNELS: usize = 16;
const PERSISTENT: u8 = 2;

pub(crate) struct Message<'a> {
    pub(crate) routing_key: ShortString,
    pub(crate) properties: BasicProperties,
    pub(crate) body: Cow<'a, [u8]>,
}

/// Publishes on a connection of its own, because a blocked connection sends no acks either.
pub(crate) struct Sender {
    pub(crate) link: Link,
    exchange: ShortString,
    idle: Mutex<Vec<Channel>>,
}

impl Sender {
    pub(crate) fn new(link: Link, exchange: ShortString) -> Self {
        Self { link, exchange, idle: Mutex::default() }
    }

    /// Connects and declares the exchange, unless that is done.
    pub(crate) async fn prepare(&self) -> Result<(), Error> {
        self.link.call(self.channel()).await.map(|channel| self.keep(channel))
    }

    /// A result for each message, or an error if the fate of any is unknown.
    pub(crate) async fn send(
        &self,
        exchange: &ShortString,
        messages: &[Message<'_>],
    ) -> Result<Vec<Result<(), PublishError>>, Error> {
        if self.link.is_blocked() {
            return Err(Error::unreachable(
                &self.link.server,
                "it is blocked by a memory or disk alarm",
            ));
        }
        let send = async {
            let channel = self.channel().await?;
            let confirms = confirms(&channel, exchange, messages)
                .await
                .map_err(|error| self.link.error(error))?;
            self.keep(channel);
            Ok(results(messages, confirms))
        };
        // The other channels share the connection that failed.
        self.link.call(send).await.inspect_err(|_| lock(&self.idle).clear())
    }

    /// A channel that no other batch is using, so that its returns are this batch's.
    async fn channel(&self) -> Result<Channel, Error> {
        if let Some(channel) =
            std::iter::from_fn(|| lock(&self.idle).pop()).find(|idle| idle.status().connected())
        {
            return Ok(channel);
        }
        let channel = self.link.channel().await?;
        let prepare = async {
            channel.confirm_select(Default::default()).await?;
            declare_exchange(&channel, &self.exchange, ExchangeKind::Topic).await
        };
        prepare.await.map_err(|error| match self.link.error(error) {
            Error::Backend { message, .. } => {
                Error::Config(format!("cannot declare the exchange: {message}"))
            }
            other => other,
        })?;
        Ok(channel)
    }

    fn keep(&self, channel: Channel) {
        let mut idle = lock(&self.idle);
        if idle.len() < IDLE_CHANNELS {
            idle.push(channel);
        }
    }
}

async fn confirms(
    channel: &Channel,
    exchange: &ShortString,
    messages: &[Message<'_>],
) -> lapin::Result<Vec<Confirmation>> {
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    let writes = messages.iter().map(|message| {
        let properties = message.properties.clone().with_delivery_mode(PERSISTENT);
        channel.basic_publish(
            exchange.clone(),
            message.routing_key.clone(),
            mandatory,
            &message.body,
            properties,
        )
    });
    let mut confirms = Vec::with_capacity(messages.len());
    for written in join_all(writes).await {
        confirms.push(written?.await?);
    }
    Ok(confirms)
}

/// The client hands a returned message to whichever confirm comes next, so returns are matched to
/// their messages by id.
fn results(messages: &[Message<'_>], confirms: Vec<Confirmation>) -> Vec<Result<(), PublishError>> {
    let acked: Vec<_> = confirms.iter().map(Confirmation::is_ack).collect();
    let returns: Vec<_> = confirms.into_iter().filter_map(Confirmation::take_message).collect();
    let returned: HashSet<_> =
        returns.iter().map(|returned| returned.delivery.properties.message_id()).collect();
    let result = |(message, acked): (&Message<'_>, bool)| match acked {
        _ if returned.contains(message.properties.message_id()) => Err(PublishError::Unroutable),
        true => Ok(()),
        false => Err(PublishError::Refused("one of the topic's queues may be full".to_owned())),
    };
    messages.iter().zip(acked).map(result).collect()
}
