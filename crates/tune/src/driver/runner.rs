//! The interface between the search's driver and Slurm.

use std::time::Duration;

use super::error::TuneError;
use super::script::LaunchMode;
use super::step::StepOutcome;

/// `power_profile` is a value of `--power-profile`.
pub trait StepRunner {
    /// Runs a step that exits at once, to read back the effective settings.
    fn run_probe(&mut self, power_profile: &str) -> Result<StepOutcome, TuneError>;

    /// Runs the user's command. `run_number` starts at 1.
    fn run_command(
        &mut self,
        run_number: usize,
        power_profile: &str,
    ) -> Result<StepOutcome, TuneError>;

    fn remaining_time(&self) -> Duration;

    fn launch_mode(&self) -> LaunchMode;
}
