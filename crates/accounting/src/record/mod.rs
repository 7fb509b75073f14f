//! The text formats stored in Slurm's database, and the sum of a run's node records.

mod detail;
mod fields;
mod gpu_usage;
mod node_energy;
mod node_record;
mod node_set;
mod segment;
mod settings;
mod sum;
mod total;
mod tuning;

pub use detail::{RunDetail, find_run_index, is_own_text};
pub use fields::{FormatError, is_safe_char};
pub use gpu_usage::{GpuUsage, StepUsage, ThrottleDurations};
pub use node_energy::{MIXED, NodeEnergy};
pub use node_record::NodeRecord;
pub use segment::{UsageSegment, add_segment};
pub use sum::sum;
pub use total::Record;
pub use tuning::{Estimate, SignalQuality, TunedSetting, TuningResult};
