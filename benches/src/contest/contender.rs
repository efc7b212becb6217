//! The tasks that sendoff and each peer do, in a process of their own. The peers include this file.
//!
//! A task prints `ready` when its timed part begins, and then its figures as a JSON array.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, bail, ensure};
use sendoff::{
    Entry, Event,
    adapter::{PublishError, Publisher, async_trait},
    rabbitmq::RabbitMq,
};
use tokio::{sync::watch, time::sleep};

use crate::workload::{Arrivals, Order, key_of, number_in, rate};

pub(crate) const BACKLOG: usize = 200_000;
/// At 200 a second. The first fifth is a warm-up.
pub(crate) const TRICKLE: usize = 1250;

pub(crate) trait Contender: Sized {
    async fn open(url: &str, is_new: bool) -> Result<Self>;

    /// In one transaction, with the bulk call.
    async fn write(&self, orders: Vec<Order>) -> Result<()>;

    async fn relay(&self, sink: Sink, until: impl Future) -> Result<()>;
}

/// Where a relay's entries go: to RabbitMQ through sendoff's publisher, or only to a check.
#[derive(Clone)]
pub(crate) struct Sink {
    arrivals: Arrivals,
    broker: Option<RabbitMq>,
    count: watch::Sender<usize>,
    times: Option<Arc<Mutex<Vec<f64>>>>,
}

impl Sink {
    pub(crate) fn expecting(count: usize) -> Self {
        Self {
            arrivals: Arrivals::expect(count),
            broker: None,
            count: watch::Sender::new(0),
            times: None,
        }
    }

    /// For a peer, which stores only the payload.
    #[allow(dead_code)]
    pub(crate) async fn take<'a>(&self, payloads: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        if self.broker.is_none() {
            self.note(payloads);
            return Ok(());
        }
        let entry =
            |payload| Entry::raw(Order::TYPE, payload).key(key_of(number_in(payload))).build();
        let entries = payloads.map(entry).collect::<Result<Vec<_>, _>>()?;
        Ok(self.publish(&entries).await.into_iter().collect::<Result<(), _>>()?)
    }

    fn note<'a>(&self, payloads: impl Iterator<Item = &'a [u8]>) {
        let mut count = 0;
        self.arrivals.note(payloads.inspect(|_| count += 1));
        if let Some(times) = &self.times {
            times.lock().expect("no holder panics").extend(std::iter::repeat_n(now(), count));
        }
        self.count.send_modify(|so_far| *so_far += count);
    }

    async fn reach(&self, count: usize) {
        let mut so_far = self.count.subscribe();
        let _ = tokio::time::timeout(Duration::from_secs(300), so_far.wait_for(|it| *it >= count))
            .await;
    }
}

#[async_trait]
impl Publisher for Sink {
    async fn publish(&self, entries: &[Entry]) -> Vec<Result<(), PublishError>> {
        let Some(broker) = &self.broker else {
            self.note(entries.iter().map(Entry::payload));
            return vec![Ok(()); entries.len()];
        };
        // The benchmark checks the queue afterwards.
        let results = broker.publish(entries).await;
        let confirmed = entries.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let count: usize = confirmed.map(|(entry, _)| entries_in(entry)).sum();
        self.count.send_modify(|so_far| *so_far += count);
        results
    }

    fn is_durable(&self) -> bool {
        true
    }
}

fn entries_in(message: &Entry) -> usize {
    let (mut rest, mut count) = (message.content_type().map_or(&[][..], |_| message.payload()), 0);
    while let Some((length, after)) = rest.split_first_chunk() {
        (rest, count) = (&after[u32::from_be_bytes(*length) as usize..], count + 1);
    }
    count.max(1)
}

/// In microseconds, on a clock that processes share.
fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |it| it.as_micros() as f64)
}

pub(crate) async fn compete<C: Contender>(task: &str) -> Result<()> {
    let contender =
        C::open(&std::env::var("DATABASE_URL")?, ["write", "listen", "trickle"].contains(&task))
            .await?;
    let figures = match task {
        "write" => vec![write(&contender).await?],
        "drain" => vec![drain(&contender, None).await?],
        "publish" => vec![drain(&contender, Some(RabbitMq::from_env().await?)).await?],
        // The times of all commits, then those of all arrivals; one half of that; the other.
        "trickle" => listen(&contender, trickle(&contender)).await?,
        "speak" => trickle(&contender).await?,
        "listen" => listen(&contender, async { Ok(Vec::new()) }).await?,
        _ => bail!("no task is named `{task}`"),
    };
    println!("{}", serde_json::to_string(&figures)?);
    // A peer's workers need not end by themselves.
    std::process::exit(0)
}

async fn write(contender: &impl Contender) -> Result<f64> {
    let batch = |first| Vec::from_iter((first..first + 1000).map(Order::new));
    let batches = Vec::from_iter((0..BACKLOG).step_by(1000).map(batch));
    println!("ready");
    let began = Instant::now();
    for orders in batches {
        contender.write(orders).await?;
    }
    Ok(rate(BACKLOG, began))
}

/// From the first entry to the last, so that nobody's start-up counts.
async fn drain(contender: &impl Contender, broker: Option<RabbitMq>) -> Result<f64> {
    let (sink, mut result) = (Sink { broker, ..Sink::expecting(BACKLOG) }, 0.0);
    let all = async {
        sink.reach(1).await;
        let (began, before) = (Instant::now(), *sink.count.borrow());
        println!("ready");
        sink.reach(BACKLOG).await;
        result = rate(BACKLOG - before, began);
    };
    contender.relay(sink.clone(), all).await?;
    ensure!(*sink.count.borrow() == BACKLOG, "{} entries arrived", *sink.count.borrow());
    if sink.broker.is_none() {
        sink.arrivals.check()?;
    }
    Ok(result)
}

async fn trickle(contender: &impl Contender) -> Result<Vec<f64>> {
    let (mut ticks, mut times) = (tokio::time::interval(Duration::from_millis(5)), Vec::new());
    for number in 0..TRICKLE {
        ticks.tick().await;
        contender.write(vec![Order::new(number)]).await?;
        times.push(now());
    }
    sleep(Duration::from_millis(200)).await;
    Ok(times)
}

async fn listen(
    contender: &impl Contender,
    meanwhile: impl Future<Output = Result<Vec<f64>>>,
) -> Result<Vec<f64>> {
    let (arrived, mut times) = (Arc::default(), Ok(Vec::new()));
    let sink = Sink { times: Some(Arc::clone(&arrived)), ..Sink::expecting(TRICKLE) };
    let all = async {
        sleep(Duration::from_secs(1)).await;
        println!("ready");
        times = meanwhile.await;
        sink.reach(TRICKLE).await;
    };
    contender.relay(sink.clone(), all).await?;
    sink.arrivals.check()?;
    Ok([times?, arrived.lock().expect("no holder panics").clone()].concat())
}
