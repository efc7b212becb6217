use std::{collections::HashMap, slice};

use async_nats::{
    Client, HeaderMap, HeaderValue, Subject, connection::State, header, jetstream::ErrorCode,
};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, future::try_join_all};
use sendoff_outbox::{
    Check, Entry, Error, Format, PublishError, Publisher,
    internal::{is_pattern, printable},
};
use serde_json::json;
use tokio::time::timeout;

use crate::{Nats, subjects};

/// Room for the headers that a dead letter gains.
const HEADROOM: usize = 2048;

type Outcome = Result<(), PublishError>;

#[async_trait]
impl Publisher for Nats {
    async fn publish(&self, entries: &[Entry]) -> Vec<Outcome> {
        self.publish_as(entries, "").await
    }

    fn is_durable(&self) -> bool {
        true
    }

    fn health(&self) -> Option<Check> {
        Some(self.0.link.health())
    }
}

impl Nats {
    /// `suffix` goes after each message's id, so that the stream takes it for a new one.
    pub(crate) async fn publish_as(&self, entries: &[Entry], suffix: &str) -> Vec<Outcome> {
        let outage =
            |error: Error| vec![Err(PublishError::Unavailable(error.to_string())); entries.len()];
        self.publish_all(entries, suffix).await.unwrap_or_else(outage)
    }

    async fn publish_all(&self, entries: &[Entry], suffix: &str) -> Result<Vec<Outcome>, Error> {
        let link = &self.0.link;
        if link.call(|context| self.send(context.client(), entries, suffix)).await?.is_ok() {
            return Ok(vec![Ok(()); entries.len()]);
        }
        // An ack does not say whose it is, so each goes again alone. The stream knows those that it has.
        let alone = link.call(|context| {
            try_join_all(
                entries
                    .iter()
                    .map(|entry| self.send(context.client(), slice::from_ref(entry), suffix)),
            )
        });
        let (mut outcomes, mut verdicts) = (alone.await?, HashMap::new());
        for (entry, outcome) in entries.iter().zip(&mut outcomes) {
            if *outcome == Err(PublishError::Unroutable) {
                if !verdicts.contains_key(entry.topic()) {
                    verdicts.insert(entry.topic(), self.why_unanswered(entry.topic()).await?);
                }
                *outcome = Err(verdicts[entry.topic()].clone());
            }
        }
        Ok(outcomes)
    }

    /// Returns the first failure, if any. One inbox takes all the acks, which costs client and server
    /// much less than one for each.
    async fn send(
        &self,
        client: Client,
        entries: &[Entry],
        suffix: &str,
    ) -> Result<Outcome, Error> {
        let (link, inbox) = (&self.0.link, Subject::from(client.new_inbox()));
        if client.connection_state() != State::Connected {
            return Err(link.unreachable("the connection is down"));
        }
        let mut acks =
            client.subscribe(inbox.clone()).await.map_err(|error| link.unreachable(error))?;
        for entry in entries {
            let (subject, headers, body) = match self.message(entry, suffix, client.max_payload()) {
                Ok(message) => message,
                Err(error) => return Ok(Err(error)),
            };
            let sent = client.publish_with_reply_and_headers(subject, inbox.clone(), headers, body);
            sent.await.map_err(|error| link.unreachable(error))?;
        }
        let stored = async {
            for _ in entries {
                read_ack(&acks.next().await.ok_or(PublishError::Unroutable)?.payload)?;
            }
            Ok(())
        };
        // A plain subscriber of a subject without a stream keeps the server from saying that none answers.
        Ok(timeout(link.timeout / 2, stored).await.unwrap_or(Err(PublishError::Unroutable)))
    }

    fn message(
        &self,
        entry: &Entry,
        suffix: &str,
        limit: usize,
    ) -> Result<(String, HeaderMap, Bytes), PublishError> {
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
        // The stream takes a repeated id for a duplicate, whichever service and subject it is from.
        headers.insert(header::NATS_MESSAGE_ID, [entry.topic(), "#", entry.id(), suffix].concat());
        if *format != Format::Envelope || !encoded.headers.is_empty() {
            headers.insert("Content-Type", encoded.content_type);
        }
        for (name, value) in encoded.headers {
            headers.insert(name, HeaderValue::from_lossy(&value));
        }
        Ok((route.subject, headers, encoded.body.into()))
    }

    /// Nothing answers either while a stream is without its leader, or still starting.
    async fn why_unanswered(&self, topic: &str) -> Result<PublishError, Error> {
        let subject = json!({ "subject": self.route(topic).subject });
        Ok(match self.0.link.request("STREAM.NAMES".to_owned(), Some(&subject)).await? {
            Some(answer) if answer["total"] == 0 => PublishError::Unroutable,
            _ => PublishError::Refused(
                "its stream does not answer, or the user may not publish there".to_owned(),
            ),
        })
    }
}

/// Only what a stream says is a success. A repeat within its duplicate window is one too.
fn read_ack(answer: &[u8]) -> Outcome {
    #[derive(serde::Deserialize)]
    struct Ack {
        error: Option<async_nats::jetstream::Error>,
        #[serde(default)]
        seq: u64,
    }

    match serde_json::from_slice(answer) {
        Ok(Ack { error: None, seq: 1.. }) => Ok(()),
        Ok(Ack { error: Some(error), .. }) => Err(match error.error_code() {
            ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM
            | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM => {
                PublishError::Invalid(printable(&error.to_string()))
            }
            _ => PublishError::Refused(printable(&error.to_string())),
        }),
        _ => Err(PublishError::Unroutable),
    }
}
