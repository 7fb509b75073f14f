//! The plugin's line in plugstack.conf, and the library that it names.

use std::path::{Path, PathBuf};
use std::{fs, io};

use gpupower_profiles::ConfigPath;
use gpupower_protocol::Hook;
use gpupower_slurm::{NodeConf, Release, Slurm, conf};
use nix::unistd::{AccessFlags, access};
use object::{Object, ObjectSection, ObjectSymbol};

use crate::finding::Findings;
use crate::slurm_conf::{expand_glob, read_plugin_directories};

const PLUGIN_FILE_NAME: &str = "spank_gpupower.so";
const MAX_INCLUDE_DEPTH: u32 = 8;

#[derive(Debug, thiserror::Error)]
enum PluginError {
    #[error("{}: {}", .0.display(), .1)]
    Unreadable(PathBuf, io::Error),
    #[error("{}: its includes form a loop", .0.display())]
    IncludeLoop(PathBuf),
    #[error("{}: it is not a Slurm plugin", .0.display())]
    NotAPlugin(PathBuf),
}

struct PlugstackLine {
    file: PathBuf,
    is_optional: bool,
    plugin: PathBuf,
    arguments: Vec<String>,
}

fn read_file(path: &Path) -> Result<Vec<u8>, PluginError> {
    fs::read(path).map_err(|error| PluginError::Unreadable(path.to_owned(), error))
}

/// Slurm resolves a relative include against the directory of the including file.
fn find_plugstack_lines(file: &Path, depth: u32) -> Result<Vec<PlugstackLine>, PluginError> {
    if depth > MAX_INCLUDE_DEPTH {
        return Err(PluginError::IncludeLoop(file.to_owned()));
    }
    let (mut texts, mut lines) = (Vec::new(), Vec::new());
    let _ = conf::lines(&String::from_utf8_lossy(&read_file(file)?), |text| {
        texts.push(text.to_owned());
        Ok(())
    });
    for text in texts {
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            ["include", pattern, ..] => {
                for included in expand_glob(&file.with_file_name(pattern)) {
                    lines.extend(find_plugstack_lines(&included, depth + 1)?);
                }
            }
            [
                keyword @ ("required" | "optional"),
                plugin,
                ref arguments @ ..,
            ] if plugin.ends_with(PLUGIN_FILE_NAME) => {
                lines.push(PlugstackLine {
                    file: file.to_owned(),
                    is_optional: keyword == "optional",
                    plugin: plugin.into(),
                    arguments: arguments.iter().map(|&word| word.to_owned()).collect(),
                });
            }
            _ => {}
        }
    }
    Ok(lines)
}

/// Reads the symbol table, because loading the library would run its code.
fn read_target_release(plugin: &Path) -> Result<Release, PluginError> {
    let bytes = read_file(plugin)?;
    let read_version = || {
        let elf = object::File::parse(&*bytes).ok()?;
        let mut symbols = elf.dynamic_symbols();
        let symbol = symbols.find(|symbol| symbol.name() == Ok("plugin_version"))?;
        let section = elf.section_by_index(symbol.section_index()?).ok()?;
        let value = section.data_range(symbol.address(), 4).ok()??;
        Some(u32::from_ne_bytes(value.try_into().ok()?))
    };
    let version = read_version().ok_or_else(|| PluginError::NotAPlugin(plugin.to_owned()))?;
    Ok(Release(version >> 16, version >> 8 & 0xff))
}

fn find_single_line(
    hook: &Hook,
    plugstack: &Path,
    findings: &mut Findings,
) -> Option<PlugstackLine> {
    let lines = plugstack
        .exists()
        .then(|| find_plugstack_lines(plugstack, 0));
    let (message, remedy) = match lines.unwrap_or(Ok(Vec::new())) {
        Err(error) => (
            error.to_string(),
            "make it readable, with no loop of includes".to_owned(),
        ),
        Ok(mut lines) if lines.len() == 1 => return lines.pop(),
        Ok(lines) if lines.is_empty() => {
            let plugin = hook.program.with_file_name(PLUGIN_FILE_NAME);
            let mut remedy = format!("add the line: required {}", plugin.display());
            let config_file = hook.config.0.iter();
            remedy.extend(config_file.map(|file| format!(" config={}", file.display())));
            (
                format!("{} does not load the plugin", plugstack.display()),
                remedy,
            )
        }
        Ok(lines) => {
            let (first, second) = (lines[0].file.display(), lines[1].file.display());
            let message = format!("the plugin is loaded twice, by {first} and {second}");
            (message, "remove one of the lines".to_owned())
        }
    };
    findings.add_error("plugin", message, remedy);
    None
}

pub(crate) fn check_plugin(hook: &Hook, slurm: &Slurm, conf: &NodeConf, findings: &mut Findings) {
    let release = slurm.release();
    match &release {
        Ok(release) => findings.add_ok("slurm", format!("Slurm {release}")),
        Err(error) => findings.add_error(
            "slurm",
            error,
            "set slurm_bin_dir to the directory of sacct",
        ),
    }
    let plugstack = slurm.find_conf_path().with_file_name(&conf.plugstack);
    let Some(line) = find_single_line(hook, &plugstack, findings) else {
        return;
    };
    check_arguments(&hook.config, &line, findings);
    // Joining leaves an absolute path unchanged.
    let directories = read_plugin_directories(&slurm.find_conf_path());
    let mut candidates = directories
        .iter()
        .map(|directory| directory.join(&line.plugin));
    let plugin = candidates.find(|path| path.exists()).unwrap_or(line.plugin);
    let consequence = if line.is_optional {
        "Slurm skips it, so jobs get no profile and no energy record"
    } else {
        "sbatch, srun and slurmd cannot start"
    };
    match (read_target_release(&plugin), release) {
        (Err(error), _) => {
            let remedy = format!("give the plugin's full path in {}", line.file.display());
            return findings.add_error("plugin", format!("{error}; {consequence}"), remedy);
        }
        (Ok(target), Ok(release)) if target != release => findings.add_error(
            "plugin",
            format!(
                "{} is built for Slurm {target}, and this is Slurm {release}; {consequence}",
                plugin.display()
            ),
            format!("build it against the headers of Slurm {release} and install it again"),
        ),
        (Ok(target), _) => {
            findings.add_ok(
                "plugin",
                format!("{} is built for Slurm {target}", plugin.display()),
            );
        }
    }
    let hook = Hook::from_sibling(&plugin, ConfigPath::default()).program;
    if access(&hook, AccessFlags::X_OK).is_err() {
        let message = format!("{} is missing or not executable", hook.display());
        findings.add_error("plugin", message, "install gpupower again");
    }
}

fn check_arguments(config_path: &ConfigPath, line: &PlugstackLine, findings: &mut Findings) {
    let mut plugin_config = ConfigPath::default();
    for argument in &line.arguments {
        let Some(file) = argument.strip_prefix("config=") else {
            let message = format!("{}: unknown argument {argument}", line.file.display());
            return findings.add_error("plugin", message, "the only argument is config=FILE");
        };
        plugin_config.0 = Some(file.into());
    }
    let canonicalize = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let (checked_file, file) = (config_path.settings(), plugin_config.settings());
    let name = file.display();
    if plugin_config.0.is_some() && !(file.is_absolute() && file.exists()) {
        let message = format!("config={name} is not the full path of a file");
        let remedy = format!("create it, or correct {}", line.file.display());
        findings.add_error("plugin", message, remedy);
    } else if canonicalize(checked_file) != canonicalize(file) {
        findings.add_warning(
            "plugin",
            format!("the plugin reads {name}, not {}", checked_file.display()),
            format!("run gpupower with --config {name}, or set GPUPOWER_CONFIG"),
        );
    }
}
