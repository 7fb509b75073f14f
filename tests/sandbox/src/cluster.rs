//! Starts the cluster and gives access to its daemons and nodes.

use crate::config::{self, DATABASE_PORT, SLURMCTLD_PORT, SLURMDBD_PORT};
use crate::daemon::Endpoint;
use crate::node::Node;
use crate::shell::allocate_temp_path;
use crate::{ClusterSpec, Daemon, Output, Shell, Sim, logs, wait_until, write_file};
use std::path::PathBuf;

const MUNGED: &str = "munged --foreground --force --key-file=/run/munge/key \
    --seed-file=/run/munge/seed";
/// Without `--skip-ssl`, MariaDB 11.4 and later spend seconds generating an RSA key at each start.
const MARIADB: &str = "mariadbd --no-defaults --user=root --datadir=/run/db --socket=/run/db.sock \
    --bind-address=127.0.0.1 --skip-grant-tables --skip-name-resolve --skip-ssl --log-warnings=0 \
    --innodb-log-file-size=4M --innodb-undo-tablespaces=0 --innodb-buffer-pool-size=64M \
    --innodb-use-native-aio=0 --innodb-doublewrite=0 --innodb-flush-log-at-trx-commit=0 \
    --innodb-file-per-table=0 --innodb-stats-persistent=0 \
    --key-buffer-size=1M --aria-pagecache-buffer-size=2M --init-file=/run/db.sql";
const AS_SLURM_USER: &str = "setpriv --reuid=slurm --regid=slurm --init-groups env --chdir=/";
const LOOPBACK_ROUTE: &str = "local 127.0.0.1 dev lo table local scope host src 127.0.0.1";
const CREATE_ACCOUNTS: &str = "sacctmgr -i <<END
add cluster sandbox
add account physics,chem
add user alice account=physics
add user bob account=chem
exit
END";

pub struct Cluster {
    release: (u32, u32),
    nodes: Vec<Node>,
    mariadb: Daemon,
    slurmdbd: Daemon,
    slurmctld: Daemon,
    _munged: Daemon,
}

impl Cluster {
    pub(crate) fn start(spec: &ClusterSpec) -> Self {
        logs::capture_syslog();
        let root = Shell::new(None);
        let version = root
            .run("cp -R /var/lib/sandbox-db /run/db && slurmd -V")
            .assert_success();
        let mut numbers = version
            .split([' ', '.'])
            .filter_map(|part| part.parse().ok());
        let release = numbers.next().zip(numbers.next()).expect("Slurm's version");
        config::write_all(spec, release);
        // With newer client libraries slurmdbd exits if it has to create its database itself.
        write_file(
            "/run/db.sql",
            "create database if not exists slurm_acct_db;\n",
            0o600,
        );

        let daemon = |name, line: &str, endpoint| Daemon::new(name, root.clone(), line, endpoint);
        let mariadb = daemon("mariadb", MARIADB, Endpoint::Port(DATABASE_PORT));
        let munged = daemon(
            "munged",
            MUNGED,
            Endpoint::Socket("/run/munge/munge.socket.2"),
        );
        let slurmdbd = daemon(
            "slurmdbd",
            &format!("{AS_SLURM_USER} slurmdbd -D"),
            Endpoint::Port(SLURMDBD_PORT),
        );
        let slurmctld = daemon(
            "slurmctld",
            &format!("{AS_SLURM_USER} slurmctld -D"),
            Endpoint::Port(SLURMCTLD_PORT),
        );
        mariadb.spawn();
        munged.spawn();
        let nodes: Vec<_> = (0..spec.nodes.len())
            .map(|index| Node::create(spec, index))
            .collect();
        spec.before_start.iter().for_each(|hook| hook());
        mariadb.wait_until_ready();
        root.run("mariadb --no-defaults --skip-ssl --socket=/run/db.sock -e 'use slurm_acct_db'")
            .assert_success();
        munged.wait_until_ready();
        // Each exchange with an old slurmdbd waits 40 ms for a delayed ACK. `quickack` avoids
        // that during start-up only, so that the product is tested with the default latency.
        let set_quick_ack = |on: u8| {
            if release < (23, 0) {
                root.run(&format!("ip route replace {LOOPBACK_ROUTE} quickack {on}"))
                    .assert_success();
            }
        };
        set_quick_ack(1);
        slurmdbd.start();
        root.run(CREATE_ACCOUNTS).assert_success();
        slurmctld.start();
        nodes.iter().for_each(|node| node.slurmd.spawn());
        nodes.iter().for_each(|node| node.slurmd.wait_until_ready());

        let cluster = Self {
            release,
            nodes,
            mariadb,
            slurmdbd,
            slurmctld,
            _munged: munged,
        };
        cluster.wait_until_idle();
        set_quick_ack(0);
        cluster
    }

    /// Slurm's release, such as `(22, 5)`.
    pub fn slurm_release(&self) -> (u32, u32) {
        self.release
    }

    pub fn nodes(&self) -> Vec<&str> {
        self.nodes.iter().map(|node| node.name.as_str()).collect()
    }

    /// Root's shell on the login side, which has no GPUs.
    pub fn login_shell(&self) -> Shell {
        Shell::new(None)
    }

    /// Root's shell on a node.
    pub fn node_shell(&self, node: &str) -> Shell {
        Shell::new(Some(self.find_node(node).namespace_pid()))
    }

    /// A process in the node's namespaces, for `nsenter`.
    pub fn get_namespace_pid(&self, node: &str) -> u32 {
        self.find_node(node).namespace_pid()
    }

    pub fn run_as_root(&self, line: &str) -> Output {
        self.login_shell().run(line)
    }

    pub fn run_as_alice(&self, line: &str) -> Output {
        self.login_shell().user("alice").run(line)
    }

    pub fn run_as_bob(&self, line: &str) -> Output {
        self.login_shell().user("bob").run(line)
    }

    /// Rows of tab-separated columns from the accounting database. Tables start with `sandbox_`.
    #[track_caller]
    pub fn query_database(&self, query: &str) -> String {
        let path = allocate_temp_path();
        write_file(&path, query, 0o600);
        let client = "mariadb --no-defaults --skip-ssl --socket=/run/db.sock --batch --raw --skip-column-names";
        self.run_as_root(&format!("{client} slurm_acct_db <{path}"))
            .assert_success()
    }

    pub fn sim(&self, node: &str) -> &Sim {
        &self.find_node(node).sim
    }

    /// The node's `/var/lib/gpupower`.
    pub fn state_dir(&self, node: &str) -> PathBuf {
        self.find_node(node).dir.join("state")
    }

    /// The node's `/run/gpupower`.
    pub fn run_dir(&self, node: &str) -> PathBuf {
        self.find_node(node).dir.join("run")
    }

    /// Every live process on a node.
    pub fn list_pids(&self, node: &str) -> Vec<u32> {
        self.find_node(node).list_pids()
    }

    /// What the login side and all nodes have sent to syslog, a message per line.
    pub fn read_syslog(&self) -> String {
        logs::read_log("syslog")
    }

    pub fn mariadb(&self) -> &Daemon {
        &self.mariadb
    }

    pub fn slurmdbd(&self) -> &Daemon {
        &self.slurmdbd
    }

    pub fn slurmctld(&self) -> &Daemon {
        &self.slurmctld
    }

    pub fn slurmd(&self, node: &str) -> &Daemon {
        &self.find_node(node).slurmd
    }

    /// Kills every process on the node at once.
    pub fn crash_node(&self, node: &str) {
        self.find_node(node).crash();
    }

    /// Boots a node as after a power failure, crashing it first if it is up: a new boot ID, an
    /// empty `/run/gpupower` and GPUs at their power-on state. `/var/lib/gpupower` survives.
    pub fn boot_node(&self, node: &str) {
        let node = self.find_node(node);
        node.power_on();
        // What SlurmdTimeout would do minutes later: the node's jobs fail or are requeued.
        let update = format!("scontrol update nodename={}", node.name);
        self.run_as_root(&format!("{update} state=down reason=crashed"))
            .assert_success();
        // Refused when the controller has put the node back in service by itself.
        let resume = self.run_as_root(&format!("{update} state=resume"));
        assert!(
            resume.success() || self.query_node_state(&node.name).1 == "none",
            "{resume}"
        );
        node.slurmd.start();
    }

    /// The state as sinfo spells it (`idle`, `mixed`, `drained`, ...), and the reason or `none`.
    #[track_caller]
    pub fn query_node_state(&self, node: &str) -> (String, String) {
        let text = self
            .run_as_root(&format!("sinfo -h -N -n {node} -o '%T|%E'"))
            .assert_success();
        let fields = text.lines().next().and_then(|line| line.split_once('|'));
        fields
            .map(|(state, reason)| (state.into(), reason.into()))
            .expect("a line from sinfo")
    }

    /// Asserts that no node is drained, draining, failed or down.
    #[track_caller]
    pub fn assert_no_drain(&self) {
        let reasons = self
            .run_as_root("sinfo -h -R -o '%N %T: %E'")
            .assert_success();
        assert!(reasons.is_empty(), "out of service: {reasons}");
    }

    /// Waits until every node is idle, which is after its epilogs.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        wait_until("every node to be idle", 60, || {
            self.run_as_root("sinfo -h -o %T").stdout.trim() == "idle"
        });
    }

    /// Calls [`wait_until`].
    #[track_caller]
    pub fn wait_until(&self, description: &str, timeout_s: u64, condition: impl FnMut() -> bool) {
        wait_until(description, timeout_s, condition);
    }

    #[track_caller]
    fn find_node(&self, name: &str) -> &Node {
        let node = self.nodes.iter().find(|node| node.name == name);
        node.unwrap_or_else(|| panic!("no node {name}"))
    }
}
