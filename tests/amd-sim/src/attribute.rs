//! The content of each changing attribute, and what a write to it does.

use nvml_sim::{AmdFamily, Gpu, code};

use crate::{clock, metrics};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Attribute {
    Cap,
    DefaultCap,
    MaxCap,
    Power,
    Temperature,
    Clock,
    Level,
    Range,
    ClockLevels,
    Metrics,
    Utilization,
    Partition,
    UniqueId,
}

/// Each attribute, and the names under which faults and the write log know its read and its write.
/// They are NVML's where it has such a call.
pub const ATTRIBUTES: [(Attribute, &str, Option<&str>); 13] = [
    (
        Attribute::Cap,
        "GetPowerManagementLimit",
        Some("SetPowerManagementLimit"),
    ),
    (
        Attribute::DefaultCap,
        "GetPowerManagementDefaultLimit",
        None,
    ),
    (
        Attribute::MaxCap,
        "GetPowerManagementLimitConstraints",
        None,
    ),
    (Attribute::Power, "GetPowerUsage", None),
    (Attribute::Temperature, "GetTemperature", None),
    (Attribute::Clock, "GetClockInfo", None),
    (
        Attribute::Level,
        "GetPerformanceLevel",
        Some("SetPerformanceLevel"),
    ),
    (Attribute::Range, "GetClockRange", Some("SetClockRange")),
    (
        Attribute::ClockLevels,
        "GetClockLevels",
        Some("SetClockLevels"),
    ),
    (Attribute::Metrics, "GetTotalEnergyConsumption", None),
    (Attribute::Utilization, "GetUtilizationRates", None),
    (Attribute::Partition, "GetComputePartition", None),
    (Attribute::UniqueId, "GetUUID", None),
];

/// Which power readings a die reports.
pub enum Role {
    Single,
    /// Those of both dies; this holds the second.
    Primary(Box<Gpu>),
    /// Zeros.
    Secondary,
}

impl Role {
    pub fn sum_dies(&self, gpu: &Gpu, get_value: impl Fn(&Gpu) -> u64) -> u64 {
        match self {
            Self::Single => get_value(gpu),
            Self::Primary(secondary) => get_value(gpu) + get_value(secondary),
            Self::Secondary => 0,
        }
    }
}

pub fn get_family(gpu: &Gpu) -> AmdFamily {
    gpu.board().amd_family.expect("an AMD board")
}

/// The 16 hexadecimal digits after `GPU-`.
pub fn get_unique_id(gpu: &Gpu) -> &str {
    &gpu.uuid[4..]
}

pub fn read_attribute(attribute: Attribute, gpu: &mut Gpu, role: &Role) -> Vec<u8> {
    let board = gpu.board();
    let format_microwatts =
        |get_mw: fn(&Gpu) -> u32| (role.sum_dies(gpu, |die| get_mw(die).into()) * 1000).to_string();
    let text = match attribute {
        Attribute::Cap => format_microwatts(|die| die.limit_mw),
        Attribute::DefaultCap => format_microwatts(|die| die.board().default_w * 1000),
        Attribute::MaxCap if matches!(role, Role::Secondary) => {
            (board.max_w * 2_000_000).to_string()
        }
        Attribute::MaxCap => format_microwatts(|die| die.board().max_w * 1000),
        Attribute::Power => format_microwatts(Gpu::power_mw),
        Attribute::Temperature => (gpu.temperature_c() * 1000).to_string(),
        Attribute::Clock => (u64::from(gpu.clock_mhz()) * 1_000_000).to_string(),
        Attribute::Level => gpu.amd_mut().performance_level.clone(),
        Attribute::Range => clock::format_range(gpu),
        Attribute::ClockLevels => clock::format_levels(gpu),
        Attribute::Metrics => return metrics::encode_metrics(gpu, role),
        Attribute::Utilization => {
            format!(
                "{:.0}",
                gpu.load.map_or(0.0, |load| load.activity.kernel * 100.0)
            )
        }
        Attribute::Partition => gpu.amd_mut().compute_partition.clone(),
        Attribute::UniqueId => get_unique_id(gpu).to_owned(),
    };
    (text + "\n").into_bytes()
}

/// The numbers in `text` for the write log, with a cap in milliwatts.
pub fn list_arguments(attribute: Attribute, text: &str) -> Vec<u32> {
    let divisor = if attribute == Attribute::Cap { 1000 } else { 1 };
    let numbers = text.split(' ').filter_map(|word| word.parse::<u32>().ok());
    numbers.map(|number| number / divisor).collect()
}

pub fn require(condition: bool) -> Result<(), u32> {
    condition.then_some(()).ok_or(code::INVALID_ARGUMENT)
}

pub fn write_attribute(
    attribute: Attribute,
    gpu: &mut Gpu,
    role: &Role,
    text: &str,
) -> Result<(), u32> {
    match attribute {
        Attribute::Cap => write_cap(gpu, role, text),
        Attribute::Level => clock::write_level(gpu, text),
        Attribute::Range => clock::write_range(gpu, text),
        Attribute::ClockLevels => clock::write_levels(gpu, text),
        _ => Err(code::NO_PERMISSION),
    }
}

/// Each die of a module holds half of its cap.
fn write_cap(gpu: &mut Gpu, role: &Role, text: &str) -> Result<(), u32> {
    let watts = text.parse::<u32>().or(Err(code::INVALID_ARGUMENT))? / 1_000_000;
    let die_count = role.sum_dies(gpu, |_| 1) as u32;
    require(die_count > 0 && watts <= gpu.board().max_w * die_count)?;
    // Less than 1 W succeeds and keeps the present cap.
    if watts > 0 {
        gpu.limit_mw = watts * 1000 / die_count;
    }
    Ok(())
}
