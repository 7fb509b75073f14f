//! The `[admission]` table: a Slurm license, counted in watts, that jobs hold for their GPUs.

use std::collections::BTreeMap;
use std::time::Duration;

use gpupower_base::Milliwatts;
use gpupower_profiles::deserialize::{Parsed, parse_value};
use gpupower_profiles::{DurationValue, KnownBoard, Power};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [admission] table")]
pub struct Admission {
    /// The bound on the sum of all GPUs' power limits, from which the license count is derived.
    #[serde(deserialize_with = "parse_budget")]
    pub budget: Milliwatts,
    #[serde(default = "get_default_license", deserialize_with = "parse_license")]
    pub license: String,
    /// How long a job keeps its watts while slurmctld cannot confirm its license.
    #[serde(default = "get_default_lease", deserialize_with = "parse_value")]
    pub lease: DurationValue,
    /// The board of each partition. Other partitions have the local node's board.
    #[serde(default, deserialize_with = "parse_models")]
    pub models: BTreeMap<String, KnownBoard>,
}

fn get_default_license() -> String {
    "gpu_watts".to_owned()
}

/// With the default `SlurmdTimeout`, slurmctld frees a silent node's licenses after 200 s or more.
fn get_default_lease() -> DurationValue {
    DurationValue(Duration::from_secs(120))
}

fn parse_budget<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Milliwatts, D::Error> {
    match Parsed::deserialize(deserializer)?.0 {
        Power::Absolute(budget) => Ok(budget),
        Power::Percent(_) => Err(D::Error::custom("budget must be in watts, like \"18kW\"")),
    }
}

fn parse_license<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.@".contains(c);
    Some(String::deserialize(deserializer)?.trim().to_owned())
        .filter(|name| !name.is_empty() && name.chars().all(is_allowed))
        .ok_or_else(|| {
            D::Error::custom("license must be a name without a count, like \"gpu_watts@slurmdb\"")
        })
}

fn parse_models<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, KnownBoard>, D::Error> {
    let find_board = |(partition, model): (String, String)| {
        let board = KnownBoard::find(&model).map_err(D::Error::custom)?;
        Ok((partition, board))
    };
    let models = BTreeMap::<String, String>::deserialize(deserializer)?;
    models.into_iter().map(find_board).collect()
}
