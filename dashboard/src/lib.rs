//! A web dashboard and a JSON API for an outbox, as an axum router with no outside assets.
//!
//! Applications reach this crate as `sendoff::dashboard`.

mod actions;
mod api;
mod chart;
mod dashboard;
mod failure;
mod guard;
mod history;
mod login;
mod pages;
mod params;
mod view;

pub use dashboard::{Access, Dashboard};
