//! The admin's commands on simulated GPUs, without Slurm.

mod check;
mod inspect;
mod limit;
mod self_test;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use nvml_sim::{NodeSpec, Sim};
use serde_json::Value;
use tempfile::TempDir;

/// Keeps the command away from this host's /run, /var/lib and AMD GPUs, and from starting an agent.
const ISOLATION_SCRIPT: &str = r#"
    for directory in /run /var/lib; do
        mkdir -p "$NODE_DIRECTORY$directory"
        mount -n --bind "$NODE_DIRECTORY$directory" "$directory"
    done
    mount -n --bind "$NODE_DIRECTORY/sim/class" /sys/class
    [ ! -e "$0-hook" ] || mount -n --bind /dev/null "$0-hook"
    exec "$0" "$@"
"#;

struct Node {
    dir: TempDir,
    sim: Sim,
}

struct CommandOutput {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Node {
    fn new(gpus: NodeSpec) -> Self {
        let dir = TempDir::new().unwrap();
        let sim = Sim::create(dir.path().join("sim"), &gpus);
        let node = Self { dir, sim };
        node.configure("");
        node
    }

    fn h100(count: usize) -> Self {
        Self::new(NodeSpec::new("H100", count))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o644)).unwrap();
    }

    /// `keys` start on line 3.
    fn configure(&self, keys: &str) {
        let (library, state) = (self.sim.library(), self.path("state"));
        let text = format!("nvml_library = {library:?}\nstate_dir = {state:?}\n{keys}");
        self.write("gpupower.toml", &text);
    }

    /// `limit` and `self-test` need root, as the sandbox does.
    fn run(&self, args: &str) -> CommandOutput {
        let program = env!("CARGO_BIN_EXE_gpupower");
        let output = Command::new("unshare")
            .args(["--mount", "sh", "-ec", ISOLATION_SCRIPT, program])
            .env("NODE_DIRECTORY", self.dir.path())
            .env("GPUPOWER_CONFIG", self.path("gpupower.toml"))
            .env("SLURM_CONF", self.path("slurm.conf"))
            .args(args.split(' '))
            .output()
            .unwrap();
        CommandOutput {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    fn run_json(&self, args: &str, code: i32) -> Value {
        let ran = self.run(&format!("{args} --format json"));
        serde_json::from_str(&ran.assert_exit_code(code).stdout).unwrap()
    }

    fn watts(&self) -> Vec<u32> {
        self.sim.gpus().iter().map(|gpu| gpu.limit_w()).collect()
    }

    fn is_stock(&self) -> bool {
        self.sim.gpus().iter().all(|gpu| gpu.is_stock())
    }
}

impl CommandOutput {
    #[track_caller]
    fn assert_exit_code(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    fn assert_output_contains(&self, text: &str) -> &Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert!(all.contains(text), "no {text:?} in:\n{all}");
        self
    }
}

#[test]
fn every_command_has_examples() {
    let node = Node::h100(1);
    let commands = "list,show,check,status,restore,metrics,self-test,limit,limit set,limit clear";
    for command in commands.split(',').chain(["limit show"]) {
        let help = node.run(&format!("{command} --help"));
        help.assert_exit_code(0).assert_output_contains("Examples:");
        help.assert_output_contains(&format!("  gpupower {command}"));
    }
}
