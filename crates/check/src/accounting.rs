//! Whether records can reach slurmdbd, and whether their comment field is free.

use gpupower_accounting::is_own_text;
use gpupower_accounting::publish::probe_channel;
use gpupower_base::text::format_count;
use gpupower_node::Node;
use gpupower_slurm::{CommentField, NodeConf, Slurm};
use nix::unistd::geteuid;

use crate::finding::Findings;

/// `is_compute_node` enables the test of the channel through slurmd.
pub(crate) fn check_accounting(
    node: &Node,
    slurm: &Slurm,
    conf: &NodeConf,
    is_compute_node: bool,
    findings: &mut Findings,
) {
    if !conf.uses_slurmdbd {
        return findings.add_warning(
            "slurmdbd",
            "the cluster has none, so records go to syslog alone",
            "set AccountingStorageType=accounting_storage/slurmdbd",
        );
    }
    match slurm.query_entity_names("cluster") {
        Ok(_) => {
            findings.add_ok("slurmdbd", "it answers sacctmgr");
            check_record_field(node.config.record_field, slurm, findings);
        }
        Err(error) => findings.add_error(
            "slurmdbd",
            error,
            "let this node reach AccountingStorageHost; records wait in the spool until then",
        ),
    }
    if is_compute_node && geteuid().is_root() {
        match probe_channel(slurm, &node.hook.program, &conf.node) {
            Ok(()) => findings.add_ok("messages", "slurmd forwards messages between nodes"),
            Err(error) => findings.add_error(
                "messages",
                error,
                "start slurmd, and check that libslurm matches it; \
                 the totals of multi-node jobs wait in the spool until then",
            ),
        }
    }
    if let Some(plugin) = conf
        .energy_plugin
        .as_ref()
        .filter(|_| node.config.consumed_energy)
    {
        let message = format!("consumed_energy is on, and {plugin} fills ConsumedEnergy too");
        findings.add_warning("energy", message, "set consumed_energy = false");
    }
}

/// How other tools use one comment field.
#[derive(Clone, Copy, Default)]
struct FieldUsage {
    job_count: usize,
    has_jobstats: bool,
}

fn check_record_field(field: CommentField, slurm: &Slurm, findings: &mut Findings) {
    let (mut job_count, mut usages) = (0, [FieldUsage::default(); 3]);
    let filter = ["--allusers", "--starttime=now-1days"].map(str::to_owned);
    let result = slurm.stream_job_fields(
        &filter,
        &CommentField::ALL.map(CommentField::name),
        |texts| {
            job_count += 1;
            for (usage, text) in usages.iter_mut().zip(texts) {
                usage.job_count += usize::from(!text.is_empty() && !is_own_text(text));
                usage.has_jobstats |= text.starts_with("JS1:");
            }
        },
    );
    // On a busy cluster, the rows that arrived before the timeout are a sufficient sample.
    if let Some(error) = result.err().filter(|_| job_count == 0) {
        let message = format!("cannot read recent jobs: {error}");
        return findings.add_warning("comments", message, "try again when sacct answers");
    }
    let (name, usage) = (field.name(), usages[field as usize]);
    let visibility = if geteuid().is_root() {
        ""
    } else {
        " that you can see"
    };
    let jobs = format!(
        "{} of the last day{visibility}",
        format_count(job_count, "job")
    );
    if usage.job_count == 0 {
        return findings.add_ok("comments", format!("{name} is free in the {jobs}"));
    }
    let is_usable =
        |field: &CommentField| field.is_trusted() && usages[*field as usize].job_count == 0;
    let remedy = match CommentField::ALL.into_iter().find(is_usable) {
        Some(free) => format!("set record_field = \"{}\"", free.name()),
        None => "move that tool to another field; gpupower never overwrites its text".to_owned(),
    };
    let tool = if usage.has_jobstats {
        "Jobstats"
    } else {
        "another tool"
    };
    let message = format!(
        "{tool} has written {name} in {} of the {jobs}",
        usage.job_count
    );
    findings.add_warning("comments", message, remedy);
}
