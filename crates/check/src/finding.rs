//! The results of a check.

use gpupower_profiles::ConfigError;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub topic: String,
    pub message: String,
    pub remedy: Option<String>,
    pub file: Option<String>,
    pub line: Option<usize>,
    /// For a finding in one of the TOML files.
    #[serde(skip)]
    pub location: Option<ConfigError>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    fn add(&mut self, level: Level, topic: &'static str, message: String, remedy: Option<String>) {
        self.0.push(Finding {
            level,
            topic: topic.to_owned(),
            message,
            remedy,
            file: None,
            line: None,
            location: None,
        });
    }

    pub fn add_ok(&mut self, topic: &'static str, message: impl ToString) {
        self.add(Level::Ok, topic, message.to_string(), None);
    }

    pub fn add_warning(
        &mut self,
        topic: &'static str,
        message: impl ToString,
        remedy: impl ToString,
    ) {
        let remedy = Some(remedy.to_string());
        self.add(Level::Warning, topic, message.to_string(), remedy);
    }

    pub fn add_error(
        &mut self,
        topic: &'static str,
        message: impl ToString,
        remedy: impl ToString,
    ) {
        let remedy = Some(remedy.to_string());
        self.add(Level::Error, topic, message.to_string(), remedy);
    }

    pub fn add_located(
        &mut self,
        level: Level,
        topic: &'static str,
        error: ConfigError,
        remedy: Option<&str>,
    ) {
        self.0.push(Finding {
            level,
            topic: topic.to_owned(),
            message: error.message.clone(),
            remedy: remedy.map(str::to_owned),
            file: Some(error.path.display().to_string()),
            line: error.line(),
            location: Some(error),
        });
    }

    pub fn count(&self, level: Level) -> usize {
        self.0
            .iter()
            .filter(|finding| finding.level == level)
            .count()
    }
}
