//! A GPU's counters and sensors.

use gpupower_base::{Megahertz, Millijoules, Milliwatts};
use serde::{Deserialize, Serialize};

bitflags::bitflags! {
    /// Selects the fields of `Telemetry` to read.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TelemetryFields: u16 {
        const ENERGY = 1;
        const DRIVER_INSTANCE = 1 << 1;
        const POWER = 1 << 2;
        const THROTTLE_COUNTERS = 1 << 3;
        const TEMPERATURE = 1 << 4;
        const CLOCK = 1 << 5;
        const THROTTLE_REASONS = 1 << 6;
        const UTILIZATION = 1 << 7;
        const ENFORCED_LIMIT = 1 << 8;
        const BUS_ID = 1 << 9;
    }

    /// Why the clocks are below their maximum.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ThrottleReasons: u8 {
        const IDLE = 1;
        const CLOCK_SETTING = 1 << 1;
        const POWER_CAP = 1 << 2;
        const HW_SLOWDOWN = 1 << 3;
        const SYNC_BOOST = 1 << 4;
        const SW_THERMAL = 1 << 5;
        const HW_THERMAL = 1 << 6;
        const POWER_BRAKE = 1 << 7;
    }
}

impl ThrottleReasons {
    /// For example `power-cap`.
    pub fn list_names(self) -> Vec<String> {
        self.iter_names()
            .map(|(name, _)| name.to_ascii_lowercase().replace('_', "-"))
            .collect()
    }
}

/// For how many of the firmware's `ticks` each limit has throttled the GPU. All counters wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThrottleResidency {
    pub ticks: u32,
    pub power_cap: Option<u32>,
    /// The socket's, the voltage regulators' and the memory's.
    pub thermal: [Option<u32>; 3],
    pub power_brake: Option<u32>,
}

impl ThrottleResidency {
    /// The shares of the time since `start`, in the order of `Telemetry::throttled_ns`.
    pub fn compute_shares(&self, start: &Self) -> [Option<f64>; 3] {
        let tick_count = self.ticks.wrapping_sub(start.ticks);
        let compute_share = |last: Option<u32>, first: Option<u32>| {
            let share = f64::from(last?.wrapping_sub(first?)) / f64::from(tick_count);
            (tick_count > 0).then_some(share.min(1.0))
        };
        let thermal = self.thermal.into_iter().zip(start.thermal);
        [
            compute_share(self.power_cap, start.power_cap),
            thermal
                .filter_map(|(last, first)| compute_share(last, first))
                .reduce(f64::max),
            compute_share(self.power_brake, start.power_brake),
        ]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Telemetry {
    /// Since the driver was loaded.
    pub energy: Option<Millijoules>,
    /// Changes when the driver is reloaded, which restarts the counters.
    pub driver_instance: Option<u64>,
    pub power: Option<Milliwatts>,
    /// Nanoseconds throttled by the power cap, by temperature and by the power brake.
    pub throttled_ns: [Option<u64>; 3],
    /// What an AMD board has in place of `throttled_ns`.
    pub throttle_residency: Option<ThrottleResidency>,
    pub celsius: Option<u32>,
    pub clock: Option<Megahertz>,
    pub throttle_reasons: Option<ThrottleReasons>,
    pub utilization_pct: Option<u32>,
    /// As the driver reports it, which can lag behind a write.
    pub enforced_limit: Option<Milliwatts>,
    pub bus_id: Option<String>,
    /// The whole read failed, so every field is unknown.
    pub error: Option<crate::DeviceError>,
}
