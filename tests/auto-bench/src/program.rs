//! How a program's speed and power respond to a GPU's settings.

/// The clocks of the simulated board, an A100's.
pub const MAX_CLOCK_MHZ: u32 = 1410;
pub const MIN_CLOCK_MHZ: u32 = 510;
pub const CLOCK_STEP_MHZ: usize = 15;

#[derive(Debug, Clone, Copy)]
pub struct OperatingPoint {
    pub clock_mhz: f64,
    /// The lowest cap that allows this point.
    pub cap_w: f64,
    /// Time for one unit of work, which is 1 at the first point.
    pub time: f64,
    pub power_w: f64,
    /// NVML's memory utilisation, in percent, as recorded.
    pub memory_utilization: f64,
    /// The recorded memory activity over the one that the speed implies.
    pub signal_ratio: f64,
}

#[derive(Debug, Clone)]
pub struct Program {
    pub name: String,
    /// By decreasing clock and cap.
    pub points: Vec<OperatingPoint>,
    /// Shares at the first point. The time that is not busy does not depend on the clock.
    pub busy_share: f64,
    pub memory_activity: f64,
    pub compute_activity: f64,
}

impl Program {
    /// A program that runs at full speed down to `knee` times the top clock, and below it spends
    /// `compute_share` of its time at the pace of the clock.
    pub fn generate(knee: f64, compute_share: f64, power_w: f64) -> Self {
        let points = list_clocks().map(|mhz| {
            let share = f64::from(mhz) / f64::from(MAX_CLOCK_MHZ);
            let time = 1.0 + compute_share * ((knee / share).max(1.0) - 1.0);
            let power_w = power_w * (0.35 + 0.25 / time + 0.4 * share.powi(5));
            OperatingPoint {
                clock_mhz: f64::from(mhz),
                cap_w: power_w,
                time,
                power_w,
                memory_utilization: (50.0 / time).round(),
                signal_ratio: 1.0,
            }
        });
        Self {
            name: format!("knee {knee}, compute {compute_share}"),
            points: points.collect(),
            busy_share: 0.99,
            memory_activity: 0.9 - 0.8 * knee * compute_share,
            compute_activity: 0.6 * knee * compute_share,
        }
    }

    /// The GPU waits for input.
    pub fn generate_stall() -> Self {
        let mut program = Self::generate(0.0, 0.0, 70.0);
        program.busy_share = 0.0;
        program.memory_activity = 0.0;
        program
    }

    /// The fastest point within `ceiling_mhz` and `cap_w`, interpolated.
    pub fn find_point(&self, ceiling_mhz: f64, cap_w: f64) -> OperatingPoint {
        let index = (self.points).partition_point(|p| p.clock_mhz > ceiling_mhz || p.cap_w > cap_w);
        if index == 0 || index == self.points.len() {
            return self.points[index.saturating_sub(1)];
        }
        let (slow, fast) = (self.points[index], self.points[index - 1]);
        // `min` drops the NaN of a flat segment.
        let weight = ((ceiling_mhz - slow.clock_mhz) / (fast.clock_mhz - slow.clock_mhz))
            .min((cap_w - slow.cap_w) / (fast.cap_w - slow.cap_w));
        let blend =
            |read: fn(&OperatingPoint) -> f64| read(&slow) + weight * (read(&fast) - read(&slow));
        OperatingPoint {
            clock_mhz: blend(|p| p.clock_mhz),
            cap_w: blend(|p| p.cap_w),
            time: blend(|p| p.time),
            power_w: blend(|p| p.power_w),
            memory_utilization: blend(|p| p.memory_utilization),
            signal_ratio: blend(|p| p.signal_ratio),
        }
    }
}

/// From the highest.
pub fn list_clocks() -> impl Iterator<Item = u32> {
    (MIN_CLOCK_MHZ..=MAX_CLOCK_MHZ)
        .rev()
        .step_by(CLOCK_STEP_MHZ)
}
