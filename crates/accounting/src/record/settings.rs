//! A GPU's settings as keys of a record.

use gpupower_base::{GpuSettings, Megahertz, Milliwatts};

use super::fields::{FieldReader, FieldWriter, FormatError};

pub(super) fn write_settings(settings: &GpuSettings, out: &mut FieldWriter) {
    out.write_optional("limit_w", settings.limit.map(Milliwatts::watts))
        .write_optional("clock_mhz", settings.gpu_clock)
        .write_optional("mem_mhz", settings.memory_clock.map(|clock| clock.0))
        .write_unless_default("wpps", settings.wpps);
}

pub(super) fn read_settings(fields: &FieldReader) -> Result<GpuSettings, FormatError> {
    Ok(GpuSettings {
        limit: read_watts(fields, "limit_w")?,
        gpu_clock: fields.read_optional("clock_mhz")?,
        memory_clock: fields.read_optional("mem_mhz")?.map(Megahertz),
        wpps: fields.read_or_default("wpps")?,
    })
}

pub(super) fn read_watts(
    fields: &FieldReader,
    key: &'static str,
) -> Result<Option<Milliwatts>, FormatError> {
    Ok(fields.read_optional(key)?.map(Milliwatts::from_watts))
}

pub(super) fn combine_settings(first: GpuSettings, second: GpuSettings) -> GpuSettings {
    GpuSettings::combine_tightest([first, second].into_iter())
}
