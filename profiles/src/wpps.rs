//! Parses workload power profile IDs, and maps them to the IDs that a board offers.

use std::str::FromStr;

use gpupower_base::WorkloadProfileSet;
use gpupower_base::wpps::NAMES;

use crate::error::ValueError;

/// Redfish and DPS count from 3 where NVML counts from 0.
const OUT_OF_BAND_OFFSET: u16 = 3;

/// Pairs of NVML IDs with the same purpose: max-q and max-q-1, network and network-bound,
/// llm-inference and inference, llm-training and training. Newer firmware lists the second.
const EQUIVALENT_IDS: [(u8, u8); 4] = [(1, 15), (4, 16), (6, 21), (7, 20)];

/// A name or an NVML ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Id(pub u8);

/// An NVML ID that was written as its Redfish or DPS number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OutOfBandId(pub u8);

/// Replaces each ID of `requested` that is not in `offered` by its equivalent, if that is.
pub fn substitute_equivalents(
    requested: WorkloadProfileSet,
    offered: WorkloadProfileSet,
) -> WorkloadProfileSet {
    let substitute = |id: u8| {
        let pair = EQUIVALENT_IDS.iter().find(|pair| pair.0 == id);
        let equivalent = pair.map(|pair| pair.1);
        equivalent
            .filter(|&equivalent| !offered.contains(id) && offered.contains(equivalent))
            .unwrap_or(id)
    };
    requested.ids().map(substitute).collect()
}

impl FromStr for Id {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.trim().parse::<i64>() {
            Ok(id @ 0..=254) => Ok(Self(id as u8)),
            Ok(_) => Err(ValueError::invalid(
                text,
                "a workload profile ID between 0 and 254",
            )),
            Err(_) => {
                let table: Vec<_> = NAMES.into_iter().zip(0..).collect();
                ValueError::parse_choice("workload profile", text, &table).map(Self)
            }
        }
    }
}

impl FromStr for OutOfBandId {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let number = text.trim().parse::<u16>().ok();
        match number.and_then(|number| number.checked_sub(OUT_OF_BAND_OFFSET)) {
            Some(id @ 0..=254) => Ok(Self(id as u8)),
            _ => Err(ValueError::invalid(
                text,
                "an out-of-band ID from 3 to 257 (the NVML ID plus 3)",
            )),
        }
    }
}
