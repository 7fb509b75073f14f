//! The state of one simulated GPU.

use crate::driver::{StaleValue, now_ms};
use crate::model::{self, OperatingPoint, Settings, Workload};
use crate::{Activity, AmdState, Board, DriverModel, DutyCycle, Fault};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// How long a load remains in the readings after its last tick, if its process stalls or is killed.
const LOAD_TIMEOUT_MS: u64 = 1000;
const COUNTER_PERIOD_MS: u64 = 100;
/// The draw above idle of a kernel that waits for another rank, as measured on an H200.
const SPIN_W: f64 = 9.0;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// A key of `boards.toml`.
    pub board: String,
    pub uuid: String,
    pub minor: u32,
    pub pci_bus: u32,
    pub persistence: bool,
    /// MIG mode is on unless this is 0.
    pub mig_instances: u32,
    pub driver_model: DriverModel,

    pub limit_mw: u32,
    /// An out-of-band limit; the lower of the two is enforced.
    pub bmc_limit_mw: Option<u32>,
    /// Minimum and maximum MHz.
    pub gpu_lock: Option<(u32, u32)>,
    pub memory_lock: Option<(u32, u32)>,
    /// Memory and graphics MHz, as Slurm's `--gpu-freq` sets them.
    pub application_clocks: Option<(u32, u32)>,
    /// The requested workload profiles.
    pub wpps: Vec<u32>,
    pub amd: Option<AmdState>,

    /// The GPU's own energy, whatever the scope of the counter that NVML reports.
    pub energy_mj: u64,
    /// The energy of the module's CPU; 0 without a module.
    pub cpu_energy_mj: u64,
    /// Whether NVML's counter includes the module's CPU and its other GPU.
    pub counter_covers_module: bool,
    pub power_cap_ns: u64,
    pub thermal_ns: u64,
    pub brake_ns: u64,
    /// Whether it draws power while idle. Without that, a job's energy is exactly its load's.
    pub idle_draw: bool,
    pub load: Option<Load>,
    /// A load that runs without a process, until this is set to `None`.
    pub background_load: Option<Workload>,
    /// The relative standard deviation of DRAM and tensor activity over 200 ms.
    pub signal_noise: f64,

    pub energy_unsupported: bool,
    /// The counter keeps its value, whatever the GPU draws.
    pub energy_stalled: bool,
    pub lost: bool,
    /// Left out of the enumeration of every session that starts from now on.
    pub hidden: bool,
    /// Under load it throttles to 70% of its maximum clock and counts thermal time.
    pub hot: bool,
    /// Scales the work done, not the draw.
    pub speed_factor: f64,
    pub faults: Vec<Fault>,

    pub(crate) activity_integral: Activity,
    /// The time up to which a load has been integrated. It falls behind on a busy host.
    pub(crate) activity_time_s: f64,
    pub(crate) stale_limit_mw: Option<StaleValue<u32>>,
    pub(crate) stale_clock_range: Option<StaleValue<(u32, u32)>>,
    pub(crate) updated_ms: u64,
}

/// The latest tick of a running load.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub milliwatts: u32,
    pub mhz: u32,
    pub power_capped: bool,
    pub activity: Activity,
    until_ms: u64,
}

impl Gpu {
    pub fn board(&self) -> &'static Board {
        Board::from_key(&self.board)
    }

    pub fn bus_id(&self) -> String {
        format!("00000000:{:02X}:00.0", self.pci_bus)
    }

    pub fn limit_w(&self) -> u32 {
        self.limit_mw / 1000
    }

    /// The limit in effect. NVML's reading of it may lag.
    pub fn enforced_limit_mw(&self) -> u32 {
        self.limit_mw.min(self.bmc_limit_mw.unwrap_or(u32::MAX))
    }

    pub fn enforced_wpps(&self) -> Vec<u32> {
        self.board().resolve_conflicts(&self.wpps)
    }

    /// Whether it has the default limit, no lock and no workload profile.
    pub fn is_stock(&self) -> bool {
        let lock = self
            .gpu_lock
            .or(self.memory_lock)
            .or(self.application_clocks);
        self.limit_mw == self.board().default_w * 1000
            && lock.is_none()
            && self.wpps.is_empty()
            && self.performance_level().is_none_or(|level| level == "auto")
    }

    pub fn power_mw(&self) -> u32 {
        let idle_mw = u32::from(self.idle_draw) * self.board().idle_w * 1000;
        self.load.map_or(idle_mw, |load| load.milliwatts)
    }

    /// The clock in effect. NVML's reading of it may be one step higher.
    pub fn clock_mhz(&self) -> u32 {
        let (min_mhz, max_mhz) = self.clock_range();
        match self.load {
            Some(load) => load.mhz,
            None if self.is_clocked_down() => min_mhz,
            None => max_mhz,
        }
    }

    pub fn temperature_c(&self) -> u32 {
        let board = self.board();
        let above_idle = (self.power_mw() / 1000).saturating_sub(board.idle_w);
        if self.hot {
            89
        } else {
            37 + 35 * above_idle / (board.default_w - board.idle_w)
        }
    }

    /// The steady state of `workload` under the settings in effect.
    pub fn operating_point(&self, workload: Workload) -> OperatingPoint {
        let board = self.board();
        let thermal_mhz = if self.hot {
            board.max_mhz * 7 / 10
        } else {
            board.max_mhz
        };
        let settings = Settings {
            cap_w: Some(f64::from(self.enforced_limit_mw()) / 1000.0),
            clock_lock: Some((board.min_mhz, self.clock_range().1.min(thermal_mhz))),
            wpps: self.enforced_wpps(),
        };
        let point = model::operating_point(board, workload, &settings);
        OperatingPoint {
            speed: point.speed * self.speed_factor,
            ..point
        }
    }

    /// Accounts for `duration` spent on `workload`, without waiting.
    pub fn run_load(&mut self, workload: Workload, duty: DutyCycle, duration: Duration) {
        let (point, seconds) = (self.operating_point(workload), duration.as_secs_f64());
        let idle_w = f64::from(self.board().idle_w);
        let watts = idle_w + (point.watts - idle_w) * duty.working + SPIN_W * duty.spinning;
        let uncounted_w = if self.idle_draw {
            watts - idle_w
        } else {
            watts
        };
        self.add_energy((uncounted_w * seconds * 1000.0).round() as u64);
        let working_ns = duration.mul_f64(duty.working).as_nanos() as u64;
        self.power_cap_ns += if point.power_capped { working_ns } else { 0 };
        self.thermal_ns += if self.hot { working_ns } else { 0 };

        let stock = model::operating_point(self.board(), workload, &Settings::default());
        let clock = f64::from(point.mhz) / f64::from(stock.mhz);
        let activity = Activity::new(workload, duty, point.speed, clock);
        self.activity_integral
            .integrate(activity, seconds, self.signal_noise);
        self.activity_time_s = self.sample_time_s() + seconds;
        self.load = Some(Load {
            milliwatts: (watts * 1000.0).round() as u32,
            mhz: point.mhz,
            power_capped: point.power_capped,
            activity,
            until_ms: now_ms() + LOAD_TIMEOUT_MS,
        });
    }

    /// The timestamp of a GPM sample. Under load it is simulated time, so that a stalled load
    /// process does not read as an idle GPU.
    pub(crate) fn sample_time_s(&self) -> f64 {
        match self.load {
            Some(_) => self.activity_time_s,
            None => self.activity_time_s.max(now_ms() as f64 / 1000.0),
        }
    }

    pub(crate) fn is_clocked_down(&self) -> bool {
        self.load.is_none()
            && self.driver_model.lowers_idle_clock
            && self.board().idles_at_min_clock
    }

    pub(crate) fn reported_limit_mw(&self) -> u32 {
        self.stale_limit_mw
            .map_or(self.enforced_limit_mw(), |stale| stale.value)
    }

    pub(crate) fn reported_clock_mhz(&self) -> u32 {
        let mhz = self.clock_mhz();
        if !self.driver_model.lock_reads_high || mhz != self.clock_range().1 {
            return mhz;
        }
        let steps = self.board().graphics_mhz();
        steps.into_iter().rfind(|&step| step > mhz).unwrap_or(mhz)
    }

    pub(crate) fn write_limit(&mut self, limit_mw: u32) {
        self.stale_limit_mw =
            StaleValue::new(self.reported_limit_mw(), self.driver_model.limit_lag_ms);
        self.limit_mw = limit_mw;
    }

    /// Applies `change`, and keeps the present clocks in effect for the driver's delay.
    pub(crate) fn write_clocks(&mut self, change: impl FnOnce(&mut Self)) {
        let delay_ms = self.driver_model.sample_clock_delay_ms();
        self.stale_clock_range = StaleValue::new(self.clock_range(), delay_ms);
        change(self);
    }

    /// Resets the state that the driver loses when it releases a GPU.
    pub(crate) fn deinitialize(&mut self) {
        self.limit_mw = self.board().default_w * 1000;
        (self.gpu_lock, self.memory_lock, self.application_clocks) = (None, None, None);
        (self.stale_limit_mw, self.stale_clock_range, self.load) = (None, None, None);
        self.wpps.clear();
        if let Some(amd) = &mut self.amd {
            (amd.performance_level, amd.pending_mhz) = ("auto".into(), [None; 2]);
        }
        (self.energy_mj, self.cpu_energy_mj) = (0, 0);
        (self.power_cap_ns, self.thermal_ns, self.brake_ns) = (0, 0, 0);
    }

    /// Advances the state to the current time.
    pub(crate) fn advance_time(&mut self) {
        let now = now_ms();
        let periods = (now / COUNTER_PERIOD_MS).saturating_sub(self.updated_ms / COUNTER_PERIOD_MS);
        let energy_mj = |watts: u32| u64::from(watts) * periods * COUNTER_PERIOD_MS;
        if self.idle_draw {
            self.add_energy(energy_mj(self.board().idle_w));
        }
        if let Some(module) = self
            .board()
            .module
            .as_ref()
            .filter(|_| !self.energy_stalled)
        {
            self.cpu_energy_mj += energy_mj(module.cpu_w);
        }
        self.stale_limit_mw.take_if(|stale| stale.until_ms <= now);
        self.stale_clock_range
            .take_if(|stale| stale.until_ms <= now);
        if let Some(workload) = self.background_load {
            let elapsed = Duration::from_millis(now.saturating_sub(self.updated_ms));
            self.run_load(workload, DutyCycle::FULL, elapsed);
            self.activity_time_s = now as f64 / 1000.0;
        }
        self.load.take_if(|load| load.until_ms <= now);
        self.updated_ms = now;
    }

    fn add_energy(&mut self, millijoules: u64) {
        if !self.energy_stalled {
            self.energy_mj = self.energy_mj.wrapping_add(millijoules);
        }
    }

    /// The minimum and maximum graphics clock in effect.
    fn clock_range(&self) -> (u32, u32) {
        let board = self.board();
        let requested = self
            .gpu_lock
            .or(self.application_clocks.map(|clocks| (0, clocks.1)));
        let range = self
            .stale_clock_range
            .map(|stale| stale.value)
            .or(requested);
        let (min_mhz, max_mhz) = range.unwrap_or((board.min_mhz, board.max_mhz));
        let clamp = |mhz: u32| mhz.clamp(board.min_mhz, board.max_mhz);
        (clamp(min_mhz), clamp(max_mhz))
    }
}
