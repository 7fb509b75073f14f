//! The members of NVIDIA's Redfish resources that gpupower reads. A healthy GPU can lack any of them.

use std::fmt;

use gpupower_base::{Milliwatts, PowerRange, WorkloadProfileSet};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

const CLEAR_ACTION: &str = "#NvidiaEnvironmentMetrics.ClearOOBSetPoint";

/// No GPU draws this much. A BMC reports an invalid limit as 4294967295.
const MAX_WATTS: f64 = 1e6;

/// A path under `/redfish/`. A link from a BMC cannot direct a request to another host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ResourcePath(String);

#[derive(Debug, thiserror::Error)]
#[error("a link must be a path under /redfish/")]
pub struct InvalidPathError;

impl TryFrom<String> for ResourcePath {
    type Error = InvalidPathError;

    fn try_from(path: String) -> Result<Self, InvalidPathError> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "/._-~%:".contains(c);
        let path = path.trim_end_matches('/');
        let is_valid = path.starts_with("/redfish/") && path.len() <= 256;
        (is_valid && path.chars().all(is_allowed))
            .then(|| Self(path.to_owned()))
            .ok_or(InvalidPathError)
    }
}

impl ResourcePath {
    /// The collection of the GPU tray's processors.
    pub fn get_processors() -> Self {
        Self("/redfish/v1/Systems/HGX_Baseboard_0/Processors".to_owned())
    }

    pub fn join(&self, suffix: &'static str) -> Self {
        Self(format!("{self}/{suffix}"))
    }

    /// The last segment, such as `GPU_0`.
    pub fn get_id(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }
}

impl fmt::Display for ResourcePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Debug, Deserialize)]
pub struct Link {
    #[serde(rename = "@odata.id")]
    pub path: ResourcePath,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Collection {
    pub members: Vec<Link>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Processor {
    processor_type: Option<String>,
    #[serde(rename = "UUID")]
    pub uuid: Option<String>,
    pub firmware_version: Option<String>,
}

impl Processor {
    /// The collection also has CPUs and an FPGA.
    pub fn may_be_gpu(&self) -> bool {
        self.processor_type
            .as_ref()
            .is_none_or(|kind| kind == "GPU")
    }
}

/// The BMC's own requests, in watts. The GPU keeps one until its next reset and one across resets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requests {
    pub one_shot_w: Option<u32>,
    pub persistent_w: Option<u32>,
}

/// From a GPU's `EnvironmentMetrics`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PowerReading {
    pub range: PowerRange,
    /// The lowest of the in-band and out-of-band limits.
    pub enforced_w: Option<u32>,
    /// `None` for firmware that does not report them, as on the H100.
    pub requests: Option<Requests>,
    pub clear_action: Option<ResourcePath>,
}

fn parse_watts(value: &Value) -> Option<u32> {
    let watts = value
        .as_f64()
        .filter(|watts| (1.0..MAX_WATTS).contains(watts))?;
    Some(watts.round() as u32)
}

impl PowerReading {
    /// `None` if the GPU has no limit.
    pub fn from_metrics(metrics: &Value) -> Option<Self> {
        let (limit, nvidia) = (&metrics["PowerLimitWatts"], &metrics["Oem"]["Nvidia"]);
        let parse_limit = |key| parse_watts(&limit[key]).map(|w| Milliwatts::from_watts(w.into()));
        let (min, max) = (parse_limit("AllowableMin")?, parse_limit("AllowableMax")?);
        let default = parse_limit("DefaultSetPoint").unwrap_or(max);
        let one_shot = nvidia.get("RequestedOneshotPowerLimitWatts");
        let requests = one_shot.zip(nvidia.get("RequestedPersistentPowerLimitWatts"));
        let actions = &metrics["Actions"]["Oem"];
        let clear_action = (actions.get(CLEAR_ACTION)).unwrap_or(&actions["Nvidia"][CLEAR_ACTION]);
        (min..=max).contains(&default).then(|| Self {
            range: PowerRange { min, default, max },
            enforced_w: parse_watts(&limit["SetPoint"]),
            requests: requests.map(|(one_shot, persistent)| Requests {
                one_shot_w: parse_watts(one_shot),
                persistent_w: parse_watts(persistent),
            }),
            clear_action: ResourcePath::deserialize(&clear_action["target"]).ok(),
        })
    }

    /// Whether an out-of-band request of any client keeps the GPU from exceeding `limit_w`.
    pub fn is_held_at_or_below(&self, limit_w: u32) -> bool {
        let requests = self.requests.unwrap_or_default();
        let limits = [
            requests.one_shot_w.or(requests.persistent_w),
            self.enforced_w,
        ];
        limits
            .iter()
            .all(|watts| watts.is_some_and(|watts| watts <= limit_w))
    }

    pub fn get_default_w(&self) -> u32 {
        self.range.default.watts() as u32
    }
}

/// Bit n is the profile with the BMC's ID n, which is not NVML's.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct ProfileMasks {
    #[serde(rename = "SupportedProfileMask", deserialize_with = "deserialize_mask")]
    pub supported: WorkloadProfileSet,
    #[serde(rename = "RequestedProfileMask", deserialize_with = "deserialize_mask")]
    pub requested: WorkloadProfileSet,
    #[serde(rename = "EnforcedProfileMask", deserialize_with = "deserialize_mask")]
    pub enforced: WorkloadProfileSet,
}

pub fn parse_mask(text: &str) -> Option<WorkloadProfileSet> {
    let digits = text.strip_prefix("0x");
    let digits = digits.filter(|digits| (1..=64).contains(&digits.len()))?;
    let mut mask = WorkloadProfileSet::default();
    for (index, digit) in digits.chars().rev().enumerate() {
        mask.0[index / 8] |= digit.to_digit(16)? << (index % 8 * 4);
    }
    Some(mask)
}

pub fn format_mask(mask: WorkloadProfileSet) -> String {
    let words = mask.0.iter().rev().map(|word| format!("{word:08X}"));
    format!(
        "0x{:0>1}",
        words.collect::<String>().trim_start_matches('0')
    )
}

fn deserialize_mask<'de, D: Deserializer<'de>>(input: D) -> Result<WorkloadProfileSet, D::Error> {
    parse_mask(&String::deserialize(input)?).ok_or_else(|| serde::de::Error::custom("invalid mask"))
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct WorkloadProfile {
    name: String,
}

impl WorkloadProfile {
    /// `max-q-1` for `GPU_0  Workload Power Profile MAX_Q_1`.
    pub fn get_short_name(&self) -> String {
        let word = self.name.split_whitespace().last().unwrap_or_default();
        let characters = gpupower_base::text::fold_name(word);
        let characters = characters.filter(|&c| c.is_ascii_alphanumeric() || c == '-');
        characters.take(64).collect()
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct ErrorBody(Value);

impl ErrorBody {
    /// An error about one property is reported under that property's name, outside `error`.
    fn find_first_message(&self) -> &Value {
        let members = self.0.get("error").unwrap_or(&self.0).as_object();
        let mut members = members.into_iter().flatten();
        let messages = members.find(|(key, _)| key.ends_with("@Message.ExtendedInfo"));
        messages.map_or(&Value::Null, |(_, messages)| &messages[0])
    }

    /// The last word only, since the registry's version varies. Empty if there is none.
    pub fn get_message_id(&self) -> &str {
        let id = self.find_first_message()["MessageId"].as_str();
        let word = id.and_then(|id| id.rsplit('.').next());
        word.filter(|word| word.len() <= 64 && word.chars().all(|c| c.is_ascii_alphabetic()))
            .unwrap_or_default()
    }

    pub fn has_argument(&self, expected: &str) -> bool {
        let arguments = self.find_first_message()["MessageArgs"].as_array();
        arguments.is_some_and(|arguments| arguments.iter().any(|argument| argument == expected))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn masks_round_trip_and_malformed_ones_are_rejected() {
        let highest = format!("0x8{}1", "0".repeat(62));
        for (text, ids) in [("0x0", &[][..]), ("0x410", &[4, 10]), (&highest, &[0, 255])] {
            let mask = WorkloadProfileSet::from_iter(ids.iter().copied());
            assert_eq!((parse_mask(text), &*format_mask(mask)), (Some(mask), text));
        }
        for text in ["", "0x", "410", "0xG", "0xé", &format!("{highest}0")] {
            assert_eq!(parse_mask(text), None, "{text}");
        }
    }

    #[test]
    fn a_link_cannot_name_another_host() {
        for link in [
            "@host/redfish/v1",
            "https://host/redfish/v1",
            "/redfish/a b",
        ] {
            assert!(ResourcePath::try_from(link.to_owned()).is_err(), "{link}");
        }
    }

    #[test]
    fn an_invalid_set_point_is_unknown_and_a_null_request_is_not_an_absent_one() {
        let limit = json!({"AllowableMin": 200, "AllowableMax": 700, "SetPoint": u32::MAX});
        let mut metrics = json!({"PowerLimitWatts": limit});
        let reading = PowerReading::from_metrics(&metrics).unwrap();
        assert_eq!((reading.enforced_w, reading.requests), (None, None));
        metrics["Oem"]["Nvidia"] = json!({
            "RequestedOneshotPowerLimitWatts": null,
            "RequestedPersistentPowerLimitWatts": 600.0,
        });
        let requests = PowerReading::from_metrics(&metrics)
            .unwrap()
            .requests
            .unwrap();
        assert_eq!(
            (requests.one_shot_w, requests.persistent_w),
            (None, Some(600))
        );
    }
}
