//! `gpupower.toml`: a node's configuration, the site's rules, and the selection of a job's profile.
#![forbid(unsafe_code)]

mod admission;
mod bmc;
mod config;
mod energy_source;
mod job_lookup;
mod last_valid;
mod listing;
mod load;
mod recover_profiles;
mod recover_rules;
mod recover_settings;
mod report;
mod rule;
mod rule_matching;
mod selection;
mod submission;
mod window;

pub use admission::Admission;
pub use bmc::{AddressTemplate, BmcSettings, BmcSettingsError, PathTemplate, TrustSource};
pub use config::{Config, Mode, Ramp};
pub use energy_source::EnergySource;
pub use job_lookup::JobLookup;
pub use listing::{BoardModel, ListedDefault};
pub use report::*;
pub use rule::DefaultRule;
pub use rule_matching::SiteDefault;
pub use selection::{Decision, Refusal};
pub use submission::SubmissionLookup;
pub use window::Window;
