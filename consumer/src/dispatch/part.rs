//! An entry of a pack is settled alone, and the pack with the last of them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use sendoff_outbox::{Entry, Error, RawMessage};

use crate::{Acker, Cause, Claimer, consumer::Shared};

/// Longer than a pack stays unsettled while its group runs.
const NOTES_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);

/// Dropping it with its last part requeues it.
struct Pack {
    acker: Box<dyn Acker>,
    claimer: Arc<dyn Claimer>,
    /// What the keys of its notes begin with.
    name: String,
    /// Claims will skip the parts that are done.
    must_come_again: AtomicBool,
}

pub(super) struct Part {
    pack: Option<Arc<Pack>>,
    index: usize,
    pub(super) message: RawMessage,
}

impl Part {
    pub(super) fn all(
        consumer: &Shared,
        pack: &Entry,
        messages: Vec<RawMessage>,
        acker: Box<dyn Acker>,
    ) -> Vec<Self> {
        let pack = Arc::new(Pack {
            acker,
            claimer: consumer.base.claim.0.claimer.clone(),
            name: format!("{}!{}", consumer.subscription.group, pack.id()),
            must_come_again: false.into(),
        });
        let part = |(index, message)| Self { pack: Some(pack.clone()), index, message };
        messages.into_iter().enumerate().map(part).collect()
    }

    async fn finish(mut self: Box<Self>) -> Result<(), Error> {
        match self.pack.take().and_then(Arc::into_inner) {
            Some(pack) if pack.must_come_again.load(Relaxed) => pack.acker.requeue().await,
            Some(pack) => pack.acker.ack().await,
            None => Ok(()),
        }
    }

    async fn move_out(
        mut self: Box<Self>,
        wait: Option<Duration>,
        cause: &Cause,
    ) -> Result<(), Error> {
        let mut message = std::mem::take(&mut self.message);
        message.id = message.entry().ok().map(|entry| entry.id().to_owned());
        if let Some(pack) = &self.pack {
            pack.acker.set_aside(message, wait, cause).await?;
            pack.claimer.set_note(&self.note_key(), Some("aside"), Some(NOTES_KEPT)).await?;
        }
        self.finish().await
    }

    /// Noted once the part has left its pack, so that it does not run again if the pack comes again.
    pub(super) fn note_key(&self) -> String {
        format!("{}/{}", self.pack.as_ref().map_or("", |pack| &pack.name), self.index)
    }

    fn ask_again(&self) {
        self.pack.iter().for_each(|pack| pack.must_come_again.store(true, Relaxed));
    }
}

#[async_trait]
impl Acker for Part {
    async fn ack(self: Box<Self>) -> Result<(), Error> {
        self.finish().await
    }

    async fn requeue(self: Box<Self>) -> Result<(), Error> {
        self.ask_again();
        self.finish().await
    }

    async fn delay(self: Box<Self>, wait: Duration, cause: &Cause) -> Result<(), Error> {
        self.move_out(Some(wait), cause).await
    }

    async fn reject(self: Box<Self>, cause: &Cause) -> Result<(), Error> {
        self.move_out(None, cause).await
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.ask_again();
    }
}
