//! The planner, the drift detector, the journal and `converge`, on the in-process fake.

mod clock_modes;
mod converge;
mod drift;
mod fixture;
mod journal;
mod plan;
