//! The binary, as an operator runs it.

mod browser;
mod config;
mod dashboard;
mod dead;
mod doctor;
mod harness;
mod looking;
mod monitoring;
mod projections;
mod relay;
mod repairs;
