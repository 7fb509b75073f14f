//! Site limits, windows, ramps and drift repair, while jobs come and go.

use gpupower_sandbox::{
    Cluster, ClusterSpec, NodeSpec, Output, run_in_sandbox, wait_until, write_file,
};
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use crate::common::{HOOK_PATH, read_power_limits, submit_blocking_job, unblock_job};

const PROFILES: &str = r#"
[profiles.low]
power_limit = "300W"
[profiles.mild]
power_limit = "600W"
max_gpu_clock = "1410MHz"
"#;

/// Stands in for ssh. It runs the line in the node's namespaces, unless /run/via-NODE says otherwise.
const REMOTE_SHELL: &str = r#"#!/bin/bash
node=$1
case $(cat /run/via-$node 2>/dev/null) in
dead) echo "connect to host $node port 22: No route to host" >&2; exit 255 ;;
mute) exit 0 ;;
hung) exec sleep 600 ;;
astray) node=n1 ;;
esac
echo "Welcome to {$node}"
exec nsenter --target="$(cat /run/nodes/$node/pid)" --mount --uts sh -c "$2"
"#;

pub trait TableOutput {
    /// Runs of spaces count as one, so the widths of the columns do not matter.
    fn assert_row_contains(&self, expected: &str) -> &Self;
}

impl TableOutput for Output {
    #[track_caller]
    fn assert_row_contains(&self, expected: &str) -> &Self {
        let normalize = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let mut rows = self.stdout.lines().map(normalize);
        assert!(
            rows.any(|row| row.contains(expected)),
            "expected {expected:?} from {self}"
        );
        self
    }
}

fn build_spec() -> ClusterSpec {
    let gpus = NodeSpec::new("H100", 4);
    ClusterSpec::default().gpus(gpus).profiles_toml(PROFILES)
}

fn run_gpupower(cluster: &Cluster, args: &str) -> Output {
    cluster.node_shell("n1").run(&format!("gpupower {args}"))
}

/// A window that is open from `from` to `to` hours from now.
fn format_window(from: i64, to: i64, keys: &str) -> String {
    let [from, to] = [from, to].map(|hours| {
        let time = Timestamp::now().checked_add(hours.hours()).unwrap();
        time.strftime("%H:%M").to_string()
    });
    format!("timezone = \"UTC\"\n[[windows]]\nfrom = \"{from}\"\nto = \"{to}\"\n{keys}\n")
}

fn write_config(text: &str) {
    write_file("/etc/gpupower/gpupower.toml", text, 0o644);
}

#[test]
fn minimum_of_limit_profile_and_baseline_applies_across_job_lifecycle() {
    run_in_sandbox(build_spec(), |cluster| {
        cluster.sim("n1").edit(3, |gpu| gpu.limit_mw = 350_000);
        let low = submit_blocking_job(cluster, "--gpus=1 --power-profile=low");
        let mild = submit_blocking_job(cluster, "--gpus=1 --power-profile=mild");
        assert_eq!(read_power_limits(cluster, "n1"), [300, 600, 700, 350]);

        run_gpupower(cluster, "limit set 60%")
            .assert_output_contains("limited to 60% per GPU")
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [300, 420, 420, 350]);
        unblock_job(cluster, low);
        assert_eq!(read_power_limits(cluster, "n1"), [420, 420, 420, 350]);
        let late = submit_blocking_job(cluster, "--gpus=1 --power-profile=mild");
        assert_eq!(read_power_limits(cluster, "n1"), [420, 420, 420, 350]);
        let told = cluster.read_job_output(late);
        assert!(told.contains("site limit"), "{told}");

        run_gpupower(cluster, "limit set 500W").assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [500, 500, 500, 350]);
        let shown = cluster
            .node_shell("n1")
            .user("alice")
            .run("gpupower limit show");
        shown
            .assert_output_contains("limited to 500W per GPU")
            .assert_success();
        run_gpupower(cluster, "limit clear")
            .assert_output_contains("no site limit")
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [600, 600, 700, 350]);
        unblock_job(cluster, mild);
        unblock_job(cluster, late);
        assert_eq!(read_power_limits(cluster, "n1"), [700, 700, 700, 350]);

        assert_eq!(cluster.wait_for_record(low)["status"], "ok");
        for touched in [mild, late] {
            assert_eq!(cluster.wait_for_record(touched)["status"], "site-limit");
        }
        cluster.assert_no_drain();
    });
}

#[test]
fn timed_limit_expires_and_permanent_limit_persists_across_reboot() {
    run_in_sandbox(build_spec(), |cluster| {
        let job = submit_blocking_job(cluster, "--gpus=1 --power-profile=mild");
        run_gpupower(cluster, "limit set 400W --for 4s").assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [400; 4]);
        wait_until("the limit to expire", 30, || {
            read_power_limits(cluster, "n1") == [600, 700, 700, 700]
        });
        run_gpupower(cluster, "limit show")
            .assert_output_contains("no site limit")
            .assert_success();
        run_gpupower(cluster, "restore").assert_success();
        assert!(!cluster.state_dir("n1").join("limit.json").exists());
        unblock_job(cluster, job);

        run_gpupower(cluster, "limit set 1.8kW --total").assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [450; 4]);
        cluster.boot_node("n1");
        wait_until("slurmd to bring the limit back", 30, || {
            read_power_limits(cluster, "n1") == [450; 4]
        });
        run_gpupower(cluster, "limit clear").assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [700; 4]);
    });
}

#[test]
fn a_limit_covers_shared_gpus_and_is_for_root_only() {
    let shards = "Name=gpu File=/dev/nvidia[0-3]\nName=shard Count=8";
    let spec = build_spec().gres("gpu:4,shard:8").gres_conf(shards);
    run_in_sandbox(spec.slurm_conf("GresTypes=gpu,shard"), |cluster| {
        let job = submit_blocking_job(cluster, "--gres=shard:1");
        let alice = cluster.node_shell("n1").user("alice");
        alice
            .run("gpupower limit set 50%")
            .assert_output_contains("only root")
            .assert_failure();
        assert_eq!(cluster.sim("n1").writes(), []);
        run_gpupower(cluster, "limit set 50%").assert_success();
        alice
            .run("gpupower limit clear")
            .assert_output_contains("only root")
            .assert_failure();
        alice
            .run("gpupower restore --all")
            .assert_output_contains("only root")
            .assert_failure();
        assert_eq!(read_power_limits(cluster, "n1"), [350; 4]);
        unblock_job(cluster, job);
        assert_eq!(read_power_limits(cluster, "n1"), [350; 4]);
    });
}

#[test]
fn gpus_ramp_up_sequentially_after_limit_unless_now_flag_is_given() {
    let spec = ClusterSpec::default().gpupower_toml("[ramp]\nspread = \"8s\"");
    run_in_sandbox(spec, |cluster| {
        run_gpupower(cluster, "limit set 400W").assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [400; 8]);
        run_gpupower(cluster, "limit clear").assert_success();
        let mut stages = std::collections::BTreeSet::new();
        wait_until("every GPU to step up", 40, || {
            let up = read_power_limits(cluster, "n1")
                .iter()
                .filter(|&&w| w == 700)
                .count();
            stages.insert(up);
            up == 8
        });
        assert!(stages.len() >= 3, "GPUs up at a time: {stages:?}");

        run_gpupower(cluster, "limit set 400W").assert_success();
        run_gpupower(cluster, "limit clear --now").assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [700; 8]);
    });
}

#[test]
fn large_job_ramps_up() {
    let ramp = "[ramp]\nspread = \"8s\"\njob_nodes = 2";
    run_in_sandbox(build_spec().nodes(2).gpupower_toml(ramp), |cluster| {
        let small = submit_blocking_job(cluster, "-w n1 --gpus=4 --power-profile=mild");
        assert_eq!(read_power_limits(cluster, "n1"), [600; 4]);
        unblock_job(cluster, small);
        let floors = |node| {
            let writes = cluster.sim(node).writes();
            writes.iter().filter(|w| w.value == [200_000]).count()
        };
        assert_eq!(floors("n1"), 0);
        let large = submit_blocking_job(cluster, "-N2 --gpus-per-node=4 --power-profile=mild");
        wait_until("the job's GPUs to step up", 40, || {
            read_power_limits(cluster, "n1") == [600; 4]
                && read_power_limits(cluster, "n2") == [600; 4]
        });
        // A GPU whose turn comes within the prolog skips the floor.
        assert!(floors("n1") + floors("n2") >= 6);
        unblock_job(cluster, large);
        assert_eq!(read_power_limits(cluster, "n2"), [700; 4]);
    });
}

#[test]
fn window_limits_node_and_selects_default_profile() {
    let keys = "limit = \"450W\"\nprofile = \"low\"";
    run_in_sandbox(
        build_spec().gpupower_toml(&format_window(2, 3, keys)),
        |cluster| {
            run_gpupower(cluster, "restore")
                .assert_output_contains("nothing to repair")
                .assert_success();
            let before = submit_blocking_job(cluster, "--gpus=1");
            assert_eq!(read_power_limits(cluster, "n1"), [700; 4]);

            write_config(&format_window(-1, 1, keys));
            run_gpupower(cluster, "restore --quiet").assert_success();
            let during = submit_blocking_job(cluster, "--gpus=1");
            assert_eq!(read_power_limits(cluster, "n1"), [450, 300, 450, 450]);
            run_gpupower(cluster, "status")
                .assert_output_contains("open window")
                .assert_success();

            write_config(&format_window(-1, 1, "limit = \"45\""));
            run_gpupower(cluster, "restore")
                .assert_output_contains("45 could mean")
                .assert_success();
            assert_eq!(read_power_limits(cluster, "n1"), [450, 300, 450, 450]);

            write_config(&format_window(-2, -1, keys));
            run_gpupower(cluster, "restore").assert_success();
            assert_eq!(read_power_limits(cluster, "n1"), [700, 300, 700, 700]);
            unblock_job(cluster, before);
            unblock_job(cluster, during);
            assert_eq!(cluster.wait_for_record(before)["status"], "site-limit");
            assert_eq!(cluster.wait_for_record(during)["profile"], "low");
        },
    );
}

#[test]
fn health_check_repairs_driver_reload_and_preserves_lower_limit() {
    let script = "#!/bin/sh\nexec /usr/local/bin/gpupower restore --quiet\n";
    let spec = build_spec().file("/etc/slurm/health", script, 0o755);
    let health = "HealthCheckProgram=/etc/slurm/health\nHealthCheckInterval=2";
    run_in_sandbox(spec.slurm_conf(health), |cluster| {
        let sim = cluster.sim("n1");
        let job = submit_blocking_job(cluster, "--gpus=1 --power-profile=mild");
        run_gpupower(cluster, "limit set 650W").assert_success();
        sim.reload_driver();
        wait_until("the settings to come back", 60, || {
            read_power_limits(cluster, "n1") == [600, 650, 650, 650]
                && sim.gpu(0).gpu_lock.is_some()
        });
        wait_until("the repair to be logged", 10, || {
            let log = cluster.read_syslog();
            log.contains("the driver has been reloaded; now at limit 600 W")
        });

        sim.edit(0, |gpu| gpu.limit_mw = 250_000);
        sim.edit(1, |gpu| gpu.limit_mw = 260_000);
        run_gpupower(cluster, "restore").assert_success();
        run_gpupower(cluster, "limit clear").assert_success();
        unblock_job(cluster, job);
        assert_eq!(read_power_limits(cluster, "n1"), [250, 260, 700, 700]);
        assert!(cluster.wait_for_record(job)["status"].contains("counter-reset"));
    });
}

#[test]
fn partition_limit_counts_only_responding_nodes() {
    let spec = build_spec()
        .nodes(4)
        .file("/usr/local/bin/rsh", REMOTE_SHELL, 0o755);
    run_in_sandbox(spec, |cluster| {
        let limit = |args: &str| cluster.run_as_root(&format!("gpupower limit {args} --via rsh"));
        let job = submit_blocking_job(cluster, "-w n1 --exclusive --gpus=4 --power-profile=mild");
        limit("set 60% -p gpu --dry-run")
            .assert_output_contains("would be limited")
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n2"), [700; 4]);

        write_file("/run/via-n3", "dead", 0o644);
        write_file("/run/via-n4", "mute", 0o644);
        let set = limit("set 60% --for 1h --partition gpu");
        set.assert_output_contains("2 of 4 nodes confirmed; unconfirmed: n[3-4]");
        set.assert_output_contains("No route to host")
            .assert_output_contains("no answer from gpupower");
        assert_eq!(set.status, Some(1));
        let firsts = || ["n1", "n2", "n3", "n4"].map(|node| read_power_limits(cluster, node)[0]);
        assert_eq!(firsts(), [420, 420, 700, 700]);

        write_file("/run/via-n3", "hung", 0o644);
        write_file("/run/via-n4", "astray", 0o644);
        set.assert_output_contains("queued until the node returns");
        let shown = limit("show --nodes 'n[1-4]' --timeout 5s --format json");
        shown
            .assert_output_contains("no answer in time")
            .assert_output_contains("came from n1")
            .assert_failure();
        let shown: Value = serde_json::from_str(&shown.stdout).unwrap();
        assert_eq!(shown["confirmed"], json!(["n1", "n2"]));
        assert_eq!(shown["nodes"][0]["answer"]["gpus"][0]["job"], job);

        cluster.run_as_root("rm /run/via-*").assert_success();
        limit("set 100W -w n3")
            .assert_output_contains("below the minimum")
            .assert_failure();
        limit("show -p gpu,gup")
            .assert_output_contains("\"gup\" does not exist")
            .assert_failure();
        limit("clear -p gpu --fanout 1")
            .assert_output_contains("4 of 4 nodes confirmed")
            .assert_success();
        assert_eq!(firsts(), [600, 700, 700, 700]);
        assert_eq!(read_node_comment(cluster, "n3"), None);
        for command in ["status", "check"] {
            (cluster.run_as_root(&format!("gpupower {command} -p gpu --via rsh")))
                .assert_output_contains("4 of 4 nodes answered")
                .assert_success();
        }
    });
}

fn read_node_comment(cluster: &Cluster, node: &str) -> Option<String> {
    let text = (cluster.run_as_root(&format!("scontrol show node {node}"))).assert_success();
    let mut lines = text.lines().map(str::trim);
    lines.find_map(|line| Some(line.strip_prefix("Comment=")?.to_owned()))
}

/// The login host has neither slurmd nor ssh. n1 is fully allocated and n2 is drained.
#[test]
fn limits_stack_across_the_cluster_through_slurm() {
    let spec = build_spec()
        .nodes(4)
        .slurm_conf("SrunPortRange=20001-20100");
    run_in_sandbox(spec, |cluster| {
        let run = |args: &str| cluster.run_as_root(&format!("gpupower {args}"));
        let sum_limits = || -> u32 {
            let nodes = cluster.nodes().into_iter();
            nodes
                .flat_map(|node| read_power_limits(cluster, node))
                .sum()
        };
        let job = submit_blocking_job(cluster, "-w n1 --exclusive --gpus=4 --power-profile=low");
        (cluster.run_as_root("scontrol update nodename=n2 state=drain reason=test"))
            .assert_success();
        wait_until("every agent", 30, || run("status -p gpu").success());
        for command in ["limit show", "limit clear", "limit set 60%", "status"] {
            run(command)
                .assert_output_contains("add --partition or --nodes")
                .assert_failure();
        }

        run("limit set 2kW --total -p gpu")
            .assert_row_contains("n[1-4] confirmed limited to 2 kW per node, 8 kW over 4 nodes")
            .assert_success();
        let status = run("status -p gpu");
        status
            .assert_row_contains("n[1-4] 4 x H100")
            .assert_row_contains("4/16 300-500 W 7.2 kW")
            .assert_output_contains("limits 7.2 kW, default limits 11.2 kW")
            .assert_success();
        run("check -p gpu")
            .assert_row_contains("n[1-4] ok agent")
            .assert_row_contains("n1 ok slurmdbd")
            .assert_output_contains("0 errors, 0 warnings")
            .assert_success();
        unblock_job(cluster, job);

        run("limit set 300W --name night --at now+1h -p gpu")
            .assert_row_contains("n[1-4] night coming 300W per GPU")
            .assert_success();
        run("limit set 50% --at now+2s -w 'n[1-4]' --name grid").assert_success();
        wait_until("the scheduled limit to begin", 30, || sum_limits() == 5600);
        run("limit clear --name grid -p gpu").assert_success();
        assert_eq!(sum_limits(), 8000);
        run("limit set 250W --for 3s -p gpu").assert_success();
        wait_until("the limit beneath to return", 30, || sum_limits() == 8000);
        for node in cluster.nodes() {
            let writes = cluster.sim(node).writes();
            let since_limit = writes.iter().skip_while(|write| write.value != [500_000]);
            assert!(since_limit.clone().any(|write| write.value == [250_000]));
            assert!(since_limit.clone().all(|write| write.value != [700_000]));
        }

        run("limit set 100W -p gpu")
            .assert_row_contains("n[1-4] unconfirmed 100W is below the minimum")
            .assert_failure();
        (cluster.run_as_alice("gpupower limit clear -p gpu"))
            .assert_output_contains("0 of 4 nodes confirmed")
            .assert_failure();
        assert_eq!(sum_limits(), 8000);
        cluster.slurmctld().stop();
        run("status -w 'n[1-2],typo'")
            .assert_output_contains("2 of 3 nodes answered; no answer: typo")
            .assert_failure();
    });
}

/// n2 is off and n3 has lost its agent.
#[test]
fn node_that_missed_a_limit_applies_it_before_its_next_job() {
    let spec = build_spec().nodes(3);
    run_in_sandbox(spec, |cluster| {
        let run = |args: &str| cluster.run_as_root(&format!("gpupower {args}"));
        wait_until("every agent", 30, || run("status -p gpu").success());
        cluster.crash_node("n2");
        let stop_agent = format!("{HOOK_PATH} agent --stop");
        cluster.node_shell("n3").run(&stop_agent).assert_success();
        let update = "scontrol update nodename=n2 state=down reason=repair comment='rack 7'";
        cluster.run_as_root(update).assert_success();

        run("limit set 60% --for 1h -p gpu")
            .assert_output_contains("1 of 3 nodes confirmed; unconfirmed: n[2-3]")
            .assert_row_contains("n2 unconfirmed slurmd does not answer")
            .assert_output_contains("agent is not running; run gpupower check there; queued")
            .assert_failure();
        assert_eq!(read_power_limits(cluster, "n1"), [420; 4]);
        (cluster.node_shell("n3").run("gpupower check"))
            .assert_row_contains("warning agent it is not running")
            .assert_success();
        cluster.slurmctld().restart();

        // The prolog applies it, so the job's own limit of 600 W is never written.
        let job = submit_blocking_job(cluster, "-w n3 --gpus=1 --power-profile=mild");
        assert_eq!(read_power_limits(cluster, "n3"), [420; 4]);
        let writes = cluster.sim("n3").writes();
        assert!(writes.iter().all(|write| write.value != [600_000]));
        unblock_job(cluster, job);

        cluster.boot_node("n2");
        wait_until("n2 to apply its queued limit", 30, || {
            read_node_comment(cluster, "n2").as_deref() == Some("rack 7")
        });
        assert_eq!(read_power_limits(cluster, "n2"), [420; 4]);
        assert_eq!(read_node_comment(cluster, "n3"), None);
        run("limit show -p gpu")
            .assert_row_contains("n[1-3] confirmed limited to 60% per GPU until")
            .assert_success();

        // A frozen slurmd delivers both requests late, and only the second may apply.
        cluster.slurmd("n1").pause();
        for value in ["250W", "400W"] {
            run(&format!("limit set {value} -w n1 --timeout 1s")).assert_failure();
        }
        cluster.slurmd("n1").resume();
        wait_until("n1 to apply its queued limit", 30, || {
            read_node_comment(cluster, "n1").is_none()
        });
        assert_eq!(read_power_limits(cluster, "n1"), [400; 4]);
        let writes = cluster.sim("n1").writes();
        assert!(writes.iter().all(|write| write.value != [250_000]));
    });
}
