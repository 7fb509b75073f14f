//! A temporary TCP port to which nodes can connect, chosen as srun chooses its own.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, ToSocketAddrs, UdpSocket};
use std::ops::RangeInclusive;
use std::path::Path;

use nix::sys::socket::{Backlog, listen};

use crate::commands::Slurm;
use crate::conf::Reader;
use crate::hostlist;

#[derive(Debug, thiserror::Error)]
pub enum ReplyPortError {
    #[error("this host has no route to any of the nodes")]
    NoRoute,
    #[error("cannot listen for replies on {address}: {source}")]
    Listen { address: IpAddr, source: io::Error },
}

#[derive(Debug, Default, PartialEq)]
struct NetworkConf {
    /// `SrunPortRange`.
    ports: Option<RangeInclusive<u16>>,
    /// `NodeAddr` or `NodeHostname`, by node name.
    addresses: BTreeMap<String, String>,
}

impl NetworkConf {
    /// A configless host may have no file. Node names then serve as host names.
    fn read(slurm_conf: &Path) -> Self {
        let mut conf = Self::default();
        let mut reader = Reader::new(slurm_conf.parent().unwrap_or(Path::new("")));
        let file = Path::new(slurm_conf.file_name().unwrap_or_default());
        let _ = reader.read(file, &mut |line| {
            if let Some((first, last)) = line.get("SrunPortRange").and_then(|v| v.split_once('-')) {
                let bounds = first.parse().ok().zip(last.parse().ok());
                conf.ports = bounds.map(|(first, last)| first..=last);
            }
            let addresses = line.get("NodeAddr").or(line.get("NodeHostname"));
            if let Some(lists) = line.get("NodeName").zip(addresses) {
                let [names, addresses] =
                    [lists.0, lists.1].map(|list| hostlist::expand(list).unwrap_or_default());
                let pairs = names.into_iter().zip(addresses.into_iter().cycle());
                conf.addresses.extend(pairs);
            }
        });
        conf
    }
}

/// The address from which this host reaches `host`. Connecting a UDP socket sends no packet.
fn find_source_address(host: &str) -> Option<IpAddr> {
    (host, 1).to_socket_addrs().ok()?.find_map(|destination| {
        let unspecified: IpAddr = match destination.is_ipv4() {
            true => Ipv4Addr::UNSPECIFIED.into(),
            false => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((unspecified, 0)).ok()?;
        socket.connect(destination).ok()?;
        Some(socket.local_addr().ok()?.ip())
    })
}

fn bind_in_range(address: IpAddr, ports: RangeInclusive<u16>) -> io::Result<TcpListener> {
    let mut ports: Vec<u16> = ports.collect();
    fastrand::shuffle(&mut ports);
    let is_in_use = |error: &io::Error| error.kind() == ErrorKind::AddrInUse;
    let listener = (ports.into_iter())
        .map(|port| TcpListener::bind((address, port)))
        .find(|result| !result.as_ref().is_err_and(is_in_use))
        .unwrap_or_else(|| Err(io::Error::other("SrunPortRange has no free port")))?;
    // All nodes connect at about the same time.
    listen(&listener, Backlog::MAXCONN)?;
    Ok(listener)
}

/// Listens on the interface that leads to `nodes`, within `SrunPortRange` if that is set.
pub fn bind_reply_port<'a>(
    slurm: &Slurm,
    nodes: impl IntoIterator<Item = &'a str>,
) -> Result<TcpListener, ReplyPortError> {
    let conf = NetworkConf::read(&slurm.find_conf_path());
    let mut sources = nodes.into_iter().filter_map(|node| {
        find_source_address(conf.addresses.get(node).map_or(node, String::as_str))
    });
    // This host may be one of the nodes, and its own name may resolve to the loopback interface.
    let address = match sources.next().ok_or(ReplyPortError::NoRoute)? {
        first if first.is_loopback() => sources.find(|ip| !ip.is_loopback()).unwrap_or(first),
        first => first,
    };
    bind_in_range(address, conf.ports.unwrap_or(0..=0))
        .map_err(|source| ReplyPortError::Listen { address, source })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_conf_gives_the_port_range_and_node_addresses() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("slurm.conf");
        let text = "srunportrange=60001-63000\nNodeName=a[1-2] NodeAddr=10.0.0.[8-9]\n\
                    NodeName=b1 NodeHostname=host1\nNodeName=c1\n";
        std::fs::write(&path, text).unwrap();
        let addresses = [("a1", "10.0.0.8"), ("a2", "10.0.0.9"), ("b1", "host1")];
        let expected = NetworkConf {
            ports: Some(60001..=63000),
            addresses: (addresses.map(|(node, host)| (node.into(), host.into()))).into(),
        };
        assert_eq!(NetworkConf::read(&path), expected);
    }

    #[test]
    fn exhausted_port_range_is_an_error() {
        let address = Ipv4Addr::LOCALHOST.into();
        let listener = bind_in_range(address, 0..=0).unwrap();
        let port = listener.local_addr().unwrap().port();
        let error = bind_in_range(address, port..=port).unwrap_err();
        assert_eq!(error.to_string(), "SrunPortRange has no free port");
    }
}
