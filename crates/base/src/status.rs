//! The `status` key: `ok`, or what a reader must know before using a record's values.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

bitflags::bitflags! {
    /// Stored by name, so the bit positions are free to change.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(from = "String", into = "String")]
    pub struct Status: u32 {
        const PARTIAL = 1 << 0;
        const COUNTER_RESET = 1 << 1;
        const IMPOSSIBLE = 1 << 2;
        const UNAVAILABLE = 1 << 3;
        const NO_PERSISTENCE = 1 << 4;
        const SHARED_GPU = 1 << 5;
        const LATE = 1 << 6;
        const NOT_APPLIED = 1 << 7;
        const CHANGED = 1 << 8;
        const SITE_LIMIT = 1 << 9;
        const BMC_LIMIT = 1 << 20;
        const OVERLAP = 1 << 10;
        const COUNTER_STALLED = 1 << 11;
        const MODULE_ENERGY = 1 << 12;
        const UNKNOWN = 1 << 13;
        const BUDGET = 1 << 14;
    }
}

/// Each flag, its stored name and its meaning.
#[rustfmt::skip]
const FLAGS: &[(Status, &str, &str)] = &[
    (Status::PARTIAL, "partial", "some nodes have not reported"),
    (Status::COUNTER_RESET, "counter-reset", "a GPU's energy counter was reset, so it is left out"),
    (Status::IMPOSSIBLE, "impossible", "a GPU reported energy it cannot have drawn, so it is left out"),
    (Status::UNAVAILABLE, "unavailable", "a GPU could not be read, so it is left out"),
    (Status::NO_PERSISTENCE, "no-persistence", "a GPU without persistence mode is left out"),
    (Status::SHARED_GPU, "shared-gpu", "a GPU shared through MIG, shard, MPS, partitions or dies is left out"),
    (Status::LATE, "late", "a node's counters were read after the job had ended"),
    (Status::NOT_APPLIED, "not-applied", "the profile was not applied, or not all of it"),
    (Status::CHANGED, "changed", "something else changed a GPU's settings during the job"),
    (Status::SITE_LIMIT, "site-limit", "a site power limit held a GPU below the job's own limit"),
    (Status::BMC_LIMIT, "bmc-limit", "an out-of-band power limit held a GPU below the job's own limit"),
    (Status::BUDGET, "budget", "that limit was, at times, the job's share of the cluster's power budget"),
    (Status::OVERLAP, "overlap", "the step shared a GPU with another step that has a profile"),
    (Status::COUNTER_STALLED, "counter-stalled", "a GPU's energy counter did not advance, so it is left out"),
    (Status::MODULE_ENERGY, "module-energy", "a GPU's counter also covers the CPU and memory of its Grace module or MI300A"),
    (Status::UNKNOWN, "unknown", "a flag from a later release of gpupower"),
];

impl Status {
    pub const OK: Self = Self::empty();

    /// Whether some of the job's energy is missing from its total.
    pub fn is_undercounted(self) -> bool {
        self.intersects(
            Self::PARTIAL
                | Self::COUNTER_RESET
                | Self::IMPOSSIBLE
                | Self::UNAVAILABLE
                | Self::NO_PERSISTENCE
                | Self::SHARED_GPU
                | Self::COUNTER_STALLED,
        )
    }

    /// The name and meaning of each flag that is set.
    pub fn describe_flags(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        FLAGS
            .iter()
            .filter(move |row| self.contains(row.0))
            .map(|row| (row.1, row.2))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::OK {
            return f.write_str("ok");
        }
        let names: Vec<&str> = self.describe_flags().map(|(name, _)| name).collect();
        f.write_str(&names.join("+"))
    }
}

impl FromStr for Status {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let flag = |name: &str| {
            let row = FLAGS.iter().find(|row| row.1.eq_ignore_ascii_case(name));
            row.map_or(Status::UNKNOWN, |row| row.0)
        };
        Ok(text
            .split('+')
            .filter(|name| !name.eq_ignore_ascii_case("ok"))
            .map(flag)
            .collect())
    }
}

impl From<String> for Status {
    fn from(text: String) -> Self {
        let Ok(status) = text.parse();
        status
    }
}

impl From<Status> for String {
    fn from(status: Status) -> Self {
        status.to_string()
    }
}
