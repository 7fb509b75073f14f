//! Recovery, site limits and node records, on the in-process fake.

mod fixture;
mod limit_queue;
mod record;
mod recovery;
