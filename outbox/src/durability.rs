use crate::Error;

/// Whether an outbox, relay or consumer may be built from parts that lose entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DurabilityMode {
    /// Refuses any no-op or in-memory part at start-up.
    #[default]
    Durable,
    /// Accepts them, for demos and tests.
    Demo,
}

impl DurabilityMode {
    #[doc(hidden)]
    pub fn admit(self, part: &'static str, is_durable: bool) -> Result<(), Error> {
        match self {
            Self::Durable if !is_durable => Err(Error::NotDurable { part }),
            _ => Ok(()),
        }
    }
}

/// Marks a store that is always durable, so that [`Outbox::new`](crate::Outbox::new) cannot fail.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can lose entries",
    note = "use a real store, or `Outbox::builder(DurabilityMode::Demo, ..)`"
)]
pub trait Durable {}
