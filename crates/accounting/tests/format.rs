use gpupower_accounting::*;
use gpupower_base::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn build_node_record(node: &str, millijoules: &[Option<u64>]) -> NodeRecord {
    let gpu = |(id, mj): (u32, &Option<u64>)| GpuUsage {
        id,
        energy: mj.map(Millijoules),
        effective: GpuSettings {
            limit: Some(Milliwatts(595_000)),
            ..GpuSettings::default()
        },
        status: if mj.is_some() {
            Status::OK
        } else {
            Status::COUNTER_RESET
        },
        ..GpuUsage::default()
    };
    NodeRecord {
        job: 7,
        node: node.into(),
        duration_ms: 3_600_000,
        profile: Some("MAX-Q-Training".into()),
        gpus: (0..).zip(millijoules).map(gpu).collect(),
        ..NodeRecord::default()
    }
}

#[test]
fn four_nodes_give_the_documented_line() {
    let records =
        ["a", "b", "c", "d"].map(|node| build_node_record(node, &[Some(2_098_800_000); 8]));
    assert_eq!(
        sum(&records, 4, None).to_string(),
        "gpupower/1 profile=MAX-Q-Training energy_j=67161600 kwh=18.66 avg_w=583 gpus=32 \
         nodes=4/4 limit_w=595 status=ok gpu_ms=115200000"
    );
}

#[test]
fn joules_are_rounded_once_not_per_gpu() {
    assert_eq!(
        sum(&[build_node_record("a", &[Some(1400); 8])], 1, None).energy_j,
        Some(11)
    );
}

#[test]
fn unknown_energy_is_absent_not_zero() {
    let text = sum(&[build_node_record("a", &[None])], 2, Some(2)).to_string();
    assert!(
        !text.contains("energy_j") && !text.contains("kwh"),
        "{text}"
    );
    assert!(
        text.contains("gpus=2 nodes=1/2 limit_w=595 status=partial+counter-reset"),
        "{text}"
    );
}

#[test]
fn a_small_job_does_not_read_as_zero_kwh() {
    let text = sum(&[build_node_record("a", &[Some(1_234_000)])], 1, None).to_string();
    assert!(text.contains("kwh=0.000343 "), "{text}");
}

#[test]
fn a_repeated_epilog_never_replaces_the_measured_record() {
    let measured = build_node_record("N1", &[Some(5000)]);
    let placeholder = NodeRecord {
        duration_ms: 0,
        ..build_node_record("n1", &[None])
    };
    for records in [
        [measured.clone(), placeholder.clone()],
        [placeholder, measured.clone()],
    ] {
        let mut detail = RunDetail::new(1, vec!["n1".into()]);
        records
            .into_iter()
            .for_each(|record| detail.add_node_record(record));
        assert_eq!(
            detail.to_record(None),
            sum(std::slice::from_ref(&measured), 1, None)
        );
    }
}

#[test]
fn readers_ignore_case_and_unknown_keys_but_not_unknown_flags() {
    let text = "GPUPOWER/1 Profile=x new=1 ENERGY_J=5 gpus=1 nodes=1/1 status=Changed+novel";
    let record: Record = text.parse().unwrap();
    assert_eq!(record.energy_j, Some(5));
    assert_eq!(record.status.to_string(), "changed+unknown");
    assert!(!Record::is_in("gpupower/10 profile=x") && !Record::is_in("JS1:gpupower/1"));
    let broken = text.replace("=5", "=-5").parse::<Record>();
    assert_eq!(broken, Err(FormatError::Invalid("energy_j")));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_name_stays_one_safe_value(name in ".{1,40}", mj in any::<Option<u64>>()) {
        let mut original = build_node_record(&name, &[mj]);
        original.profile = Some(name.clone());
        original.steps.push(StepUsage { profile: name.clone(), count: 1, ..StepUsage::default() });
        let text = original.to_string();
        prop_assert!(text.chars().all(is_safe_char));
        let read: NodeRecord = text.to_lowercase().parse().unwrap();
        prop_assert!(read.is_from(&name));
        prop_assert_eq!(&read.gpus, &original.gpus);
        let total = sum(&[read], 1, None);
        prop_assert_eq!(total.to_string().parse(), Ok(total));
    }
}
