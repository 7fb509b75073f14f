//! `--at`, `--for` and `--until`, for every command that takes them.

use gpupower_base::time::get_current_time;
use gpupower_config::Config;
use gpupower_node::limit::{LimitPeriod, TimeError, TimeValue, resolve_period};
use gpupower_profiles::DurationValue;
use jiff::tz::TimeZone;

use crate::context::Context;

#[derive(clap::Args)]
pub struct PeriodArgs {
    /// Begin at this time, like 17:00, 2027-01-31T17:00, 2027-01-31T16:00Z or now+2h
    #[arg(long, value_name = "TIME")]
    at: Option<TimeValue>,
    /// End by itself after this long, like 2h or 90m
    #[arg(long = "for", value_name = "DURATION", conflicts_with = "until")]
    duration: Option<DurationValue>,
    /// End by itself at this time
    #[arg(long, value_name = "TIME")]
    until: Option<TimeValue>,
}

impl PeriodArgs {
    /// Local times are in gpupower.toml's `timezone`, or else in the host's.
    pub fn resolve(&self, context: &Context) -> Result<LimitPeriod, TimeError> {
        let config = Config::load_or_fall_back(&context.config).0;
        let zone = config.time_zone().cloned().unwrap_or_else(TimeZone::system);
        let duration = self.duration.map(|duration| duration.0);
        resolve_period(self.at, self.until, duration, &zone, get_current_time())
    }
}
