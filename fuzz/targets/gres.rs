//! A node's `Gres=` on the first line, then gres.conf.
#![no_main]

use gpupower_slurm::conf::{Line, lines};
use gpupower_slurm::gres::{GpuInfo, GresConf};
use gpupower_slurm::{GpuAllocation, Release};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = GpuAllocation::parse(text, "n1");
    let (gres, text) = text.split_once('\n').unwrap_or((text, ""));
    let mut conf = GresConf::default();
    lines(text, |line| {
        conf.add_line(&Line::parse(line), "n1");
        Ok(())
    })
    .unwrap();
    let _ = (conf.needs_controller(gres), conf.excludes_nvidia());
    let get_minor = |file: &str| file.strip_prefix("/dev/nvidia")?.parse().ok();
    for (instances, is_responding) in [(0, true), (2, true), (0, false)] {
        let build_gpu = |(index, minor)| {
            (is_responding || index != 1).then(|| GpuInfo {
                index,
                minor,
                uuid: format!("GPU-{minor}"),
                name: "NVIDIA A100".into(),
                instances: if index == 1 { instances } else { 0 },
            })
        };
        let node: Vec<_> = (0..).zip([0, 3, 1, 2]).map(build_gpu).collect();
        if let Ok(devices) = conf.order_devices(gres, &node, &get_minor, &|| Some(Release(24, 11)))
        {
            assert!(devices.len() <= conf.gpu_count(gres));
        }
    }
});
