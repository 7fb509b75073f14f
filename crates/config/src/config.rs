//! The schema of `gpupower.toml`.

use std::fmt;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use gpupower_base::{Milliwatts, trust};
use gpupower_profiles::deserialize::{parse_list, parse_option, parse_value};
use gpupower_profiles::source::Source;
use gpupower_profiles::{Catalog, ConfigError, DurationValue, Power, Profile, ValueError};
use gpupower_slurm::CommentField;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

use crate::admission::Admission;
use crate::bmc::BmcSettings;
use crate::energy_source::EnergySource;
use crate::last_valid::LastValidCopy;
use crate::report::ReportFactors;
use crate::rule::DefaultRule;
use crate::window::{NamedTimeZone, Window};

/// The programs in `slurm_bin_dir` that root runs.
const SLURM_PROGRAMS: [&str; 6] = ["sacct", "sacctmgr", "scontrol", "sinfo", "squeue", "srun"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    Measure,
    Off,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "parse_value")]
    pub mode: Mode,
    #[serde(deserialize_with = "parse_absolute_path")]
    pub state_dir: PathBuf,
    #[serde(deserialize_with = "parse_library_path")]
    pub nvml_library: PathBuf,
    #[serde(deserialize_with = "parse_absolute_path")]
    pub slurm_bin_dir: Option<PathBuf>,
    #[serde(deserialize_with = "parse_value")]
    deadline: DurationValue,
    #[serde(deserialize_with = "parse_value")]
    pub record_field: CommentField,
    #[serde(deserialize_with = "parse_list")]
    pub spare_fields: Vec<CommentField>,
    pub consumed_energy: bool,
    #[serde(deserialize_with = "parse_list")]
    pub node_energy_sources: Vec<EnergySource>,
    pub job_summary: bool,
    pub spool_max_parts: NonZeroUsize,
    pub allow_user_values: bool,
    baseline: Option<Spanned<Profile>>,
    pub defaults: Vec<Spanned<DefaultRule>>,
    #[serde(deserialize_with = "parse_option")]
    timezone: Option<NamedTimeZone>,
    pub windows: Vec<Spanned<Window>>,
    pub admission: Option<Admission>,
    pub ramp: Option<Ramp>,
    pub report: ReportFactors,
    pub bmc: Option<BmcSettings>,
    /// The text that the spans refer to.
    #[serde(skip)]
    pub(crate) source: Option<Source>,
    #[serde(skip)]
    pub(crate) catalog: Arc<Catalog>,
    #[serde(skip)]
    pub(crate) load_state: LoadState,
}

/// The outcome of reading the two files.
#[derive(Clone, Debug, Default)]
pub(crate) struct LoadState {
    pub errors: Vec<ConfigError>,
    /// Set when an error without a valid copy replaced `Mode::Enforce` by `Mode::Measure`.
    pub enforcement_error: Option<ConfigError>,
    /// Set when an error without a valid copy may hide a `fixed` rule.
    pub rules_error: Option<ConfigError>,
    /// What `save_last_valid` writes.
    pub valid_texts: Vec<(LastValidCopy, Arc<str>)>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [ramp] table")]
pub struct Ramp {
    #[serde(deserialize_with = "parse_value")]
    pub spread: DurationValue,
    /// Jobs on at least this many nodes start staggered too.
    pub job_nodes: Option<u32>,
}

fn parse_absolute_path<'de, D: serde::Deserializer<'de>, T: From<PathBuf>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Some(PathBuf::deserialize(deserializer)?)
        .filter(|path| path.is_absolute())
        .map(T::from)
        .ok_or_else(|| serde::de::Error::custom("the path must start with /"))
}

/// The loader searches the system's directories for a bare name, but resolves any other relative
/// path against the working directory.
fn parse_library_path<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<PathBuf, D::Error> {
    Some(String::deserialize(deserializer)?)
        .filter(|path| path.starts_with('/') || !path.is_empty() && !path.contains('/'))
        .map(PathBuf::from)
        .ok_or_else(|| serde::de::Error::custom("the path must start with / or be a file name"))
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            state_dir: "/var/lib/gpupower".into(),
            nvml_library: "libnvidia-ml.so.1".into(),
            slurm_bin_dir: None,
            deadline: DurationValue(Duration::from_secs(30)),
            record_field: CommentField::AdminComment,
            spare_fields: vec![CommentField::SystemComment, CommentField::Comment],
            consumed_energy: false,
            node_energy_sources: EnergySource::list_all(),
            job_summary: true,
            spool_max_parts: 20_000.try_into().expect("not zero"),
            allow_user_values: true,
            baseline: None,
            defaults: Vec::new(),
            timezone: None,
            windows: Vec::new(),
            admission: None,
            ramp: None,
            report: ReportFactors::default(),
            bmc: None,
            source: None,
            catalog: Arc::default(),
            load_state: LoadState::default(),
        }
    }
}

impl Config {
    pub(crate) fn from_source(source: &Source) -> Result<Self, ConfigError> {
        Self::from_table(source, source.parse_table()?.into_inner())
    }

    /// The spans of `table` refer to `source`.
    pub(crate) fn from_table(source: &Source, mut table: DeTable) -> Result<Self, ConfigError> {
        source.normalize_keys(&mut table, false)?;
        let find_span = |key: &str| table.get(key).map(Spanned::span);
        let (library_span, bin_dir_span) = (find_span("nvml_library"), find_span("slurm_bin_dir"));
        let bmc_span = find_span("bmc");
        let mut config = Self::deserialize(Deserializer::from(Spanned::new(0..0, table)))
            .map_err(|error| source.convert_decode_error(&error))?;
        if let Some(baseline) = &config.baseline {
            let result = baseline.get_ref().validate(baseline.span(), true);
            result.map_err(|error| source.create_error(Some(error.span()), error.get_ref()))?;
            if baseline.get_ref().find_largest_slowdown().is_some() {
                let message = "max_slowdown belongs to a profile, not to [baseline]";
                return Err(source.create_error(Some(baseline.span()), message));
            }
        }
        for rule in &config.defaults {
            let result = rule.get_ref().validate();
            result.map_err(|error| source.create_error(Some(rule.span()), error))?;
        }
        for window in &config.windows {
            let result = window.get_ref().validate();
            result.map_err(|error| source.create_error(Some(window.span()), error))?;
        }
        if let Some(Err(error)) = config.bmc.as_ref().map(BmcSettings::get_trust_source) {
            return Err(source.create_error(bmc_span, error));
        }
        // Root executes these files.
        let check_path = |path: &Path, span: &Option<_>| {
            trust::check_path(path).map_err(|error| source.create_error(span.clone(), error))
        };
        if config.nvml_library.is_absolute() {
            check_path(&config.nvml_library, &library_span)?;
        }
        if let Some(directory) = &config.slurm_bin_dir {
            check_path(directory, &bin_dir_span)?;
            for program in SLURM_PROGRAMS {
                check_path(&directory.join(program), &bin_dir_span)?;
            }
        }
        config.source = Some(source.clone());
        Ok(config)
    }

    /// The names of the profiles that rules and windows select.
    pub(crate) fn referenced_profiles(&self) -> impl Iterator<Item = &Spanned<String>> {
        let rules = self.defaults.iter().map(|rule| &rule.get_ref().profile);
        let windows = self.windows.iter().map(|window| &window.get_ref().profile);
        rules.chain(windows).flatten()
    }

    /// An error for each rule or window whose profile is unknown or invalid in `catalog`.
    pub fn find_reference_errors(&self, catalog: &Catalog) -> impl Iterator<Item = ConfigError> {
        self.referenced_profiles().filter_map(|name| {
            let error = catalog.get(name.get_ref()).err()?;
            Some(self.create_error(name.span(), error))
        })
    }

    /// `span` is that of a rule, a window or a profile name in this configuration.
    pub fn create_error(&self, span: Range<usize>, message: impl ToString) -> ConfigError {
        let source = self.source.clone().unwrap_or_else(|| Source::new("", ""));
        source.create_error(Some(span), message)
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The errors in the two files as they are now, those of gpupower.toml first.
    pub fn errors(&self) -> &[ConfigError] {
        &self.load_state.errors
    }

    /// The error because of which `mode` is `Measure` although the site may mean `Enforce`. It
    /// occurs only without a valid copy. Every other error leaves the node in full operation.
    pub fn enforcement_error(&self) -> Option<&ConfigError> {
        self.load_state.enforcement_error.as_ref()
    }

    pub fn deadline(&self) -> Duration {
        self.deadline.0
    }

    /// What the site sets outside gpupower and NVML cannot read back.
    pub fn baseline(&self) -> Option<&Profile> {
        self.baseline.as_ref().map(Spanned::get_ref)
    }

    /// The `timezone` key.
    pub fn time_zone(&self) -> Option<&TimeZone> {
        self.timezone.as_ref().map(|zone| &zone.0)
    }

    pub fn has_windows(&self) -> bool {
        !self.windows.is_empty()
    }

    pub fn open_windows(&self, time: Timestamp) -> impl Iterator<Item = &Window> {
        let windows = self.windows.iter().map(Spanned::get_ref);
        windows.filter(move |window| {
            let zone = self.time_zone().cloned().unwrap_or_else(TimeZone::system);
            window.is_open(&zone, time)
        })
    }

    pub fn window_limits(&self, time: Timestamp) -> impl Iterator<Item = Power> {
        self.open_windows(time).filter_map(|window| window.limit)
    }

    pub fn window_budgets(&self, time: Timestamp) -> impl Iterator<Item = Milliwatts> {
        let budgets = self.open_windows(time).filter_map(|window| window.budget);
        budgets.map(|budget| budget.to_milliwatts(Milliwatts::default()))
    }
}

const MODES: [(&str, Mode); 3] = [
    ("enforce", Mode::Enforce),
    ("measure", Mode::Measure),
    ("off", Mode::Off),
];

impl FromStr for Mode {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        ValueError::parse_choice("mode", text, &MODES)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MODES[*self as usize].0)
    }
}
