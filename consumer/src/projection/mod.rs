//! Read models that apply each event of the journal exactly once, and can be rebuilt from it.

mod applier;
mod builder;
#[cfg(feature = "conformance")]
pub mod conformance;
mod coordinator;
mod definition;
mod handle;
mod handlers;
mod inline;
mod rebuild;
mod reducer;
mod registration;
pub(crate) mod remote;
mod routes;
mod runner;
mod state;
mod status;
mod store;
mod tx;

pub use builder::CoordinatorBuilder;
pub use coordinator::Coordinator;
pub use definition::{Projection, SideEffects};
pub use handle::{CoordinatorHandle, RebuildRequest, Rebuilding};
pub use handlers::{ResetHook, TxHandler, WithState, with_state};
pub use inline::InlineProjection;
pub use reducer::Reducer;
pub use remote::Command;
pub use state::{Fault, Phase, Strategy};
pub use status::{ProjectionStatus, RebuildStatus};
pub use store::{
    Checkpoint, CheckpointStore, Move, ProjectionStates, RowKey, Table, TableChange, Track,
};
pub use tx::{Database, Driver, ExclusiveDriver, Session, Tx};
