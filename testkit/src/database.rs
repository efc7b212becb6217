use std::fmt;

use sendoff_outbox::{
    Error, Outbox,
    internal::{ensure, url_from_env},
};
use sendoff_postgres::Postgres;

/// A migrated schema with a name of its own, for one test. Dropping this drops the schema, with all
/// that is in it.
pub struct TestDb {
    server_url: String,
    schema: String,
    store: Postgres,
    outbox: Outbox,
}

impl TestDb {
    /// Makes one in the database at `DATABASE_URL`.
    pub async fn new() -> Result<Self, Error> {
        Self::at(&url_from_env("DATABASE_URL")?).await
    }

    /// Makes one in the database at a `postgres://` URL.
    pub async fn at(url: &str) -> Result<Self, Error> {
        ensure(url.contains("://"), "a test database needs a postgres:// URL")?;
        let schema = format!("sendoff_test_{:016x}", fastrand::Rng::new().u64(..));
        let store = Postgres::builder(url).schema(&schema).connect().await?;
        store.migrate().await?;
        Ok(Self { server_url: url.trim().to_owned(), outbox: Outbox::new(&store), schema, store })
    }

    /// A URL for your own pool. The schema is its search path, so your tables go there too.
    pub fn url(&self) -> String {
        let mark = if self.server_url.contains('?') { '&' } else { '?' };
        format!("{}{mark}options=-csearch_path%3D{}", self.server_url, self.schema)
    }

    /// The schema's name.
    pub fn schema(&self) -> &str {
        &self.schema
    }

    /// The journal.
    pub fn store(&self) -> &Postgres {
        &self.store
    }

    /// An outbox on it.
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }
}

impl Drop for TestDb {
    fn drop(&mut self) {
        let remove = async {
            let store = Postgres::builder(&self.server_url).schema(&self.schema).connect().await?;
            store.drop_schema().await
        };
        // The test's own runtime cannot be blocked on, and may be shutting down.
        let run = || -> Result<(), sendoff_outbox::BoxError> {
            Ok(tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(remove)?)
        };
        if let Ok(Err(error)) = std::thread::scope(|scope| scope.spawn(run).join()) {
            eprintln!("the schema `{}` is left behind: {error}", self.schema);
        }
    }
}

impl fmt::Debug for TestDb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TestDb").field(&self.store).finish()
    }
}
