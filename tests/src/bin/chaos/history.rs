//! Gathers what happened, from the application's own tables and from the broker.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tokio_postgres::Client;

use crate::{
    brokers::BareBroker,
    checker::{History, Written},
    setup::Setup,
};

pub(crate) const EFFECT_COLUMNS: &str = "id text NOT NULL, turn bigint DEFAULT nextval('turns'), \
                                         at timestamptz DEFAULT clock_timestamp()";
const BROKER_GROUPS: [&str; 3] = ["ordered", "inbox", "redis"];
const MOST_DUPLICATES: usize = 1500;

pub(crate) async fn create_tables(client: &Client, schema: &str) -> Result<()> {
    let tables = format!(
        "CREATE SCHEMA {schema}; CREATE SEQUENCE turns;
         CREATE TABLE aggregates (key text PRIMARY KEY, n bigint);
         CREATE TABLE written (id text, key text, n bigint, kind text, at timestamptz DEFAULT clock_timestamp());
         CREATE TABLE effects (sink text, {EFFECT_COLUMNS});
         CREATE INDEX ON written (at); CREATE INDEX ON effects (at)"
    );
    Ok(client.batch_execute(&tables).await?)
}

const SEEN: &str = "(SELECT sink, id, turn, at FROM effects UNION ALL SELECT 'ledger', * FROM ledger
                     UNION ALL SELECT 'rebuilt', * FROM rebuilt UNION ALL SELECT 'inline', * FROM inline) seen";

/// How many effects are still due for what was written between two times.
async fn outstanding(client: &Client, from: SystemTime, to: SystemTime) -> Result<i64> {
    let count = format!(
        "SELECT (SELECT count(*) FROM projections WHERE state ? 'rebuild') + count(*) FROM (
             SELECT sink, id FROM written, unnest(CASE
                 WHEN kind = 'fact' THEN '{{ordered,journal,inbox,redis,ledger,rebuilt,inline}}'
                 WHEN kind IN ('note', 'scheduled') THEN '{{ordered,journal,inbox,redis}}'::text[] END) sink
             WHERE at BETWEEN $1 AND $2
             EXCEPT SELECT sink, id FROM {SEEN} WHERE at >= $1) due"
    );
    Ok(client.query_one(&count, &[&from, &to]).await?.get(0))
}

/// Waits until `left` is zero. Returns false if it has not fallen for longer than any recovery takes.
async fn wait_out(setup: &Setup, mut left: impl AsyncFnMut() -> Result<i64>) -> bool {
    let (mut least, mut fell_at) = (i64::MAX, Instant::now());
    while least > 0 && fell_at.elapsed() < setup.pace() * 15 {
        let began = Instant::now();
        if let Ok(now) = left().await
            && now < least
        {
            (least, fell_at) = (now, Instant::now());
        }
        if least > 0 {
            sleep(Duration::from_millis(100).max(began.elapsed() * 3)).await;
        }
    }
    least <= 0
}

/// Waits until writers have committed again, and all since `from` has had every effect.
pub(crate) async fn catch_up(setup: &Setup, from: SystemTime) -> Result<()> {
    let (now, mut to) = (SystemTime::now(), None);
    let left = async || {
        let client = setup.client().await?;
        let fresh = "SELECT min(at) FROM written WHERE at > $1 AND kind = 'fact'";
        to = to.or(client.query_one(fresh, &[&now]).await?.get(0));
        let Some(to) = to else { return Ok(i64::MAX) };
        outstanding(&client, from, to).await
    };
    ensure!(wait_out(setup, left).await, "it never caught up; see the logs in {:?}", setup.folder);
    Ok(())
}

/// Stops the writers, waits for everything else, and sends duplicates.
pub(crate) async fn gather(setup: &Setup, redis_lost_at: SystemTime) -> Result<History> {
    let (client, calm, mut stalls) = (setup.client().await?, SystemTime::now(), Vec::new());
    println!("waiting for everything to arrive");
    let is_quiet = "SELECT (count(*) = 0)::int::bigint FROM written WHERE at > $1";
    if !wait_out(setup, async || Ok(client.query_one(is_quiet, &[&calm]).await?.get(0))).await {
        stalls.push("the writers commit nothing");
    }
    // It waits for open transactions, and fails all later ones.
    client.batch_execute("ALTER TABLE written ADD CHECK (false) NOT VALID").await?;
    let (beginning, end) = (SystemTime::UNIX_EPOCH, SystemTime::now());
    if !wait_out(setup, async || outstanding(&client, beginning, end).await).await {
        stalls.push("an effect or a rebuild is outstanding");
    }

    let broker = BareBroker::connect(setup).await?;
    let (written, mut kept) = (written(&client).await?, HashMap::new());
    let count = |kind| written.values().filter(|it| it.kind == kind).count();
    let due = (count("unsendable") + count("poison") * (BROKER_GROUPS.len() + 1)) as i64;
    let unkept = async || {
        note_kept(&client, &broker, &mut kept).await?;
        Ok(due - kept.values().map(HashSet::len).sum::<usize>() as i64)
    };
    wait_out(setup, unkept).await;

    let tap = broker.take_tap().await?;
    let remembered = remembered(setup, &client, redis_lost_at).await?;
    let is_good = |it: &&Value| written.get(&id_of(it)).is_some_and(|it| it.kind != "poison");
    if stalls.is_empty() && !send_duplicates(setup, &broker, tap.iter().filter(is_good)).await? {
        stalls.push("duplicates are not acknowledged");
    }
    let mut seen = HashMap::from([("broker".to_owned(), Vec::from_iter(tap.iter().map(id_of)))]);
    for row in client.query(&format!("SELECT sink, id FROM {SEEN} ORDER BY turn"), &[]).await? {
        seen.entry(row.get(0)).or_default().push(row.get(1));
    }
    seen.entry("redis again".to_owned()).or_default().retain(|id| remembered.contains(id));
    let early = "SELECT id FROM written w JOIN effects e USING (id)
                 WHERE kind = 'scheduled' AND e.at < w.at + interval '500 ms'";
    let early = Vec::from_iter(client.query(early, &[]).await?.iter().map(|row| row.get(0)));
    Ok(History { written, seen, kept, early, stalls })
}

async fn written(client: &Client) -> Result<HashMap<String, Written>> {
    let rows = client.query("SELECT id, key, n, kind FROM written", &[]).await?;
    let read = |row: &tokio_postgres::Row| {
        (row.get(0), Written { key: row.get(1), n: row.get(2), kind: row.get(3) })
    };
    Ok(rows.iter().map(read).collect())
}

async fn note_kept(
    client: &Client,
    broker: &BareBroker,
    kept: &mut HashMap<String, HashSet<String>>,
) -> Result<()> {
    for group in BROKER_GROUPS {
        let letters = broker.dead_letters(group).await?;
        kept.entry(group.to_owned()).or_default().extend(letters.iter().map(id_of));
    }
    let held = "SELECT CASE follower WHEN 'default' THEN 'broker' ELSE 'journal' END, id
                FROM held JOIN entries USING (seq)
                WHERE last_error IS NOT NULL AND (dead OR topic = 'unsendable')";
    for row in client.query(held, &[]).await? {
        kept.entry(row.get(0)).or_default().insert(row.get(1));
    }
    Ok(())
}

fn acks(setup: &Setup, group: &str, are_duplicates: bool) -> Result<HashSet<String>> {
    let (lines, prefix) =
        (std::fs::read_to_string(setup.acks())?, format!("{group} {are_duplicates} "));
    Ok(lines.lines().filter_map(|line| Some(line.strip_prefix(&prefix)?.to_owned())).collect())
}

/// What the group on Redis has handled and acknowledged since that last lost its data.
async fn remembered(
    setup: &Setup,
    client: &Client,
    lost_at: SystemTime,
) -> Result<HashSet<String>> {
    let since = "SELECT id FROM effects WHERE sink = 'redis' GROUP BY id HAVING min(at) > $1";
    let rows = client.query(since, &[&lost_at]).await?;
    Ok(&HashSet::from_iter(rows.iter().map(|row| row.get(0))) & &acks(setup, "redis", false)?)
}

/// Of the latest envelopes. Returns whether each group has acknowledged them.
async fn send_duplicates(
    setup: &Setup,
    broker: &BareBroker,
    envelopes: impl DoubleEndedIterator<Item = &Value>,
) -> Result<bool> {
    let mut sent = HashSet::new();
    for envelope in envelopes.rev().take(MOST_DUPLICATES).filter(|it| sent.insert(id_of(it))) {
        let mut envelope = envelope.clone();
        envelope["payload"]["again"] = true.into();
        broker.publish(&envelope).await?;
    }
    println!("{} duplicates were sent to each group", sent.len());
    let left = |group: &&str| Ok(sent.len() as i64 - acks(setup, group, true)?.len() as i64);
    Ok(wait_out(setup, async || BROKER_GROUPS.iter().map(left).sum()).await)
}

fn id_of(envelope: &Value) -> String {
    envelope["id"].as_str().unwrap_or_default().to_owned()
}
