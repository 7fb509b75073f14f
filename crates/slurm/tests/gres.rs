//! Slurm's number for a GPU, for the shapes of gres.conf that sites use.

use gpupower_slurm::Release;
use gpupower_slurm::conf::{Line, lines};
use gpupower_slurm::gres::{Device, GpuInfo, GresConf, GresError};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Minors in NVML's index order, from real machines. Only the first is its own inverse.
const EIGHT: [u32; 8] = [2, 3, 0, 1, 6, 7, 4, 5];
const FOUR: [u32; 4] = [0, 3, 1, 2];

type Node = Vec<Option<GpuInfo>>;

fn build_inventory(minors: &[u32]) -> Node {
    let build_gpu = |(index, &minor)| {
        Some(GpuInfo {
            index,
            minor,
            uuid: format!("GPU-{minor}"),
            name: "NVIDIA A100-SXM4-40GB".into(),
            instances: 0,
        })
    };
    (0..).zip(minors).map(build_gpu).collect()
}

fn edit_gpus(mut node: Node, minors: &[u32], edit: impl Fn(&mut GpuInfo)) -> Node {
    node.iter_mut()
        .flatten()
        .filter(|gpu| minors.contains(&gpu.minor))
        .for_each(edit);
    node
}

fn parse_gres_conf(text: &str) -> GresConf {
    let mut conf = GresConf::default();
    lines(text, |line| {
        conf.add_line(&Line::parse(line), "gpu-a2");
        Ok(())
    })
    .unwrap();
    conf
}

/// One character for each of Slurm's numbers: the minor, M for MIG, V for another vendor, or ?.
fn format_order(text: &str, gres: &str, node: &Node) -> String {
    let get_minor = |file: &str| match file {
        "/dev/gpu/left" => Some(3),
        "/dev/gpu/right" => Some(1),
        _ => file.strip_prefix("/dev/nvidia")?.parse().ok(),
    };
    let format_device = |device: &Device| match device {
        Device::Minor(minor) => minor.to_string(),
        Device::Die { minor, index } => format!("{minor}.{index}"),
        Device::MigInstance => "M".into(),
        Device::OtherVendor => "V".into(),
        Device::Unknown(_) => "?".into(),
    };
    let devices =
        parse_gres_conf(text).order_devices(gres, node, &get_minor, &|| Some(Release(24, 11)));
    devices.map_or("refused".into(), |all| {
        all.iter().map(format_device).collect()
    })
}

#[track_caller]
fn assert_orders(node: &Node, cases: &[(&str, &str, &str)]) {
    for (text, gres, expected) in cases {
        assert_eq!(
            format_order(text, gres, node),
            *expected,
            "Gres={gres} with\n{text}"
        );
    }
}

#[test]
fn listed_files_keep_the_order_they_are_written_in() {
    let paths = EIGHT.map(|minor| format!("/dev/nvidia{minor}")).join(",");
    assert_orders(
        &build_inventory(&EIGHT),
        &[
            ("Name=gpu File=/dev/nvidia[0-7]", "gpu:8", "01234567"),
            (
                "Name=gpu File=/dev/nvidia[0,1,2,3,4,5,6,7]",
                "gpu:8",
                "01234567",
            ),
            (&format!("Name=gpu File={paths}"), "gpu:8", "23016745"),
            (
                "Name=gpu File=/dev/nvidia[0,2-3] # 1 is dead",
                "gpu:3",
                "023",
            ),
            (
                "Name=gpu Count=2 File=/dev/nvidia[2-3] Type=a100",
                "gpu:A100:2",
                "23",
            ),
            (
                "Name=gpu Type=a100 Files=/dev/nvidia[0-7]",
                "gpu:2(S:0,1)",
                "01",
            ),
            (
                "name=GPU file=/dev/nvidia1 COREs=0,2-3 Links=0,,-1\r\nName=gpu File=/dev/nvidia0 CPUs=1,4",
                "gpu:2",
                "10",
            ),
            (
                "Name=gpu \\\n File=/dev/nvidia5 Flags=env_uuid UUID=x Novel=1",
                "gpu",
                "5",
            ),
            ("Name=gpu File=/dev/gpu/left,/dev/gpu/right", "gpu:2", "31"),
            (
                "Name=gpu File=/dev/gone\nName=gpu File=/dev/nvidia1",
                "gpu:2",
                "?1",
            ),
            ("Name=gpu Count=8 Flags=CountOnly", "gpu:8", ""),
            ("Name=gpu File=/dev/dri/renderD[128,136]", "gpu:2", "VV"),
            (
                "Name=gpu MultipleFiles=/dev/dri/card1,/dev/nvidia4",
                "gpu:1",
                "4",
            ),
        ],
    );
}

#[test]
fn types_follow_slurm_conf_and_lines_without_a_node_come_first() {
    let two = "Name=gpu Type=v100 File=/dev/nvidia[0-1]\nName=gpu Type=a100 File=/dev/nvidia[2-3]";
    assert_orders(
        &build_inventory(&FOUR),
        &[
            (two, "gpu:a100:2,gpu:v100:2", "2301"),
            (two, "gpu:4", "0123"),
            (two, "gpu:a100:1,gpu:v100:2,gpu:a100:1", "2301"),
            (two, "nic:2,gpu:v100:no_consume:2", "01"),
            (two, "gpu:a100:2,gpu:2", "refused"),
            (
                "NodeName=gpu-a2 Name=gpu File=/dev/nvidia0\nName=gpu File=/dev/nvidia1",
                "gpu:2",
                "10",
            ),
        ],
    );
}

#[test]
fn only_this_nodes_lines_count() {
    assert_orders(
        &build_inventory(&FOUR),
        &[
            (
                "NodeName=gpu-a[1-2] Name=gpu File=/dev/nvidia3\nNodeName=gpu-a[20-29] Name=gpu File=/dev/nvidia0\nNodeName=x,gpu-a2 Name=gpu File=/dev/nvidia1",
                "gpu:2",
                "31",
            ),
            (
                "AutoDetect=nvml\nNodeName=gpu-a2 AutoDetect=off Name=gpu File=/dev/nvidia[0-3]",
                "gpu:4",
                "0123",
            ),
            (
                "NodeName=gpu-a2 AutoDetect=NVML\nNodeName=amd1 AutoDetect=rsmi\nAutoDetect=off",
                "gpu:4",
                "0312",
            ),
            (
                "Name=gpu AutoDetect=nvml File=/dev/nvidia[0-3]",
                "gpu:4",
                "0123",
            ),
        ],
    );
    assert!(parse_gres_conf("NodeName=gpu-a2 AutoDetect=rsmi").excludes_nvidia());
    assert!(parse_gres_conf("Name=gpu File=/dev/dri/renderD128").excludes_nvidia());
    assert!(!parse_gres_conf("NodeName=amd1 AutoDetect=rsmi").excludes_nvidia());
    assert!(
        !parse_gres_conf("Name=gpu MultipleFiles=/dev/dri/card1,/dev/nvidia4").excludes_nvidia()
    );
}

#[test]
fn nvml_detection_gives_index_order_and_nvidia_minor_order() {
    assert_orders(
        &build_inventory(&EIGHT),
        &[("AutoDetect=nvml", "gpu:8", "23016745")],
    );
    assert_orders(
        &build_inventory(&FOUR),
        &[
            ("AutoDetect=nvml", "gpu:a100:4", "0312"),
            (
                "AutoDetect=nvml\nName=gpu Type=A100 File=/dev/nvidia[0-3]",
                "gpu:a100:4",
                "0312",
            ),
            ("AutoDetect=nvidia", "gpu:4", "0123"),
            (
                "AutoDetect=nvidia\nName=gpu File=/dev/nvidia[3,2,1,0]",
                "gpu:4",
                "0123",
            ),
            ("AutoDetect=full", "gpu:4", "refused"),
            ("AutoDetect=novel", "gpu:4", "refused"),
        ],
    );
    assert_orders(
        &build_inventory(&[0, 1]),
        &[("AutoDetect=full", "gpu:2", "01")],
    );
}

#[test]
fn a_detected_subset_is_the_lowest_minors_or_the_files_named() {
    assert_orders(
        &build_inventory(&EIGHT),
        &[
            ("AutoDetect=nvml", "gpu:3", "201"),
            ("AutoDetect=nvml", "gpu:a100:3", "201"),
            (
                "AutoDetect=nvml\nName=gpu File=/dev/nvidia[4-7]",
                "gpu:4",
                "6745",
            ),
            // The type goes to minors 0 to 3, so these match nothing and sort by file.
            (
                "AutoDetect=nvml\nName=gpu Type=a100 File=/dev/nvidia[4-7]",
                "gpu:a100:4",
                "4567",
            ),
            (
                "AutoDetect=nvml\nName=gpu Type=a100 File=/dev/nvidia[1-3]",
                "gpu:a100:3",
                "213",
            ),
        ],
    );
}

#[test]
fn a_type_that_is_not_in_the_name_falls_back_to_files_and_links() {
    let links = "AutoDetect=nvml\nName=gpu Type=big File=/dev/nvidia0 Links=0,-1\nName=gpu Type=big File=/dev/nvidia1 Links=-1,0";
    assert_orders(
        &build_inventory(&FOUR),
        &[
            (
                "AutoDetect=nvml\nName=gpu Type=big File=/dev/nvidia[3,2,1,0]",
                "gpu:big:4",
                "0123",
            ),
            (links, "gpu:big:2", "10"),
            ("AutoDetect=nvml", "gpu:big:4", "refused"),
        ],
    );
    let mixed = edit_gpus(build_inventory(&FOUR), &[0, 1], |gpu| {
        gpu.name = "NVIDIA A10".into()
    });
    assert_orders(
        &mixed,
        &[
            ("AutoDetect=nvml", "gpu:a10:2,gpu:a100:2", "0312"),
            ("AutoDetect=nvml", "gpu:a100:2", "32"),
        ],
    );
}

#[test]
fn mig_instances_come_after_whole_gpus() {
    let split = edit_gpus(build_inventory(&EIGHT), &[4, 5], |gpu| gpu.instances = 2);
    let manual = "Name=gpu Type=a100 File=/dev/nvidia[0-3,6,7]
        Name=gpu Type=3g.20gb MultipleFiles=/dev/nvidia4,/dev/nvidia-caps/nvidia-cap5,/dev/nvidia-caps/nvidia-cap6";
    assert_orders(
        &split,
        &[
            (manual, "gpu:a100:6,gpu:3g.20gb:1", "012367M"),
            (
                "Name=gpu File=/dev/nvidia-caps/nvidia-cap[5,14]",
                "gpu:2",
                "MM",
            ),
            ("AutoDetect=nvml", "gpu:a100:6,gpu:3g.20gb:4", "230167MMMM"),
            ("AutoDetect=nvml", "gpu:10", "230167MMMM"),
            ("AutoDetect=nvml", "gpu:a100_3g.20gb:4", "MMMM"),
            // The instances' names hold a100 too, and being longer they take the type first.
            ("AutoDetect=nvml", "gpu:a100:6", "01MMMM"),
            ("AutoDetect=nvml", "gpu:a100:6,gpu:3g.20gb:2", "refused"),
            ("AutoDetect=nvml", "gpu:a100:6,gpu:1g.5gb:14", "refused"),
        ],
    );
}

#[test]
fn older_releases_mix_instances_among_whole_gpus() {
    let split = edit_gpus(build_inventory(&FOUR), &[3], |gpu| gpu.instances = 2);
    for release in [Some(Release(22, 5)), None] {
        let devices = |gres| {
            parse_gres_conf("AutoDetect=nvml").order_devices(gres, &split, &|_| None, &|| release)
        };
        assert!(
            devices("gpu:5")
                .unwrap_err()
                .to_string()
                .contains("AutoDetect=off")
        );
        assert_eq!(devices("gpu:3g.20gb:1"), Ok(vec![Device::MigInstance]));
    }
}

#[test]
fn a_lost_gpu_never_shifts_the_others() {
    let mut silent = build_inventory(&FOUR);
    silent[1] = None;
    assert_orders(
        &silent,
        &[
            ("AutoDetect=nvml", "gpu:4", "0?12"),
            ("AutoDetect=nvidia", "gpu:4", "0123"),
            ("Name=gpu File=/dev/nvidia[0-3]", "gpu:4", "0123"),
            ("AutoDetect=nvml", "gpu:3", "refused"),
        ],
    );
    assert_orders(
        &build_inventory(&[0, 1, 2]),
        &[
            ("AutoDetect=nvml", "gpu:4", "refused"),
            (
                "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]",
                "gpu:4",
                "refused",
            ),
        ],
    );
}

#[test]
fn sharing_or_several_types_need_the_controller() {
    let mps =
        "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]\nName=mps Count=400 File=/dev/nvidia[0-3]";
    assert_eq!(
        format_order(mps, "gpu:4,mps:400", &build_inventory(&FOUR)),
        "0312"
    );
    assert!(parse_gres_conf(mps).needs_controller("gpu:4"));
    assert!(parse_gres_conf("Name=shard Count=8").needs_controller("gpu:4"));
    assert!(parse_gres_conf("").needs_controller("gpu:4,shard:1K"));
    assert!(parse_gres_conf("").needs_controller("gpu:a100:2,gpu:v100:2"));
    assert!(!parse_gres_conf("").needs_controller("gpu:a100:2(S:0),gpu:A100:2(S:1),nic:1"));
}

#[test]
fn malformed_or_huge_lists_are_refused() {
    for files in [
        "/dev/nvidia[3-0]",
        "/dev/nvidia[0-3",
        "/dev/nvidia[0-9999]",
        "/dev/nvidia[0-99999999999]",
    ] {
        assert_orders(
            &build_inventory(&FOUR),
            &[(&format!("Name=gpu File={files}"), "gpu:4", "refused")],
        );
    }
}

#[test]
fn another_device_is_unknown() {
    let devices =
        parse_gres_conf("Name=gpu File=/dev/null").list_devices("gpu:1", &build_inventory(&FOUR));
    assert!(matches!(devices.unwrap()[..], [Device::Unknown(_)]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_wiring_maps_forwards(
        minors in Just(EIGHT.to_vec()).prop_shuffle(),
        written in Just(EIGHT.to_vec()).prop_shuffle(),
        count in 1..=8_usize,
    ) {
        let digits = |list: &[u32]| list.iter().map(u32::to_string).collect::<String>();
        let (node, written) = (build_inventory(&minors), &written[..count]);
        let text: String = written.iter().map(|m| format!("Name=gpu File=/dev/nvidia{m}\n")).collect();
        let gres = format!("gpu:{count}");
        prop_assert_eq!(format_order(&text, &gres, &node), digits(written));
        let by_index: Vec<u32> = minors.into_iter().filter(|m| written.contains(m)).collect();
        prop_assert_eq!(format_order(&(text + "AutoDetect=nvml"), &gres, &node), digits(&by_index));
    }
}

#[test]
fn a_file_that_is_not_a_device_keeps_its_number_from_26_11() {
    let placeholder = tempfile::NamedTempFile::new().unwrap();
    let path = placeholder.path().display().to_string();
    let conf = parse_gres_conf(&format!("Name=gpu File={path},/dev/nvidia2"));
    let get_minor = |file: &str| file.strip_prefix("/dev/nvidia")?.parse().ok();
    let order_devices = |release| conf.order_devices("gpu:2", &[], &get_minor, &|| release);
    assert_eq!(
        order_devices(Some(Release(26, 5))),
        Ok(vec![Device::Minor(2)])
    );
    let devices = order_devices(Some(Release(26, 11))).unwrap();
    assert!(
        matches!(devices[..], [Device::Unknown(_), Device::Minor(2)]),
        "{devices:?}"
    );
    assert_eq!(
        order_devices(None),
        Err(GresError::PlaceholderNumbering(path))
    );
}
