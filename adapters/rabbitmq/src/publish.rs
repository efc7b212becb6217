use std::time::Duration;

use async_trait::async_trait;
use lapin::{BasicProperties, ErrorKind, types::ShortString};
use sendoff_outbox::{Check, Entry, Error, Measurement, PublishError, Publisher, internal::lock};
use tokio::time::Instant;

use crate::{RabbitMq, sender::Message};

/// How long a size that the broker refused is assumed to stay too large.
const SIZE_MEMORY: Duration = Duration::from_secs(5);

const ACCESS_REFUSED: u16 = 403;
const PRECONDITION_FAILED: u16 = 406;

type Results = Vec<Result<(), PublishError>>;

#[async_trait]
impl Publisher for RabbitMq {
    async fn publish(&self, entries: &[Entry]) -> Results {
        let messages: Vec<_> = entries.iter().map(message).collect();
        let results = if messages.iter().any(|message| self.known_too_large(message).is_some()) {
            self.publish_around_large(messages).await
        } else {
            self.publish_batch(&messages).await
        };
        self.count_failures(&results);
        results
    }

    fn is_durable(&self) -> bool {
        true
    }

    fn health(&self) -> Option<Check> {
        Some(self.check(&self.0.sender.link))
    }
}

impl RabbitMq {
    async fn publish_batch(&self, messages: &[Message<'_>]) -> Results {
        match self.0.sender.send(&self.0.exchange, messages).await {
            Ok(results) => results,
            // One message has closed the channel and failed the others with it.
            Err(Error::Backend { .. }) => self.publish_singly(messages).await,
            Err(error) => vec![Err(PublishError::Unavailable(error.to_string())); messages.len()],
        }
    }

    async fn publish_around_large(&self, messages: Vec<Message<'_>>) -> Results {
        let refusals: Vec<_> =
            messages.iter().map(|message| self.known_too_large(message)).collect();
        let fitting = messages.into_iter().zip(&refusals).filter(|(_, refusal)| refusal.is_none());
        let fitting: Vec<_> = fitting.map(|(message, _)| message).collect();
        let mut results = self.publish_batch(&fitting).await.into_iter();
        refusals
            .into_iter()
            .filter_map(|refusal| refusal.map(Err).or_else(|| results.next()))
            .collect()
    }

    /// Smallest first, so that the first one that is too large answers for the rest.
    async fn publish_singly(&self, messages: &[Message<'_>]) -> Results {
        let mut by_size: Vec<_> = messages.iter().enumerate().collect();
        by_size.sort_by_key(|(_, message)| message.body.len());
        let mut results = vec![Ok(()); messages.len()];
        let mut outage = None;
        for (index, message) in by_size {
            results[index] = match outage.clone().or_else(|| self.known_too_large(message)) {
                Some(error) => Err(error),
                None => self.publish_one(message).await,
            };
            if let Err(error @ PublishError::Unavailable(_)) = &results[index] {
                outage = Some(error.clone());
            }
        }
        results
    }

    async fn publish_one(&self, message: &Message<'_>) -> Result<(), PublishError> {
        let error = match self.0.sender.send(&self.0.exchange, std::slice::from_ref(message)).await
        {
            Ok(results) => return results.into_iter().collect(),
            Err(error) => error,
        };
        let refusal = match &error {
            Error::Backend { source, .. } => {
                source.downcast_ref::<lapin::Error>().map(lapin::Error::kind)
            }
            _ => None,
        };
        Err(match refusal {
            Some(ErrorKind::ProtocolError(refusal)) if refusal.get_id() == PRECONDITION_FAILED => {
                *lock(&self.0.refused_size) = Some((message.body.len(), Instant::now()));
                too_large(message)
            }
            // A topic permission. Other topics may well be allowed.
            Some(ErrorKind::ProtocolError(refusal)) if refusal.get_id() == ACCESS_REFUSED => {
                PublishError::Refused(refusal.get_message().to_string())
            }
            _ => PublishError::Unavailable(error.to_string()),
        })
    }

    fn known_too_large(&self, message: &Message<'_>) -> Option<PublishError> {
        let (size, refused_at) = (*lock(&self.0.refused_size))?;
        (message.body.len() >= size && refused_at.elapsed() < SIZE_MEMORY)
            .then(|| too_large(message))
    }

    fn count_failures(&self, results: &Results) {
        for error in results.iter().filter_map(|result| result.as_ref().err()) {
            let reason = match error {
                PublishError::Unroutable => "unroutable",
                PublishError::Refused(_) => "nack",
                PublishError::Invalid(_) => "too_large",
                _ if self.0.sender.link.is_blocked() => "blocked",
                _ => "unavailable",
            };
            self.0.metrics.record(Measurement::RabbitMqPublishFailed { reason });
        }
    }
}

/// An entry's names are short enough for AMQP, so nothing is truncated.
fn message(entry: &Entry) -> Message<'static> {
    Message {
        routing_key: ShortString::truncated(entry.topic()),
        properties: BasicProperties::default()
            .with_message_id(ShortString::truncated(entry.id()))
            .with_type(ShortString::truncated(entry.event_type()))
            .with_content_type("application/json".into()),
        body: entry.to_envelope().into(),
    }
}

fn too_large(message: &Message<'_>) -> PublishError {
    PublishError::Invalid(format!(
        "the message is {} bytes, over the broker's limit; raise `max_message_size` and retry it",
        message.body.len()
    ))
}
