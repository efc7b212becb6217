//! Context, traces and metrics. Each test runs on one thread, where its subscriber is the default.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use opentelemetry::{
    metrics::MeterProvider,
    trace::{SpanKind, TracerProvider},
};
use opentelemetry_sdk::{
    metrics::{InMemoryMetricExporter, SdkMeterProvider},
    trace::{InMemorySpanExporter, Sampler, SdkTracerProvider},
};
use sendoff::{
    DirectEmitter, Entry, Error, FailurePolicy, Measurement, Message, Metrics, Observability,
    Principal,
    adapter::{Journal, Progress, RelayStore},
    entity::Created,
    projection::{Projection, Reducer},
    rabbitmq::RabbitMq,
};
use sendoff_tests::{Handled, Recorder, Running, Step, World, servers, step, steps, until};
use tracing::{Instrument, span, subscriber::DefaultGuard};
use tracing_subscriber::{
    Layer,
    filter::{LevelFilter, Targets},
    layer::{Context, SubscriberExt},
};

fn export_spans(root_sampler: Sampler) -> (InMemorySpanExporter, DefaultGuard) {
    let exporter = InMemorySpanExporter::default();
    let provider =
        SdkTracerProvider::builder().with_sampler(Sampler::ParentBased(Box::new(root_sampler)));
    let tracer = provider.with_simple_exporter(exporter.clone()).build().tracer("test");
    let ours = Targets::new()
        .with_targets(["sendoff", "behaviour"].map(|target| (target, tracing::Level::INFO)));
    let subscriber = tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(tracer).with_filter(ours));
    (exporter, tracing::subscriber::set_default(subscriber))
}

/// Emits one step in each of two requests, and returns what their handlers found around them.
async fn two_requests(world: &World) -> Vec<(Entry, Principal, Observability)> {
    let mut client = world.client().await;
    for user in ["ann", "bob"] {
        let request = async {
            let mut tx = client.transaction().await.unwrap();
            world.outbox.emit(&mut tx, &step(user, 0)).await.unwrap();
            tx.commit().await.unwrap();
        };
        let request =
            Observability::new().request(format!("request-of-{user}")).unwrap().scope(request);
        Principal::new(user)
            .unwrap()
            .scope(request)
            .instrument(tracing::info_span!("request"))
            .await;
    }

    let found = Arc::new(Mutex::new(Vec::new()));
    let note = found.clone();
    let consumer = world.consumer("mailer").await.on(move |msg: Message<Step>| {
        note.lock().unwrap().push((msg.entry, Principal::current(), Observability::current()));
        async { Ok::<_, Error>(()) }
    });
    let (consumer, relay) = (
        Running::consumer(consumer).await,
        Running::relay(world.relay(&world.broker().await)).await,
    );
    until("both are handled", async || found.lock().unwrap().len() == 2).await;
    tokio::join!(consumer.stop(), relay.stop());
    found.lock().unwrap().clone()
}

#[tokio::test]
async fn each_handler_runs_in_the_trace_and_as_the_principal_of_its_own_request() {
    let ((exporter, _default), world) = (export_spans(Sampler::AlwaysOn), World::new().await);
    for (entry, principal, observability) in two_requests(&world).await {
        assert_eq!(principal.subject_id(), entry.key());
        assert_eq!(
            observability.request_id(),
            Some(&*format!("request-of-{}", entry.key().unwrap()))
        );

        let mut spans = exporter.get_finished_spans().unwrap();
        spans.retain(|span| {
            Some(&*span.span_context.trace_id().to_string()) == observability.trace_id()
        });
        spans.sort_by_key(|span| span.name.clone());
        let [create, process, request, send] = &spans[..] else { panic!("{spans:#?}") };
        assert_eq!(
            [create, send, process].map(|span| (
                &*span.name,
                span.span_kind.clone(),
                span.parent_span_id
            )),
            [
                ("create step", SpanKind::Producer, request.span_context.span_id()),
                ("send step", SpanKind::Client, create.span_context.span_id()),
                ("process step", SpanKind::Consumer, create.span_context.span_id()),
            ]
        );
    }
    assert_eq!(exporter.get_finished_spans().unwrap().len(), 8, "polling makes no spans");
}

#[tokio::test]
async fn an_unsampled_trace_goes_on_unsampled() {
    let ((exporter, _default), world) = (export_spans(Sampler::AlwaysOff), World::new().await);
    for (entry, _, observability) in two_requests(&world).await {
        assert_eq!(observability.trace_id().unwrap(), entry.observability().trace_id().unwrap());
        assert!(observability.traceparent().unwrap().ends_with("-00"));
    }
    assert!(exporter.get_finished_spans().unwrap().is_empty());
}

#[tokio::test]
async fn every_instrument_is_recorded() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct User {
        id: u8,
    }
    sendoff::entity!(User, "user", |user| user.id);

    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    let (world, metrics) = (World::new().await, Metrics::opentelemetry(&provider.meter("test")));
    let broker =
        RabbitMq::builder(&servers().rabbitmq).exchange(&world.name).metrics(metrics.clone());
    let broker = broker.connect().await.unwrap();

    let emitter = DirectEmitter::new(&broker)
        .failure_policy(FailurePolicy::FailOpen)
        .metrics(metrics.clone());
    emitter.publish(&Entry::raw("unbound", "{}").build().unwrap()).await.unwrap();
    let consumer =
        world.consumer("group").await.metrics(metrics.clone()).on(Handled::default().handler());
    let _consumer = Running::consumer(consumer).await;
    world.commit_entries(&[Entry::raw("step", "[]").build().unwrap()]).await;
    let model = Projection::new("model").reducer(Reducer::<User>::current_state("users"));
    let model = Running::coordinator(world.coordinator(model).await.metrics(metrics.clone())).await;
    world
        .commit_entries(&[Entry::builder(&Created { data: User { id: 1 } }).build().unwrap()])
        .await;
    model.handle.rebuild().await.unwrap().finished().await.unwrap();
    let relay =
        world.relay(&broker).journal_only("user").metrics(metrics).retention(Duration::ZERO);

    // As if a relay had crashed with the entry claimed.
    world.store.register("default", None).await.unwrap();
    let crashed = world.store.acquire("default", "crashed", Duration::ZERO).await.unwrap().unwrap();
    let claimed = world.store.cut().await.unwrap().position;
    world.store.save(&crashed, &Progress { claimed, ..Progress::default() }).await.unwrap();
    let _relay = Running::relay(relay).await;

    let expected = BTreeSet::from([
        "messaging.client.consumed.messages",
        "messaging.client.operation.duration",
        "messaging.client.sent.messages",
        "messaging.process.duration",
        "outbox_dead_entries",
        "outbox_relay_leading",
        "outbox_oldest_pending_seconds",
        "outbox_waiting_topics",
        "outbox_batch_size",
        "outbox_cleaned_total",
        "outbox_consumer_rejected_total",
        "outbox_emit_failopen_dropped_total",
        "outbox_pending_depth",
        "outbox_poll_duration_seconds",
        "outbox_reclaimed_total",
        "outbox_relayed_total",
        "projection_event_replay_lag_seconds",
        "projection_pending_events",
        "projection_rebuild_duration_seconds",
        "projection_rebuild_events_total",
        "rabbitmq_publish_failed_total",
    ]);
    let has_all = async || {
        provider.force_flush().unwrap();
        let Some(last) = exporter.get_finished_metrics().unwrap().pop() else { return false };
        last.scope_metrics()
            .flat_map(|scope| scope.metrics())
            .map(|metric| metric.name())
            .collect::<BTreeSet<_>>()
            == expected
    };
    until("each has a value", has_all).await;
}

#[tokio::test]
async fn a_hook_gets_exact_counts_under_its_owner() {
    let (world, broker, counts) =
        (World::new().await, Recorder::default(), Arc::new(Mutex::new(Vec::new())));
    broker.answer(|entry| match entry.key() {
        Some("k0") => Err(sendoff::adapter::PublishError::Invalid("no".into())),
        _ => Ok(()),
    });
    let note = counts.clone();
    let hook = Metrics::new(move |owner, measurement| {
        if let Measurement::Relayed { outcome, count } = measurement {
            note.lock().unwrap().extend(vec![format!("{owner} {outcome:?}"); count as usize]);
        }
    });
    world.commit(&steps(3, 1)).await;
    let relay =
        Running::relay(world.relay(&broker).max_attempts(2).metrics(hook.owner("shop"))).await;
    relay.reach([0, 2, 1]).await;
    relay.stop().await;
    counts.lock().unwrap().sort();
    assert_eq!(
        *counts.lock().unwrap(),
        ["shop Dead", "shop Published", "shop Published", "shop Retried"]
    );
}

#[tokio::test]
async fn one_trace_runs_from_an_http_request_to_its_handler_and_its_projections() {
    use sendoff_tests::models;
    use tower::{ServiceBuilder, ServiceExt};

    let ((exporter, _default), world) = (export_spans(Sampler::AlwaysOn), World::new().await);
    let _consumer =
        Running::consumer(world.consumer("mailer").await.on(Handled::default().handler())).await;
    let _relay = Running::relay(world.relay(&world.broker().await)).await;
    let _handler =
        Running::coordinator(world.coordinator(models::digests().on(models::upsert)).await).await;
    let counts =
        Reducer::new("counts").on(|step: &Step| step.key.clone(), |count: u64, _| count + 1);
    let _reducer =
        Running::coordinator(world.coordinator(Projection::new("counts").reducer(counts)).await)
            .await;

    let (pool, outbox) = (world.pool().await, world.outbox.clone());
    let place = async move || {
        let mut tx = pool.begin().await.unwrap();
        outbox.emit(&mut tx, &step("k", 0)).await.unwrap();
        tx.commit().await.unwrap();
    };
    let routes = axum::Router::new().route("/", axum::routing::post(place));
    let server =
        ServiceBuilder::new().layer(sendoff::PrincipalLayer::new(|_| None)).service(routes);
    let request = axum::http::Request::post("/").body(axum::body::Body::empty()).unwrap();
    server.oneshot(request).instrument(tracing::info_span!("POST /")).await.unwrap();

    until("each has a span", async || exporter.get_finished_spans().unwrap().len() >= 6).await;
    let spans = exporter.get_finished_spans().unwrap();
    assert!(spans.iter().all(|it| it.span_context.trace_id() == spans[0].span_context.trace_id()));
    let attributes = spans.iter().flat_map(|span| &span.attributes);
    let groups = attributes.filter(|it| it.key.as_str() == "messaging.consumer.group.name");
    assert_eq!(
        BTreeSet::from_iter(groups.map(|it| it.value.to_string())),
        ["counts", "digests", "mailer"].map(String::from).into()
    );
}

#[test]
fn topics_past_a_hundred_share_one_label() {
    use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};

    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    let metrics = Metrics::opentelemetry(&provider.meter("test"));
    (0..5000).for_each(|n| metrics.record(Measurement::Consumed { topic: &format!("topic-{n}") }));
    provider.force_flush().unwrap();
    let exported = exporter.get_finished_metrics().unwrap().pop().unwrap();
    let data = exported.scope_metrics().flat_map(|scope| scope.metrics()).next().unwrap().data();
    let AggregatedMetrics::U64(MetricData::Sum(sum)) = data else { panic!("{data:?}") };
    assert_eq!(
        (sum.data_points().count(), sum.data_points().map(|it| it.value()).sum()),
        (101, 5000)
    );
}

#[tokio::test]
async fn a_hundred_idle_polls_make_no_span_and_no_log_line() {
    struct Counting(Arc<Mutex<usize>>);
    impl<S: tracing::Subscriber> Layer<S> for Counting {
        fn on_event(&self, _: &tracing::Event<'_>, _: Context<'_, S>) {
            *self.0.lock().unwrap() += 1;
        }

        fn on_new_span(&self, _: &span::Attributes<'_>, _: &span::Id, _: Context<'_, S>) {
            *self.0.lock().unwrap() += 1;
        }
    }

    let (world, said, polls) = (World::new().await, Arc::default(), Arc::new(Mutex::new(0)));
    let counting = Counting(Arc::clone(&said)).with_filter(LevelFilter::INFO);
    let _guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(counting));
    let counted = polls.clone();
    let metrics = Metrics::new(move |_, measurement| {
        *counted.lock().unwrap() +=
            usize::from(matches!(measurement, Measurement::BatchSize { .. }));
    });
    let relay = world.relay(&Recorder::default()).poll_interval(Duration::from_millis(2));
    let _relay = Running::relay(relay.metrics(metrics)).await;
    until("it has polled a hundred times", async || *polls.lock().unwrap() > 100).await;
    assert!(*said.lock().unwrap() <= 1, "it said more than that it took the lease");
}
