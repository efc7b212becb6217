//! A lock that lapses unless it is renewed: a key in a bucket whose entries expire.

use std::time::Duration;

use async_nats::jetstream::kv::{CreateErrorKind, Store};
use bytes::Bytes;
use sendoff_outbox::{Backoff, Error};
use serde_json::json;
use tokio::time::sleep;

use crate::Nats;

pub(crate) const LAPSES_AFTER: Duration = Duration::from_secs(10);
const POLLS: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));

/// Dropping it releases it.
pub(crate) struct Lock(Option<Held>);

struct Held {
    broker: Nats,
    bucket: Store,
    key: String,
    revision: u64,
}

impl Nats {
    /// Waits for the lock.
    pub(crate) async fn lock(&self, key: String) -> Result<Lock, Error> {
        let (link, bucket) = (&self.0.link, format!("{}_locks", self.0.settings.prefix));
        // By hand, since the client's own call fails on the account information of NATS 2.9.
        let config = json!({
            "subjects": [format!("$KV.{bucket}.>")], "max_msgs_per_subject": 1, "allow_rollup_hdrs": true,
            "max_age": LAPSES_AFTER.as_nanos() as u64,
        });
        self.stream(&format!("KV_{bucket}"), config).await?;
        let (bucket, mut polls) = (link.run(|context| context.get_key_value(bucket)).await?, 0);
        loop {
            let take = |_| async {
                match bucket.create(&key, Bytes::from_static(b"held")).await {
                    Err(error) if error.kind() == CreateErrorKind::AlreadyExists => Ok(None),
                    created => created.map(Some),
                }
            };
            if let Some(revision) = link.run(take).await? {
                return Ok(Lock(Some(Held { broker: self.clone(), bucket, key, revision })));
            }
            polls += 1;
            sleep(POLLS.delay(polls)).await;
        }
    }
}

impl Lock {
    pub(crate) async fn renew(&mut self) -> Result<(), Error> {
        let Some(Held { broker, bucket, key, revision }) = &mut self.0 else { return Ok(()) };
        let renew = |_| bucket.update(&*key, Bytes::from_static(b"held"), *revision);
        *revision = broker.0.link.run(renew).await?;
        Ok(())
    }

    pub(crate) async fn release(mut self) {
        if let Some(held) = self.0.take() {
            held.release().await;
        }
    }
}

impl Held {
    async fn release(self) {
        let release = |_| self.bucket.delete_expect_revision(&self.key, Some(self.revision));
        if let Err(error) = self.broker.0.link.run(release).await {
            tracing::debug!(key = self.key, %error, "leaving a lock to lapse");
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let (Some(held), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(held.release());
        }
    }
}
