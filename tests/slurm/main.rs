//! Tests on a real Slurm with the real plugin. Only the GPUs are simulated.

mod accounting;
mod admin;
mod agent;
mod auto;
mod billing;
mod collector;
mod common;
mod devices;
mod fail_safe;
mod faults;
mod job;
mod limit;
mod mapping;
mod metrics;
mod outage;
mod policy;
mod privacy;
mod report;
mod restore;
mod rules;
mod run_a_job;
mod schedules;
mod steps;
mod submit;
mod tune;
mod update;
