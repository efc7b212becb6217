//! Logs for every command; for the relay, also Prometheus metrics and OTLP.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use opentelemetry::{global, trace::TracerProvider};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::{Resource, metrics::SdkMeterProvider, trace::SdkTracerProvider};
use prometheus::Registry;
use tracing::Level;
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{FilterExt, Targets, filter_fn},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::Outcome;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Default)]
pub(crate) struct Telemetry {
    pub(crate) registry: Registry,
    meters: Option<SdkMeterProvider>,
    tracers: Option<SdkTracerProvider>,
}

impl Telemetry {
    pub(crate) fn start(format: LogFormat, measures: bool) -> Outcome<Self> {
        let telemetry = if measures { Self::measuring()? } else { Self::default() };
        // The brokers' clients log each failure that sendoff reports too.
        let wanted = EnvFilter::try_from_default_env()
            .unwrap_or_else(|_| "warn,sendoff=info,lapin=off,async_nats=off".into());
        let logs = tracing_subscriber::fmt::layer().with_writer(stderr);
        let logs = match format {
            LogFormat::Text => logs.with_ansi(stderr().is_terminal()).boxed(),
            LogFormat::Json => logs.json().flatten_event(true).boxed(),
        };
        let spans = telemetry.tracers.as_ref().map(|provider| {
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("sendoff"));
            layer.with_filter(Targets::new().with_target("sendoff", Level::INFO))
        });
        // No log line needs an entry's span, and formatting one for each entry is slow.
        let logs = logs.with_filter(wanted.and(filter_fn(|it| it.is_event())));
        tracing_subscriber::registry().with(logs).with(spans).try_init()?;
        Ok(telemetry)
    }

    fn measuring() -> Outcome<Self> {
        // The exporter's client takes the process's provider.
        sendoff_outbox::tls::provider()?;
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|it| it.contains("service.name="));
        let resource = if is_named {
            Resource::builder()
        } else {
            Resource::builder().with_service_name("sendoff-relay")
        };
        let (resource, registry) = (resource.build(), Registry::new());

        let scraped =
            opentelemetry_prometheus::exporter().with_registry(registry.clone()).build()?;
        let mut meters =
            SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(scraped);
        if is_exported("METRICS")? {
            meters = meters.with_periodic_exporter(MetricExporter::builder().with_http().build()?);
        }
        let meters = meters.build();
        global::set_meter_provider(meters.clone());

        let exporter = is_exported("TRACES")?
            .then(|| SpanExporter::builder().with_http().build())
            .transpose()?;
        let tracers = exporter.map(|it| {
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(it).build()
        });
        Ok(Self { registry, meters: Some(meters), tracers })
    }

    /// Exports what is left.
    pub(crate) fn stop(self) {
        let stopped = [self.tracers.map(|it| it.shutdown()), self.meters.map(|it| it.shutdown())];
        for error in stopped.into_iter().flatten().filter_map(Result::err) {
            tracing::warn!(%error, "the last telemetry was not exported");
        }
    }
}

/// Unlike the standard's, the default is to export nothing, since there may be no collector.
fn is_exported(signal: &str) -> Outcome<bool> {
    let setting = |name| {
        variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let is_wanted = match variable(&format!("OTEL_{signal}_EXPORTER")) {
        _ if variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true")) => {
            false
        }
        Some(exporters) => exporters.split(',').any(|it| it.trim() == "otlp"),
        None => setting("ENDPOINT").is_some(),
    };
    if is_wanted && setting("PROTOCOL").is_some_and(|it| it != "http/protobuf") {
        return Err("OTLP is exported over HTTP; set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and use the collector's port 4318".into());
    }
    Ok(is_wanted)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
