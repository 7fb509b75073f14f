//! The configuration files and the selection of profiles, without Slurm.

mod fallback;
mod files;
mod parsing;
mod selection;

use std::cell::Cell;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gpupower_config::{Config, Decision};
use gpupower_profiles::{Attribute, ConfigPath, JobAttributes, LookupError};
use jiff::Timestamp;
use tempfile::TempDir;

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

struct Site {
    directory: TempDir,
    path: ConfigPath,
    /// The volatile and the persistent directory of the last valid copies.
    copies: [TempDir; 2],
}

impl Site {
    fn new(settings: &str, profiles: &str) -> Self {
        let create_directory = || {
            let directory = tempfile::tempdir().unwrap();
            chmod(directory.path(), 0o755);
            directory
        };
        let directory = create_directory();
        let site = Self {
            path: ConfigPath(Some(directory.path().join("gpupower.toml"))),
            directory,
            copies: [create_directory(), create_directory()],
        };
        site.write("gpupower.toml", settings);
        site.write("profiles.toml", profiles);
        site
    }

    fn write(&self, file_name: &str, text: &str) {
        let path = self.directory.path().join(file_name);
        fs::write(&path, text).unwrap();
        chmod(&path, 0o644);
    }

    /// As a hook does.
    fn load_and_save(&self) -> Config {
        let directories = self.copies.each_ref().map(TempDir::path);
        let config = Config::load_with_copies(&self.path, &directories);
        config.save_last_valid().unwrap();
        config
    }

    fn reboot(&self) {
        for entry in fs::read_dir(&self.copies[0]).unwrap() {
            fs::remove_file(entry.unwrap().path()).unwrap();
        }
    }
}

/// `None` stands for a failing lookup.
struct Job {
    user: &'static str,
    partition: &'static str,
    account: &'static str,
    parent_accounts: Option<&'static [&'static str]>,
    qos: Option<&'static str>,
    lookup_count: Cell<u32>,
}

impl Job {
    fn new(user: &'static str, account: &'static str, partition: &'static str) -> Self {
        Self {
            user,
            partition,
            account,
            parent_accounts: Some(match account {
                "hep" => &["physics"],
                "atlas" => &["hep", "physics"],
                _ => &[],
            }),
            qos: Some("normal"),
            lookup_count: Cell::new(0),
        }
    }

    fn look_up<T>(&self, attribute: Attribute, value: Option<T>) -> Result<T, LookupError> {
        self.lookup_count.set(self.lookup_count.get() + 1);
        let cause = "timed out".to_owned();
        value.ok_or(LookupError { attribute, cause })
    }

    fn select(&self, config: &Config, option: Option<&str>) -> Decision {
        config.select_for_job(self, option, Timestamp::UNIX_EPOCH)
    }

    /// The selected profile, then `required`, `rejected` and the refusal where they apply.
    fn describe(&self, config: &Config, option: Option<&str>) -> String {
        let decision = self.select(config, option);
        let label = decision.selection.as_ref().map_or("-", |s| s.label());
        let required = if decision.required { " required" } else { "" };
        let rejected = if decision.rejected { " rejected" } else { "" };
        let refusal = decision
            .refusal
            .as_ref()
            .map(|refusal| format!(": {refusal}"));
        format!("{label}{required}{rejected}{}", refusal.unwrap_or_default())
    }
}

impl JobAttributes for Job {
    fn get_name(&self, attribute: Attribute) -> Result<Option<String>, LookupError> {
        let name = match attribute {
            Attribute::User | Attribute::Group => self.user,
            Attribute::Partition => self.partition,
            Attribute::Account => self.account,
            Attribute::Qos => self.look_up(attribute, self.qos)?,
        };
        Ok(Some(name.to_owned()).filter(|name| !name.is_empty()))
    }

    fn get_parent_accounts(&self) -> Result<Vec<String>, LookupError> {
        let parents = self.look_up(Attribute::Account, self.parent_accounts)?;
        Ok(parents.iter().map(|&name| name.to_owned()).collect())
    }

    fn is_in_group(&self, group: &str) -> bool {
        group == "staff"
    }
}
