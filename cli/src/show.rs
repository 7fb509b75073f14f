//! `gpupower show`: what a profile would do. It changes nothing.

use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use gpupower_base::{Capabilities, ClockRange, GpuSettings, Milliwatts, WorkloadProfileSet, wpps};
use gpupower_check::read_local_boards;
use gpupower_config::BoardModel;
use gpupower_node::Node;
use gpupower_node::status::{ProfilePreview, preview_on_model, preview_on_node};
use gpupower_profiles::{ProfileSelection, find_missing_workload_profiles};
use serde::Serialize;

use crate::admin::{self, get_exit_code, print_error};
use crate::context::Context;
use crate::list::ListedProfile;
use crate::output::{self, Format, format_cell, replace_control_characters};

/// Say what a profile would do on this node's GPUs or on a named model, and why
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower show MAX-Q-Training
  gpupower show MAX-Q-Inference,power_limit=450W
  gpupower show MAX-Q-HPC --model B200 --model A100

It changes nothing and needs no privilege.
Exit status: 0 success; 1 the profile is unknown, or a GPU supports none of its settings.")]
pub struct Args {
    /// As for --power-profile
    #[arg(value_name = "NAME[,KEY=VALUE]")]
    profile: String,
    /// Use this model in place of this node's GPUs: its published figures, or else its name alone
    #[arg(long, short)]
    model: Vec<String>,
}

/// The profile's effect on one GPU or model.
#[derive(Default, PartialEq, Serialize)]
struct Effect {
    name: Option<String>,
    error: Option<String>,
    /// The board supports some of the profile's settings.
    applies: bool,
    /// The profile's values for a model without published figures, as written.
    rule: Option<String>,
    requested: Option<Settings>,
    /// With the baseline and the site limit.
    result: Option<Settings>,
    max_slowdown_pct: Option<f64>,
    notes: Vec<String>,
}

/// GPUs with the same effect.
#[derive(Serialize)]
struct Group {
    /// NVML's indexes; none for a model.
    gpus: Vec<u32>,
    #[serde(flatten)]
    effect: Effect,
}

#[derive(PartialEq, Serialize)]
struct Settings {
    limit_w: Option<f64>,
    gpu_clock_mhz: Option<ClockRange>,
    memory_clock_mhz: Option<u32>,
    wpps: WorkloadProfileSet,
    #[serde(skip)]
    text: String,
}

impl From<GpuSettings> for Settings {
    fn from(settings: GpuSettings) -> Self {
        let text = Some(settings.to_string()).filter(|text| !text.is_empty());
        Self {
            limit_w: settings.limit.map(Milliwatts::as_watts_f64),
            gpu_clock_mhz: settings.gpu_clock,
            memory_clock_mhz: settings.memory_clock.map(|clock| clock.0),
            wpps: settings.wpps,
            text: text.unwrap_or_else(|| "no change".to_owned()),
        }
    }
}

impl Effect {
    fn from_preview(
        preview: ProfilePreview,
        selection: &ProfileSelection,
        board: Option<&Capabilities>,
    ) -> Self {
        let (profile, mut notes) = (&selection.profile, Vec::new());
        let missing = board.map(|board| find_missing_workload_profiles(profile, board));
        if let Some(missing) = missing.filter(|missing| !missing.is_empty())
            && profile.get_fallback_values(&preview.board_name).is_some()
        {
            let names = wpps::format_names(missing);
            notes.push(format!(
                "the board does not offer WPPS {names}, so without_wpps applies"
            ));
        }
        let max_slowdown = board.and_then(|board| selection.resolve(board).target.max_slowdown);
        notes.extend(
            max_slowdown.map(|bound| format!("it tunes itself from there, at most {bound} slower")),
        );
        Self {
            name: Some(preview.board_name),
            applies: preview.is_applicable,
            requested: Some(preview.requested.into()),
            result: Some(preview.result.into()),
            max_slowdown_pct: max_slowdown.map(|bound| bound.as_percent()),
            notes: [notes, preview.notes].concat(),
            ..Self::default()
        }
    }

    fn from_error(error: impl ToString) -> Self {
        Self {
            error: Some(error.to_string()),
            ..Self::default()
        }
    }
}

fn preview_model(node: &Node, selection: &ProfileSelection, name: &str) -> Group {
    let model = BoardModel::from_name(name);
    let effect = match &model.capabilities {
        Some(board) => Effect::from_preview(
            preview_on_model(node, selection, board),
            selection,
            Some(board),
        ),
        None => {
            let mut notes = vec![
                "there are no published figures for this model, so the values are shown as written"
                    .to_owned(),
            ];
            if selection.user_values != Default::default() {
                notes.push(format!("{} applies too", selection.user_values));
            }
            Effect {
                applies: true,
                rule: Some(model.describe_effect(&selection.profile)),
                name: Some(model.name),
                notes,
                ..Effect::default()
            }
        }
    };
    let gpus = Vec::new();
    Group { gpus, effect }
}

fn preview_gpus(node: &Node, selection: &ProfileSelection) -> anyhow::Result<Vec<Group>> {
    const HINT: &str = "name a model instead, as in --model H100";
    let previews = preview_on_node(node, selection).map_err(|error| anyhow!("{error}; {HINT}"))?;
    ensure!(!previews.is_empty(), "this node has no GPU; {HINT}");
    let (boards, mut groups) = (read_local_boards(node), Vec::<Group>::new());
    for (index, preview) in (0..).zip(previews) {
        let effect = match preview {
            Ok(Some(preview)) => {
                let board = boards.iter().find(|board| board.name == preview.board_name);
                Effect::from_preview(preview, selection, board)
            }
            Ok(None) => Effect::from_error("it is shared through MIG, so no profile applies to it"),
            Err(error) => Effect::from_error(error),
        };
        match groups.iter_mut().find(|group| group.effect == effect) {
            Some(group) => group.gpus.push(index),
            None => groups.push(Group {
                gpus: vec![index],
                effect,
            }),
        }
    }
    Ok(groups)
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let (config, node) = (context.settings()?, context.open_node_read_only()?);
    let (selection, mode) = (config.parse_option(&args.profile)?, config.mode);
    config.errors().iter().for_each(print_error);
    let groups = if args.model.is_empty() {
        preview_gpus(&node, &selection)?
    } else {
        args.model
            .iter()
            .map(|name| preview_model(&node, &selection, name))
            .collect()
    };
    let profile = &selection.profile;
    if context.format == Format::Json {
        let (profile, mode) = (ListedProfile::new(profile, &[]), mode.to_string());
        output::print_json(
            &serde_json::json!({ "profile": profile, "mode": mode, "boards": groups }),
        )?;
    } else {
        let title = format!(
            "{}: {}",
            selection.label(),
            replace_control_characters(&profile.description)
        );
        output::print(title.trim_end_matches([':', ' ']))?;
        output::print(format_args!("for {}", profile.allow_lists()))?;
        if profile.required {
            output::print("a job fails if the profile cannot be applied")?;
        }
        if !node.is_enforcing() {
            output::print(format_args!("mode is \"{mode}\", so none of it is applied"))?;
        }
        output::print(format_args!("\n{}", format_groups(&groups)))?;
    }
    Ok(get_exit_code(
        groups.iter().all(|group| group.effect.applies),
    ))
}

fn format_groups(groups: &[Group]) -> String {
    let (mut rows, mut notes) = (Vec::new(), String::new());
    for Group { gpus, effect } in groups {
        let board = format_cell(effect.name.as_ref());
        let indexes = (!gpus.is_empty()).then(|| admin::format_number_list(gpus.iter().copied()));
        let label = indexes
            .as_ref()
            .map_or(board.clone(), |list| format!("GPU {list}"));
        let [requested, result] =
            [&effect.requested, &effect.result].map(|settings| Some(&settings.as_ref()?.text));
        rows.push(vec![
            format_cell(indexes),
            board,
            format_cell(requested.or(effect.rule.as_ref())),
            format_cell(result),
        ]);
        for note in effect.error.iter().chain(&effect.notes) {
            notes += &format!("\n{}: {note}", replace_control_characters(&label));
        }
    }
    let table = output::format_table(&["GPU", "BOARD", "REQUESTED", "RESULT"], rows);
    format!("{table}\n{notes}").trim_end().to_owned()
}
