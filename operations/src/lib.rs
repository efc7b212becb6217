//! What someone on call does with an outbox: see what is stuck, learn why, and fix it. The `sendoff`
//! command and the dashboard are fronts on [`Operator`], and their JSON is these types'.
//!
//! Applications reach this crate as `sendoff::operations`.

mod dead;
mod doctor;
mod erase;
mod findings;
mod groups;
mod list;
mod operator;
mod overview;
mod payload;
mod projections;
mod replay;
mod retire;
mod story;
mod time;

pub use dead::{CauseCount, Causes, Dead, DeadFilter, Holder, Verdict};
pub use erase::{Erased, Erasure};
pub use findings::{Finding, Severity};
pub use groups::{Group, GroupView};
pub use list::{Filter, Listed, Page, Query, Stage};
pub use operator::{Operator, Run};
pub use overview::{Counts, Follower, Kind, Overview, WaitingTopic};
pub use payload::Payload;
pub use projections::{ProjectionView, RebuildView};
pub use replay::{Replay, Replayed};
pub use retire::{Pruned, Removed};
pub use story::{Applied, Delivery, EntryView, Obstacle, Progress, Story};
pub use time::{Time, span};
