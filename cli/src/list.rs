//! `gpupower list`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use gpupower_check::read_local_boards;
use gpupower_config::{BoardModel, Config};
use gpupower_profiles::Profile;
use gpupower_slurm::Slurm;
use serde::Serialize;

use crate::admin::{get_exit_code, print_error};
use crate::context::Context;
use crate::output::{self, Format};

/// List the profiles that --power-profile accepts, what they set, and your default
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower list
  gpupower list --model H100 --model B200
  gpupower list --format json | jq -r '.profiles[].name'

gpupower show NAME says why a profile has that effect on a board.
Exit status: 0 success; 1 a profile has an error.")]
pub struct Args {
    /// A board to show [default: this node's, and those that Slurm's GRES types or features name]
    #[arg(long, short)]
    model: Vec<String>,
}

#[derive(Serialize)]
pub struct ListedProfile<'a> {
    name: &'a str,
    description: &'a str,
    built_in: bool,
    required: bool,
    /// Before any table for a model or for boards without WPPS.
    settings: Vec<String>,
    /// Every list must admit a job.
    allowed: BTreeMap<&'static str, &'a [String]>,
    /// By board name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    effects: BTreeMap<&'a str, String>,
}

impl<'a> ListedProfile<'a> {
    pub fn new(profile: &'a Profile, boards: &'a [BoardModel]) -> Self {
        let lists = profile.allow_lists().0.into_iter();
        Self {
            name: &profile.name,
            description: &profile.description,
            built_in: profile.built_in,
            required: profile.required,
            settings: profile.get_values("").to_pairs(),
            allowed: lists
                .map(|(attribute, names)| (attribute.key(), names))
                .collect(),
            effects: boards
                .iter()
                .map(|board| (&*board.name, board.describe_effect(profile)))
                .collect(),
        }
    }
}

fn format_table(config: &Config, boards: &[BoardModel]) -> String {
    let unknown_board = [BoardModel::from_name("")];
    let mut headings = vec!["PROFILE", "FROM", "FOR"];
    headings.extend(boards.iter().map(BoardModel::short_name));
    headings.extend(boards.is_empty().then_some("SETTINGS"));
    headings.push("DESCRIPTION");
    let boards = if boards.is_empty() {
        &unknown_board
    } else {
        boards
    };
    let create_row = |profile: &Profile| {
        let origin = if profile.built_in { "built-in" } else { "site" };
        let mut row = vec![
            profile.name.clone(),
            origin.to_owned(),
            profile.allow_lists().to_string(),
        ];
        row.extend(boards.iter().map(|board| board.describe_effect(profile)));
        row.push(profile.description.clone());
        row
    };
    output::format_table(&headings, config.catalog().profiles().map(create_row))
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let node = context.open_node_read_only()?;
    let config = &node.config;
    if let Some(error) = config.catalog().file_error() {
        return Err(error.clone().into());
    }
    let slurm = Slurm::from_shell(config.slurm_bin_dir.as_deref());
    let mut boards: Vec<_> = args
        .model
        .iter()
        .map(|name| BoardModel::from_name(name))
        .collect();
    if boards.is_empty() {
        boards.extend(read_local_boards(&node).into_iter().map(BoardModel::from));
        boards.extend(BoardModel::query_cluster(&slurm));
        // The sort is stable, so a GPU's own figures take precedence over the published ones.
        boards.sort_by(|a, b| a.name.cmp(&b.name));
        boards.dedup_by(|a, b| a.name == b.name);
    }
    let defaults = config.list_defaults(&slurm);
    if context.format == Format::Json {
        let list_profile = |profile| ListedProfile::new(profile, &boards);
        let profiles: Vec<_> = config.catalog().profiles().map(list_profile).collect();
        output::print_json(&serde_json::json!({ "profiles": profiles, "defaults": defaults }))?;
    } else {
        let defaults: Vec<_> = defaults.iter().map(ToString::to_string).collect();
        let table = format_table(config, &boards);
        output::print(format_args!("{table}\n\nDefault: {}", defaults.join("; ")))?;
    }
    config.errors().iter().for_each(print_error);
    let profiles_path = context.config.profiles();
    Ok(get_exit_code(
        config
            .errors()
            .iter()
            .all(|error| error.path != profiles_path),
    ))
}
