//! What an operator waits for, through the real command: on a large journal, and on a small one.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use sendoff::{
    Entry, Relay, Start,
    adapter::{PublishError, Publisher, RelayStore, async_trait},
    postgres::{Postgres, Sqlx},
    projection::{Coordinator, Projection},
};
use tokio::sync::OnceCell;

use super::alternate;
use crate::{database, workload::Order};

/// Two entries for each key, a hundred tenants and ten topics. The 25 entries of the tenant `rare`, and of
/// the key `spread`, lie evenly over the journal.
const FILL: &str = "
    INSERT INTO entries (seq, occurred_at, created_at, version, id, event_type, topic, key, principal, payload)
    SELECT nextval('entries_seq'), at, at, 1, 'evt-' || n + 100, 'order.placed', 'order.' || n / 2 % 10,
           CASE WHEN n % ($3::bigint / 25) = 7 THEN 'spread' ELSE 'order-' || n / 2 END,
           json_build_object('tenantId', CASE WHEN n % ($3::bigint / 25) = 9 THEN 'rare' ELSE 't' || n % 101 END),
           convert_to(to_json(repeat('x', 254))::text, 'UTF8')
    FROM generate_series($1::bigint, $2::bigint) n,
         LATERAL (SELECT timestamptz '2020-01-01Z' + n * interval '1 s' AS at) time";

#[derive(Clone, Copy)]
pub(super) enum Question {
    Command(&'static str),
    Page(&'static str),
}

/// Refuses one entry in a hundred, so that it is dead, and the next one is held behind it.
#[derive(Clone)]
struct Picky;

#[async_trait]
impl Publisher for Picky {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        let refusal = |it: &Entry| PublishError::Invalid(format!("{} is too large", it.id()));
        entries
            .iter()
            .map(|it| if it.id().ends_with("02") { Err(refusal(it)) } else { Ok(()) })
            .collect()
    }

    fn is_durable(&self) -> bool {
        true
    }
}

async fn fill(schema: &str, entries: i64) -> Result<()> {
    let (url, client) = (std::env::var("DATABASE_URL")?, database::connect().await?);
    let (store, held) =
        (Postgres::builder(&url).schema(schema).connect().await?, entries as u64 / 50);
    store.migrate().await?;
    client.batch_execute(&format!("SET search_path = {schema}")).await?;
    if client.query_one("SELECT count(*) FROM held", &[]).await?.get::<_, i64>(0) > 0 {
        return Ok(());
    }
    let ignore = async |_: sendoff::Message<Order>| anyhow::Ok(());
    let projection: Projection<Sqlx> =
        Projection::side_effects("behind", Start::Now).on(ignore).into();
    drop(
        Coordinator::builder(&store, sqlx::PgPool::connect(&url).await?, projection)
            .build()
            .await?,
    );
    for first in (0..entries).step_by(50_000) {
        client.execute(FILL, &[&first, &(first + 49_999), &entries]).await?;
    }
    let relay = Relay::builder(&store, &Picky).max_attempts(1).build().await?;
    let drained = async {
        while store.status("default").await.is_ok_and(|it| it.pending + it.claiming > it.dead) {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    relay.run_until(drained).await?;
    while store.keep_up().await? {}
    let count: i64 = client.query_one("SELECT count(*) FROM held", &[]).await?.get(0);
    ensure!(count as u64 == held, "{count} entries are held");
    database::settle(&client).await
}

/// Fills both journals, and returns the command's path.
async fn prepare() -> Result<PathBuf> {
    // Apart from this program, whose features it would change.
    let build = ["build", "--locked", "--quiet", "--release", "-p", "sendoff-cli"];
    ensure!(
        Command::new(env!("CARGO")).args(build).status()?.success(),
        "the command does not build"
    );
    fill("small", 50_000).await?;
    fill("large", 5_000_000).await?;
    Ok(std::env::current_exe()?.with_file_name("sendoff"))
}

pub(super) async fn run(question: Question) -> Result<[f64; 2]> {
    static BINARY: OnceCell<PathBuf> = OnceCell::const_new();
    let binary = BINARY.get_or_try_init(prepare).await?;
    let sendoff = |schema, arguments: &str| {
        let mut command = Command::new(binary);
        command.args(arguments.split(' ')).args(["--schema", schema, "--broker", "rabbitmq"]);
        command
    };
    let path = match question {
        Question::Page(path) => path,
        Question::Command(arguments) => {
            let ask = |schema| {
                timed(|| {
                    let status = sendoff(schema, arguments).output()?.status;
                    status.success().then_some(()).with_context(|| format!("`{arguments}` failed"))
                })
            };
            return alternate(21, async || ask("large"), async || ask("small")).await;
        }
    };
    let serve =
        |schema| sendoff(schema, "dashboard --port 0 --json").stdout(Stdio::piped()).spawn();
    let (mut dashboards, mut addresses) = ([serve("large")?, serve("small")?], Vec::new());
    let mut measure = async || {
        for dashboard in &mut dashboards {
            let line = BufReader::new(dashboard.stdout.take().context("no output")?).lines().next();
            let started: serde_json::Value = serde_json::from_str(&line.context("no address")??)?;
            addresses.push(started["url"].as_str().unwrap_or_default().replace("http://", ""));
        }
        let ask = |side: usize| timed(|| get(&addresses[side], path));
        alternate(21, async || ask(0), async || ask(1)).await
    };
    let rates = measure().await;
    dashboards.iter_mut().try_for_each(|it| it.kill().and_then(|()| it.wait()).map(drop))?;
    rates
}

fn get(address: &str, path: &str) -> Result<()> {
    let (mut socket, mut page) = (TcpStream::connect(address)?, String::new());
    socket.write_all(format!("GET {path} HTTP/1.0\r\nhost: localhost\r\n\r\n").as_bytes())?;
    socket.read_to_string(&mut page)?;
    ensure!(
        page.starts_with("HTTP/1.0 200") && !page.contains("None in the part"),
        "{path} failed"
    );
    Ok(())
}

fn timed(ask: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    ask().map(|()| 1.0 / began.elapsed().as_secs_f64())
}
