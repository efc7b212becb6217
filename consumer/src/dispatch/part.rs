//! An entry of a pack is settled alone, and the pack with the last of them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use sendoff_outbox::{Error, RawMessage};

use crate::{Acker, Cause};

/// Dropping it with its last part requeues it.
struct Pack {
    acker: Box<dyn Acker>,
    /// Claims will skip the parts that are done.
    must_come_again: AtomicBool,
}

pub(super) struct Part {
    pack: Option<Arc<Pack>>,
    pub(super) message: RawMessage,
}

impl Part {
    pub(super) fn all(messages: Vec<RawMessage>, acker: Box<dyn Acker>) -> Vec<Self> {
        let pack = Arc::new(Pack { acker, must_come_again: false.into() });
        messages.into_iter().map(|message| Self { pack: Some(pack.clone()), message }).collect()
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
        }
        self.finish().await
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
