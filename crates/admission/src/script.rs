//! The shipped job_submit script, with a cluster's settings in place of its example.

use std::fmt::{self, Display};

use crate::plan::AdmissionPlan;

/// The script's name in Slurm's configuration directory, beside a site's own job_submit.lua.
pub const SCRIPT_NAME: &str = "gpupower.lua";

const TEMPLATE: &str = include_str!("../../../packaging/job_submit.lua");
const BEGIN_MARKER: &str = "-- BEGIN SETTINGS\n";
const END_MARKER: &str = "-- END SETTINGS\n";

/// A string literal for Lua 5.1 and later.
struct LuaString<'a>(&'a str);

impl Display for LuaString<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("\"")?;
        for byte in self.0.bytes() {
            if byte.is_ascii_graphic() && !b"\"\\".contains(&byte) {
                write!(f, "{}", char::from(byte))?;
            } else {
                write!(f, "\\{byte:03}")?;
            }
        }
        f.write_str("\"")
    }
}

struct LuaSettings<'a>(&'a AdmissionPlan);

impl Display for LuaSettings<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "local settings = {{")?;
        writeln!(f, "    license = {},", LuaString(&self.0.license))?;
        writeln!(f, "    license_count = {},", self.0.license_count)?;
        writeln!(f, "    partitions = {{")?;
        for (name, partition) in &self.0.partitions {
            let default_profile = LuaString(&partition.default_profile);
            writeln!(f, "        [{}] = {{", LuaString(name))?;
            for (key, value) in [
                ("gpus_per_node", partition.gpus_per_node),
                ("gpus_per_board", partition.gpus_per_board),
                ("minimum_limit", partition.minimum_limit_w),
                ("board_limit", partition.board_limit_w),
            ] {
                writeln!(f, "            {key} = {value},")?;
            }
            writeln!(f, "            default_profile = {default_profile},")?;
            writeln!(f, "            profile_limits = {{")?;
            for (profile, watts) in &partition.profile_limits_w {
                writeln!(f, "                [{}] = {watts},", LuaString(profile))?;
            }
            writeln!(f, "            }},\n        }},")?;
        }
        writeln!(f, "    }},\n}}")
    }
}

pub fn render_script(plan: &AdmissionPlan) -> String {
    let (head, rest) = TEMPLATE.split_once(BEGIN_MARKER).expect(BEGIN_MARKER);
    let (_, tail) = rest.split_once(END_MARKER).expect(END_MARKER);
    format!(
        "{head}{BEGIN_MARKER}{}{END_MARKER}{tail}",
        LuaSettings(plan)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_cannot_end_its_string_literal() {
        let literal = LuaString("a\"\\\né1").to_string();
        assert_eq!(literal, r#""a\034\092\010\195\1691""#);
    }
}
