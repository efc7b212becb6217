use async_trait::async_trait;
use sendoff_consumer::projection::{Checkpoint, Fault, ProjectionStates};
use sendoff_outbox::{Batch, Error, Position, ReadLimit, ReplaySource, Selection};
use tokio_postgres::types::Type;

use crate::{
    Postgres,
    rows::{self, bigint, bigints, entry_columns, unsigned},
};

#[async_trait]
impl ReplaySource for Postgres {
    async fn replay(
        &self,
        after: Position,
        until: Position,
        selection: &Selection,
        limit: ReadLimit,
    ) -> Result<Batch, Error> {
        let replay = concat!(
            "SELECT position, ",
            entry_columns!(),
            " FROM @schema@.replay($1, $2, $3, $4, $5, $6, $7, $8)"
        );
        let (after, until, (entries, bytes)) = (bigint(after), bigint(until), bigints(limit));
        let (inline, version) = selection
            .not_inlined_by
            .as_ref()
            .map(|(name, version)| (name, version.cast_signed()))
            .unzip();
        let mut params =
            Vec::from([&after, &until, &entries, &bytes].map(|value| (value as _, Type::INT8)));
        params.extend([
            (&selection.event_types as _, Type::TEXT_ARRAY),
            (&selection.tenant as _, Type::TEXT),
            (&inline as _, Type::TEXT),
            (&version as _, Type::INT4),
        ]);
        rows::batch(self.0.connections.query(replay, &params).await?)
    }

    async fn position_of(&self, id: &str) -> Result<Option<Position>, Error> {
        let position = "SELECT @schema@.position_of(seq) FROM @schema@.entries WHERE id = $1";
        let rows = self.0.connections.query(position, &[(&id, Type::TEXT)]).await?;
        Ok(rows.first().and_then(|row| row.get::<_, Option<i64>>(0)).map(i64::cast_unsigned))
    }

    async fn pruned_through(&self, event_types: &[String]) -> Result<Position, Error> {
        let params = [(&event_types as _, Type::TEXT_ARRAY)];
        Ok(unsigned(
            &self.0.connections.query_one("SELECT @schema@.pruned_through($1)", &params).await?,
            0,
        ))
    }
}

#[async_trait]
impl ProjectionStates for Postgres {
    async fn create(
        &self,
        name: &str,
        state: &str,
        position: Position,
        needs: &[String],
    ) -> Result<(), Error> {
        self.check_schema().await?;
        let position = bigint(position);
        let params = [
            (&name as _, Type::TEXT),
            (&state as _, Type::TEXT),
            (&position as _, Type::INT8),
            (&needs as _, Type::TEXT_ARRAY),
        ];
        self.0
            .connections
            .query("SELECT @schema@.create_projection($1, $2::jsonb, $3, $4)", &params)
            .await
            .map(drop)
    }

    async fn load(&self, name: &str) -> Result<Checkpoint, Error> {
        let load = "SELECT p.state::text, p.revision, s.position, s.claimed \
                    FROM @schema@.projections p, @schema@.standings s WHERE p.name = $1 AND s.name = 'projection#' || $1";
        let row = self.0.connections.query_one(load, &[(&name, Type::TEXT)]).await?;
        Ok(Checkpoint {
            state: row.get(0),
            revision: unsigned(&row, 1),
            position: unsigned(&row, 2),
            rebuild_position: unsigned(&row, 3),
        })
    }

    async fn replace(
        &self,
        name: &str,
        revision: u64,
        state: &str,
        fence: bool,
    ) -> Result<bool, Error> {
        let revision = bigint(revision);
        let params = [
            (&name as _, Type::TEXT),
            (&revision as _, Type::INT8),
            (&state as _, Type::TEXT),
            (&fence as _, Type::BOOL),
        ];
        let replace = "SELECT @schema@.replace_projection($1, $2, $3::jsonb, $4)";
        Ok(self.0.connections.query_one(replace, &params).await?.get(0))
    }

    async fn skipped(&self, name: &str, limit: usize) -> Result<Vec<Fault>, Error> {
        let skipped = "SELECT fault::text FROM @schema@.skipped WHERE projection = $1 ORDER BY position LIMIT $2";
        let rows = self
            .0
            .connections
            .query(skipped, &[(&name, Type::TEXT), (&bigint(limit), Type::INT8)])
            .await?;
        let faults: Result<_, _> =
            rows.iter().map(|row| serde_json::from_str(row.get(0))).collect();
        faults.map_err(|error| Error::backend("a skipped event's record", error))
    }
}
