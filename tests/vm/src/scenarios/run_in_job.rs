//! Under `PrologFlags=RunInJob`, the hooks run behind the job's device filter and memory limit.

use gpupower_sandbox::wait_until;

use super::*;
use crate::node::TIMEOUT_S;

pub fn lost_epilog_is_repaired_although_the_next_prolog_sees_other_gpus(node: &Node) {
    let start_mj = node.read_energy_mj();
    let first_job_id = node.submit_blocking_job("--gpus=1", "");
    let stale_job_id =
        node.submit_blocking_job(&format!("--gpus=2 {TRAINING_OPTION}"), LOAD_COMMAND);
    node.unblock_job(first_job_id);
    // Otherwise the agent might repair the GPUs before the prolog meets them.
    let next_job_id = agent::run_with_hung_agent(node, || {
        node.write_file("/run/skip-epilog", "");
        node.unblock_job(stale_job_id);
        node.run_as_root("rm /run/skip-epilog").assert_success();
        assert_eq!(node.read_power_limits(), [700, 595, 595, 700]);
        node.submit_blocking_job(&format!("--gpus=1 {TRAINING_OPTION}"), "")
    });
    node.wait_for_power_limits([595, 700, 700, 700]);
    let joules = read_joules_since(node, start_mj);
    assert_record_matches(
        &node.wait_for_record(stale_job_id),
        &format!("energy_j={joules} gpus=2 status=late"),
    );
    node.unblock_job(next_job_id);
}

pub fn ramps_of_two_jobs_both_finish(node: &Node) {
    node.write_file(CONFIG_PATH, "[ramp]\nspread = \"15s\"\njob_nodes = 1\n");
    let options = format!("--gpus=2 {TRAINING_OPTION}");
    let job_ids = [(); 2].map(|()| node.submit_job(&options, "barrier end"));
    for job_id in job_ids {
        node.wait_for_barrier(job_id, "end");
    }
    node.wait_for_power_limits([595; 4]);
    // A GPU whose delay ends within the prolog skips the minimum limit.
    let written_limits = node.take_written_limits();
    for job_gpus in written_limits.chunks(2) {
        assert!(
            job_gpus.contains(&vec![200, 595]),
            "no ramp in {written_limits:?}"
        );
    }
    for job_id in job_ids {
        node.unblock_job(job_id);
    }
}

pub fn job_cgroup_is_removed_while_slurmdbd_is_down(node: &Node) {
    let start_mj = node.read_energy_mj();
    let job_id = node.submit_blocking_job(
        &format!("--gpus=1 {TRAINING_OPTION}"),
        &format!("cat /proc/self/cgroup >cgroup; {LOAD_COMMAND}"),
    );
    let task_cgroup = node.wait_for_home_file("cgroup");
    let (job_cgroup, _) = task_cgroup["0::".len()..].split_once("/step_").unwrap();
    let events_path = format!("/sys/fs/cgroup{job_cgroup}/cgroup.events");
    assert!(node.read_file(&events_path).is_some(), "no {events_path}");

    node.run_as_root("systemctl stop slurmdbd").assert_success();
    node.unblock_job(job_id);
    wait_until("the removal of the job's cgroup", TIMEOUT_S, || {
        node.read_file(&events_path).is_none()
    });
    assert_node_is_restored(node);

    node.run_as_root("systemctl start slurmdbd")
        .assert_success();
    let joules = read_joules_since(node, start_mj);
    assert_record_matches(
        &node.wait_for_record(job_id),
        &format!("energy_j={joules} status=ok"),
    );
}
