//! `make demo` and `make demo-shell`.

use gpupower_sandbox::parse_record;
use std::io::Write;
use std::process::{Command, Stdio};

fn run_demo(args: &[&str], input: &str) -> String {
    let mut child = Command::new(env!("CARGO_BIN_EXE_demo"))
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let stdin = child.stdin.as_mut().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    println!("{text}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && text.contains("SIMULATED"));
    text
}

#[test]
fn demo_compares_jobs_with_a_profile_without_one_and_under_auto() {
    let text = run_demo(&[], "");
    let records = text.split("gpupower/1").skip(1);
    let records: Vec<_> = records
        .map(|rest| parse_record(rest.lines().next().unwrap()))
        .collect();
    let values = |key: &str| -> Vec<&str> { records.iter().map(|r| r[key].as_str()).collect() };
    assert_eq!(values("limit_w"), ["595", "700", "700"]);
    assert_eq!(values("nodes"), ["4/4", "4/4", "1/1"]);
    let joules = |job: usize| values("energy_j")[job].parse::<u64>().unwrap();
    assert!(joules(0) < joules(1));
    assert_eq!(records[2]["profile"], "auto");
    assert!(text.contains("self-tuning on n"));
}

#[test]
fn the_demos_shell_reaches_slurm_and_the_nodes() {
    let input = "srun --power-profile MAX-Q-Training --gpus=1 true </dev/null 2>&1\n\
                 on n2 gpupower status\nexit 0\n";
    let text = run_demo(&["--shell"], input);
    assert!(text.contains("limit 595 W") && text.contains("700 W"));
}
