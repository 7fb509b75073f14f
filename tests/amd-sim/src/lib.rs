//! A stateful simulator of the amdgpu driver's sysfs files.
//!
//! The GPUs are those of an [`nvml_sim::Sim`] with AMD boards, so loads, faults and the write log
//! work alike for both vendors. Attributes that never change are plain files. The others are
//! links into a FUSE file system, which refuses what the driver refuses.

mod attribute;
mod clock;
mod filesystem;
mod metrics;
mod tree;

pub use filesystem::mount_attributes;
pub use tree::create_tree;
