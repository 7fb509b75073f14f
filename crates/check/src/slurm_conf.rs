//! The keys of slurm.conf that affect gpupower.

use std::path::{Path, PathBuf};

use gpupower_config::Mode;
use gpupower_profiles::ConfigPath;
use gpupower_protocol::Hook;
use gpupower_slurm::NodeConf;
use gpupower_slurm::conf::Reader;

use crate::finding::Findings;

/// `PluginDir`, or else the directories that common builds of Slurm default to.
pub(crate) fn read_plugin_directories(slurm_conf: &Path) -> Vec<PathBuf> {
    let debian = format!("/usr/lib/{}-linux-gnu/slurm-wlm", std::env::consts::ARCH);
    let mut directories = format!("/usr/local/lib/slurm:/usr/lib64/slurm:/usr/lib/slurm:{debian}");
    let mut reader = Reader::new(slurm_conf.parent().unwrap_or(Path::new("")));
    let file_name = Path::new(slurm_conf.file_name().unwrap_or_default());
    // `NodeConf` has read the same files, and has reported any error in them.
    let _ = reader.read(file_name, &mut |line| {
        if let Some(value) = line.get("PluginDir") {
            value.clone_into(&mut directories);
        }
    });
    directories.split(':').map(PathBuf::from).collect()
}

pub(crate) fn expand_glob(pattern: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let paths = glob::glob(&pattern.to_string_lossy());
    paths.into_iter().flatten().flatten()
}

/// Whether `word` occurs in `script` outside comment lines.
fn contains_in_code(script: &Path, word: &str) -> bool {
    let text = std::fs::read_to_string(script).unwrap_or_default();
    let mut code = text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    code.any(|line| line.contains(word))
}

/// Under `PrologFlags=RunInJob`, the scripts of `key`, `Prolog` or `Epilog`, must run the hook.
fn check_scripts(hook: &Hook, key: &str, patterns: &[String], findings: &mut Findings) {
    let scripts = patterns
        .iter()
        .flat_map(|pattern| expand_glob(Path::new(pattern)));
    let scripts: Vec<PathBuf> = scripts.collect();
    let (hook, config) = (&hook.program, hook.config.settings());
    let hook_name = hook.file_name().unwrap_or_default();
    let has_custom_config = config != ConfigPath::default().settings();
    let is_hook = |script: &PathBuf| {
        script
            .canonicalize()
            .is_ok_and(|path| path.ends_with(hook_name))
    };
    let calls_hook = |script: &PathBuf| contains_in_code(script, &hook_name.to_string_lossy());
    let runs_hook_directly = scripts.iter().any(is_hook);
    let (hook, config) = (hook.display(), config.display());
    let remedy = if has_custom_config {
        format!("set {key}= to a script that runs {hook} --config {config}")
    } else {
        format!("set {key}={hook}, or run that from your script")
    };
    if runs_hook_directly && has_custom_config {
        let message = format!("{key}= runs the hook with the default settings file");
        findings.add_error("prolog", message, remedy);
    } else if runs_hook_directly || scripts.iter().any(calls_hook) {
        findings.add_ok("prolog", format!("{key}= runs the hook, as RunInJob needs"));
    } else {
        let message = format!(
            "PrologFlags=RunInJob skips the plugin's {}",
            key.to_lowercase()
        );
        findings.add_error("prolog", message, remedy);
    }
}

pub(crate) fn check_slurm_conf(hook: &Hook, mode: Mode, conf: &NodeConf, findings: &mut Findings) {
    let is_enforcing = mode == Mode::Enforce;
    if conf.runs_in_job() {
        check_scripts(hook, "Prolog", &conf.prologs, findings);
        check_scripts(hook, "Epilog", &conf.epilogs, findings);
    } else if conf.has_prolog_at_allocation() {
        findings.add_ok("prolog", "PrologFlags starts it on all of a job's nodes");
    } else {
        findings.add_warning(
            "prolog",
            "a job's node is neither set nor measured until a step runs there",
            "add Alloc to PrologFlags in slurm.conf",
        );
    }
    match &conf.gpu_freq_def {
        Some(value) if is_enforcing => findings.add_warning(
            "gpu-freq",
            format!("GpuFreqDef={value} lets Slurm set clocks over a profile's in every step"),
            "remove GpuFreqDef from slurm.conf, and use a default profile",
        ),
        Some(_) => findings.add_ok(
            "gpu-freq",
            "GpuFreqDef has no effect on gpupower in this mode",
        ),
        None => findings.add_ok("gpu-freq", "GpuFreqDef is not set"),
    }
    if let Some(user) = conf
        .slurmd_user
        .as_ref()
        .filter(|user| is_enforcing && *user != "root")
    {
        let message = format!("SlurmdUser={user}, and only root can change a GPU");
        findings.add_error("slurm", message, "run slurmd as root, or use measure mode");
    }
}
