//! Runs the claimer's steps as calls of one script.

use std::sync::Arc;

use futures_util::future::try_join_all;
use redis::{Cmd, RedisError, RedisResult, Script, Value, aio::ConnectionLike};
use sendoff_consumer::internal::{Action, Answer, Step, StepRunner};
use sendoff_outbox::{Error, internal::Probe};

use crate::link::{Connection, Link};

pub(crate) struct Runner {
    link: Link,
    connection: Option<Connection>,
    reachable: Arc<Probe>,
    calls: Calls,
}

struct Calls {
    script: Script,
    prefix: String,
}

impl StepRunner for Runner {
    async fn run(&mut self, steps: &[Step]) -> Result<Vec<Answer>, Error> {
        let reused = self.connection.is_some();
        let mut answers = self.send(steps).await;
        // The server may have closed an idle connection, and a repeated step is at worst refused.
        if reused && answers.as_ref().is_err_and(|error| !error.is_timeout()) {
            answers = self.send(steps).await;
        }
        let answer = |value| match value {
            Value::BulkString(note) => Answer::Text(String::from_utf8_lossy(&note).into_owned()),
            Value::Int(code) => Answer::Code(code.try_into().unwrap_or(0)),
            _ => Answer::Code(0),
        };
        let answers = self.reachable.observe(answers.map_err(|error| self.link.error(error)))?;
        Ok(answers.into_iter().map(answer).collect())
    }
}

impl Runner {
    pub(crate) fn new(
        link: Link,
        connection: Connection,
        namespace: &str,
        reachable: Arc<Probe>,
    ) -> Self {
        let calls = Calls {
            script: Script::new(include_str!("claims.lua")),
            prefix: format!("{namespace}:"),
        };
        Self { link, connection: Some(connection), reachable, calls }
    }

    /// Any error costs the connection: it may be to a silent server, or to a demoted one.
    async fn send(&mut self, steps: &[Step]) -> Result<Vec<Value>, RedisError> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.link.connect().await?,
        };
        let answers = match &connection {
            Connection::Server(server) => self.calls.call(server.clone(), steps).await?,
            // A script's keys must share a slot. The client pipelines these for each node.
            Connection::Cluster(cluster) => {
                let calls: Vec<_> =
                    steps.chunks(1).map(|step| self.calls.call(cluster.clone(), step)).collect();
                try_join_all(calls).await?.concat()
            }
        };
        self.connection = Some(connection);
        Ok(answers)
    }
}

impl Calls {
    async fn call(
        &self,
        mut connection: impl ConnectionLike,
        steps: &[Step],
    ) -> RedisResult<Vec<Value>> {
        // One buffer, where `Script`'s own call would allocate for each argument.
        let mut call = Cmd::with_capacity(2 * steps.len() + 16, 128 * steps.len() + 128);
        call.arg("EVALSHA").arg(self.script.get_hash()).arg(steps.len());
        let mut key = self.prefix.clone();
        for step in steps {
            key.replace_range(self.prefix.len().., &step.key);
            call.arg(&key);
        }
        steps.iter().fold(&mut call, |call, step| call.arg(&step.text));
        for run in steps.chunk_by(|a, b| a.action == b.action) {
            let Action { name, millis, tolerated } = run[0].action;
            call.arg(name).arg(run.len()).arg(millis).arg(tolerated);
        }
        match call.query_async(&mut connection).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                self.script.load_async(&mut connection).await?;
                call.query_async(&mut connection).await
            }
            answers => answers,
        }
    }
}
