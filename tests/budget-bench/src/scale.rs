//! The coordinator's own time for one rebalancing: planning, JSON and durable saves.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use gpupower_base::Milliwatts;
use gpupower_base::store::Store;
use gpupower_budget::{Cluster, Ledger, NodeReport, Request, rebalance};

use crate::node::{BOARDS, SimulatedNode, create_ledger, get_node_index};
use crate::workload::GPUS_PER_NODE;

struct SerializingCluster {
    nodes: Vec<SimulatedNode>,
    store: Store,
    message_count: usize,
}

impl Cluster for SerializingCluster {
    type Error = io::Error;

    fn exchange(
        &mut self,
        requests: Vec<(String, Request)>,
    ) -> io::Result<BTreeMap<String, NodeReport>> {
        self.message_count += requests.len();
        let serve = |(name, request): (String, Request)| {
            let request = serde_json::from_slice(&serde_json::to_vec(&request)?)?;
            let report = self.nodes[get_node_index(&name)].serve_request(request);
            Ok((name, serde_json::from_slice(&serde_json::to_vec(&report)?)?))
        };
        requests.into_iter().map(serve).collect()
    }

    fn save_ledger(&mut self, ledger: &Ledger) -> io::Result<()> {
        self.store.save_durably("ledger.json", ledger)
    }
}

/// The median time and the message count in the worst case: on every node some limits fall and
/// others rise.
pub fn time_rebalancing(node_count: usize) -> io::Result<(Duration, usize)> {
    let directory = tempfile::tempdir()?;
    let mut nodes = vec![SimulatedNode::new(BOARDS[0], GPUS_PER_NODE); node_count];
    let mut ledger = create_ledger("head", 1, &mut nodes);
    let budget =
        Milliwatts::from_watts((node_count * GPUS_PER_NODE) as u64 * BOARDS[0].rated_w / 2);
    let mut cluster = SerializingCluster {
        nodes,
        store: Store::open_read_only(directory.path()),
        message_count: 0,
    };
    let mut durations = Vec::new();
    for round in 0..7 {
        let gpus = cluster.nodes.iter_mut().flat_map(|node| &mut node.gpus);
        for (index, gpu) in (0..).zip(gpus) {
            gpu.state.job = ((index + round) % 2 == 0).then_some(index);
        }
        cluster.message_count = 0;
        let start = Instant::now();
        rebalance(&mut ledger, budget, &mut cluster)?;
        durations.push(start.elapsed());
    }
    durations.sort();
    Ok((durations[durations.len() / 2], cluster.message_count))
}
