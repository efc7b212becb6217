//! The layer alone, under paused time.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use async_trait::async_trait;
use sendoff::{
    BoxError, ClaimPolicy, ConsumerBase, ConsumerBaseBuilder, DeliveryOutcome,
    Disposition::{self, Ack, Reject, Requeue},
    DurabilityMode, Entry, Error, Permanent, Principal, Reason, SettlementResult,
    adapter::{Claim, Claimer, Ticket},
    layers::{GuardLayer, RetryLayer},
    memory::MemoryClaimer,
};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};

const LEASE: Duration = Duration::from_secs(30);

/// A claimer that can be switched off.
#[derive(Clone, Default)]
struct Flaky {
    inner: MemoryClaimer,
    is_down: Arc<AtomicBool>,
    calls: Arc<AtomicU32>,
}

impl Flaky {
    fn reach(&self) -> Result<&MemoryClaimer, Error> {
        self.calls.fetch_add(1, Relaxed);
        if self.is_down.load(Relaxed) {
            Err(Error::unreachable("the claimer", "down"))
        } else {
            Ok(&self.inner)
        }
    }
}

#[async_trait]
impl Claimer for Flaky {
    async fn claim(
        &self,
        ticket: &Ticket,
        lease: Duration,
        tolerated: u32,
    ) -> Result<Claim, Error> {
        self.reach()?.claim(ticket, lease, tolerated).await
    }
    async fn renew(&self, ticket: &Ticket, lease: Duration) -> Result<bool, Error> {
        self.reach()?.renew(ticket, lease).await
    }
    async fn commit(&self, ticket: &Ticket, remember: Duration) -> Result<bool, Error> {
        self.reach()?.commit(ticket, remember).await
    }
    async fn release(&self, ticket: &Ticket) -> Result<bool, Error> {
        self.reach()?.release(ticket).await
    }
    async fn note(&self, key: &str) -> Result<Option<String>, Error> {
        self.reach()?.note(key).await
    }
    async fn set_note(
        &self,
        key: &str,
        note: Option<&str>,
        keep: Option<Duration>,
    ) -> Result<(), Error> {
        self.reach()?.set_note(key, note, keep).await
    }
    fn is_durable(&self) -> bool {
        false
    }
}

#[derive(Clone, Default)]
struct Rig {
    claimer: Flaky,
    calls: Arc<AtomicU32>,
    results: Arc<Mutex<Vec<SettlementResult>>>,
}

impl Rig {
    fn base(&self) -> ConsumerBaseBuilder {
        let results = self.results.clone();
        ConsumerBase::builder("group", self.claimer.clone())
            .durability(DurabilityMode::Demo)
            .on_settled(move |settled| results.lock().unwrap().push(settled.result))
    }

    /// Delivers the one entry to a handler that is told which call this is.
    async fn run<F, E>(
        &self,
        base: ConsumerBaseBuilder,
        handler: impl Fn(u32) -> F + Send + 'static,
    ) -> DeliveryOutcome
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let calls = self.calls.clone();
        let service = base
            .build()
            .unwrap()
            .layer(service_fn(move |_| handler(calls.fetch_add(1, Relaxed) + 1)));
        let Ok(outcome) = service.oneshot(entry()).await;
        outcome
    }

    async fn succeed(&self, base: ConsumerBaseBuilder) -> Disposition {
        settle(self.run(base, async |_| Ok::<_, BoxError>(())).await).await
    }

    fn calls(&self) -> u32 {
        self.calls.load(Relaxed)
    }
}

fn entry() -> Entry {
    Entry::raw("t", "{}").id("the-one").build().unwrap()
}

async fn settle(outcome: DeliveryOutcome) -> Disposition {
    let mut told = None;
    let answer = |disposition| {
        told = Some(disposition);
        async { Ok::<_, Error>(()) }
    };
    outcome.settle(answer).await.unwrap();
    told.unwrap()
}

fn cause(outcome: &DeliveryOutcome) -> (Reason, &str, u32) {
    outcome.cause().map(|cause| (cause.reason, &*cause.error, cause.attempts)).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_success_is_remembered_for_a_day() {
    let rig = Rig::default();
    for (wait_hours, calls) in [(0, 1), (23, 1), (2, 2)] {
        sleep(Duration::from_secs(wait_hours * 3600)).await;
        assert_eq!((rig.succeed(rig.base()).await, rig.calls()), (Ack, calls));
    }
}

#[tokio::test(start_paused = true)]
async fn three_retries_back_off_and_then_reject_and_release() {
    let (rig, began, rejects) = (Rig::default(), Instant::now(), Arc::new(AtomicU32::new(0)));
    let count = rejects.clone();
    let base = rig.base().on_rejected(move |_| _ = count.fetch_add(1, Relaxed));
    let outcome = rig.run(base, async |call| Err(format!("failure {call}"))).await;
    assert_eq!(cause(&outcome), (Reason::RetryExhausted, "failure 4", 4));
    assert!((5.25..=7.1).contains(&began.elapsed().as_secs_f64()), "1, 2 and 4 s, less jitter");
    assert_eq!((settle(outcome).await, rejects.load(Relaxed)), (Reject, 1));

    assert_eq!((rig.succeed(rig.base()).await, rig.calls()), (Ack, 5));
    assert_eq!(
        *rig.results.lock().unwrap(),
        [SettlementResult::RetryExhausted, SettlementResult::Success]
    );
}

#[tokio::test(start_paused = true)]
async fn a_permanent_error_is_found_however_it_is_wrapped() {
    let expired = || Err::<(), _>("expired").permanent();
    let rig = Rig::default();
    let plain = rig.run(rig.base(), move |_| async move { expired() }).await;
    assert_eq!(cause(&plain), (Reason::HandlerReject, "expired", 1));
    settle(plain).await;
    let boxed = rig.run(rig.base(), move |_| async move { anyhow::Ok(expired()?) }).await;
    assert_eq!(cause(&boxed), (Reason::HandlerReject, "expired", 1));
    settle(boxed).await;
    let explained =
        rig.run(rig.base(), move |_| async move { expired().context("charging") }).await;
    assert_eq!(cause(&explained), (Reason::HandlerReject, "charging: expired", 1));
}

#[tokio::test(start_paused = true)]
async fn panics_and_hangs_are_failed_attempts() {
    let rig = Rig::default();
    let handler = |call| {
        assert!(call != 1, "before the future");
        async move {
            assert!(call != 2, "in the future");
            std::future::pending::<Result<(), BoxError>>().await
        }
    };
    let outcome = rig.run(rig.base().retries(1), handler).await;
    assert_eq!(cause(&outcome), (Reason::RetryExhausted, "the handler panicked: in the future", 2));
    settle(outcome).await;
    let outcome = rig.run(rig.base().retries(0), handler).await;
    assert_eq!(cause(&outcome), (Reason::RetryExhausted, "the handler did not finish in 60s", 1));
}

#[tokio::test(start_paused = true)]
async fn a_copy_waits_while_a_slow_handler_renews_its_lease_and_runs_only_if_that_fails() {
    for (first_result, calls) in [(Ok(()), 1), (Err("no"), 2)] {
        let rig = Rig::default();
        let slow = move |_| async move {
            sleep(3 * LEASE).await;
            first_result
        };
        let first = async {
            settle(rig.run(rig.base().retries(0).handler_timeout(4 * LEASE), slow).await).await
        };
        let copy = async {
            sleep(Duration::from_secs(1)).await;
            (rig.succeed(rig.base()).await, Instant::now())
        };
        let began = Instant::now();
        let (_, (disposition, settled_at)) = tokio::join!(first, copy);
        assert_eq!((disposition, rig.calls()), (Ack, calls));
        assert!(settled_at - began >= 3 * LEASE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_lost_its_lease_is_refused_and_never_acknowledged() {
    let rig = Rig::default();
    let frozen = rig.run(rig.base(), async |_| Ok::<_, BoxError>(())).await;
    assert_eq!((rig.succeed(rig.base()).await, rig.calls()), (Ack, 2));
    assert_eq!(settle(frozen).await, Requeue);
    assert_eq!(rig.results.lock().unwrap()[1], SettlementResult::CommitFailed);
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_cancelled_when_its_lease_cannot_be_renewed() {
    let rig = Rig::default();
    let is_down = rig.claimer.is_down.clone();
    let handler = move |_| {
        is_down.store(true, Relaxed);
        std::future::pending::<Result<(), BoxError>>()
    };
    let outcome = rig.run(rig.base(), handler).await;
    assert_eq!((outcome.disposition(), cause(&outcome).0), (Requeue, Reason::LeaseLost));
}

#[tokio::test(start_paused = true)]
async fn without_a_claimer_failing_closed_waits_and_failing_open_runs() {
    let rig = Rig::default();
    rig.claimer.is_down.store(true, Relaxed);
    assert_eq!((rig.succeed(rig.base()).await, rig.calls()), (Requeue, 0));
    assert!(rig.claimer.calls.load(Relaxed) < 100, "five minutes of waiting is no busy loop");
    assert_eq!(
        (rig.succeed(rig.base().claim_policy(ClaimPolicy::FailOpen)).await, rig.calls()),
        (Ack, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn the_claim_is_committed_before_the_ack_so_a_failed_ack_repeats_nothing() {
    let rig = Rig::default();
    let outcome = rig.run(rig.base(), async |_| Ok::<_, BoxError>(())).await;
    assert_eq!(
        outcome.settle(async |_| Err("the channel closed")).await,
        Err("the channel closed")
    );
    assert_eq!((rig.succeed(rig.base()).await, rig.calls()), (Ack, 1));
    assert_eq!(rig.results.lock().unwrap()[0], SettlementResult::AckFailed);
}

#[tokio::test(start_paused = true)]
async fn middleware_runs_per_attempt_in_the_entrys_context_and_may_make_it_wait() {
    let (rig, seen) = (Rig::default(), Arc::new(Mutex::new(Vec::new())));
    let note = seen.clone();
    let service = ServiceBuilder::new()
        .layer(rig.base().retries(1).build().unwrap())
        // Not `Clone`, and slower than the handler's timeout.
        .rate_limit(1, Duration::from_secs(600))
        .map_request(move |entry| {
            note.lock().unwrap().push(Principal::current().subject_id().map(str::to_owned));
            entry
        })
        .service_fn(async |_| Err::<(), _>("no"));
    let entry = Principal::new("writer").unwrap().scope(async { entry() }).await;
    let Ok(outcome) = Principal::new("ambient").unwrap().scope(service.oneshot(entry)).await;
    assert_eq!(cause(&outcome), (Reason::RetryExhausted, "no", 2));
    assert_eq!(*seen.lock().unwrap(), [Some("writer".to_owned()), Some("writer".to_owned())]);
}

#[tokio::test(start_paused = true)]
async fn the_layers_also_work_in_a_stack_of_ones_own() {
    let service = ServiceBuilder::new()
        .layer(Rig::default().base().build().unwrap().claim_layer())
        .layer(RetryLayer::new(2, sendoff_tests::QUICK))
        .layer(GuardLayer::new(LEASE))
        .service_fn(|_| async { Err::<(), _>("€\0".repeat(500_000)) });
    let Ok(outcome) = service.oneshot(entry()).await;
    assert_eq!(cause(&outcome), (Reason::RetryExhausted, &*"€ ".repeat(250), 3));
}
