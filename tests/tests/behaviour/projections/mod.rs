mod events;
mod inline;
mod rebuilds;
mod running;
mod start_up;
mod storm;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use sendoff::{
    Message,
    postgres::Sqlx,
    projection::{Projection, Reducer},
};
use sendoff_tests::Step;

/// Turns a handler's bug on and off.
#[derive(Clone, Default)]
struct Bug(Arc<AtomicBool>);

impl Bug {
    fn set(&self, is_on: bool) -> &Self {
        self.0.store(is_on, Relaxed);
        self
    }

    /// Counts each key's steps, and while the bug is on, lets `fail` see each one first.
    fn counter(&self, fail: fn(&Step) -> Result<(), sendoff::BoxError>) -> Projection<Sqlx> {
        let is_on = self.0.clone();
        let count = move |count: Option<i64>, msg: Message<Step>| {
            if is_on.load(Relaxed) {
                fail(&msg.event)?;
            }
            Ok(Some(count.unwrap_or(0) + 1))
        };
        Projection::new("digests")
            .reducer(Reducer::new("digests").try_on(|step: &Step| step.key.clone(), count))
    }
}

fn poison(step: &Step) -> Result<(), sendoff::BoxError> {
    if step.n == 3 { Err(sendoff::PermanentError::new("cannot count 3").into()) } else { Ok(()) }
}
