//! Sends whatever steps have queued up during one round trip as the next one.

use std::sync::Arc;

use redis::{RedisError, Script, aio::MultiplexedConnection};
use sendoff_outbox::internal::Probe;
use tokio::sync::{mpsc, oneshot};

use crate::link::Link;

/// A script blocks the server, so a batch stays short.
const MAX_BATCH: usize = 256;

pub(crate) struct Step {
    pub(crate) name: &'static str,
    pub(crate) key: String,
    pub(crate) owner: String,
    pub(crate) millis: u64,
    pub(crate) tolerated: u32,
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
            // A claim that nobody waits for would only be left to lapse.
            steps.retain(|step| !step.answer.is_closed());
            let reused = self.connection.is_some();
            let mut answers = self.send(&script, &steps).await;
            // The server may have closed an idle connection, and every step is safe to repeat.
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
        let mut call = script.prepare_invoke();
        for Step { name, key, owner, millis, tolerated, .. } in steps {
            call.key(key).arg(name).arg(owner).arg(millis).arg(tolerated);
        }
        let answers = call.invoke_async(&mut connection).await?;
        self.connection = Some(connection);
        Ok(answers)
    }
}
