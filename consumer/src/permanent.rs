use std::{error::Error, fmt};

use sendoff_outbox::BoxError;

/// Marks an error as one that no retry can cure.
pub trait Permanent<T> {
    /// Makes the error, if there is one, dead-letter its message at once.
    fn permanent(self) -> Result<T, PermanentError>;
}

impl<T, E: Into<BoxError>> Permanent<T> for Result<T, E> {
    fn permanent(self) -> Result<T, PermanentError> {
        self.map_err(PermanentError::new)
    }
}

/// An error that dead-letters its message without a retry. It keeps that effect when wrapped, for
/// instance in `anyhow::Error`.
#[derive(Debug)]
pub struct PermanentError(Mark);

// A link in the `source()` chain, because boxing an `anyhow::Error` hides its outermost error.
#[derive(Debug)]
struct Mark(BoxError);

impl PermanentError {
    /// Wraps an error or a message.
    pub fn new(error: impl Into<BoxError>) -> Self {
        Self(Mark(error.into()))
    }

    /// Whether `error` is permanent or has a permanent cause.
    pub fn is_in(error: &(dyn Error + 'static)) -> bool {
        std::iter::successors(Some(error), |&link| link.source()).any(|link| link.is::<Mark>())
    }
}

impl fmt::Display for PermanentError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for PermanentError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for Mark {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source()
    }
}
