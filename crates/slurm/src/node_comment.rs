//! A node's `Comment`, which only an admin can set. slurmctld keeps it across restarts and through
//! every change of the node's state.

use std::collections::BTreeMap;

use gpupower_base::process::CommandError;

use crate::commands::Slurm;

impl Slurm {
    /// The comment, possibly empty, of each node of the host list `nodes` that is in a partition.
    pub fn query_node_comments(
        &self,
        nodes: &str,
    ) -> Result<BTreeMap<String, String>, CommandError> {
        // A comment may hold any printable character and line breaks, so control codes delimit it.
        let format = "--Format=NodeList:0\u{1f},Comment:0\u{1e}";
        let arguments = ["--noheader", "--all", "--Node", "--nodes", nodes, format];
        let output = self.run_command("sinfo", &arguments)?;
        let rows = output.split("\u{1e}\n");
        let rows = rows.filter_map(|row| row.split_once('\u{1f}'));
        let to_entry = |(node, comment): (&str, &str)| {
            let comment = if comment == "(null)" { "" } else { comment };
            (node.to_owned(), comment.to_owned())
        };
        Ok(rows.map(to_entry).collect())
    }

    pub fn set_node_comment(&self, nodes: &str, comment: &str) -> Result<(), CommandError> {
        let (nodes, comment) = (format!("NodeName={nodes}"), format!("Comment={comment}"));
        self.run_command("scontrol", &["update", &nodes, &comment])
            .map(drop)
    }
}
