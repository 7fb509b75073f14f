//! Random schedules of lost, late and repeated messages, dead nodes, reboots, failing GPUs, full
//! disks and a killed coordinator. The sum of the limits is checked after every event.
//!
//! A dead or booting node counts at the limits under which it would run its next job.

use std::collections::BTreeMap;

use fastrand::Rng;
use gpupower_base::Milliwatts;
use gpupower_budget::{Cluster, Ledger, NodeReport, Request, plan_out_of_band, rebalance};

use crate::node::{BOARDS, SimulatedNode, get_node_index, get_node_name, list_members};

const ROUND_COUNT: usize = 30;

/// A deliberate break of the protocol, which shows that the check can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    NodeAcceptsLateGrants,
    LedgerIsSavedOnlyAfterRound,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    OverBudget {
        sum: Milliwatts,
        budget: Milliwatts,
    },
    /// After all faults have ended, a job at its limit has less than an equal share.
    BelowShare {
        job: u32,
    },
    /// After all faults have ended, the budget is not in force or a BMC still has a limit.
    NotConverged,
}

#[derive(Debug, Default)]
pub struct EventCounts {
    pub checks: u64,
    pub lost_messages: u64,
    pub late_messages: u64,
    pub node_deaths: u64,
    pub reboots: u64,
    pub coordinator_kills: u64,
    pub out_of_band_limits: u64,
}

struct Killed;

struct Simulation<'a> {
    rng: Rng,
    defect: Option<Defect>,
    /// The probability of each kind of fault, for each message.
    fault_rate: f64,
    nodes: Vec<SimulatedNode>,
    is_dead: Vec<bool>,
    bmc_limits: Vec<Option<u64>>,
    late_requests: Vec<(usize, Request)>,
    late_replies: Vec<(usize, NodeReport)>,
    saved_ledger: Ledger,
    budget: Milliwatts,
    /// The highest budget since the coordinator last reported one in force.
    enforced_budget: Milliwatts,
    violation: Option<Violation>,
    counts: &'a mut EventCounts,
}

impl Simulation<'_> {
    fn draw_fault(&mut self) -> bool {
        self.rng.f64() < self.fault_rate
    }

    fn check_sum(&mut self) {
        let get_sum = |(node, bmc): (&SimulatedNode, &Option<u64>)| {
            node.sum_limits().min(bmc.unwrap_or(u64::MAX))
        };
        let sum = Milliwatts(self.nodes.iter().zip(&self.bmc_limits).map(get_sum).sum());
        self.counts.checks += 1;
        if sum > self.enforced_budget {
            self.violation.get_or_insert(Violation::OverBudget {
                sum,
                budget: self.enforced_budget,
            });
        }
    }

    fn choose_budget(&mut self) {
        let sum_boards = |get: fn(&SimulatedNode) -> u64| -> u64 {
            self.nodes
                .iter()
                .map(|node| get(node) * node.gpus.len() as u64)
                .sum()
        };
        let range = sum_boards(|node| node.board.min_w)..=sum_boards(|node| node.board.rated_w);
        self.budget = Milliwatts::from_watts(self.rng.u64(range));
        self.enforced_budget = self.enforced_budget.max(self.budget);
    }

    fn deliver_request(&mut self, index: usize, request: Request) -> Option<NodeReport> {
        if self.is_dead[index] {
            return None;
        }
        let node = &mut self.nodes[index];
        if self.defect == Some(Defect::NodeAcceptsLateGrants)
            && request != Request::Report
            && !node.is_disk_full
        {
            node.grant = None;
        }
        let report = node.serve_request(request);
        self.check_sum();
        Some(report)
    }

    /// Anything that can happen between two messages.
    fn inject_event(&mut self) {
        let index = self.rng.usize(..self.nodes.len());
        let (kind, is_fault) = (self.rng.u32(..16), self.draw_fault());
        let node = &mut self.nodes[index];
        let gpu_index = self.rng.usize(..node.gpus.len());
        let gpu = &mut node.gpus[gpu_index];
        let range = gpu.state.min.watts()..=gpu.state.max.watts();
        match kind {
            0..=2 => {
                gpu.state.job = Some(self.rng.u32(..6)).filter(|&job| job > 1);
                let requested = if self.rng.bool() {
                    *range.end()
                } else {
                    self.rng.u64(range)
                };
                gpu.state.requested = Milliwatts::from_watts(requested);
            }
            3 | 4 => gpu.state.draw = Some(Milliwatts(self.rng.u64(..=gpu.state.max.0))),
            5 => gpu.rejects_writes = is_fault,
            6 => gpu.is_unreadable = is_fault,
            7 => node.is_disk_full = is_fault,
            8 | 9 if self.is_dead[index] || is_fault => {
                self.is_dead[index] ^= true;
                self.counts.node_deaths += u64::from(self.is_dead[index]);
            }
            10 if is_fault => {
                for gpu in &mut node.gpus {
                    (gpu.state.job, gpu.state.requested) = (None, gpu.state.default);
                    (gpu.rejects_writes, gpu.is_unreadable) = (false, false);
                }
                node.uptime_ms = 0;
                self.counts.reboots += 1;
            }
            11 | 12 if !self.late_requests.is_empty() => {
                let (index, request) = self
                    .late_requests
                    .swap_remove(self.rng.usize(..self.late_requests.len()));
                let report = self.deliver_request(index, request);
                self.late_replies
                    .extend(report.map(|report| (index, report)));
            }
            _ => {}
        }
        self.nodes[index].converge();
        self.check_sum();
    }

    fn run_out_of_band(&mut self, ledger: &mut Ledger) -> Result<(), Killed> {
        for action in plan_out_of_band(ledger, self.budget, self)? {
            let index = get_node_index(&action.node);
            let node = &self.nodes[index];
            let to_total = |per_gpu: Milliwatts| {
                node.gpus
                    .iter()
                    .map(|gpu| per_gpu.max(gpu.state.min).0)
                    .sum()
            };
            let total: Option<u64> = action.per_gpu.map(to_total);
            if self.draw_fault() {
                continue;
            }
            self.bmc_limits[index] = total;
            self.counts.out_of_band_limits += u64::from(total.is_some());
            self.check_sum();
            self.maybe_kill()?;
            ledger.record_out_of_band(&action, Milliwatts(total.unwrap_or(0)));
        }
        Ok(())
    }

    fn run_round(&mut self, ledger: &mut Ledger, has_bmc: bool) -> Result<(), Killed> {
        self.nodes
            .iter_mut()
            .for_each(|node| node.uptime_ms += 10_000);
        self.rng.shuffle(&mut self.late_replies);
        for (index, report) in self.late_replies.split_off(self.late_replies.len() / 2) {
            ledger.record_reply(&get_node_name(index), Some(report));
        }
        for name in ledger.list_silent_nodes() {
            let mut replies = self.exchange(vec![(name.clone(), Request::Report)])?;
            ledger.record_reply(&name, replies.remove(&name));
        }
        rebalance(ledger, self.budget, self)?;
        if has_bmc {
            self.run_out_of_band(ledger)?;
        }
        self.saved_ledger = ledger.clone();
        if ledger.sum_bounds() <= self.budget {
            self.enforced_budget = self.budget;
            self.check_sum();
        }
        Ok(())
    }

    fn maybe_kill(&mut self) -> Result<(), Killed> {
        if self.rng.f64() < self.fault_rate / 8.0 {
            Err(Killed)
        } else {
            Ok(())
        }
    }

    /// Ends all faults and makes every job draw its whole limit.
    fn check_recovery(&mut self, ledger: &mut Ledger, has_bmc: bool) -> Result<(), Violation> {
        (self.fault_rate, self.late_requests, self.late_replies) = (0.0, Vec::new(), Vec::new());
        self.is_dead.fill(false);
        for node in &mut self.nodes {
            node.is_disk_full = false;
            for gpu in &mut node.gpus {
                (gpu.rejects_writes, gpu.is_unreadable) = (false, false);
                gpu.state.draw = Some(gpu.state.max);
            }
        }
        let _ = self.run_round(ledger, has_bmc);
        if self.enforced_budget != self.budget || self.bmc_limits.iter().any(Option::is_some) {
            return Err(Violation::NotConverged);
        }
        // Computed apart from the allocator: the same fraction of every board's range, less 1 W.
        let gpus = || {
            self.nodes
                .iter()
                .flat_map(|node| &node.gpus)
                .map(|gpu| &gpu.state)
        };
        let surplus = self.budget.0 - gpus().map(|gpu| gpu.min.0).sum::<u64>();
        let span: u64 = gpus().map(|gpu| gpu.default.0 - gpu.min.0).sum();
        let starved = gpus().filter(|gpu| {
            let share = gpu.min.0 + (gpu.default.0 - gpu.min.0) * surplus / span;
            gpu.limit.0 + 1500 < share.min(gpu.requested.0)
        });
        (starved.filter_map(|gpu| gpu.job).next())
            .map_or(Ok(()), |job| Err(Violation::BelowShare { job }))
    }
}

impl Cluster for Simulation<'_> {
    type Error = Killed;

    fn exchange(
        &mut self,
        mut requests: Vec<(String, Request)>,
    ) -> Result<BTreeMap<String, NodeReport>, Killed> {
        let mut replies = BTreeMap::new();
        self.rng.shuffle(&mut requests);
        for (name, request) in requests {
            if self.fault_rate > 0.0 {
                self.inject_event();
            }
            self.maybe_kill()?;
            let index = get_node_index(&name);
            // Held back and lost together make a late message; held back alone, a repeated one.
            if self.draw_fault() {
                self.late_requests.push((index, request.clone()));
                self.counts.late_messages += 1;
                if self.rng.bool() {
                    continue;
                }
            }
            let report = if self.draw_fault() {
                None
            } else {
                self.deliver_request(index, request)
            };
            match report.filter(|_| !self.draw_fault()) {
                Some(report) => drop(replies.insert(name, report)),
                None => self.counts.lost_messages += 1,
            }
        }
        Ok(replies)
    }

    fn save_ledger(&mut self, ledger: &Ledger) -> Result<(), Killed> {
        self.maybe_kill()?;
        if self.defect != Some(Defect::LedgerIsSavedOnlyAfterRound) {
            self.saved_ledger = ledger.clone();
        }
        self.maybe_kill()
    }
}

/// Runs one schedule on 2 to 8 nodes with mixed boards.
pub fn run_schedule(
    seed: u64,
    defect: Option<Defect>,
    counts: &mut EventCounts,
) -> Result<(), Violation> {
    let mut rng = Rng::with_seed(seed);
    let nodes: Vec<_> = (0..rng.usize(2..=8))
        .map(|_| SimulatedNode::new(BOARDS[rng.usize(..BOARDS.len())], rng.usize(1..=4)))
        .collect();
    let mut ledger = Ledger::new("head".to_owned(), 1);
    ledger.set_members(&list_members(&nodes));
    let has_bmc = rng.u32(..4) == 0;
    let mut simulation = Simulation {
        defect,
        fault_rate: 0.01 + 0.2 * rng.f64().powi(2),
        is_dead: nodes.iter().map(|_| rng.u32(..10) == 0).collect(),
        bmc_limits: vec![None; nodes.len()],
        nodes,
        late_requests: Vec::new(),
        late_replies: Vec::new(),
        saved_ledger: ledger.clone(),
        budget: Milliwatts(0),
        enforced_budget: Milliwatts(u64::MAX),
        violation: None,
        counts,
        rng,
    };
    for round in 0..ROUND_COUNT {
        if round == 0 || simulation.rng.u32(..8) == 0 {
            simulation.choose_budget();
        }
        (0..simulation.nodes.len()).for_each(|_| simulation.inject_event());
        if simulation.run_round(&mut ledger, has_bmc).is_err() {
            ledger = simulation.saved_ledger.clone();
            simulation.counts.coordinator_kills += 1;
        }
    }
    let recovery = simulation.check_recovery(&mut ledger, has_bmc);
    simulation.violation.map_or(recovery, Err)
}
