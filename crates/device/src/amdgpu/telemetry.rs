//! `Telemetry` from `gpu_metrics` and the hwmon files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gpupower_base::instinct::Die;
use gpupower_base::{Megahertz, Milliwatts};

use super::metrics::GpuMetrics;
use super::sysfs::{MODULE_DIRECTORY, SysfsResultExt, read_bytes, read_number};
use crate::error::DeviceError;
use crate::telemetry::{Telemetry, TelemetryFields as Fields};

/// Reads an hwmon file that is in microwatts.
pub(super) fn read_power(hwmon: &Path, name: &str) -> io::Result<Milliwatts> {
    read_number::<u64>(&hwmon.join(name)).map(|microwatts| Milliwatts(microwatts / 1000))
}

pub(super) fn read_metrics(die: &Die) -> Result<GpuMetrics, DeviceError> {
    read_bytes(&die.directory.join("gpu_metrics"))
        .and_then(|bytes| GpuMetrics::parse(&bytes).map_err(io::Error::other))
        .describe_failure("read the energy counter")
}

/// Of the busiest die.
pub(super) fn read_utilization_pct(dies: &[Die]) -> io::Result<u32> {
    dies.iter().try_fold(0, |highest: u32, die| {
        Ok(highest.max(read_number(&die.directory.join("gpu_busy_percent"))?))
    })
}

/// `hwmon_directories` is parallel to `dies`. The clock and the temperature are the highest die's.
pub(super) fn read_telemetry(
    dies: &[Die],
    hwmon_directories: &[PathBuf],
    fields: Fields,
) -> Telemetry {
    let has = |field| fields.intersects(field);
    let read_highest = |field, name: &str| {
        let directories = hwmon_directories.iter().filter(|_| has(field));
        let values = directories.filter_map(|hwmon| read_number::<u64>(&hwmon.join(name)).ok());
        values.max()
    };
    let read_first = |field, name| {
        let hwmon = hwmon_directories.first().filter(|_| has(field))?;
        read_power(hwmon, name).ok()
    };
    let metrics = has(Fields::ENERGY | Fields::THROTTLE_COUNTERS | Fields::THROTTLE_REASONS)
        .then(|| read_metrics(&dies[0]).inspect_err(|error| log::warn!("{error}")))
        .and_then(Result::ok)
        .unwrap_or_default();
    Telemetry {
        energy: metrics.energy.filter(|_| has(Fields::ENERGY)),
        driver_instance: has(Fields::DRIVER_INSTANCE)
            .then(|| Some(fs::metadata(MODULE_DIRECTORY).ok()?.ino()))
            .flatten(),
        // An MI300 has the first file and an MI200 the second.
        power: read_first(Fields::POWER, "power1_input")
            .or_else(|| read_first(Fields::POWER, "power1_average")),
        throttle_residency: metrics.residency.filter(|_| has(Fields::THROTTLE_COUNTERS)),
        // The junction sensor, which is the one that every model has.
        celsius: read_highest(Fields::TEMPERATURE, "temp2_input")
            .map(|millidegrees| (millidegrees / 1000) as u32),
        clock: read_highest(Fields::CLOCK, "freq1_input")
            .map(|hertz| Megahertz((hertz / 1_000_000) as u32)),
        throttle_reasons: (metrics.throttle_reasons).filter(|_| has(Fields::THROTTLE_REASONS)),
        utilization_pct: has(Fields::UTILIZATION)
            .then(|| read_utilization_pct(dies).ok())
            .flatten(),
        enforced_limit: read_first(Fields::ENFORCED_LIMIT, "power1_cap"),
        bus_id: has(Fields::BUS_ID).then(|| dies[0].bus_id.clone()),
        ..Telemetry::default()
    }
}
