use anyhow::Result;
use sendoff::{Event, Permanent};
use serde::{Deserialize, Serialize};
use tokio_postgres::{Client, types::Type};

use crate::setup::TOPIC;

/// Projections follow these, so they are never pruned.
pub(super) type Fact = Happening<true>;
pub(super) type Note = Happening<false>;

#[derive(Serialize, Deserialize)]
pub(super) struct Happening<const IS_FACT: bool> {
    pub(super) id: String,
    pub(super) key: String,
    pub(super) is_poison: bool,
    /// Set in the duplicates that the checker sends at the end.
    pub(super) again: bool,
}

impl<const IS_FACT: bool> Event for Happening<IS_FACT> {
    const TYPE: &'static str = if IS_FACT { "fact" } else { "note" };
    const TOPIC: &'static str = TOPIC;

    fn key(&self) -> Option<String> {
        Some(self.key.clone())
    }
}

impl<const IS_FACT: bool> Happening<IS_FACT> {
    /// A group's effect. Poison fails after it, so only a transaction takes that back.
    pub(super) async fn affect(&self, group: &str, client: &Client) -> Result<()> {
        let sink = if self.again { format!("{group} again") } else { group.to_owned() };
        let insert = "INSERT INTO effects (sink, id) VALUES ($1, $2)";
        client.execute_typed(insert, &[(&sink, Type::TEXT), (&self.id, Type::TEXT)]).await?;
        if self.is_poison {
            Err("it is poison").permanent()?;
        }
        Ok(())
    }
}
