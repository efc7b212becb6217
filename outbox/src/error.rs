use std::{fmt, time::Duration};

use crate::{EntryError, text::describe};

/// Any error, boxed.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call to sendoff failed. The text names the cause and, where there is one, the remedy.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The entry was refused before any SQL ran, so the caller's transaction is still usable.
    #[error(transparent)]
    Entry(#[from] EntryError),

    /// The outbox requires a tenant and the entry has none.
    #[error(
        "this outbox requires a tenant, and the entry was built without one; emit inside \
         `Principal::scope`, and enter the scope again in a spawned task"
    )]
    TenantRequired,

    /// A setting, URL or credential is wrong, so trying again will not help.
    #[error("{0}")]
    Config(String),

    /// A part that loses entries was given to a durable outbox, relay or consumer.
    #[error(
        "the {part} is a no-op or in-memory part, which can lose entries; use a real one, or \
         choose `DurabilityMode::Demo`"
    )]
    NotDurable {
        /// Which part it is.
        part: &'static str,
    },

    /// The transaction belongs to another kind of store than the outbox writes to.
    #[error("this outbox cannot write in a `{0}`; begin the transaction on the outbox's own store")]
    ForeignTransaction(&'static str),

    /// The schema is missing, outdated, or too new for this library.
    #[error("{0}")]
    Schema(String),

    /// The journal already holds an entry with this id. The caller's transaction is aborted.
    #[error("an entry with this id is already in the journal; give each entry an id of its own")]
    DuplicateId,

    /// The journal's sequence is behind its entries, so a new entry would never be delivered.
    #[error("{0}")]
    SequenceWentBack(String),

    /// A new follower found history, and guessing where to start would skip or repeat events.
    #[error(
        "`{0}` is new, or has a new topic, and the journal already holds entries; say where it starts with \
         `start_at`, or `--start-at`: at the beginning, or now"
    )]
    StartRequired(String),

    /// Another replica took over the follower, so this one's write was refused.
    #[error("another replica has taken over the lease")]
    LeaseLost,

    /// A rebuild of the projection is already requested or running.
    #[error("`{0}` is being rebuilt already; wait for that to finish")]
    RebuildRunning(String),

    /// A projection cannot do what was asked, or its rebuild failed.
    #[error("the projection `{name}` {problem}")]
    Projection {
        /// Its name.
        name: String,
        /// What stands in the way.
        problem: String,
    },

    /// The projection did not apply the entry in time.
    #[error("the projection `{0}` has not applied the entry yet; its status says why")]
    WaitTimedOut(String),

    /// Nothing has the name or id that an operator gave.
    #[error("{0}")]
    NotFound(String),

    /// No connection could be made, or the server did not answer in time.
    #[error("cannot reach {server}: {}", describe(&**source))]
    Unreachable {
        /// The server, without credentials.
        server: String,
        /// What went wrong.
        source: BoxError,
    },

    /// A server or its driver reported an error.
    #[error("{message}")]
    Backend {
        /// The server's name and what it said.
        message: String,
        /// The driver's own error, for callers that look at its code.
        source: BoxError,
    },
}

impl Error {
    /// Wraps an error of the driver for `server`.
    pub fn backend(server: &str, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        let message = format!("{server}: {}", describe(&*source));
        Self::Backend { message, source }
    }

    /// Reports that `server`, named without its credentials, cannot be reached.
    pub fn unreachable(server: impl Into<String>, source: impl Into<BoxError>) -> Self {
        Self::Unreachable { server: server.into(), source: source.into() }
    }
}

// `main` and `unwrap` print `Debug`, and whoever reads that needs the remedy too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Gives a call to `server` a deadline.
pub async fn within<T>(
    deadline: Duration,
    server: &str,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(deadline, call)
        .await
        .unwrap_or_else(|_| Err(Error::unreachable(server, format!("no answer in {deadline:?}"))))
}

/// Lets a service start while its broker cannot be reached.
pub fn tolerate_outage(connected: Result<(), Error>) -> Result<(), Error> {
    if let Err(error @ Error::Unreachable { .. }) = &connected {
        tracing::warn!(%error, "starting without the broker; check the URL if this lasts");
        return Ok(());
    }
    connected
}
