//! Slurm's numbers for AMD GPUs. tests/slurm/amd compares them with slurmd's.

use gpupower_base::instinct::{Die, InstinctGpu, Model};
use gpupower_slurm::conf::{Line, lines};
use gpupower_slurm::gres::{Device, GpuInfo, GresConf};

/// `minors` are in PCI order and count from the first render node. One word for each of Slurm's
/// numbers: the minor and the die, P for a partition, V for another vendor, or ?.
fn format_order(model: Model, minors: &[u32], instances: u32, gres: &str, text: &str) -> String {
    let build_die = |&minor: &u32| Die {
        directory: "/absent".into(),
        bus_id: String::new(),
        render_minor: 128 + minor,
        card_minor: Some(1 + minor),
    };
    let build_gpu = |minors: &[u32]| InstinctGpu {
        model,
        dies: minors.iter().map(build_die).collect(),
    };
    let gpus: Vec<_> = minors.chunks(model.count_dies()).map(build_gpu).collect();
    let build_info = |(index, gpu): (u32, &InstinctGpu)| {
        Some(GpuInfo {
            index,
            minor: gpu.dies[0].render_minor,
            uuid: String::new(),
            name: model.get_name().into(),
            instances,
        })
    };
    let inventory: Vec<_> = (0..).zip(&gpus).map(build_info).collect();
    let mut conf = GresConf::default();
    lines(text, |line| {
        conf.add_line(&Line::parse(line), "n1");
        Ok(())
    })
    .unwrap();
    let get_minor = |file: &str| {
        let name = file.strip_prefix("/dev/dri/")?;
        name.trim_start_matches(char::is_alphabetic).parse().ok()
    };
    let format_device = |device: Device| match device {
        Device::Minor(minor) => (minor - 128).to_string(),
        Device::Die { minor, index } => format!("{}.{index}", minor - 128),
        Device::MigInstance => "P".into(),
        Device::OtherVendor => "V".into(),
        Device::Unknown(_) => "?".into(),
    };
    match conf.order_instinct_devices(gres, &inventory, &gpus, &get_minor) {
        Ok(devices) => Vec::from_iter(devices.into_iter().map(format_device)).join(" "),
        Err(_) => "refused".into(),
    }
}

#[test]
fn listed_files_keep_their_order() {
    for (files, expected) in [
        ("File=/dev/dri/renderD[144,128,136]", "16 0 8"),
        ("File=/dev/dri/card[1,9,0]", "0 8 V"),
        (
            "MultipleFiles=/dev/kfd,/dev/dri/card9,/dev/dri/renderD136",
            "8",
        ),
        ("MultipleFiles=/dev/dri/renderD128,/dev/dri/renderD136", "?"),
        (
            "File=/dev/dri/renderD128\nName=gpu File=/tmp/placeholder",
            "refused",
        ),
    ] {
        let text = format!("Name=gpu {files}");
        assert_eq!(
            format_order(Model::Mi300x, &[0, 16, 8], 0, "gpu:3", &text),
            expected,
            "{text}"
        );
    }
}

#[test]
fn detected_number_is_known_only_where_all_orders_agree() {
    for (gres, text, expected) in [
        ("gpu:4", "AutoDetect=amd", "0 8 24 16"),
        ("gpu:mi300x:4", "AutoDetect=rsmi", "0 8 ? ?"),
        ("gpu:4", "AutoDetect=full", "0 8 ? ?"),
        (
            "gpu:2",
            "AutoDetect=rsmi\nName=gpu File=/dev/dri/renderD[144,136]",
            "8 16",
        ),
        (
            "gpu:a:2",
            "AutoDetect=rsmi\nName=gpu Type=a File=/dev/dri/renderD[136,144]",
            "refused",
        ),
        ("gpu:a:2,gpu:b:2", "AutoDetect=rsmi", "refused"),
        ("gpu:3", "AutoDetect=rsmi", "refused"),
        ("gpu:4", "AutoDetect=oneapi", "refused"),
    ] {
        assert_eq!(
            format_order(Model::Mi300x, &[0, 8, 24, 16], 0, gres, text),
            expected,
            "{gres} {text}"
        );
    }
}

#[test]
fn dies_and_partitions_are_told_from_whole_gpus() {
    let detect = "AutoDetect=rsmi";
    assert_eq!(
        format_order(Model::Mi250x, &[0, 1, 2, 3], 0, "gpu:4", detect),
        "0.0 0.1 2.0 2.1"
    );
    assert_eq!(
        format_order(Model::Mi300x, &[0, 8], 2, "gpu:4", detect),
        "P P P P"
    );
    let files = "Name=gpu File=/dev/dri/renderD[128-129]";
    assert_eq!(
        format_order(Model::Mi300x, &[0, 8], 2, "gpu:2", files),
        "0 P"
    );
}
