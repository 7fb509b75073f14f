//! The coordinator against simulated nodes.

use std::collections::BTreeMap;

use gpupower_auto_bench::program::Program;
use gpupower_base::Milliwatts;
use gpupower_budget::{Ledger, NodeState, Request, plan_out_of_band, rebalance};
use gpupower_budget_bench::faults::{Defect, EventCounts, Violation, run_schedule};
use gpupower_budget_bench::node::{
    BOARDS, ReliableCluster, SimulatedNode, create_ledger, get_node_index, list_members,
};
use gpupower_budget_bench::policy::Policy;
use gpupower_budget_bench::week::Scenario;
use gpupower_budget_bench::workload::tabulate_curve;

/// Nodes with two A100 each, 100 W to 400 W. Each node runs a job of its own.
fn create_busy_nodes(count: u32) -> Vec<SimulatedNode> {
    let create_node = |job| {
        let mut node = SimulatedNode::new(BOARDS[0], 2);
        node.gpus
            .iter_mut()
            .for_each(|gpu| gpu.state.job = Some(job));
        node
    };
    (0..count).map(create_node).collect()
}

/// The watts of each node afterwards.
fn run_round(ledger: &mut Ledger, budget_w: u64, nodes: &mut [SimulatedNode]) -> Vec<u64> {
    let Ok(()) = rebalance(
        ledger,
        Milliwatts::from_watts(budget_w),
        &mut ReliableCluster(nodes),
    );
    nodes.iter().map(|node| node.sum_limits() / 1000).collect()
}

fn probe_nodes(ledger: &mut Ledger, nodes: &mut [SimulatedNode]) {
    for name in ledger.list_silent_nodes() {
        let report = nodes[get_node_index(&name)].serve_request(Request::Report);
        ledger.record_reply(&name, Some(report));
    }
}

#[test]
fn random_schedules_never_exceed_the_budget() {
    let mut counts = EventCounts::default();
    for seed in 0..150 {
        assert_eq!(run_schedule(seed, None, &mut counts), Ok(()), "seed {seed}");
    }
    assert!(
        counts.coordinator_kills * counts.reboots * counts.out_of_band_limits > 0,
        "{counts:?}"
    );
}

#[test]
fn random_schedules_detect_a_broken_protocol() {
    for defect in [
        Defect::NodeAcceptsLateGrants,
        Defect::LedgerIsSavedOnlyAfterRound,
    ] {
        let is_detected = |seed| {
            matches!(
                run_schedule(seed, Some(defect), &mut EventCounts::default()),
                Err(Violation::OverBudget { .. })
            )
        };
        assert!((0..1000).any(is_detected), "{defect:?}");
    }
}

#[test]
fn silent_node_keeps_its_watts_until_it_answers() {
    let mut nodes = create_busy_nodes(2);
    let mut ledger = create_ledger("head", 1, &mut nodes);
    assert_eq!(run_round(&mut ledger, 1300, &mut nodes), [650, 650]);
    ledger.record_reply("n1", None);
    assert_eq!(run_round(&mut ledger, 1000, &mut nodes), [350, 650]);
    ledger.record_reply("n1", Some(nodes[1].serve_request(Request::Report)));
    assert_eq!(run_round(&mut ledger, 1000, &mut nodes), [500, 500]);
}

#[test]
fn node_that_never_answered_counts_at_the_maximum_of_its_gres_type() {
    let mut nodes = create_busy_nodes(2);
    let mut ledger = create_ledger("head", 1, &mut nodes[..1]);
    ledger.set_members(&list_members(&nodes));
    assert_eq!(run_round(&mut ledger, 1300, &mut nodes), [500, 800]);
    nodes[1].board.name = "unreported";
    ledger.set_members(&list_members(&nodes));
    assert_eq!(ledger.sum_bounds().watts(), 500 + 2 * 1400);
}

#[test]
fn gpu_that_cannot_be_lowered_counts_at_its_limit() {
    let mut nodes = create_busy_nodes(2);
    nodes[1].gpus[0].rejects_writes = true;
    let mut ledger = create_ledger("head", 1, &mut nodes);
    assert_eq!(run_round(&mut ledger, 1000, &mut nodes), [400, 600]);
}

#[test]
fn tuned_job_is_not_raised_by_a_small_step() {
    let mut nodes = create_busy_nodes(2);
    (nodes[0].gpus.iter_mut()).for_each(|gpu| gpu.state.untuned_draw = Some(gpu.state.max));
    nodes[1]
        .gpus
        .iter_mut()
        .for_each(|gpu| gpu.state.job = None);
    let mut ledger = create_ledger("head", 1, &mut nodes);
    assert_eq!(run_round(&mut ledger, 700, &mut nodes), [500, 200]);
    assert_eq!(run_round(&mut ledger, 740, &mut nodes), [500, 200]);
    assert_eq!(run_round(&mut ledger, 800, &mut nodes), [600, 200]);
}

#[test]
fn later_coordinator_takes_over_and_its_release_is_final() {
    let mut nodes = create_busy_nodes(2);
    let mut first = create_ledger("head1", 1, &mut nodes[..1]);
    run_round(&mut first, 1300, &mut nodes);
    let mut second = create_ledger("head2", 2, &mut nodes);
    assert_eq!(run_round(&mut second, 1000, &mut nodes), [500, 500]);
    second.set_members(&BTreeMap::new());
    assert_eq!(run_round(&mut second, 1000, &mut nodes), [800, 800]);
    // Not even n1, which has had no grant from the first coordinator, returns to it.
    run_round(&mut first, 600, &mut nodes);
    first.set_members(&list_members(&nodes));
    probe_nodes(&mut first, &mut nodes);
    assert_eq!(run_round(&mut first, 600, &mut nodes), [800, 800]);
    assert!(first.is_finished() && second.is_finished());
    assert_eq!(
        first.summarize(Milliwatts(0)).nodes[0].state,
        NodeState::TakenOver
    );
    first.readmit_taken_over_nodes();
    assert_eq!(run_round(&mut first, 600, &mut nodes), [300, 300]);
}

#[test]
fn budget_does_more_work_than_a_uniform_cap_when_draws_differ() {
    let board = BOARDS[0];
    let curves =
        [130.0, 400.0].map(|watts| tabulate_curve(&Program::generate(1.0, 0.95, watts), board));
    let scenario = Scenario {
        boards: vec![(board, curves.to_vec())],
        nodes_per_board: 4,
        duration_s: 7200,
        seed: 1,
    };
    let simulate = |policy| {
        scenario
            .simulate(policy, scenario.sum_rated_watts() / 2)
            .work
    };
    let works = [Policy::UniformShare, Policy::Budget, Policy::Uncapped].map(simulate);
    assert!(
        works[0] * 1.02 < works[1] && works[1] < works[2],
        "{works:?}"
    );
}

#[test]
fn node_that_a_later_coordinator_released_joins_an_earlier_budget() {
    let mut nodes = create_busy_nodes(3);
    let mut first = create_ledger("head1", 1, &mut nodes[..1]);
    run_round(&mut first, 1400, &mut nodes);
    let mut second = Ledger::new("head2".to_owned(), 5);
    second.set_members(&list_members(&nodes).split_off("n1"));
    probe_nodes(&mut second, &mut nodes);
    run_round(&mut second, 600, &mut nodes);
    second.set_members(&list_members(&nodes).split_off("n2"));
    assert_eq!(run_round(&mut second, 600, &mut nodes), [800, 800, 600]);

    // n2 is still under the later budget, so it counts at its maximum and keeps its grant.
    first.set_members(&list_members(&nodes));
    probe_nodes(&mut first, &mut nodes);
    assert_eq!(run_round(&mut first, 1400, &mut nodes), [300, 300, 600]);
    assert_eq!(run_round(&mut second, 400, &mut nodes), [300, 300, 400]);
}

#[test]
fn deleted_node_is_forgotten_only_after_its_bmc_limit_is_removed() {
    let mut nodes = create_busy_nodes(2);
    let mut ledger = create_ledger("head", 1, &mut nodes);
    let run_out_of_band = |ledger: &mut Ledger| {
        let budget = Milliwatts::from_watts(1000);
        let Ok(actions) = plan_out_of_band(ledger, budget, &mut ReliableCluster(&mut []));
        let [action] = &actions[..] else {
            panic!("expected one action: {actions:?}");
        };
        ledger.record_out_of_band(action, Milliwatts::from_watts(500));
        action.per_gpu.map(Milliwatts::watts)
    };
    ledger.record_reply("n1", None);
    assert_eq!(run_out_of_band(&mut ledger), Some(250));
    ledger.set_members(&list_members(&nodes[..1]));
    ledger.remove_deleted_nodes(|name| name == "n0");
    assert_eq!(run_out_of_band(&mut ledger), None);
    ledger.remove_deleted_nodes(|name| name == "n0");
    assert!(!ledger.has_node("n1"));
}
