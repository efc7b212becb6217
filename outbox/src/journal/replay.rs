use async_trait::async_trait;

use super::{Batch, Journal, Position, ReadLimit};
use crate::Error;

/// A journal that projections can read selectively, and from any position.
#[async_trait]
pub trait ReplaySource: Journal {
    /// The selected entries after a position, in order, ending at `until` at the latest. The limit
    /// may count the entries that it passes over, so an empty batch is not the end.
    async fn replay(
        &self,
        after: Position,
        until: Position,
        selection: &Selection,
        limit: ReadLimit,
    ) -> Result<Batch, Error>;

    /// The position of the entry with this id, once it has one.
    async fn position_of(&self, id: &str) -> Result<Option<Position>, Error>;

    /// The last position at which an entry of these types was pruned, or 0.
    async fn pruned_through(&self, event_types: &[String]) -> Result<Position, Error>;
}

/// Which entries a replay returns.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Only those of these types.
    pub event_types: Vec<String>,
    /// Only those of this tenant.
    pub tenant: Option<String>,
    /// Only those that this version of this projection did not apply inline.
    pub not_inlined_by: Option<(String, u32)>,
}
