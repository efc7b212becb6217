use async_trait::async_trait;

use crate::{AnyTransaction, Entry, Error};

/// Stores entries in the caller's transaction.
#[async_trait]
pub trait Writer: Send + Sync + 'static {
    /// Stores one entry, which stands or falls with `tx`.
    async fn write(&self, tx: &mut AnyTransaction<'_>, entry: &Entry) -> Result<(), Error>;

    /// Removes the scheduled entry with this id, and returns whether it was still waiting.
    async fn cancel(&self, _tx: &mut AnyTransaction<'_>, _id: &str) -> Result<bool, Error> {
        Ok(false)
    }

    /// Whether a committed entry survives a restart.
    fn is_durable(&self) -> bool;

    /// Learns that a transaction has committed, so that followers can be woken.
    fn committed(&self) {}
}

/// A [`Writer`] that takes many entries at once.
#[async_trait]
pub trait BatchWriter: Writer {
    /// Stores the entries in order. sendoff's stores use one statement, so all are written or none.
    ///
    /// The default writes them one by one, and relies on the caller to roll back after an error.
    async fn write_batch(
        &self,
        tx: &mut AnyTransaction<'_>,
        entries: &[Entry],
    ) -> Result<(), Error> {
        for entry in entries {
            self.write(tx, entry).await?;
        }
        Ok(())
    }
}

/// Accepts every entry and stores none. For demos and tests.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoopWriter;

#[async_trait]
impl Writer for NoopWriter {
    async fn write(&self, _: &mut AnyTransaction<'_>, _: &Entry) -> Result<(), Error> {
        Ok(())
    }

    fn is_durable(&self) -> bool {
        false
    }
}

impl BatchWriter for NoopWriter {}
