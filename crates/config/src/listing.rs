//! What `gpupower list` and `--power-profile list` show beside the catalog: the cluster's boards,
//! and the calling user's default profile.

use std::fmt;

use gpupower_base::Capabilities;
use gpupower_profiles::{KnownBoard, Profile, Values, resolve_profile};
use gpupower_slurm::Slurm;
use jiff::Timestamp;
use serde::Serialize;

use crate::config::{Config, Mode};
use crate::submission::SubmissionLookup;

/// A GPU model. Without `capabilities`, only its name is known.
#[derive(Clone, Debug, PartialEq)]
pub struct BoardModel {
    pub name: String,
    pub capabilities: Option<Capabilities>,
}

impl From<Capabilities> for BoardModel {
    fn from(capabilities: Capabilities) -> Self {
        Self {
            name: capabilities.name.clone(),
            capabilities: Some(capabilities),
        }
    }
}

impl BoardModel {
    /// With the model's published figures, if there are any.
    pub fn from_name(name: &str) -> Self {
        match KnownBoard::find(name) {
            Ok(board) => board.get_capabilities().into(),
            Err(_) => Self {
                name: name.trim().to_owned(),
                capabilities: None,
            },
        }
    }

    /// The models that Slurm names in GRES types or node features, sorted by name.
    pub fn query_cluster(slurm: &Slurm) -> Vec<Self> {
        let slurm = SubmissionLookup::new(slurm).slurm().clone();
        let mut models = Vec::new();
        for node in slurm.query_gpu_labels().unwrap_or_default() {
            let gres_models = node.gres_types.iter().map(|name| Self::from_name(name));
            let feature_models = node.features.iter().map(|name| Self::from_name(name));
            let has_capabilities = |model: &Self| model.capabilities.is_some();
            if gres_models.clone().any(|model| has_capabilities(&model)) {
                models.extend(gres_models);
            } else {
                let from_feature = feature_models.into_iter().find(has_capabilities);
                models.extend(
                    from_feature.map_or_else(|| gres_models.collect(), |model| vec![model]),
                );
            }
        }
        models.sort_by(|a, b| a.name.cmp(&b.name));
        models.dedup();
        models
    }

    pub fn short_name(&self) -> &str {
        self.name.trim_start_matches("NVIDIA ")
    }

    /// `limit 595 W`, or without capabilities `power_limit=85%`.
    pub fn describe_effect(&self, profile: &Profile) -> String {
        let Some(capabilities) = &self.capabilities else {
            return profile.describe_values(&self.name);
        };
        let resolution = resolve_profile(profile, &Values::default(), capabilities);
        if resolution.is_unsupported {
            return "not supported".to_owned();
        }
        let target = resolution.target;
        match target.max_slowdown {
            Some(bound) if target.settings == Default::default() => {
                format!("self-tuning within {bound}")
            }
            Some(bound) => format!("{}, self-tuning within {bound}", target.settings),
            None => target.to_string(),
        }
    }
}

/// The default profile of the calling user's jobs in some partitions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ListedDefault {
    pub profile: String,
    pub fixed: bool,
    /// Empty for all partitions.
    pub partitions: Vec<String>,
    /// The attribute that is unknown before submission, and may change the result.
    pub depends_on: Option<String>,
}

impl fmt::Display for ListedDefault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.profile)?;
        if self.fixed {
            f.write_str(" (fixed)")?;
        }
        if !self.partitions.is_empty() {
            write!(f, " in {}", self.partitions.join(", "))?;
        }
        match &self.depends_on {
            Some(attribute) => write!(f, ", depending on the job's {attribute}"),
            None => Ok(()),
        }
    }
}

impl Config {
    /// For the calling user's default account, at the current time. Never empty.
    pub fn list_defaults(&self, slurm: &Slurm) -> Vec<ListedDefault> {
        let time = Timestamp::now();
        let mut job = SubmissionLookup::new(slurm);
        let mut rules = self.defaults.iter();
        let mut partitions: Vec<Option<String>> = Vec::new();
        if rules.any(|rule| rule.get_ref().partitions.is_some()) {
            let names = job.slurm().query_partitions().unwrap_or_default();
            partitions.extend(names.into_iter().map(|(name, _)| Some(name)));
        }
        if partitions.is_empty() {
            partitions.push(None);
        }
        let mut defaults: Vec<(ListedDefault, Vec<String>)> = Vec::new();
        for partition in partitions {
            job.partition.clone_from(&partition);
            let rule = self
                .find_default(&job, time)
                .filter(|_| self.mode == Mode::Enforce);
            let default = ListedDefault {
                profile: rule
                    .as_ref()
                    .map_or(Profile::NONE, |rule| rule.profile_name)
                    .to_owned(),
                fixed: rule.as_ref().is_some_and(|rule| rule.is_fixed),
                partitions: Vec::new(),
                depends_on: rule.and_then(|rule| Some(rule.lookup_error?.attribute.to_string())),
            };
            match defaults.iter_mut().find(|entry| entry.0 == default) {
                Some(entry) => entry.1.extend(partition),
                None => defaults.push((default, Vec::from_iter(partition))),
            }
        }
        let is_uniform = defaults.len() == 1;
        let add_partitions = |(default, partitions)| ListedDefault {
            partitions: if is_uniform { Vec::new() } else { partitions },
            ..default
        };
        defaults.into_iter().map(add_partitions).collect()
    }
}
