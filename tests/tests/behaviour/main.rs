//! What sendoff does while its servers are up. Each test has a world of its own, so all run at once.

mod conformance;
mod consumer;
mod consumer_base;
mod cuts;
mod emit;
mod emit_sql;
mod emitters;
mod migrations;
mod projections;
mod rabbitmq;
mod relay;
mod relay_storm;
mod relay_topics;
mod telemetry;
