//! What Slurm's configuration needs on a node with AMD GPUs.

use std::path::Path;

use gpupower_slurm::NodeConf;
use gpupower_slurm::conf::{Line, Reader};

use crate::finding::Findings;

/// HIP may number the GPUs in another order than Slurm, so numbers alone confine no job.
pub(crate) fn check_isolation(slurm_conf: &Path, conf: &NodeConf, findings: &mut Findings) {
    if conf.gres.list_instinct_gpus().is_empty() {
        return;
    }
    let mut reader = Reader::new(slurm_conf.parent().unwrap_or(Path::new("")));
    let mut has_value = |file, key, values: &[&str]| {
        let mut is_found = false;
        // A file that cannot be read sets nothing.
        let _ = reader.read_optional(file, &mut |line: &Line| {
            let text = line.get(key).unwrap_or_default().to_lowercase();
            is_found |= text.split(',').any(|item| values.contains(&item));
        });
        is_found
    };
    if has_value(
        "cgroup.conf",
        "ConstrainDevices",
        &["yes", "up", "true", "1"],
    ) || has_value("gres.conf", "Flags", &["env_uuid"])
    {
        findings.add_ok("isolation", "a job uses the AMD GPUs that Slurm gives it");
    } else {
        findings.add_warning(
            "isolation",
            "HIP may number the GPUs otherwise than Slurm, so a job may use one that it does not hold",
            "set ConstrainDevices=yes in cgroup.conf",
        );
    }
}
