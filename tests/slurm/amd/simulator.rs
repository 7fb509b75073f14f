//! The simulated sysfs refuses what the driver refuses.

use gpupower_sandbox::Cluster;

/// GPU 0 of n1 must be an idle MI300X at its defaults.
pub fn check_refusals(cluster: &Cluster) {
    let (level, range) = ("power_dpm_force_performance_level", "pp_od_clk_voltage");
    let (cap, invalid, denied) = (
        "hwmon/*/power1_cap",
        "Invalid argument",
        "Permission denied",
    );
    let mut script = "cd /sys/class/drm/renderD128/device\n".to_owned();
    let mut expected = Vec::new();
    for (file, value, result) in [
        (cap, "751000000", invalid),
        (cap, "400900000", "400000000"),
        (cap, "0", "400000000"),
        (cap, "750000000", "750000000"),
        ("hwmon/*/power1_cap_max", "900000000", denied),
        (range, "s 1 1700", invalid),
        (level, "high", invalid),
        (level, "manual", "manual"),
        (range, "s 1 2101", invalid),
        (range, "s 0 499", invalid),
        (range, "s 1 1700", "1: 2100Mhz"),
        (range, "c", "1: 1700Mhz"),
        (level, "auto", "auto"),
    ] {
        script += &format!("(echo {value} >{file} && cat {file}) 2>&1 | xargs\n");
        expected.push(result);
    }
    let shell = cluster.node_shell("n1");
    let output = shell.run(&script).assert_success();
    assert_eq!(output.lines().count(), expected.len(), "{output}");
    for (line, result) in output.lines().zip(expected) {
        assert!(
            line.contains(result),
            "{result:?} expected in {line:?} of:\n{output}"
        );
    }
    let unprivileged = format!("echo manual >/sys/class/drm/renderD128/device/{level}");
    shell
        .user("alice")
        .run(&unprivileged)
        .assert_output_contains(denied);
    assert!(cluster.sim("n1").gpu(0).is_stock());
}
