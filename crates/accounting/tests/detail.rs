//! Segments, tuning results and per-node detail.

use gpupower_accounting::*;
use gpupower_base::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const RUN_INDEX: u64 = 77;

fn build_settings(watts: u64) -> GpuSettings {
    GpuSettings {
        limit: Some(Milliwatts::from_watts(watts)),
        ..GpuSettings::default()
    }
}

/// Eight GPUs at 400 W for 100 s, each with a different energy.
fn build_node_record(index: usize) -> NodeRecord {
    let build_gpu = |id: u32| GpuUsage {
        id,
        energy: Some(Millijoules(1_000_000 + 13 * index as u64 + u64::from(id))),
        effective: build_settings(400),
        throttled: ThrottleDurations {
            power_cap_ms: Some(50_000),
            thermal_ms: Some(0),
            power_brake_ms: Some(0),
        },
        celsius: Some(60),
        ..GpuUsage::default()
    };
    NodeRecord {
        job: 987_654,
        node: format!("Secret{index}"),
        duration_ms: 100_000,
        profile: Some("low".into()),
        gpus: (0..8).map(build_gpu).collect(),
        ..NodeRecord::default()
    }
}

fn build_detail(node_count: usize) -> RunDetail {
    let names = (0..node_count).map(|index| format!("Secret{index}"));
    RunDetail::new(RUN_INDEX, names.collect())
}

/// Stores `detail` as Slurm 22.05 does, and reads it back.
fn reload_detail(detail: &RunDetail, node_count: usize) -> RunDetail {
    let total = detail.to_record(None);
    let text = detail.format_comment(&total);
    assert!(text.len() + total.to_string().len() < 65_000);
    assert!(text.chars().all(is_safe_char));
    assert!(
        !text.contains("Secret") && !text.contains("987654"),
        "{text}"
    );
    assert_eq!(text.parse(), Ok(total));
    let mut reloaded = build_detail(node_count);
    reloaded.merge_text(&text.to_lowercase());
    reloaded
}

fn build_step(profile: &str, watts: u64, duration_ms: u64, mj: u64) -> StepUsage {
    StepUsage {
        count: 1,
        profile: profile.into(),
        gpus: 8,
        duration_ms,
        energy: Some(Millijoules(mj)),
        effective: build_settings(watts),
        ..StepUsage::default()
    }
}

#[test]
fn the_profile_is_the_one_that_used_most_of_the_energy() {
    let mut node = build_node_record(0);
    node.steps.push(build_step("none", 700, 99_000, 8_000_000));
    assert_eq!(
        sum(&[node], 1, None).to_string(),
        "gpupower/1 profile=none requested=low energy_j=8000 kwh=0.00222 avg_w=10 gpus=8 \
         nodes=1/1 limit_w=700 status=ok cap_pct=50 steps=1 gpu_ms=800000 \
         segments=profile:none,gpu_ms:792000,mj:8000000,limit_w:700\
         /profile:low,gpu_ms:8000,mj:28,limit_w:400"
    );
}

#[test]
fn a_short_step_is_a_segment_but_not_the_profile() {
    let mut node = build_node_record(0);
    node.steps.push(build_step("none", 700, 1000, 1_000_000));
    let total = sum(&[node], 1, None);
    assert_eq!((total.profile.as_str(), total.requested), ("low", None));
    assert_eq!(total.effective, build_settings(400));
    assert_eq!(total.segments[0].energy, Some(Millijoules(1_000_000)));
}

#[test]
fn a_refused_step_profile_is_not_credited() {
    let mut node = build_node_record(0);
    node.steps.push(StepUsage {
        status: Status::NOT_APPLIED,
        ..build_step("refused", 400, 99_000, 8_000_000)
    });
    let total = sum(&[node], 1, None);
    assert_eq!((total.profile.as_str(), total.segments.len()), ("low", 0));
}

#[test]
fn segments_partition_the_total_even_if_steps_overlap() {
    let mut node = build_node_record(0);
    let build = |index: u64| build_step(&format!("p{}", index % 40), 200 + index, 2000, 100_000);
    node.steps = (0..100).map(build).collect();
    let segments = node.list_segments();
    let energy = segments.iter().filter_map(|segment| segment.energy).sum();
    let gpu_ms: u64 = segments.iter().map(|segment| segment.gpu_ms).sum();
    assert_eq!((Some(energy), gpu_ms), (node.energy(), 800_000));
    assert!(segments.len() <= 33, "{segments:?}");
}

#[test]
fn savings_add_and_the_slowest_node_gives_the_slowdown() {
    let build = |index, saved_j, slowdown_pct, mhz, signal| NodeRecord {
        tuning: Some(TuningResult::from_estimates(
            saved_j,
            slowdown_pct,
            3.0,
            TunedSetting::ClockCeiling(Megahertz(mhz)),
            signal,
        )),
        ..build_node_record(index)
    };
    let (measured, weak) = (SignalQuality::Measured, SignalQuality::Weak);
    let nodes = [
        build(0, [90.0, 80.0, 99.0], [2.71, 2.4, 3.0], 1410, measured),
        build(1, [-5.0, -90.0, 1.0], [1.0, 0.5, 2.0], 1590, weak),
    ];
    let mut detail = build_detail(2);
    nodes.into_iter().for_each(|n| detail.add_node_record(n));
    let text = reload_detail(&detail, 2).to_record(None).to_string();
    let expected = " saved_j=85 saved_ci_j=-10/100 slowdown_pct=2.71 slowdown_ci_pct=0.5/3 \
                    max_slowdown_pct=3 tuned_clock_mhz=1590 signal=weak ";
    assert!(text.contains(expected), "{text}");
}

#[test]
fn idle_node_does_not_change_the_tuned_setting() {
    let build_result = |saved_j, setting| {
        TuningResult::from_estimates(saved_j, [0.0; 3], 3.0, setting, SignalQuality::Measured)
    };
    let ceiling = TunedSetting::ClockCeiling(Megahertz(1410));
    let tuned = build_result([90.0, 80.0, 99.0], ceiling);
    let idle = build_result([0.0; 3], TunedSetting::Baseline);
    assert_eq!(idle.combine(tuned).combine(idle).setting, ceiling);
    let searched = build_result([0.0, -5.0, 5.0], TunedSetting::Baseline);
    assert_eq!(tuned.combine(searched).setting, TunedSetting::Baseline);
}

fn build_node_energy(source: Option<&str>, is_metered_by_slurm: bool) -> Option<NodeEnergy> {
    Some(NodeEnergy {
        total: source.map(|_| Millijoules(900_000_000)),
        source: source.map(str::to_owned),
        cpu: Some(Millijoules(50_000_000)),
        memory: None,
        is_metered_by_slurm,
    })
}

/// The total of nodes with these energies, after a round trip through the stored text.
fn sum_node_energies(energies: Vec<Option<NodeEnergy>>) -> Record {
    let node_count = energies.len();
    let mut detail = build_detail(node_count);
    for (index, node_energy) in energies.into_iter().enumerate() {
        detail.add_node_record(NodeRecord {
            node_energy,
            ..build_node_record(index)
        });
    }
    let total = reload_detail(&detail, node_count).to_record(None);
    total.to_string().parse().unwrap()
}

#[test]
fn node_energy_is_absent_unless_every_node_measured_it() {
    let [cray, acpi, rapl] =
        [Some("cray"), Some("acpi"), None].map(|source| build_node_energy(source, false));
    for (energies, expected) in [
        // Most of these nodes are stored only as a sum.
        (
            vec![cray.clone(); 500],
            (Some(450_000_000), Some("cray"), Some(25_000_000)),
        ),
        (
            vec![cray.clone(), acpi],
            (Some(1_800_000), Some("mixed"), Some(100_000)),
        ),
        (vec![cray.clone(), rapl], (None, None, Some(100_000))),
        (vec![None, cray.clone()], (None, None, None)),
        (vec![cray, None], (None, None, None)),
    ] {
        let total = sum_node_energies(energies);
        let source = total.node_energy_source.as_deref();
        assert_eq!((total.node_energy_j, source, total.cpu_energy_j), expected);
    }
}

#[test]
fn consumed_energy_is_used_only_without_a_better_source_and_above_the_gpus_energy() {
    let [cray, slurm] = [Some("cray"), None].map(|source| build_node_energy(source, true));
    let gpu_j = sum_node_energies(vec![None; 2]).energy_j.unwrap();
    for (second_node, consumed_j, expected) in [
        (slurm.clone(), gpu_j + 1, Some(gpu_j + 1)),
        (slurm, gpu_j, None),
        (cray.clone(), gpu_j + 1, Some(1_800_000)),
        (None, gpu_j + 1, None),
    ] {
        let mut total = sum_node_energies(vec![cray.clone(), second_node]);
        total.add_consumed_energy(Some(consumed_j));
        assert_eq!(total.node_energy_j, expected);
    }
}

#[test]
fn a_large_run_keeps_its_exact_total_and_the_detail_of_a_throttled_node() {
    let mut nodes: Vec<_> = (0..2000).map(build_node_record).collect();
    nodes[1500].gpus[3].throttled.thermal_ms = Some(900);
    let mut detail = build_detail(2000);
    nodes.iter().for_each(|n| detail.add_node_record(n.clone()));
    let reloaded = reload_detail(&detail, 2000);
    assert_eq!(reloaded.to_record(None), sum(&nodes, 2000, None));
    assert!(nodes.iter().all(|node| reloaded.includes(node)));
    let throttled = reloaded.get_node_record("Secret1500").unwrap();
    assert_eq!(throttled.gpus, nodes[1500].gpus);
    let listed_count = reloaded.node_records().count() as u32;
    assert!(listed_count >= 100, "{listed_count}");
    assert_eq!(reloaded.omitted_node_count(), 2000 - listed_count);
}

#[test]
fn lines_of_the_first_release_are_merged_and_other_runs_are_ignored() {
    let mut detail = build_detail(3);
    for text in [
        "gpupower-part/1 job=5 row=77 node=secret0 ms=1000 gpu=id:0,mj:1000",
        "lent gpupower-part/1 job=5 row=77 node=secret2 ms=1000 gpu=id:0,mj:2000",
        "gpupower-part/1 job=5 row=78 node=secret1 ms=1000 gpu=id:0,mj:4000",
        "gpupower-log/1 detail=78 node=index:1,ms:1000 gpu=id:0,mj:8000",
        "JS1: detail=77 node=index:1,ms:1000 gpu=id:0,mj:16000",
    ] {
        detail.merge_text(text);
    }
    let total = detail.to_record(None);
    assert_eq!((total.energy_j, total.nodes_reported), (Some(3), 2));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

    #[test]
    fn repeated_and_late_nodes_are_counted_once(
        batches in prop::collection::vec(prop::collection::vec(0..300_usize, 0..200), 1..4),
    ) {
        let mut detail = build_detail(300);
        for batch in &batches {
            batch.iter().for_each(|&index| detail.add_node_record(build_node_record(index)));
            let log_entry = detail.format_log_entry();
            detail = reload_detail(&detail, 300);
            detail.merge_text(&log_entry);
        }
        let indexes: std::collections::BTreeSet<_> = batches.into_iter().flatten().collect();
        let nodes: Vec<_> = indexes.into_iter().map(build_node_record).collect();
        prop_assert_eq!(detail.to_record(None), sum(&nodes, 300, None));
    }
}
