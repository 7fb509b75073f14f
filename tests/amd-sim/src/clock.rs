//! The performance level and the clock range, as the driver manages them.

use nvml_sim::{AmdFamily, Gpu, code};

use crate::attribute::{get_family, require};

fn get_board_range(gpu: &Gpu) -> (u32, u32) {
    (gpu.board().min_mhz, gpu.board().max_mhz)
}

fn get_range(gpu: &Gpu) -> (u32, u32) {
    gpu.gpu_lock.unwrap_or(get_board_range(gpu))
}

/// `pp_dpm_sclk`: the range's ends, with the current clock marked among or between them.
pub fn format_levels(gpu: &Gpu) -> String {
    let ((min, max), current) = (get_range(gpu), gpu.clock_mhz());
    let between = (min < current && current < max).then_some(current);
    let clocks = [min].into_iter().chain(between).chain([max]).enumerate();
    let format_line = |(index, mhz)| {
        let mark = if mhz == current { "*" } else { "" };
        format!("{index}: {mhz}Mhz {mark}")
    };
    clocks.map(format_line).collect::<Vec<_>>().join("\n")
}

/// `pp_od_clk_voltage`, for an MI200 as Linux 6.1 prints it.
pub fn format_range(gpu: &Gpu) -> String {
    let ((min, max), memory) = (get_range(gpu), gpu.board().memory_mhz[0]);
    match get_family(gpu) {
        AmdFamily::Mi300 => {
            format!("OD_SCLK:\n0: {min}Mhz\n1: {max}Mhz\nOD_MCLK:\n0: 900Mhz\n1: {memory}Mhz")
        }
        _ => format!("GFXCLK:\n{}\nMCLK:\n0: {memory}Mhz *", format_levels(gpu)),
    }
}

pub fn write_level(gpu: &mut Gpu, level: &str) -> Result<(), u32> {
    let ((min, max), is_mi200) = (get_board_range(gpu), get_family(gpu) != AmdFamily::Mi300);
    let previous = gpu.amd_mut().performance_level.clone();
    gpu.gpu_lock = match level {
        _ if level == previous => return Ok(()),
        "auto" => None,
        "manual" if previous == "perf_determinism" => Some((get_range(gpu).0, max)),
        "manual" => gpu.gpu_lock,
        "perf_determinism" if gpu.board != "MI355X" => gpu.gpu_lock,
        "low" if is_mi200 => Some((min, min)),
        "high" if is_mi200 => Some((max, max)),
        _ => return Err(code::INVALID_ARGUMENT),
    };
    gpu.amd_mut().performance_level = level.into();
    Ok(())
}

fn commit_range(gpu: &mut Gpu, (min, max): (u32, u32)) -> Result<(), u32> {
    let is_deterministic = gpu.performance_level() == Some("perf_determinism");
    let min = if is_deterministic {
        gpu.board().min_mhz
    } else {
        min
    };
    require(min < max || min == max && get_family(gpu) == AmdFamily::Mi300)?;
    gpu.gpu_lock = Some((min, max));
    Ok(())
}

/// An end that `s` sets stays pending for every later commit.
pub fn write_range(gpu: &mut Gpu, command: &str) -> Result<(), u32> {
    require(matches!(
        gpu.performance_level(),
        Some("manual" | "perf_determinism")
    ))?;
    let (board_range, (min, max)) = (get_board_range(gpu), get_range(gpu));
    match command.split_whitespace().collect::<Vec<_>>()[..] {
        ["s", end @ ("0" | "1"), mhz] => {
            let mhz = mhz.parse().or(Err(code::INVALID_ARGUMENT))?;
            require(if end == "0" {
                mhz >= board_range.0
            } else {
                mhz <= board_range.1
            })?;
            gpu.amd_mut().pending_mhz[usize::from(end == "1")] = Some(mhz);
            Ok(())
        }
        ["c"] => {
            let [floor, ceiling] = gpu.amd_mut().pending_mhz;
            commit_range(gpu, (floor.unwrap_or(min), ceiling.unwrap_or(max)))
        }
        ["r"] => commit_range(gpu, board_range),
        _ => Err(code::INVALID_ARGUMENT),
    }
}

/// `pp_dpm_sclk`, which Slurm's `--gpu-freq` writes. It does not change the committed range.
pub fn write_levels(gpu: &Gpu, levels: &str) -> Result<(), u32> {
    let is_level = |level| matches!(level, "0" | "1");
    require(gpu.performance_level() == Some("manual") && levels.split_whitespace().all(is_level))
}
