//! The limit actions that a node has missed. They wait at the end of its `Comment` in slurmctld,
//! which the node can read before any job reaches it, whatever has become of the sender.

use std::collections::BTreeMap;
use std::fmt;

use gpupower_base::process::CommandError;
use gpupower_slurm::{Slurm, hostlist};

use super::sequence::ActionSequence;

/// Followed by a JSON array.
const MARKER: &str = "gpupower-pending=";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeComment {
    /// The site's own text, which stays as it is.
    before: String,
    pub(super) actions: ActionSequence,
    /// What the site has appended since.
    after: String,
}

impl NodeComment {
    /// Text that does not parse is the site's.
    pub fn parse(comment: &str) -> Self {
        let parse_at = |(offset, _): (usize, &str)| {
            let (before, json) = (&comment[..offset], &comment[offset + MARKER.len()..]);
            let mut values = serde_json::Deserializer::from_str(json).into_iter();
            Some(Self {
                before: before.strip_suffix(' ').unwrap_or(before).to_owned(),
                actions: values.next()?.ok()?,
                after: json[values.byte_offset()..].to_owned(),
            })
        };
        let parsed = comment.rmatch_indices(MARKER).find_map(parse_at);
        parsed.unwrap_or_else(|| Self {
            before: comment.to_owned(),
            ..Self::default()
        })
    }
}

impl fmt::Display for NodeComment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.before)?;
        if !self.actions.is_empty() {
            let separator = if self.before.is_empty() { "" } else { " " };
            let json = serde_json::to_string(&self.actions).or(Err(fmt::Error))?;
            write!(f, "{separator}{MARKER}{json}")?;
        }
        f.write_str(&self.after)
    }
}

/// Applies `edit` to the comment of each of `nodes` that Slurm knows, and returns the results.
/// Nodes whose comments change to the same text are updated together.
pub(super) fn edit_node_comments<'a>(
    slurm: &Slurm,
    nodes: impl IntoIterator<Item = &'a str>,
    edit: impl Fn(&str, &mut NodeComment),
) -> Result<BTreeMap<String, NodeComment>, CommandError> {
    let (mut comments, mut changes) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for (node, text) in slurm.query_node_comments(&hostlist::fold(nodes))? {
        let mut comment = NodeComment::parse(&text);
        let earlier_actions = comment.actions.clone();
        edit(&node, &mut comment);
        if comment.actions != earlier_actions {
            let changed_nodes = changes.entry(comment.to_string()).or_default();
            changed_nodes.push(node.clone());
        }
        comments.insert(node, comment);
    }
    for (text, nodes) in changes {
        slurm.set_node_comment(&hostlist::fold(nodes.iter().map(String::as_str)), &text)?;
    }
    Ok(comments)
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::super::sequence::tests::{build_clear, build_set};
    use super::*;

    #[test]
    fn site_text_is_preserved() {
        for text in [
            "",
            "rack 7",
            "ends in a space ",
            "a\nb",
            "gpupower-pending=[oops",
        ] {
            let mut comment = NodeComment::parse(text);
            (comment.actions).add_action(build_clear(None), Timestamp::UNIX_EPOCH);
            let expected = comment.actions.clone();
            let mut comment = NodeComment::parse(&format!("{comment}; appended"));
            assert_eq!(std::mem::take(&mut comment.actions), expected);
            assert_eq!(comment.to_string(), format!("{text}; appended"));
        }
    }

    #[test]
    fn stored_format_has_an_absolute_end_and_an_optional_issue_time() {
        let mut comment = NodeComment::parse("rack 7");
        (comment.actions).add_action(build_set("heat", "60%", Some(60)), Timestamp::UNIX_EPOCH);
        let expected = r#"rack 7 gpupower-pending=[{"set":{"request":{"name":"heat","value":{"Percent":60.0},"is_total":false,"start":null,"end":{"at":"1970-01-01T00:01:00Z"}},"is_dry_run":false},"issued":"1970-01-01T00:00:00Z"}]"#;
        assert_eq!(comment.to_string(), expected);
        assert_eq!(NodeComment::parse(expected), comment);
        let without_time = expected.replace(r#","issued":"1970-01-01T00:00:00Z""#, "");
        comment.actions.0[0].issued = None;
        assert_eq!(NodeComment::parse(&without_time), comment);
    }
}
