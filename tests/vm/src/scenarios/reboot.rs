//! A reboot resets the GPUs and empties /run.

use super::*;

const REQUIRED_PROFILE: &str = "[profiles.site]\npower_limit = \"50%\"\nrequired = true\n";
const FIXED_DEFAULT: &str = "[[defaults]]\nprofile = \"site\"\nfixed = true\n";

pub fn limit_and_policy_survive_a_reboot_with_a_broken_config(node: &Node) {
    node.write_file("/etc/gpupower/profiles.toml", REQUIRED_PROFILE);
    node.write_file(CONFIG_PATH, FIXED_DEFAULT);
    let job_id = node.submit_blocking_job("--gpus=1", "");
    assert_eq!(node.read_power_limits(), [350, 700, 700, 700]);
    node.unblock_job(job_id);

    node.run_as_root("gpupower limit set 60%").assert_success();
    assert_eq!(node.read_power_limits(), [420; 4]);
    // The policy is gone from the file too, so only a stored copy can have it.
    node.write_file(CONFIG_PATH, "[[defaults]\n[report]\nprice_per_kwh = 0,18\n");

    let read_boot_id = || node.read_file("/proc/sys/kernel/random/boot_id");
    let first_boot_id = read_boot_id();
    node.reboot();
    assert_ne!(read_boot_id(), first_boot_id);
    node.wait_for_power_limits([420; 4]);

    let job_id = node.submit_blocking_job("--gpus=1", "");
    assert_eq!(node.read_power_limits(), [350, 420, 420, 420]);
    node.unblock_job(job_id);
    assert_eq!(node.read_power_limits(), [420; 4]);
    node.write_file(CONFIG_PATH, "");
    node.run_as_root("gpupower limit clear --now")
        .assert_success();
}
