//! The journal of what was changed, the pure planner and drift detector, and `converge`, which
//! makes a GPU match its claims.
#![forbid(unsafe_code)]

mod apply;
mod converge;
mod drift;
mod error;
mod journal;
mod meter;
mod observe;
mod plan;

pub use converge::{
    ConvergeReport, converge, is_limited_out_of_band, preview_settings, read_effective_settings,
    release_persistence,
};
pub use drift::{ConvergeTrigger, Drift, detect_drift};
pub use error::ControlError;
pub use journal::{Claim, JournalEntry, LockedJournalEntry, SettingState, TuningOverride};
pub use meter::{Measurement, Reading, compute_measurement};
pub use observe::{CLOCK_TOLERANCE, Observation, detect_site_clock_lock, read_observation};
pub use plan::{Plan, PlanNote, SiteCeiling, SitePolicy, compute_plan};
