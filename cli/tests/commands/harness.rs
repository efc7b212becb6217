use std::{
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use sendoff::{ConsumerHandle, Message, Permanent};
use sendoff_tests::{Handled, Process, Running, Step, Transport, World, servers};
use serde_json::Value;
use tokio::{
    io::{AsyncWriteExt, BufReader, Lines},
    process::{ChildStderr, ChildStdout, Command},
};

pub(crate) fn sendoff(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sendoff"));
    command.args(arguments).env_clear();
    command
}

/// The exit code, and all that was printed.
pub(crate) async fn run(command: &mut Command) -> (i32, String) {
    answering(command, "").await
}

pub(crate) async fn answering(command: &mut Command, answer: &str) -> (i32, String) {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.kill_on_drop(true).spawn().unwrap();
    child.stdin.take().unwrap().write_all(answer.as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

/// The command, pointed at one world.
pub(crate) struct Cli<'a>(pub(crate) &'a World, pub(crate) Transport);

impl Cli<'_> {
    /// No argument holds a space.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = sendoff(&Vec::from_iter(arguments.split(' ')));
        command.env("DATABASE_URL", &servers().postgres);
        command.envs(["SENDOFF_SCHEMA", "SENDOFF_EXCHANGE"].map(|name| (name, &self.0.name)));
        match self.1 {
            Transport::RabbitMq => command.env("AMQP_URL", self.1.url()),
            Transport::Nats => command.env("NATS_URL", self.1.url()),
            Transport::Postgres => &mut command,
        };
        command
    }

    /// Checks the exit code and a part of the output, and returns all of it.
    pub(crate) async fn expect(&self, arguments: &str, code: i32, part: &str) -> String {
        let (actual, output) = run(&mut self.command(arguments)).await;
        assert!(
            actual == code && output.contains(part),
            "`{arguments}` gave {actual}, and no {part:?} in:\n{output}"
        );
        output
    }

    pub(crate) async fn json(&self, arguments: &str) -> Value {
        let output = self.command(arguments).arg("--json").output().await.unwrap();
        serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("`{arguments}`: {output:?}"))
    }
}

/// A command that keeps running, with its lines.
pub(crate) struct Served {
    pub(crate) process: Process,
    pub(crate) out: Lines<BufReader<ChildStdout>>,
    pub(crate) log: Lines<BufReader<ChildStderr>>,
}

impl Served {
    pub(crate) fn start(command: &mut Command) -> Self {
        let (process, out, log) = Process::start_piped(command);
        Self { process, out, log }
    }

    pub(crate) async fn json(&mut self) -> Value {
        serde_json::from_str(&line_with(&mut self.out, "").await).unwrap()
    }
}

pub(crate) async fn line_with(
    lines: &mut Lines<impl tokio::io::AsyncBufRead + Unpin>,
    part: &str,
) -> String {
    let find = async {
        loop {
            let line = lines.next_line().await.unwrap().expect("the process has ended");
            if line.contains(part) {
                return line;
            }
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(120), find).await.expect(part)
}

pub(crate) fn http() -> reqwest::Client {
    sendoff_outbox::tls::provider().unwrap();
    let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    builder.timeout(std::time::Duration::from_secs(120)).build().unwrap()
}

/// The group `billing`, which rejects every step until it is fixed.
pub(crate) struct Billing {
    pub(crate) running: Running<ConsumerHandle>,
    pub(crate) handled: Handled,
    is_fixed: Arc<AtomicBool>,
}

impl Billing {
    pub(crate) async fn start(world: &World, transport: Transport) -> Self {
        let (handled, is_fixed) = (Handled::default(), Arc::<AtomicBool>::default());
        let shared = (handled.clone(), is_fixed.clone());
        let group = world.group(transport, "billing").await.on(
            move |Message { event, .. }: Message<Step>| {
                let result = match (shared.1.load(Relaxed), event.n % 2) {
                    (true, _) => Ok(_ = shared.0.note(event)),
                    (_, 0) => Err(format!("card {} has expired", event.n)),
                    _ => Err("the <b>bank</b> says no".to_owned()),
                };
                std::future::ready(result.permanent())
            },
        );
        Self { running: Running::consumer(group).await, handled, is_fixed }
    }

    pub(crate) fn fix(&self) {
        self.is_fixed.store(true, Relaxed);
    }
}

/// Each element's field, as text.
pub(crate) fn each<'a>(all: &'a Value, field: &str) -> Vec<&'a str> {
    all.as_array()
        .unwrap_or_else(|| panic!("{all}"))
        .iter()
        .map(|it| it[field].as_str().unwrap())
        .collect()
}
