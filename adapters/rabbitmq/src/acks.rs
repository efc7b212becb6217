//! Settles a channel's deliveries, with one frame for all that are next in line.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use lapin::{
    Channel,
    options::{BasicAckOptions, BasicRejectOptions},
};
use tokio::sync::{mpsc, oneshot};

use crate::RabbitMq;

pub(crate) struct Settlement {
    pub(crate) tag: u64,
    pub(crate) requeue: bool,
    pub(crate) written: Option<oneshot::Sender<Result<(), String>>>,
}

/// The queue needs no bound of its own: it holds one item per delivery, and prefetch bounds those.
pub(crate) async fn keep_settling(
    broker: RabbitMq,
    channel: Channel,
    mut queue: mpsc::UnboundedReceiver<Settlement>,
) {
    let (mut unsettled, mut batch) = (Unsettled::default(), Vec::new());
    // Acks that are ahead of their turn sit out one round, in which the gap usually closes.
    let mut sat_out = 0;
    while sat_out > 0 || queue.recv_many(&mut batch, usize::MAX).await > 0 {
        // Tasks that were woken together with the first get to add theirs.
        tokio::task::yield_now().await;
        batch.extend(std::iter::from_fn(|| queue.try_recv().ok()));
        batch[sat_out..].iter().for_each(|settlement| unsettled.remove(settlement.tag));
        let first = unsettled.first();
        let early: Vec<_> =
            batch.extract_if(sat_out.., |it| !it.requeue && it.tag > first).collect();

        let result = broker.0.receiver.run(write(&channel, &batch, first)).await;
        let result = result.map_err(|error| error.to_string());
        for written in batch.drain(..).filter_map(|settlement| settlement.written) {
            let _ = written.send(result.clone());
        }
        (sat_out, batch) = (early.len(), early);
        // A requeue that was not written would be swept up by a later ack of all before it.
        if result.is_err() {
            drop(queue);
            let _ = broker.0.receiver.run(channel.close(200, "settling failed".into())).await;
            return;
        }
    }
}

async fn write(channel: &Channel, batch: &[Settlement], first_unsettled: u64) -> lapin::Result<()> {
    let tags = |requeue| batch.iter().filter(move |s| s.requeue == requeue).map(|s| s.tag);
    // `reject`, because from RabbitMQ 4.3 a `nack` does not count as a delivery.
    try_join_all(
        tags(true).map(|tag| channel.basic_reject(tag, BasicRejectOptions { requeue: true })),
    )
    .await?;
    let all_up_to = tags(false).filter(|&tag| tag < first_unsettled).max().map(|tag| (tag, true));
    let singles = tags(false).filter(|&tag| tag > first_unsettled).map(|tag| (tag, false));
    let acks = all_up_to.into_iter().chain(singles);
    try_join_all(acks.map(|(tag, multiple)| channel.basic_ack(tag, BasicAckOptions { multiple })))
        .await
        .map(drop)
}

/// Relies on a channel's delivery tags counting up from 1.
#[derive(Default)]
struct Unsettled {
    highest_settled: u64,
    below_that: BTreeSet<u64>,
}

impl Unsettled {
    fn remove(&mut self, tag: u64) {
        self.below_that.remove(&tag);
        self.below_that.extend(self.highest_settled + 1..tag);
        self.highest_settled = self.highest_settled.max(tag);
    }

    fn first(&self) -> u64 {
        self.below_that.first().copied().unwrap_or(self.highest_settled + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_unsettled_tag_waits_for_a_slow_delivery() {
        let mut unsettled = Unsettled::default();
        let firsts = [2, 4, 1, 5, 3].map(|tag| {
            unsettled.remove(tag);
            unsettled.first()
        });
        assert_eq!(firsts, [1, 1, 3, 3, 6]);
    }
}
