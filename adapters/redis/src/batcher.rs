//! Sends whatever steps have queued up during one round trip as the next one.

use std::{iter::from_fn, sync::Arc};

use redis::{Cmd, RedisError, Script, aio::MultiplexedConnection};
use sendoff_outbox::internal::Probe;
use tokio::sync::{mpsc, oneshot};

use crate::link::Link;

/// A script blocks the server, so a batch stays short.
const MAX_BATCH: usize = 256;
pub(crate) const QUEUE: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Action {
    pub(crate) name: &'static str,
    pub(crate) millis: u64,
    pub(crate) tolerated: u32,
}

pub(crate) struct Step {
    pub(crate) action: Action,
    pub(crate) key: String,
    pub(crate) owner: String,
    pub(crate) answer: oneshot::Sender<Result<u32, RedisError>>,
}

pub(crate) struct Batcher {
    pub(crate) link: Arc<Link>,
    pub(crate) connection: Option<MultiplexedConnection>,
    pub(crate) reachable: Arc<Probe>,
}

impl Batcher {
    /// Runs until the last sender is gone.
    pub(crate) async fn run(mut self, mut queue: mpsc::Receiver<Step>) {
        let script = Script::new(include_str!("claims.lua"));
        let mut steps = Vec::new();
        while queue.recv_many(&mut steps, MAX_BATCH).await > 0 {
            // Tasks that were woken together with the first get to add their steps.
            tokio::task::yield_now().await;
            steps.extend(from_fn(|| queue.try_recv().ok()).take(MAX_BATCH));
            // A claim that nobody waits for would only be left to lapse.
            steps.retain(|step| !step.answer.is_closed());
            steps.sort_by_key(|step| step.action);
            let reused = self.connection.is_some();
            let mut answers = self.send(&script, &steps).await;
            // The server may have closed an idle connection, and a repeated step is at worst refused.
            if reused && answers.as_ref().is_err_and(|error| !error.is_timeout()) {
                answers = self.send(&script, &steps).await;
            }
            match answers {
                Ok(answers) => {
                    self.reachable.pass();
                    steps
                        .drain(..)
                        .zip(answers)
                        .for_each(|(step, answer)| drop(step.answer.send(Ok(answer))));
                }
                Err(error) => {
                    self.reachable.fail(self.link.error(error.clone()));
                    // Those that queued meanwhile fail too, so no call waits out many deadlines.
                    steps.extend(from_fn(|| queue.try_recv().ok()).take(QUEUE));
                    steps.drain(..).for_each(|step| drop(step.answer.send(Err(error.clone()))));
                }
            }
        }
    }

    /// Any error costs the connection: it may be to a silent server, or to a demoted one.
    async fn send(&mut self, script: &Script, steps: &[Step]) -> Result<Vec<u32>, RedisError> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.link.connect().await?,
        };
        // One buffer, where `Script`'s own call would allocate for each argument.
        let mut call = Cmd::with_capacity(2 * steps.len() + 16, 128 * steps.len() + 128);
        call.arg("EVALSHA").arg(script.get_hash()).arg(steps.len());
        steps.iter().fold(&mut call, |call, step| call.arg(&step.key));
        steps.iter().fold(&mut call, |call, step| call.arg(&step.owner));
        for run in steps.chunk_by(|a, b| a.action == b.action) {
            let Action { name, millis, tolerated } = run[0].action;
            call.arg(name).arg(run.len()).arg(millis).arg(tolerated);
        }
        let answers = match call.query_async(&mut connection).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                script.load_async(&mut connection).await?;
                call.query_async(&mut connection).await?
            }
            answers => answers?,
        };
        self.connection = Some(connection);
        Ok(answers)
    }
}
