//! What a BMC and its GPUs remember.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nvml_sim::{Board, Sim};

use crate::fault::Fault;

/// NVML's number for the Blackwell architecture.
const BLACKWELL: u32 = 10;

/// The one-shot and the persistent out-of-band request, in watts.
pub type Requests = (Option<u32>, Option<u32>);

/// One GPU.
#[derive(Clone, Debug)]
pub struct Slot {
    pub board: &'static Board,
    /// Without NVML's prefix.
    pub uuid: String,
    pub requests: Requests,
    /// The BMC's IDs.
    pub requested_profiles: BTreeSet<u32>,
    /// It is healthy, but has no UUID, limit or reading.
    pub is_blank: bool,
    /// The limit that NVML requests. That of a shared GPU is copied before each request.
    pub in_band_w: u32,
    /// What the BMC reports in place of `requests`, and until when.
    pub(crate) stale_requests: Option<(Requests, Instant)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LoggedRequest {
    pub method: String,
    pub path: String,
    pub body: String,
}

#[derive(Debug, Default)]
pub struct BmcState {
    pub slots: Vec<Slot>,
    pub faults: Vec<Fault>,
    pub log: Vec<LoggedRequest>,
    pub connection_count: u32,
    /// Before each response.
    pub latency: Duration,
    /// From a write to the BMC's next poll of the requests. The enforced limit has no delay.
    pub poll_delay: Duration,
    /// The account lacks the ConfigureComponents privilege.
    pub is_read_only: bool,
    /// The node whose GPUs these are, with each slot's minor number.
    shared: Option<(Sim, Vec<u32>)>,
}

impl Slot {
    fn new(board: &'static Board, uuid: String) -> Self {
        Self {
            board,
            uuid,
            requests: (None, None),
            requested_profiles: BTreeSet::new(),
            is_blank: false,
            in_band_w: board.default_w,
            stale_requests: None,
        }
    }

    /// Earlier firmware reports the enforced limit only, and has no persistence member.
    pub(crate) fn is_blackwell(&self) -> bool {
        self.board.architecture >= BLACKWELL
    }

    /// The vendor does not document how the two requests combine. Here the one-shot one prevails.
    pub fn get_out_of_band_w(&self) -> Option<u32> {
        self.requests.0.or(self.requests.1)
    }

    pub fn get_enforced_w(&self) -> u32 {
        self.in_band_w
            .min(self.get_out_of_band_w().unwrap_or(u32::MAX))
    }
}

impl BmcState {
    /// With GPUs of its own. `board` is a key of the NVML simulator's `boards.toml`.
    pub fn new(board: &str, gpu_count: usize) -> Self {
        static SERIAL_NUMBER: AtomicU32 = AtomicU32::new(1);
        let build_slot = |_| {
            let number = SERIAL_NUMBER.fetch_add(1, Ordering::Relaxed);
            let uuid = format!("{number:08x}-0000-0000-0000-000000000000");
            Slot::new(Board::from_key(board), uuid)
        };
        Self {
            slots: (0..gpu_count).map(build_slot).collect(),
            ..Self::default()
        }
    }

    /// With the GPUs of `sim`, in reverse order: a slot's number is not NVML's index.
    pub fn from_sim(sim: &Sim) -> Self {
        let gpus = Vec::from_iter(sim.gpus().into_iter().rev());
        let build_slot = |gpu: &nvml_sim::Gpu| Slot {
            requests: (gpu.bmc_limit_mw.map(|limit| limit / 1000), None),
            ..Slot::new(gpu.board(), gpu.uuid.replace("GPU-", ""))
        };
        Self {
            slots: gpus.iter().map(build_slot).collect(),
            shared: Some((sim.clone(), gpus.iter().map(|gpu| gpu.minor).collect())),
            ..Self::default()
        }
    }

    /// Gives a shared GPU its out-of-band limit, and reads its in-band one.
    pub(crate) fn synchronize_slot(&mut self, index: usize) {
        if let Some((sim, minors)) = &self.shared {
            let slot = &mut self.slots[index];
            sim.edit(minors[index], |gpu| {
                gpu.bmc_limit_mw = slot.get_out_of_band_w().map(|watts| watts * 1000);
                slot.in_band_w = gpu.limit_w();
            });
        }
    }
}
