//! HPE Cray's `pm_counters`: a count of the whole node's joules that does not wrap.

use std::path::{Path, PathBuf};

use gpupower_base::Millijoules;
use serde::{Deserialize, Serialize};

use crate::sysfs::read_number;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CrayCounter {
    directory: PathBuf,
    /// Changes when the node's controller restarts, which restarts the count.
    startup: u64,
    start_j: u64,
}

impl CrayCounter {
    pub fn start(sysfs: &Path) -> Option<Self> {
        let directory = sysfs.join("cray/pm_counters");
        Some(Self {
            startup: read_number(&directory.join("startup"))?,
            start_j: read_number(&directory.join("energy"))?,
            directory,
        })
    }

    /// `None` if the counter has restarted or has not advanced.
    pub fn read_energy(&self) -> Option<Millijoules> {
        let joules = read_number(&self.directory.join("energy"))?.checked_sub(self.start_j)?;
        let startup = read_number(&self.directory.join("startup"))?;
        (startup == self.startup && joules > 0).then(|| Millijoules(joules.saturating_mul(1000)))
    }
}
