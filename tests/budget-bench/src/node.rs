//! A simulated node's side of the protocol.

use std::collections::BTreeMap;
use std::convert::Infallible;

use gpupower_base::Milliwatts;
use gpupower_budget::{Cluster, GpuReport, Grant, Ledger, Member, NodeReport, Request};

#[derive(Clone, Copy, Debug)]
pub struct Board {
    /// The start of its programs' names in the dataset.
    pub name: &'static str,
    pub min_w: u64,
    pub rated_w: u64,
}

/// The boards on which the curves were measured.
#[rustfmt::skip]
pub const BOARDS: [Board; 4] = [
    Board { name: "A100", min_w: 100, rated_w: 400 },
    Board { name: "V100", min_w: 100, rated_w: 250 },
    Board { name: "RTX6000", min_w: 100, rated_w: 260 },
    Board { name: "P100", min_w: 125, rated_w: 250 },
];

#[derive(Clone, Debug)]
pub struct SimulatedGpu {
    pub state: GpuReport,
    pub rejects_writes: bool,
    pub is_unreadable: bool,
}

#[derive(Clone, Debug)]
pub struct SimulatedNode {
    pub board: Board,
    pub gpus: Vec<SimulatedGpu>,
    pub grant: Option<Grant>,
    pub uptime_ms: u64,
    pub is_disk_full: bool,
}

impl SimulatedNode {
    pub fn new(board: Board, gpu_count: usize) -> Self {
        let rated = Milliwatts::from_watts(board.rated_w);
        let create_gpu = |index| SimulatedGpu {
            state: GpuReport {
                uuid: format!("GPU-{index:036}"),
                min: Milliwatts::from_watts(board.min_w),
                default: rated,
                max: rated,
                requested: rated,
                limit: rated,
                ..GpuReport::default()
            },
            rejects_writes: false,
            is_unreadable: false,
        };
        Self {
            board,
            gpus: (0..gpu_count).map(create_gpu).collect(),
            grant: None,
            uptime_ms: 0,
            is_disk_full: false,
        }
    }

    pub fn converge(&mut self) {
        for SimulatedGpu {
            state,
            rejects_writes,
            is_unreadable,
        } in &mut self.gpus
        {
            state.granted =
                (self.grant.as_ref()).and_then(|grant| grant.get_ceiling(&state.uuid, state.min));
            if !*rejects_writes && !*is_unreadable {
                state.limit = state.requested.min(state.granted.unwrap_or(state.max));
            }
        }
    }

    pub fn serve_request(&mut self, request: Request) -> NodeReport {
        if let Request::Grant(grant) = request
            && grant.supersedes(self.grant.as_ref())
            && !self.is_disk_full
        {
            self.grant = Some(grant);
        }
        self.converge();
        let readable = self.gpus.iter().filter(|gpu| !gpu.is_unreadable);
        NodeReport {
            version: self.grant.as_ref().map(|grant| grant.version.clone()),
            is_enforcing: true,
            device_count: self.gpus.len() as u32,
            gpus: readable.map(|gpu| gpu.state.clone()).collect(),
            uptime_ms: self.uptime_ms,
            failures: Vec::new(),
        }
    }

    pub fn sum_limits(&self) -> u64 {
        self.gpus.iter().map(|gpu| gpu.state.limit.0).sum()
    }
}

pub fn get_node_name(index: usize) -> String {
    format!("n{index}")
}

pub fn get_node_index(name: &str) -> usize {
    name[1..].parse().expect("a name from get_node_name")
}

pub fn list_members(nodes: &[SimulatedNode]) -> BTreeMap<String, Member> {
    let to_member = |node: &SimulatedNode| Member {
        gpu_count: node.gpus.len() as u32,
        gpu_type: node.board.name.to_owned(),
    };
    (0..)
        .map(get_node_name)
        .zip(nodes.iter().map(to_member))
        .collect()
}

/// A ledger that has one report from each of `nodes`, as `gpupower budget set` leaves it.
pub fn create_ledger(coordinator: &str, epoch: u64, nodes: &mut [SimulatedNode]) -> Ledger {
    let mut ledger = Ledger::new(coordinator.to_owned(), epoch);
    ledger.set_members(&list_members(nodes));
    for (index, node) in nodes.iter_mut().enumerate() {
        ledger.record_reply(
            &get_node_name(index),
            Some(node.serve_request(Request::Report)),
        );
    }
    ledger
}

/// Delivers every message at once.
pub struct ReliableCluster<'a>(pub &'a mut [SimulatedNode]);

impl Cluster for ReliableCluster<'_> {
    type Error = Infallible;

    fn exchange(
        &mut self,
        requests: Vec<(String, Request)>,
    ) -> Result<BTreeMap<String, NodeReport>, Infallible> {
        let serve = |(name, request): (String, Request)| {
            let report = self.0[get_node_index(&name)].serve_request(request);
            (name, report)
        };
        Ok(requests.into_iter().map(serve).collect())
    }

    fn save_ledger(&mut self, _: &Ledger) -> Result<(), Infallible> {
        Ok(())
    }
}
