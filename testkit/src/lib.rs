//! For testing applications that use sendoff.
//!
//! Applications reach this crate as `sendoff::testing`.

#[cfg(feature = "postgres")]
mod database;
mod kit;

#[cfg(feature = "postgres")]
pub use database::TestDb;
pub use kit::TestKit;
