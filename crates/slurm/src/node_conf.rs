//! What Slurm's configuration says of one node.

use std::path::{Path, PathBuf};

use crate::conf::{ConfError, Line, Reader};
use crate::gres::GresConf;
use crate::hostlist;

#[derive(Debug, Default)]
pub struct NodeConf {
    pub node: String,
    /// `None` for a node that is not in slurm.conf, such as a dynamic one.
    pub declared_gres: Option<String>,
    /// The CPUs that Slurm can allocate. `None` for a node that is not in slurm.conf.
    pub cpu_count: Option<u32>,
    pub gres: GresConf,
    pub prologs: Vec<String>,
    pub epilogs: Vec<String>,
    pub gpu_freq_def: Option<String>,
    pub energy_plugin: Option<String>,
    pub uses_slurmdbd: bool,
    pub slurm_user: Option<String>,
    pub slurmd_user: Option<String>,
    pub plugstack: PathBuf,
    pub constrains_devices: bool,
    pub requeues_on_exit: bool,
    prolog_flags: String,
}

/// The keys of a `NodeName=` line that determine its CPU count.
#[derive(Clone, Copy, Default)]
struct CpuKeys([Option<u32>; 7]);

impl CpuKeys {
    fn add_line(mut self, line: &Line) -> Self {
        let keys =
            "CPUs Boards Sockets SocketsPerBoard CoresPerSocket ThreadsPerCore CoreSpecCount";
        for (value, key) in self.0.iter_mut().zip(keys.split(' ')) {
            *value = line.get(key).and_then(|text| text.parse().ok()).or(*value);
        }
        self
    }

    /// `None` where slurm.conf leaves the count to slurmd.
    fn count_cpus(self) -> Option<u32> {
        let [cpus, boards, sockets, per_board, cores, threads, reserved] = self.0;
        let sockets = per_board.map_or(sockets, |count| count.checked_mul(boards.unwrap_or(1)));
        let core_count = sockets.unwrap_or(1).checked_mul(cores.unwrap_or(1))?;
        let threads = threads.unwrap_or(1);
        let cpus = cpus.or(sockets.or(cores).and(core_count.checked_mul(threads)))?;
        let cpus_per_core = if cpus == core_count { 1 } else { threads };
        cpus.checked_sub(reserved.unwrap_or(0).checked_mul(cpus_per_core)?)
    }
}

impl NodeConf {
    pub fn read(slurm_conf: &Path, node: &str) -> Result<Self, ConfError> {
        let directory = slurm_conf.parent().unwrap_or(Path::new(""));
        let mut reader = Reader::new(directory);
        let mut conf = Self {
            node: node.to_owned(),
            plugstack: "plugstack.conf".into(),
            ..Self::default()
        };
        let (mut default_gres, mut default_cpus) = (String::new(), CpuKeys::default());
        let file = Path::new(slurm_conf.file_name().unwrap_or_default());
        reader.read(file, &mut |line| match line.get("NodeName") {
            Some(names) if names.eq_ignore_ascii_case("DEFAULT") => {
                default_cpus = default_cpus.add_line(line);
                line.get("Gres")
                    .inspect(|gres| (*gres).clone_into(&mut default_gres));
            }
            Some(names) if hostlist::contains(names, node) => {
                conf.cpu_count = default_cpus.add_line(line).count_cpus();
                conf.declared_gres = Some(line.get("Gres").unwrap_or(&default_gres).to_owned());
            }
            Some(_) => {}
            None => conf.add_line(line),
        })?;
        conf.plugstack = directory.join(&conf.plugstack);
        reader.read_optional("gres.conf", &mut |line| conf.gres.add_line(line, node))?;
        if conf.runs_in_job() {
            reader.read_optional("cgroup.conf", &mut |line| {
                let value = line
                    .get("ConstrainDevices")
                    .unwrap_or_default()
                    .to_lowercase();
                conf.constrains_devices |= matches!(value.as_str(), "yes" | "up" | "true" | "1");
            })?;
        }
        Ok(conf)
    }

    fn add_line(&mut self, line: &Line) {
        for &(key, value) in &line.0 {
            let value = value.to_owned();
            match key.to_ascii_lowercase().as_str() {
                "prolog" => self.prologs.push(value),
                "epilog" => self.epilogs.push(value),
                "prologflags" => self.prolog_flags = value,
                "gpufreqdef" => self.gpu_freq_def = Some(value),
                "slurmuser" => self.slurm_user = Some(value),
                "slurmduser" => self.slurmd_user = Some(value),
                "requeueexit" | "requeueexithold" => self.requeues_on_exit = true,
                "plugstackconfig" => self.plugstack = value.into(),
                "accountingstoragetype" => self.uses_slurmdbd = value.ends_with("slurmdbd"),
                "acctgatherenergytype" => {
                    self.energy_plugin = Some(value).filter(|name| !name.ends_with("none"));
                }
                _ => {}
            }
        }
    }

    fn has_flag(&self, names: &[&str]) -> bool {
        let is_listed = |flag: &str| names.iter().any(|name| name.eq_ignore_ascii_case(flag));
        self.prolog_flags.split(',').any(is_listed)
    }

    /// Whether the prolog runs on every node when the job is allocated.
    pub fn has_prolog_at_allocation(&self) -> bool {
        self.has_flag(&["Alloc", "Contain", "X11", "RunInJob", "ForceRequeueOnFail"])
    }

    /// Whether every job has an extern step on all of its nodes.
    pub fn has_extern_steps(&self) -> bool {
        self.has_flag(&["Contain", "X11", "RunInJob"])
    }

    /// Then Slurm runs `Prolog=` and `Epilog=` only, not a SPANK plugin's.
    pub fn runs_in_job(&self) -> bool {
        self.has_flag(&["RunInJob"])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_count_follows_the_topology_without_specialized_cores() {
        for (text, expected) in [
            ("CPUs=64", Some(64)),
            ("Sockets=2 CoresPerSocket=16 ThreadsPerCore=2", Some(64)),
            ("Boards=2 SocketsPerBoard=2 CoresPerSocket=8", Some(32)),
            (
                "CoresPerSocket=8 ThreadsPerCore=2 CoreSpecCount=2",
                Some(12),
            ),
            (
                "CPUs=8 CoresPerSocket=8 ThreadsPerCore=2 CoreSpecCount=2",
                Some(6),
            ),
            ("RealMemory=1000", None),
        ] {
            let keys = CpuKeys::default().add_line(&Line::parse(text));
            assert_eq!(keys.count_cpus(), expected, "{text}");
        }
    }
}
