//! This host's name in Slurm, which need not be its host name.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs};

use crate::commands::Slurm;
use crate::conf::Reader;
use crate::hostlist;

/// slurmd's options that take no value, and so can precede `N` in one argument.
const SLURMD_FLAGS: &str = "bcCDGhMsvVZ";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NodeNameError {
    #[error(
        "host {hostname} is not a compute node: it runs no slurmd, and slurm.conf does not list it"
    )]
    NotANode { hostname: String },
    #[error("host {hostname} has several node names, {names}; set SLURMD_NODENAME to one of them")]
    Ambiguous { hostname: String, names: String },
}

fn get_hostname() -> String {
    let hostname = nix::unistd::gethostname().unwrap_or_default();
    hostname.to_string_lossy().into_owned()
}

fn strip_domain(hostname: &str) -> &str {
    hostname.split_once('.').map_or(hostname, |(name, _)| name)
}

/// The name that slurmd gives its prolog and epilog, or else the short host name.
pub fn node_name() -> String {
    env::var("SLURMD_NODENAME").unwrap_or_else(|_| strip_domain(&get_hostname()).to_owned())
}

/// Tries `SLURMD_NODENAME`, the `-N` option of a running slurmd, and slurm.conf, in that order.
/// A slurmd that none of them names is a dynamic node, which has the short host name.
pub fn find_node_name(slurm: &Slurm) -> Result<String, NodeNameError> {
    if let Ok(name) = env::var("SLURMD_NODENAME") {
        return Ok(name);
    }
    let (hostname, daemons) = (get_hostname(), list_local_slurmd_arguments());
    let mut names: Vec<String> = daemons
        .iter()
        .filter_map(|line| parse_name_option(line))
        .collect();
    if names.is_empty() {
        names = list_configured_names(&slurm.find_conf_path(), &hostname);
    }
    names.sort_unstable();
    names.dedup();
    match names.len() {
        0 if daemons.is_empty() => Err(NodeNameError::NotANode { hostname }),
        0 => Ok(strip_domain(&hostname).to_owned()),
        1 => Ok(names.remove(0)),
        _ => {
            let names = hostlist::fold(names.iter().map(String::as_str));
            Err(NodeNameError::Ambiguous { hostname, names })
        }
    }
}

/// The NUL-separated arguments of each slurmd that root runs on this host.
fn list_local_slurmd_arguments() -> Vec<String> {
    let is_slurmd = |process: &Path| {
        fs::read(process.join("comm")).is_ok_and(|name| name == b"slurmd\n")
            && process.metadata().is_ok_and(|metadata| metadata.uid() == 0)
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let daemons = processes
        .map(|entry| entry.path())
        .filter(|path| is_slurmd(path) && is_local(path));
    daemons
        .filter_map(|path| fs::read_to_string(path.join("cmdline")).ok())
        .collect()
}

/// False for a process in a container. Only root can read another user's namespaces, so other
/// users compare the first mount, whose ID is unique to a mount namespace.
fn is_local(process: &Path) -> bool {
    let own = Path::new("/proc/self");
    let read_namespace = |process: &Path| fs::read_link(process.join("ns/uts")).ok();
    let read_first_mount = |process: &Path| {
        let mounts = fs::read_to_string(process.join("mountinfo")).ok()?;
        mounts.lines().next().map(str::to_owned)
    };
    match read_namespace(process) {
        Some(namespace) => Some(namespace) == read_namespace(own),
        None => read_first_mount(process) == read_first_mount(own),
    }
}

fn parse_name_option(arguments: &str) -> Option<String> {
    let mut arguments = arguments.split('\0').skip(1);
    let attached_value = arguments.find_map(|argument| {
        let options = argument.strip_prefix('-')?;
        options
            .trim_start_matches(|c| SLURMD_FLAGS.contains(c))
            .strip_prefix('N')
    })?;
    let name = Some(attached_value).filter(|value| !value.is_empty());
    name.or_else(|| arguments.next()).map(str::to_owned)
}

/// The nodes whose `NodeHostname`, which defaults to `NodeName`, is `hostname`. Failing that, those
/// that differ only by a domain that one of the two names lacks.
fn list_configured_names(slurm_conf: &Path, hostname: &str) -> Vec<String> {
    let (mut exact, mut similar) = (Vec::new(), Vec::new());
    let mut reader = Reader::new(slurm_conf.parent().unwrap_or(Path::new("")));
    let file = Path::new(slurm_conf.file_name().unwrap_or_default());
    // A file that cannot be read lists no node.
    let _ = reader.read(file, &mut |line| {
        let Some(names) = line.get("NodeName") else {
            return;
        };
        let lists = [names, line.get("NodeHostname").unwrap_or(names)];
        let [names, hosts] = lists.map(|list| hostlist::expand(list).unwrap_or_default());
        // A single NodeHostname serves all the names of its line.
        for (name, host) in names.into_iter().zip(hosts.iter().cycle()) {
            if host.eq_ignore_ascii_case(hostname) {
                exact.push(name);
            } else if strip_domain(host).eq_ignore_ascii_case(hostname)
                || host.eq_ignore_ascii_case(strip_domain(hostname))
            {
                similar.push(name);
            }
        }
    });
    if exact.is_empty() { similar } else { exact }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_option_is_found_in_each_spelling() {
        for line in [
            "slurmd -D -N cloud-4",
            "slurmd -Ncloud-4 -v",
            "slurmd --systemd -DvN cloud-4",
        ] {
            let name = parse_name_option(&line.replace(' ', "\0"));
            assert_eq!(name.as_deref(), Some("cloud-4"), "{line}");
        }
        assert_eq!(parse_name_option("slurmd\0-D\0-f/Nodes.conf\0"), None);
    }

    #[test]
    fn slurm_conf_maps_host_names_to_node_names() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("slurm.conf");
        let text = "NodeName=n1.example.test\nNodeName=gpu[02-03] NodeHostname=n[2-3]\n\
                    NodeName=v[1-2] NodeHostname=shared\nNodeName=n4,n4.example.test\n";
        fs::write(&path, text).unwrap();
        for (hostname, expected) in [
            ("n1", "n1.example.test"),
            ("N1.example.test", "n1.example.test"),
            ("n1.other.test", ""),
            ("n3.example.test", "gpu03"),
            ("gpu03", ""),
            ("shared", "v1,v2"),
            ("n4", "n4"),
        ] {
            assert_eq!(
                list_configured_names(&path, hostname).join(","),
                expected,
                "{hostname}"
            );
        }
    }
}
