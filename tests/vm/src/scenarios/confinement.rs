//! The ways in which the scenarios have Slurm confine a job.

use crate::Node;

const SLURM_CONF_PATH: &str = "/etc/slurm/confinement.conf";

pub struct Confinement {
    /// The part of slurm.conf that differs; no two confinements have the same.
    slurm_conf: &'static str,
    cgroup_conf: &'static str,
    /// Runs as root before the daemons restart.
    setup_script: &'static str,
}

/// What the machine boots with.
pub const CONTAIN: Confinement = Confinement {
    slurm_conf: include_str!("../../guest/etc/slurm/confinement.conf"),
    cgroup_conf: include_str!("../../guest/etc/slurm/cgroup.conf"),
    setup_script: "",
};

pub const RUN_IN_JOB: Confinement = Confinement {
    slurm_conf: "PrologFlags=RunInJob
NamespaceType=namespace/tmpfs
JobAcctGatherType=jobacct_gather/cgroup
SlurmdParameters=config_overrides
Prolog=/usr/local/lib/gpupower/gpupower-hook
Epilog=/usr/local/sbin/site-epilog
",
    ..CONTAIN
};

/// A step's slurmstepd, and so the plugin, runs in the job's mount, PID and user namespaces.
pub const NAMESPACES: Confinement = Confinement {
    slurm_conf: "PrologFlags=Contain
NamespaceType=namespace/linux
SlurmdParameters=config_overrides,contain_spank
",
    ..CONTAIN
};

/// systemd needs cgroup v2, but leaves these two controllers free. Only a reboot undoes this.
pub const CGROUP_V1: Confinement = Confinement {
    slurm_conf: "PrologFlags=Contain\nSlurmdParameters=config_overrides\n",
    cgroup_conf: "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n",
    setup_script: "for controller in devices freezer; do
        mount --mkdir -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
    done",
};

impl Confinement {
    pub fn apply(&self, node: &Node) {
        if node.read_file(SLURM_CONF_PATH).as_deref() == Some(self.slurm_conf) {
            return;
        }
        node.write_file(SLURM_CONF_PATH, self.slurm_conf);
        node.write_file("/etc/slurm/cgroup.conf", self.cgroup_conf);
        let setup_script = self.setup_script;
        node.run_as_root(&format!(
            "set -e\n{setup_script}\nsystemctl restart slurmctld slurmd"
        ))
        .assert_success();
        node.wait_until_idle();
    }
}
