use std::{fmt, str::FromStr};

use crate::{Entry, EntryError, entry::check_name};

/// Names an emitted entry. It prints and parses, so it can cross HTTP.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Token(String);

impl Token {
    pub(super) fn of(entry: &Entry) -> Self {
        Self(entry.id().to_owned())
    }

    /// The entry's id.
    pub fn id(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FromStr for Token {
    type Err = EntryError;

    fn from_str(text: &str) -> Result<Self, EntryError> {
        check_name("token", text).map(|()| Self(text.to_owned()))
    }
}
