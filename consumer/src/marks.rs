//! What a handler can say about its error.

use std::{error::Error, fmt, time::Duration};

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

/// Lets a consumer's handler name the delay before its next attempt.
pub trait RetryAfter<T> {
    /// Makes the error, if there is one, wait for `delay` instead of the policy's delay, up to 30
    /// days. It still spends an attempt.
    fn retry_after(self, delay: Duration) -> Result<T, RetryAfterError>;
}

impl<T, E: Into<BoxError>> RetryAfter<T> for Result<T, E> {
    fn retry_after(self, delay: Duration) -> Result<T, RetryAfterError> {
        self.map_err(|error| RetryAfterError(Marked(Mark::RetryAfter(delay), error.into())))
    }
}

/// An error that dead-letters its message without a retry. It keeps that effect when wrapped, for
/// instance in `anyhow::Error`.
#[derive(Debug)]
pub struct PermanentError(Marked);

/// An error that names its own delay. It keeps that effect when wrapped.
#[derive(Debug)]
pub struct RetryAfterError(Marked);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    Permanent,
    RetryAfter(Duration),
    /// There is no handler here, though a newer replica may have one.
    Unhandled,
}

// A link in the `source()` chain, because boxing an `anyhow::Error` hides its outermost error.
#[derive(Debug)]
pub(crate) struct Marked(pub(crate) Mark, pub(crate) BoxError);

impl Mark {
    /// The outermost mark on the error or its causes.
    pub(crate) fn of(error: &(dyn Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |&link| link.source())
            .find_map(|link| Some(link.downcast_ref::<Marked>()?.0))
    }
}

impl PermanentError {
    /// Wraps an error or a message.
    pub fn new(error: impl Into<BoxError>) -> Self {
        Self(Marked(Mark::Permanent, error.into()))
    }

    /// Whether `error` is permanent or has a permanent cause.
    pub fn is_in(error: &(dyn Error + 'static)) -> bool {
        Mark::of(error) == Some(Mark::Permanent)
    }
}

macro_rules! wraps_marked {
    ($($error:ty),*) => {$(
        impl fmt::Display for $error {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl Error for $error {
            fn source(&self) -> Option<&(dyn Error + 'static)> {
                Some(&self.0)
            }
        }
    )*};
}
wraps_marked!(PermanentError, RetryAfterError);

impl fmt::Display for Marked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1.fmt(f)
    }
}

impl Error for Marked {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.1.source()
    }
}
