use std::{collections::HashMap, error::Error as _};

use async_nats::{
    HeaderMap, HeaderValue, header,
    jetstream::{
        self, Context, ErrorCode,
        context::{PublishAckFuture, PublishErrorKind},
    },
};
use async_trait::async_trait;
use sendoff_outbox::{
    Check, Entry, Error, Format, PublishError, Publisher,
    internal::{describe, is_pattern},
};
use serde_json::json;

use crate::{Nats, subjects};

/// Room for the headers that a dead letter gains.
const HEADROOM: usize = 2048;

#[async_trait]
impl Publisher for Nats {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        let mut results = match self.0.link.call(|context| self.publish_all(context, entries)).await
        {
            Ok(results) => results,
            Err(error) => {
                return vec![Err(PublishError::Unavailable(error.to_string())); entries.len()];
            }
        };
        // Nothing answers either while a stream is without its leader, or still starting.
        let mut verdicts = HashMap::new();
        for (entry, result) in entries.iter().zip(&mut results) {
            if *result == Err(PublishError::Unroutable) {
                if !verdicts.contains_key(entry.topic()) {
                    verdicts.insert(entry.topic(), self.why_unanswered(entry.topic()).await);
                }
                *result = Err(verdicts[entry.topic()].clone());
            }
        }
        results
    }

    fn is_durable(&self) -> bool {
        true
    }

    fn health(&self) -> Option<Check> {
        Some(self.0.link.health())
    }
}

impl Nats {
    async fn publish_all(
        &self,
        context: &Context,
        entries: &[Entry],
    ) -> Result<Vec<Result<(), PublishError>>, Error> {
        let (limit, mut acks) = (context.client().max_payload(), Vec::with_capacity(entries.len()));
        for entry in entries {
            acks.push(self.send(context, entry, limit).await);
        }
        let mut results = Vec::with_capacity(acks.len());
        for ack in acks {
            let result = match ack {
                // A repeat within the duplicate window is acknowledged too.
                Ok(ack) => ack.await.map(drop).map_err(classify),
                Err(error) => Err(error),
            };
            if let Err(PublishError::Unavailable(problem)) = result {
                return Err(self.0.link.unreachable(problem));
            }
            results.push(result);
        }
        Ok(results)
    }

    async fn send(
        &self,
        context: &Context,
        entry: &Entry,
        limit: usize,
    ) -> Result<PublishAckFuture, PublishError> {
        let route = self.route(entry.topic());
        if !subjects::is_valid(&route.subject) || is_pattern(&route.subject) {
            let rule = "its subject is not words between single dots; give its topic another route";
            return Err(PublishError::Invalid(rule.to_owned()));
        }
        let format = route.format.as_ref().unwrap_or(&self.0.settings.format);
        let (encoded, mut headers) = (format.encode(entry)?, HeaderMap::new());
        let size =
            encoded.body.len() + encoded.headers.iter().map(|(_, it)| it.len()).sum::<usize>();
        if size + HEADROOM > limit {
            return Err(PublishError::Invalid(format!(
                "the message is {size} bytes, too near the server's limit of {limit}; raise \
                 `max_payload` and retry it"
            )));
        }
        headers.insert(header::NATS_MESSAGE_ID, entry.id());
        if *format != Format::Envelope {
            headers.insert("Content-Type", encoded.content_type);
        }
        for (name, value) in encoded.headers {
            headers.insert(name, HeaderValue::from_lossy(&value));
        }
        context
            .publish_with_headers(route.subject, headers, encoded.body.into())
            .await
            .map_err(classify)
    }

    async fn why_unanswered(&self, topic: &str) -> PublishError {
        let subject = json!({ "subject": self.route(topic).subject });
        match self.0.link.request("STREAM.NAMES".to_owned(), Some(&subject)).await {
            Ok(Some(answer)) if answer["total"] == 0 => PublishError::Unroutable,
            Ok(_) => PublishError::Refused("its stream does not answer".to_owned()),
            Err(error) => PublishError::Unavailable(error.to_string()),
        }
    }
}

fn classify(error: jetstream::context::PublishError) -> PublishError {
    let refusal = error.source().and_then(|source| source.downcast_ref::<jetstream::Error>());
    match (error.kind(), refusal.map(jetstream::Error::error_code)) {
        (PublishErrorKind::StreamNotFound, _) => PublishError::Unroutable,
        (PublishErrorKind::MaxPayloadExceeded, _)
        | (
            _,
            Some(
                ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM
                | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM,
            ),
        ) => PublishError::Invalid(describe(&error)),
        (_, Some(_)) => PublishError::Refused(describe(&error)),
        (_, None) => PublishError::Unavailable(describe(&error)),
    }
}
