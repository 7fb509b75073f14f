//! A job from sbatch to sacct, behind real device filters.

use super::*;

pub fn job_and_step_get_their_profiles_and_a_record(node: &Node) {
    let start_mj = node.read_energy_mj();
    node.write_file("/tmp/outside-the-job", "");
    let script = format!(
        "[ -e /tmp/outside-the-job ] || echo /tmp is private
        : </dev/nvidia2
        {LOAD_COMMAND}
        barrier before-step
        srun --gpus=1 {TRAINING_OPTION},power_limit=400W sh -c '{LOAD_COMMAND}; barrier in-step'
        barrier end"
    );
    let job_id = node.submit_job(&format!("--gpus=2 {TRAINING_OPTION}"), &script);
    for (barrier, expected_watts) in [
        ("before-step", [595, 595, 700, 700]),
        ("in-step", [400, 595, 700, 700]),
        ("end", [595, 595, 700, 700]),
    ] {
        node.wait_for_barrier(job_id, barrier);
        assert_eq!(node.read_power_limits(), expected_watts, "at {barrier}");
        if barrier == "in-step" {
            // From outside the job's namespaces, the step must count as alive.
            node.run_as_root("gpupower restore").assert_success();
            assert_eq!(node.read_power_limits(), expected_watts, "after restore");
        }
        node.release_barrier(job_id, barrier);
    }
    node.wait_until_finished(job_id);
    assert_eq!(node.read_power_limits(), [700; 4]);

    let joules = read_joules_since(node, start_mj);
    assert_record_matches(
        &node.wait_for_record(job_id),
        &format!(
            "state=COMPLETED profile=MAX-Q-Training energy_j={joules} gpus=2 nodes=1/1 status=ok"
        ),
    );
    let output = node.read_job_output(job_id);
    assert_text_contains(&output, "/tmp is private");
    assert_text_contains(&output, "/dev/nvidia2: Operation not permitted");
    assert_text_contains(&output, "595 W");
    assert_text_contains(&output, &format!("GPU energy on n1: {joules} J"));
}

/// The job's private /dev/shm stays charged to its cgroup until after the epilog.
pub fn job_that_fills_its_memory_ends_and_is_restored(node: &Node) {
    let start_mj = node.read_energy_mj();
    let job_id = node.submit_job(
        &format!("--gpus=2 --mem=60 {TRAINING_OPTION}"),
        &format!("{LOAD_COMMAND}\nexec cat /dev/zero >/dev/shm/zeros"),
    );
    node.wait_until_finished(job_id);
    node.wait_for_power_limits([700; 4]);
    let joules = read_joules_since(node, start_mj);
    assert_record_matches(
        &node.wait_for_record(job_id),
        &format!("state=OUT_OF_MEMORY energy_j={joules}"),
    );
}

/// On cgroup v1, slurmstepd itself is behind the step's device filter.
pub fn clock_lock_survives_gpu_freq_in_a_step_on_one_gpu(node: &Node) {
    let job_id = node.submit_blocking_job(
        "--gpus=2 --power-profile MAX-Q-Inference",
        &format!("srun --gpus=1 --gpu-freq=low sh -c ': </dev/nvidia1'; {LOAD_COMMAND}"),
    );
    let gpus = node.read_gpus();
    let max_clocks: Vec<_> = gpus.iter().map(|gpu| Some(gpu.gpu_lock?.1)).collect();
    assert_eq!(max_clocks, [Some(1590), Some(1590), None, None]);
    node.unblock_job(job_id);
    assert_record_matches(&node.wait_for_record(job_id), "gpus=2 status=ok");
    let output = node.read_job_output(job_id);
    assert_text_contains(&output, "/dev/nvidia1: Operation not permitted");
}
