//! The syntax shared by slurm.conf, gres.conf and cgroup.conf.

use std::path::{Path, PathBuf};
use std::{fs, io};

const MAX_INCLUDES: u32 = 1000;
const MAX_DEPTH: u32 = 16;

#[derive(Debug, thiserror::Error)]
pub enum ConfError {
    #[error("{}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{}: more than {MAX_INCLUDES} includes or {MAX_DEPTH} levels of them; look for a loop", .0.display())]
    TooManyIncludes(PathBuf),
}

/// The `Key=value` pairs of one line.
pub struct Line<'a>(pub Vec<(&'a str, &'a str)>);

impl<'a> Line<'a> {
    pub fn parse(mut text: &'a str) -> Self {
        let mut pairs = Vec::new();
        while let Some((key, rest)) = text.split_once('=') {
            let rest = rest.trim_start();
            let (value, rest) = match rest.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
                None => rest.split_once([' ', '\t']).unwrap_or((rest, "")),
            };
            pairs.push((key.trim(), value));
            text = rest;
        }
        Self(pairs)
    }

    /// Keys ignore letter case.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.0
            .iter()
            .rfind(|pair| pair.0.eq_ignore_ascii_case(key))
            .map(|pair| pair.1)
    }
}

/// Two backslashes stand for one, and escape nothing.
fn ends_in_escape(text: &str) -> bool {
    text.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1
}

/// Calls `visit` with each line, without comments and with continuations joined.
pub fn lines(
    text: &str,
    mut visit: impl FnMut(&str) -> Result<(), ConfError>,
) -> Result<(), ConfError> {
    let mut joined = String::new();
    for line in text.trim_start_matches('\u{feff}').lines().chain([""]) {
        let comment = line
            .match_indices('#')
            .find(|(index, _)| !ends_in_escape(&line[..*index]));
        let line = line[..comment.map_or(line.len(), |(index, _)| index)].trim_end();
        match line.strip_suffix('\\').filter(|_| ends_in_escape(line)) {
            Some(head) => joined.push_str(head),
            None if joined.is_empty() => visit(line.trim_start())?,
            None => visit((std::mem::take(&mut joined) + line).trim())?,
        }
    }
    Ok(())
}

/// Reads files of one Slurm configuration, following `Include`.
pub struct Reader<'a> {
    /// Relative includes start here, wherever the including file is.
    directory: &'a Path,
    cluster: String,
    include_count: u32,
}

impl<'a> Reader<'a> {
    pub fn new(directory: &'a Path) -> Self {
        Self {
            directory,
            cluster: String::new(),
            include_count: 0,
        }
    }

    pub fn read(&mut self, file: &Path, visit: &mut dyn FnMut(&Line)) -> Result<(), ConfError> {
        self.read_recursively(&self.directory.join(file), 0, visit)
    }

    /// Slurm runs without gres.conf or cgroup.conf.
    pub fn read_optional(
        &mut self,
        file: &str,
        visit: &mut dyn FnMut(&Line),
    ) -> Result<(), ConfError> {
        if self.directory.join(file).exists() {
            self.read(Path::new(file), visit)
        } else {
            Ok(())
        }
    }

    fn read_recursively(
        &mut self,
        path: &Path,
        depth: u32,
        visit: &mut dyn FnMut(&Line),
    ) -> Result<(), ConfError> {
        self.include_count += 1;
        if depth > MAX_DEPTH || self.include_count > MAX_INCLUDES {
            return Err(ConfError::TooManyIncludes(path.to_owned()));
        }
        let bytes = fs::read(path).map_err(|error| ConfError::Unreadable {
            path: path.to_owned(),
            error,
        })?;
        lines(&String::from_utf8_lossy(&bytes), |text| {
            match text.split_once([' ', '\t']) {
                Some((word, file)) if word.eq_ignore_ascii_case("include") => {
                    let file = file.trim().replace("%c", &self.cluster);
                    return self.read_recursively(&self.directory.join(file), depth + 1, visit);
                }
                _ => {}
            }
            let line = Line::parse(text);
            if let Some(name) = line.get("ClusterName") {
                self.cluster = name.to_lowercase();
            }
            visit(&line);
            Ok(())
        })
    }
}
