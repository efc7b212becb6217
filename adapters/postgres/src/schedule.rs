//! When, and from where, to look for scheduled entries that have come due.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sendoff_outbox::Error;
use tokio::{sync::Mutex, time::Instant};
use tokio_postgres::types::Type;

use crate::{connection::Connections, rows::seconds};

/// How soon an entry is noticed that is due before any that were known.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const BEGINNING: (SystemTime, i64) = (UNIX_EPOCH, 0);

pub(crate) struct Schedule(Mutex<State>);

struct State {
    look_at: Instant,
    /// A look from here passes none of the removed rows that an old snapshot keeps in the index.
    cursor: (SystemTime, i64),
    /// Only a look from the beginning finds an entry that committed after it was due.
    rewind_at: Instant,
}

impl Schedule {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        Self(Mutex::new(State { look_at: now, cursor: BEGINNING, rewind_at: now }))
    }

    /// Moves due entries into the journal, if it is time to look.
    pub(crate) async fn release_due(&self, connections: &Connections) -> Result<(), Error> {
        let began = Instant::now();
        let Some(mut state) = self.0.try_lock().ok().filter(|state| state.look_at <= began) else {
            return Ok(());
        };
        let rewinds = state.rewind_at <= began;
        let (time, turn) = if rewinds { BEGINNING } else { state.cursor };
        let params = [(&time as _, Type::TIMESTAMPTZ), (&turn as _, Type::INT8)];
        let row =
            connections.query_one("SELECT * FROM @schema@.release_due($1, $2)", &params).await?;
        let (next_in, now) = (seconds(&row, "next_in").unwrap_or(LOOK_INTERVAL), Instant::now());
        // A look from the beginning that is not through yet goes on from where it is.
        let floor = if next_in.is_zero() { BEGINNING } else { state.cursor };
        state.cursor = (row.get(0), row.get(1)).max(floor);
        state.look_at = now + next_in.min(LOOK_INTERVAL);
        if rewinds {
            state.rewind_at = now + (now - began) * 10;
        }
        Ok(())
    }
}
