//! What queries need from the site's configuration.

use gpupower_config::{Config, ReportFactors};
use gpupower_profiles::{ConfigError, ConfigPath};
use gpupower_slurm::{CommentField, Slurm};
use jiff::tz::TimeZone;

use crate::rates::RateSchedule;

pub struct Site {
    pub slurm: Slurm,
    pub rates: RateSchedule,
    pub(crate) config: Config,
    /// Whether nodes may write records to AdminComment, and to SystemComment.
    pub(crate) uses_trusted_field: [bool; 2],
}

impl Site {
    /// Records are in slurmdbd, so an invalid configuration does not hide them. Its error is
    /// returned beside a site that has no rates.
    pub fn load(config_path: &ConfigPath) -> (Self, Option<ConfigError>) {
        let (mut config, _) = Config::load_or_fall_back(config_path);
        let mut errors = config.errors().iter();
        let error = errors
            .find(|error| error.path != config_path.profiles())
            .cloned();
        if error.is_some() {
            // The last valid configuration may have an outdated price.
            config.report = ReportFactors::default();
        }
        // A user's TZ variable must not change the price of a job.
        let machine_zone = || TimeZone::try_system_with_tz_env(None).unwrap_or(TimeZone::UTC);
        let time_zone = config.time_zone().cloned().unwrap_or_else(machine_zone);
        let is_used = |field| field == config.record_field || config.spare_fields.contains(&field);
        let site = Self {
            slurm: Slurm::from_shell(config.slurm_bin_dir.as_deref()),
            rates: RateSchedule::new(&config.report, &time_zone),
            uses_trusted_field: [CommentField::AdminComment, CommentField::SystemComment]
                .map(is_used),
            config,
        };
        (site, error)
    }

    /// The catalog's spelling of a profile name, which Slurm 22.05 stores in lower case.
    pub fn canonicalize_profile_name(&self, name: &str) -> String {
        let mut profiles = self.config.catalog().profiles();
        let known = profiles.find(|profile| profile.name.eq_ignore_ascii_case(name));
        known.map_or(name, |profile| &profile.name).to_owned()
    }
}
