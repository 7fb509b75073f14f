//! Batch scripts as the command: recognizing one, its `#SBATCH` lines, and running it once in a step.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::error::TuneError;

/// Written to srun's standard input, it makes `script_task.sh` terminate the script.
pub(super) const STOP_REQUEST: &[u8] = b"gpupower-script-stop\n";

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ksh", "zsh"];
/// Slurm's default `max_script_size`.
const MAX_SCRIPT_BYTES: u64 = 4 << 20;

/// The sbatch options that select resources, which salloc accepts too: the long names, and
/// the short names with their long forms.
const RESOURCE_OPTIONS: &str = "cores-per-socket cpus-per-gpu exclusive gpu-bind gpus-per-node \
    gpus-per-socket gpus-per-task gres gres-flags hint mem mem-per-cpu mem-per-gpu mincpus \
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket reservation sockets-per-node \
    tasks-per-node threads-per-core tmp tres-per-task wckey";
const SHORT_RESOURCE_OPTIONS: [(&str, &str); 12] = [
    ("-A", "account"),
    ("-C", "constraint"),
    ("-G", "gpus"),
    ("-L", "licenses"),
    ("-N", "nodes"),
    ("-c", "cpus-per-task"),
    ("-m", "distribution"),
    ("-n", "ntasks"),
    ("-p", "partition"),
    ("-q", "qos"),
    ("-w", "nodelist"),
    ("-x", "exclude"),
];

/// Variables that srun exports to its tasks, and that a nested srun or an MPI library reads as input.
const STEP_VARIABLES: &str = "SLURM_CPUS_PER_TASK SLURM_CPU_BIND SLURM_CPU_BIND_LIST \
    SLURM_CPU_BIND_TYPE SLURM_CPU_BIND_VERBOSE SLURM_DISTRIBUTION SLURM_LABELIO SLURM_MPI_TYPE \
    SLURM_NPROCS SLURM_NTASKS SLURM_NTASKS_PER_NODE SLURM_STEPID SLURM_STEP_ID SLURM_TASKS_PER_NODE \
    SLURM_TRES_PER_TASK";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaunchMode {
    /// One copy of the command per task, as srun runs it.
    Tasks,
    /// One copy on the first node, as sbatch runs it. The command may create steps of its own.
    Script,
}

impl LaunchMode {
    /// Finds direct calls of srun only. `SrunRunner` detects the others during the first run.
    pub(super) fn for_command(command: &[OsString]) -> Self {
        let calls_srun = (command.first()).is_some_and(|program| has_file_name(program, "srun"));
        if calls_srun || Script::read(command).is_some_and(|script| script.is_batch_script()) {
            Self::Script
        } else {
            Self::Tasks
        }
    }
}

pub(super) struct Script {
    path: PathBuf,
    text: String,
}

impl Script {
    /// The script of `./SCRIPT ...` or `bash SCRIPT ...`.
    pub fn read(command: &[OsString]) -> Option<Self> {
        let program = command.first()?;
        let is_shell = SHELLS.iter().any(|shell| has_file_name(program, shell));
        let path = PathBuf::from(command.get(usize::from(is_shell))?);
        if !path.is_file() {
            return None;
        }
        let mut bytes = Vec::new();
        let mut file = File::open(&path).ok()?.take(MAX_SCRIPT_BYTES);
        file.read_to_end(&mut bytes).ok()?;
        (is_shell || bytes.starts_with(b"#!")).then(|| Self {
            path,
            text: String::from_utf8_lossy(&bytes).into_owned(),
        })
    }

    fn is_batch_script(&self) -> bool {
        let mut first_words = (self.text.lines()).filter_map(|line| line.split_whitespace().next());
        self.list_directives().next().is_some() || first_words.any(|word| word == "srun")
    }

    /// Each `#SBATCH` line's number and arguments. Like sbatch, it stops at the first command.
    fn list_directives(&self) -> impl Iterator<Item = (usize, &str)> {
        let lines = self.text.trim_start_matches('\u{feff}').lines();
        (1..)
            .zip(lines)
            .take_while(|(_, line)| line.trim().is_empty() || line.trim().starts_with('#'))
            .filter_map(|(number, line)| Some((number, line.strip_prefix("#SBATCH")?)))
    }

    /// The resource options of the `#SBATCH` lines, each as one argument for salloc.
    pub fn parse_directives(&self) -> Result<Vec<String>, TuneError> {
        let mut options = Vec::new();
        for (line_number, arguments) in self.list_directives() {
            let words = shlex::split(arguments).ok_or_else(|| TuneError::InvalidDirective {
                path: self.path.clone(),
                line_number,
            })?;
            let mut words = words.iter().map(String::as_str).peekable();
            while let Some(word) = words.next() {
                let Some((name, attached_value)) = parse_resource_option(word) else {
                    continue;
                };
                options.push(
                    match attached_value.or_else(|| words.next_if(|next| !next.starts_with('-'))) {
                        Some(value) => format!("--{name}={value}"),
                        None => format!("--{name}"),
                    },
                );
            }
        }
        Ok(options)
    }
}

/// The long name and attached value of `--name=value`, `--name`, `-Xvalue` or `-X`.
fn parse_resource_option(word: &str) -> Option<(&str, Option<&str>)> {
    let Some(option) = word.strip_prefix("--") else {
        return SHORT_RESOURCE_OPTIONS.iter().find_map(|&(short, name)| {
            let value = word.strip_prefix(short)?;
            Some((name, Some(value).filter(|value| !value.is_empty())))
        });
    };
    let (name, value) =
        (option.split_once('=')).map_or((option, None), |(name, value)| (name, Some(value)));
    let mut names =
        (RESOURCE_OPTIONS.split(' ')).chain(SHORT_RESOURCE_OPTIONS.map(|(_, name)| name));
    names.any(|known| known == name).then_some((name, value))
}

fn has_file_name(program: &OsStr, name: &str) -> bool {
    Path::new(program).file_name() == Some(OsStr::new(name))
}

/// The command line for each task of a step that runs `command` once, with the job's values of
/// `STEP_VARIABLES` in place of the step's.
pub(super) fn build_task_command(command: &[OsString]) -> Vec<OsString> {
    let restore_variable = |name: &str| match env::var(name) {
        Ok(value) => {
            let value = shlex::try_quote(&value).expect("environment values contain no NUL");
            format!("export {name}={value}\n")
        }
        Err(_) => format!("unset {name}\n"),
    };
    let prelude: String = STEP_VARIABLES.split(' ').map(restore_variable).collect();
    let source = prelude + include_str!("script_task.sh");
    let shell = ["/bin/sh", "-c", &source, "gpupower-tune"].map(OsString::from);
    [&shell, command].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse_directives(text: &str) -> Result<Vec<String>, TuneError> {
        let (path, text) = ("job.sh".into(), text.to_owned());
        Script { path, text }.parse_directives()
    }

    #[test]
    fn directives_yield_resource_options_only() {
        let text = "#!/bin/bash\r\n#SBATCH -N 2 -pgpu # it's a comment\r\n\r\n##SBATCH --mem=1G\n\
            #SBATCH --output 'a b.log' --array=1-4 --time=3-0 --power-profile MAX-Q-HPC\n\
            #SBATCH --constraint \"h100|h200\" --exclusive --gres=gpu:4\nsrun train\n#SBATCH -n 9\n";
        let expected = "--nodes=2 --partition=gpu --constraint=h100|h200 --exclusive --gres=gpu:4";
        assert_eq!(parse_directives(text).unwrap().join(" "), expected);
    }

    #[test]
    fn unclosed_quote_names_its_line() {
        let error = parse_directives("#!/bin/sh\n#SBATCH -p 'gpu\n").unwrap_err();
        assert_eq!(
            error.to_string(),
            "job.sh:2: the #SBATCH line has an unclosed quote"
        );
    }

    #[test]
    fn launch_mode_follows_directives_and_srun_calls() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (interpreter, text, expected) in [
            (None, "#!/bin/sh\n  srun train\n", LaunchMode::Script),
            (None, "#!/bin/sh\n#SBATCH -N1\ntrain\n", LaunchMode::Script),
            (Some("/bin/bash"), "srun train\n", LaunchMode::Script),
            (Some("srun"), "", LaunchMode::Script),
            (None, "#!/bin/sh\n# srun this\ntrain\n", LaunchMode::Tasks),
            (Some("python"), "srun = 1\n", LaunchMode::Tasks),
        ] {
            std::fs::write(&file, text).unwrap();
            let mut command = Vec::from_iter(interpreter.map(OsString::from));
            command.push(file.path().into());
            assert_eq!(LaunchMode::for_command(&command), expected, "{text}");
        }
    }

    proptest! {
        /// salloc would run a positional argument as the job's command.
        #[test]
        fn directives_never_yield_a_positional_argument(line in "(-N|--gres|[-= '\"#\\\\é1a]){0,20}") {
            let options = parse_directives(&format!("#SBATCH {line}")).unwrap_or_default();
            prop_assert!(options.iter().all(|option| option.starts_with("--") && option.len() > 2));
        }
    }
}
