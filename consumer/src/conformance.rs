//! The suites for [`Claimer`], and for [`Publisher`] with [`Subscriber`].

use std::{collections::BTreeSet, time::Duration};

use sendoff_outbox::{
    Entry, PublishError, Publisher,
    conformance::{LONG, eventually},
};
use tokio::time::timeout;

use crate::{
    Cause, Claim, Claimer, Deliveries, Delivery, Reason, Subscriber, Subscription, Ticket,
};

const BRIEF: Duration = Duration::from_millis(20);

/// Checks a claimer that knows of no entry yet.
pub async fn claimer(claimer: &impl Claimer) {
    a_claim_has_one_holder_until_it_is_done(claimer).await;
    a_lapsed_lease_passes_on_and_is_counted(claimer).await;
    success_is_forgotten_in_time(claimer).await;
    one_of_many_concurrent_claims_wins(claimer).await;
}

fn tickets<const N: usize>(key: &str) -> [Ticket; N] {
    std::array::from_fn(|owner| Ticket {
        key: format!("group#{key}"),
        owner: format!("owner:{owner}"),
    })
}

async fn a_claim_has_one_holder_until_it_is_done(claimer: &impl Claimer) {
    let [first, second] = &tickets("held");
    let claim = async |ticket| claimer.claim(ticket, LONG, 0).await.unwrap();
    assert_eq!([claim(first).await, claim(first).await], [Claim::Acquired; 2]);
    assert_eq!(claim(second).await, Claim::Busy);
    assert_holds_nothing(claimer, second).await;

    assert!(claimer.release(first).await.unwrap());
    assert_eq!(claim(second).await, Claim::Acquired);
    assert!(claimer.renew(second, LONG).await.unwrap());
    assert!(claimer.commit(second, LONG).await.unwrap());
    assert_holds_nothing(claimer, second).await;
    assert_eq!([claim(first).await, claim(second).await], [Claim::Done; 2]);
}

async fn a_lapsed_lease_passes_on_and_is_counted(claimer: &impl Claimer) {
    let [first, second, third] = &tickets("lapsed");
    let once_free = async |ticket, tolerated| {
        let claim = async || Some(claimer.claim(ticket, BRIEF, tolerated).await.unwrap());
        eventually("the lease lapses", async || claim().await.filter(|claim| *claim != Claim::Busy))
            .await
    };
    assert_eq!(once_free(first, 0).await, Claim::Acquired);
    assert_eq!(once_free(second, 0).await, Claim::Abandoned(1));
    assert_eq!(once_free(second, 1).await, Claim::Acquired);
    assert_holds_nothing(claimer, first).await;
    assert_eq!(once_free(third, 1).await, Claim::Abandoned(2));

    assert!(
        claimer.renew(second, LONG).await.unwrap(),
        "a lapsed lease that nobody took can be renewed"
    );
    assert_eq!(claimer.claim(third, LONG, 9).await.unwrap(), Claim::Busy);
    assert!(claimer.release(second).await.unwrap());
    assert_eq!(once_free(third, 0).await, Claim::Acquired, "a release forgets abandoned leases");
}

async fn success_is_forgotten_in_time(claimer: &impl Claimer) {
    let [first, second] = &tickets("forgotten");
    assert!(claimer.commit(first, BRIEF).await.unwrap(), "a commit outlives the loss of its lease");
    let claim =
        async || (claimer.claim(second, LONG, 0).await.unwrap() == Claim::Acquired).then_some(());
    eventually("the success is forgotten", claim).await;
}

async fn one_of_many_concurrent_claims_wins(claimer: &impl Claimer) {
    let tickets: [_; 50] = tickets("contended");
    let claims = futures_util::future::try_join_all(
        tickets.iter().map(|ticket| claimer.claim(ticket, LONG, 0)),
    );
    assert_eq!(claims.await.unwrap().iter().filter(|claim| **claim == Claim::Acquired).count(), 1);
}

async fn assert_holds_nothing(claimer: &impl Claimer, ticket: &Ticket) {
    assert!(!claimer.renew(ticket, LONG).await.unwrap());
    assert!(!claimer.commit(ticket, LONG).await.unwrap());
    assert!(!claimer.release(ticket).await.unwrap());
}

/// Checks a broker that has no groups yet.
pub async fn broker(broker: &(impl Publisher + Subscriber)) {
    each_group_gets_its_topics_and_no_others(broker).await;
    replicas_share_a_group_within_their_prefetch(broker).await;
    only_an_ack_ends_a_message(broker).await;
    a_dead_letter_keeps_its_cause_and_returns_to_its_group(broker).await;
}

fn entry(topic: &str, id: &str) -> Entry {
    Entry::raw(topic, "{ \"odd\" :1 }").id(id).key(id).metadata("a", "b").build().unwrap()
}

async fn send(broker: &impl Publisher, topic: &str, ids: &[&str]) {
    let entries: Vec<_> = ids.iter().map(|id| entry(topic, id)).collect();
    assert_eq!(broker.publish(&entries).await, vec![Ok(()); ids.len()]);
}

async fn subscribe(
    broker: &impl Subscriber,
    group: &str,
    topic: &str,
    prefetch: u16,
) -> Box<dyn Deliveries> {
    broker.subscribe(&Subscription::new(group, [topic], prefetch)).await.unwrap()
}

async fn next(deliveries: &mut Box<dyn Deliveries>) -> (Entry, Delivery) {
    let delivery =
        timeout(Duration::from_secs(60), deliveries.next()).await.expect("no delivery").unwrap();
    (Entry::from_envelope(&delivery.topic, &delivery.body).unwrap(), delivery)
}

/// Proves that nothing else is waiting: a message sent now is the next to arrive.
async fn assert_drained(
    broker: &impl Publisher,
    topic: &str,
    deliveries: &mut Box<dyn Deliveries>,
) {
    send(broker, topic, &["last"]).await;
    let (entry, delivery) = next(deliveries).await;
    assert_eq!(entry.id(), "last");
    delivery.acker.ack().await.unwrap();
}

async fn each_group_gets_its_topics_and_no_others(broker: &(impl Publisher + Subscriber)) {
    broker.setup(&Subscription::new("early", ["fan"], 10)).await.unwrap();
    let late = subscribe(broker, "late", "fan", 10).await;
    let mut other = subscribe(broker, "other", "fan.other", 10).await;

    let entries = [entry("fan.unbound", "u1"), entry("fan", "f1"), entry("fan.unbound", "u2")];
    let unroutable = Err(PublishError::Unroutable);
    assert_eq!(broker.publish(&entries).await, [unroutable.clone(), Ok(()), unroutable]);
    for mut deliveries in [late, subscribe(broker, "early", "fan", 10).await] {
        let (entry, delivery) = next(&mut deliveries).await;
        assert_eq!((&entry, &*delivery.topic, delivery.redeliveries), (&entries[1], "fan", 0));
    }
    assert_drained(broker, "fan.other", &mut other).await;
}

async fn replicas_share_a_group_within_their_prefetch(broker: &(impl Publisher + Subscriber)) {
    let mut replicas = [
        subscribe(broker, "shared", "share", 2).await,
        subscribe(broker, "shared", "share", 2).await,
    ];
    send(broker, "share", &["1", "2", "3", "4"]).await;
    let (mut ids, mut unsettled) = (BTreeSet::new(), Vec::new());
    for replica in [0, 0, 1, 1] {
        let (entry, delivery) = next(&mut replicas[replica]).await;
        ids.insert(entry.id().to_owned());
        unsettled.push(delivery);
    }
    assert_eq!(ids.len(), 4);

    replicas[0].stop_intake().await.unwrap();
    for delivery in unsettled.into_iter().rev() {
        delivery.acker.ack().await.unwrap();
    }
    assert_drained(broker, "share", &mut replicas[1]).await;
}

async fn only_an_ack_ends_a_message(broker: &(impl Publisher + Subscriber)) {
    let mut deliveries = subscribe(broker, "stubborn", "again", 10).await;
    send(broker, "again", &["kept"]).await;
    next(&mut deliveries).await.1.acker.requeue().await.unwrap();
    drop(next(&mut deliveries).await);
    let (_, unsettled) = next(&mut deliveries).await;
    assert_eq!(unsettled.redeliveries, 2);

    // Acknowledging a later message must not take the earlier one along.
    assert_drained(broker, "again", &mut deliveries).await;
    deliveries.close().await.unwrap();
    assert!(unsettled.acker.ack().await.is_err());

    let mut deliveries = subscribe(broker, "stubborn", "again", 10).await;
    let (entry, delivery) = next(&mut deliveries).await;
    assert_eq!(entry.id(), "kept");
    delivery.acker.ack().await.unwrap();
    deliveries.close().await.unwrap();
    assert_drained(broker, "again", &mut subscribe(broker, "stubborn", "again", 10).await).await;
}

async fn a_dead_letter_keeps_its_cause_and_returns_to_its_group(
    broker: &(impl Publisher + Subscriber),
) {
    let mut failing = subscribe(broker, "failing", "poison", 10).await;
    let mut healthy = subscribe(broker, "healthy", "poison", 10).await;
    send(broker, "poison", &["bad"]).await;
    next(&mut healthy).await.1.acker.ack().await.unwrap();
    let (_, Delivery { body, acker, .. }) = next(&mut failing).await;
    acker.reject(&Cause::new(Reason::RetryExhausted, "it bröke", 4)).await.unwrap();

    for _looking_changes_nothing in 0..2 {
        let look = async || broker.dead_letters("failing", 10).await.unwrap().pop();
        let letter = eventually("the dead letter shows", look).await;
        let told =
            (&*letter.topic, &*letter.group, &*letter.reason, &*letter.error, letter.attempts);
        assert_eq!(told, ("poison", "failing", "retry_exhausted", "it bröke", 4));
        assert!(letter.body == *body && letter.failed_at.is_some());
    }

    let redrive =
        async || Some(broker.redrive("failing").await.unwrap()).filter(|&count| count > 0);
    assert_eq!(eventually("the dead letter is redriven", redrive).await, 1);
    let (_, redriven) = next(&mut failing).await;
    assert_eq!((&redriven.body, &*redriven.topic, redriven.redeliveries), (&body, "poison", 0));
    assert!(broker.dead_letters("failing", 10).await.unwrap().is_empty());
    assert_drained(broker, "poison", &mut healthy).await;
}
