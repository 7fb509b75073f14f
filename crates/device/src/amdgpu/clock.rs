//! One die's performance level and clock range.

use std::path::Path;
use std::{fs, io};

use gpupower_base::instinct::{Die, MIN_CLOCK};
use gpupower_base::{ClockMode, ClockRange, Megahertz, PerformanceLevel};
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

use super::sysfs::{read_parsed, read_text, write_command};

const LEVEL_FILE: &str = "power_dpm_force_performance_level";
const RANGE_FILE: &str = "pp_od_clk_voltage";
const TOPOLOGY_DIRECTORY: &str = "/sys/class/kfd/kfd/topology/nodes";

/// The GPU clock's range in the text of `pp_od_clk_voltage`. On an MI200, Linux 6.1 has another
/// heading and may list the current clock between the two ends.
pub fn parse_clock_range(text: &str) -> Option<ClockRange> {
    let parse_line = |line: &str| {
        let value = line.split_once(':')?.1.trim_start().to_ascii_lowercase();
        let megahertz: u16 = value.split_once("mhz")?.0.parse().ok()?;
        Some(Megahertz(megahertz.into()))
    };
    let section = text
        .lines()
        .skip_while(|line| !matches!(line.trim(), "OD_SCLK:" | "GFXCLK:"))
        .skip(1)
        .take_while(|line| line.starts_with(|c: char| c.is_ascii_digit()));
    let clocks: Vec<Megahertz> = section.map(parse_line).collect::<Option<_>>()?;
    match clocks[..] {
        [min, .., max] if min <= max => Some(ClockRange { min, max }),
        _ => None,
    }
}

fn read_range(die: &Die) -> io::Result<ClockRange> {
    read_parsed(&die.directory.join(RANGE_FILE), parse_clock_range)
}

fn read_level(die: &Die) -> io::Result<PerformanceLevel> {
    read_parsed(&die.directory.join(LEVEL_FILE), |text| {
        PerformanceLevel::deserialize(StrDeserializer::<Error>::new(text)).ok()
    })
}

pub(super) fn read_mode(die: &Die) -> io::Result<ClockMode> {
    let level = read_level(die)?;
    let range = (level != PerformanceLevel::Auto).then(|| read_range(die));
    Ok(ClockMode {
        level,
        range: range.transpose()?,
    })
}

/// Writes both ends, since the driver keeps an uncommitted one from an earlier writer.
pub(super) fn write_mode(die: &Die, mode: ClockMode) -> io::Result<()> {
    write_command(&die.directory.join(LEVEL_FILE), mode.level)?;
    if let Some(ClockRange { min, max }) = mode.range.filter(|_| mode.level.accepts_range()) {
        let path = die.directory.join(RANGE_FILE);
        write_command(&path, format_args!("s 0 {}", min.0))?;
        write_command(&path, format_args!("s 1 {}", max.0))?;
        write_command(&path, "c")?;
    }
    Ok(())
}

/// The board's whole range. `pp_od_clk_voltage` shows it only at the level `auto`.
pub(super) fn read_board_range(die: &Die) -> io::Result<ClockRange> {
    let current = read_range(die)?;
    if read_level(die)? == PerformanceLevel::Auto {
        return Ok(current);
    }
    Ok(ClockRange {
        min: current.min.min(MIN_CLOCK),
        max: current.max.max(read_peak_clock(die).unwrap_or_default()),
    })
}

/// From the compute driver's topology, which is fixed when the driver loads.
fn read_peak_clock(die: &Die) -> Option<Megahertz> {
    let read_if_match = |node: &Path| {
        let text = read_text(&node.join("properties")).ok()?;
        let get_property = |name: &str| {
            let mut pairs = text.lines().filter_map(|line| line.split_once(' '));
            pairs.find(|pair| pair.0 == name)?.1.parse::<u32>().ok()
        };
        get_property("max_engine_clk_fcompute")
            .filter(|_| get_property("drm_render_minor") == Some(die.render_minor))
    };
    let mut nodes = fs::read_dir(TOPOLOGY_DIRECTORY).ok()?.flatten();
    nodes.find_map(|node| read_if_match(&node.path()).map(Megahertz))
}

/// The nearest range that the driver accepts: an MI200 needs the floor below the ceiling.
pub(super) fn separate_bounds(mut range: ClockRange) -> ClockRange {
    if range.min == range.max && range.min > MIN_CLOCK {
        range.min.0 -= 1;
    } else if range.min == range.max {
        range.max.0 += 1;
    }
    range
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn range_is_parsed_from_each_kernels_format() {
        for (text, expected) in [
            (
                "OD_SCLK:\n0: 500Mhz\n1: 1700Mhz\nOD_MCLK:\n0: 900Mhz\n1: 1300Mhz\n",
                Some("500-1700"),
            ),
            (
                "GFXCLK:\n0: 500Mhz \n1: 800Mhz *\n2: 1400Mhz \nMCLK:\n0: 400Mhz \n",
                Some("500-1400"),
            ),
            ("OD_SCLK:\n0: 500Mhz\nOD_MCLK:\n1: 1300Mhz\n", None),
            ("OD_MCLK:\n0: 900Mhz\n1: 1300Mhz\n", None),
            ("unavailable\n", None),
        ] {
            let range = parse_clock_range(text).map(|range| range.to_string());
            assert_eq!(range.as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn equal_bounds_are_separated_within_the_boards_range() {
        for (range, expected) in [
            ("500-500", "500-501"),
            ("1700-1700", "1699-1700"),
            ("500-1700", "500-1700"),
        ] {
            let separated = separate_bounds(range.parse().unwrap());
            assert_eq!(separated.to_string(), expected);
        }
    }
}
