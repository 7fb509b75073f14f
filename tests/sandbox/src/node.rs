//! A compute node: a slurmd in its own mount and UTS namespaces.

use crate::config::{SLURMCTLD_PORT, slurmd_port};
use crate::daemon::Endpoint;
use crate::spec::node_name;
use crate::{ClusterSpec, Daemon, Shell, Sim, wait_until, write_file};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};

pub struct Node {
    pub name: String,
    /// The node's private directories, as seen from the login side.
    pub dir: PathBuf,
    pub sim: Sim,
    pub slurmd: Daemon,
    /// A sleeping process that keeps the namespaces alive.
    namespace_process: Child,
}

impl Node {
    pub fn create(spec: &ClusterSpec, index: usize) -> Self {
        let name = node_name(index);
        let dir = PathBuf::from(format!("/run/nodes/{name}"));
        let sim = Sim::create(dir.join("sim"), &spec.nodes[index].clone().name(&name));
        if sim.is_amd() {
            // Mounted before the node's namespace is created, which then inherits it.
            let attributes = dir.join("attributes");
            std::mem::forget(amd_sim::mount_attributes(&sim, &attributes));
            amd_sim::create_tree(&sim, &sim.class_dir(), &attributes);
        }
        let (path, size) = (dir.display(), spec.state_kib);
        let prepare = format!(
            "cd {path} && mkdir -p state run spool slurm etc \
                 /var/lib/gpupower /run/gpupower /run/nvml-sim /var/spool/slurmd /run/slurm &&
             cat /proc/sys/kernel/random/uuid >boot_id &&
             mount -n -t tmpfs -o nodev,mode=755,size={size}k state state"
        );
        Shell::new(None).run(&prepare).assert_success();

        let mut binds = vec![
            ("state", "/var/lib/gpupower"),
            ("run", "/run/gpupower"),
            ("sim", "/run/nvml-sim"),
            ("sim/module", "/sys/module"),
            ("sim/class", "/sys/class"),
            ("boot_id", "/proc/sys/kernel/random/boot_id"),
            ("spool", "/var/spool/slurmd"),
            ("slurm", "/run/slurm"),
        ];
        let mut line = format!("slurmd -D -N {name}");
        if spec.configless {
            binds.push(("etc", "/etc/slurm"));
            line += &format!(" --conf-server login:{SLURMCTLD_PORT}");
        }
        let table = binds
            .iter()
            .map(|(from, to)| format!("{path}/{from} {to} none bind\n"));
        write_file(dir.join("fstab"), &table.collect::<String>(), 0o644);
        let unshare = format!(
            "exec unshare --mount --uts sh -ec 'mount -n --all --fstab {path}/fstab
             echo {name} >/proc/sys/kernel/hostname; echo; exec sleep infinity'"
        );
        let mut command = Shell::new(None).command(&unshare);
        let mut namespace_process = command
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .expect("bash");
        let ready = namespace_process
            .stdout
            .take()
            .expect("a pipe")
            .read_exact(&mut [0]);
        ready.expect("the node's namespaces");
        write_file(dir.join("pid"), &namespace_process.id().to_string(), 0o644);

        let (shell, port) = (
            Shell::new(Some(namespace_process.id())),
            Endpoint::Port(slurmd_port(index)),
        );
        let slurmd = Daemon::new(&format!("slurmd-{name}"), shell, &line, port);
        Self {
            name,
            dir,
            sim,
            slurmd,
            namespace_process,
        }
    }

    pub fn namespace_pid(&self) -> u32 {
        self.namespace_process.id()
    }

    /// Every live process on the node.
    pub fn list_pids(&self) -> Vec<u32> {
        let namespace = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
        let node_namespace = namespace(self.namespace_pid());
        let entries = fs::read_dir("/proc").expect("/proc").flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| pid != self.namespace_pid() && namespace(pid) == node_namespace)
            .collect()
    }

    pub fn crash(&self) {
        wait_until("the node's processes to exit", 30, || {
            let pids = self.list_pids();
            // All are stopped first, so that none can react to another's exit.
            for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
                for &pid in &pids {
                    let _ = kill(Pid::from_raw(pid as i32), signal);
                }
            }
            pids.is_empty() && self.slurmd.pid().is_none()
        });
    }

    pub fn power_on(&self) {
        self.crash();
        let reset_state =
            "cat /proc/sys/kernel/random/uuid >boot_id && find run -mindepth 1 -delete &&
                      find spool -type s -delete";
        Shell::new(None)
            .run(&format!("cd {} && {reset_state}", self.dir.display()))
            .assert_success();
        self.sim.power_on();
    }
}
