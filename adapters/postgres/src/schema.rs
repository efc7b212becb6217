use sendoff_outbox::{Error, internal::ensure};

/// Stands in the header of each function that must keep to its indexes. Their tables go from empty
/// to millions of rows faster than statistics follow, and a cached plan outlives both.
const BY_INDEX: &str = "SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off \
                        SET plan_cache_mode = force_generic_plan";

pub(crate) fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}

/// The name of the schema that holds one outbox.
#[derive(Clone, Debug)]
pub(crate) struct Schema {
    name: String,
    quoted: String,
}

impl Schema {
    pub(crate) const DEFAULT: &str = "sendoff";

    pub(crate) fn new(name: &str) -> Result<Self, Error> {
        let valid = (1..=63).contains(&name.len()) && !name.contains(char::is_control);
        ensure(valid, "a schema's name must be 1 to 63 bytes of printable text")?;
        Ok(Self { name: name.to_owned(), quoted: quote(name) })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Fills in the placeholders of a statement or a migration.
    pub(crate) fn sql(&self, template: &str) -> String {
        let in_string = self.quoted.replace('\\', "\\\\").replace('\'', "''");
        // Longer than any name, so that no name can end a function's body.
        let body_quote = format!("${}$", "_".repeat(64));
        let template = template.replace("@by_index@", BY_INDEX).replace("$$", &body_quote);
        let pieces =
            template.split("'@schema@").map(|piece| piece.replace("@schema@", &self.quoted));
        pieces.collect::<Vec<_>>().join(&format!("E'{in_string}"))
    }

    /// The error for a schema that is `state`, such as "missing".
    pub(crate) fn needs_migration(&self, state: &str) -> Error {
        let name = &self.name;
        let flag =
            if name == Self::DEFAULT { String::new() } else { format!(" --schema {name:?}") };
        Error::Schema(format!(
            "the schema `{name}` is {state}; run `sendoff migrate run{flag}`, or call `Postgres::migrate`"
        ))
    }
}
