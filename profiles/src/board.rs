//! Board names, and the published figures of common boards.

use gpupower_base::text::quote_text;
use gpupower_base::{
    Capabilities, Megahertz, Milliwatts, PowerRange, WorkloadProfileInfo, instinct,
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "no published figures for model {} (choices: {})",
    quote_text(.0),
    KnownBoard::ALL.map(|board| board.name).join(", ")
)]
pub struct UnknownModel(pub String);

fn split_words(name: &str) -> Vec<String> {
    let words = name.split(|c: char| !c.is_alphanumeric());
    words
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// Whether the words of `pattern` occur in a row in `board_name`. Whole words only, since an L40S
/// is not an L4.
pub fn matches_model(pattern: &str, board_name: &str) -> bool {
    let (pattern, words) = (split_words(pattern), split_words(board_name));
    !pattern.is_empty() && words.windows(pattern.len()).any(|run| run == pattern)
}

/// A board described from published captures, for planning away from the hardware.
#[derive(Clone, Copy, Debug)]
pub struct KnownBoard {
    pub name: &'static str,
    aliases: &'static str,
    /// Minimum, default and maximum.
    watts: [u32; 3],
    /// Lowest and highest.
    megahertz: [u32; 2],
    /// Memory clocks in descending order. Empty where none are published.
    memory: &'static [u32],
    is_blackwell: bool,
}

const fn define_board(
    name: &'static str,
    watts: [u32; 3],
    megahertz: [u32; 2],
    memory: &'static [u32],
    is_blackwell: bool,
) -> KnownBoard {
    KnownBoard {
        name,
        aliases: "",
        watts,
        megahertz,
        memory,
        is_blackwell,
    }
}

/// The floor of its power limit is gpupower's own, so `watts` has none.
const fn define_instinct(name: &'static str, watts: u32, max_mhz: u32) -> KnownBoard {
    define_board(
        name,
        [0, watts, watts],
        [instinct::MIN_CLOCK.0, max_mhz],
        &[],
        false,
    )
}

/// ID, priority and conflicts, as listed by one B200. Other Blackwell boards are assumed alike.
const B200_WORKLOAD_PROFILES: [(u8, u32, &[u8]); 7] = [
    (13, 0, &[0, 1, 4, 5, 6, 7]),
    (7, 1, &[6, 13]),
    (6, 2, &[7, 13]),
    (5, 3, &[1, 4, 13]),
    (4, 4, &[1, 5, 13]),
    (0, 5, &[1, 13]),
    (1, 6, &[0, 4, 5, 13]),
];

impl KnownBoard {
    /// The usual variant of a model comes first. Where a lowest clock or limit is not published,
    /// it is that of the nearest model.
    pub const ALL: [Self; 21] = [
        define_board("V100-SXM2-16GB", [150, 300, 300], [135, 1530], &[], false)
            .with_aliases("SXM 32GB"),
        define_board("T4", [60, 70, 70], [300, 1590], &[5001, 405], false),
        define_board("A100-SXM4-80GB", [100, 400, 400], [210, 1410], &[], false)
            .with_aliases("SXM"),
        define_board(
            "A100-SXM4-40GB",
            [100, 400, 400],
            [210, 1410],
            &[1215],
            false,
        )
        .with_aliases("SXM"),
        define_board("A100 80GB PCIe", [150, 300, 300], [210, 1410], &[], false),
        define_board("L40S", [100, 350, 350], [210, 2520], &[9001, 405], false),
        define_board(
            "H100 80GB HBM3",
            [200, 700, 700],
            [345, 1980],
            &[2619, 1593],
            false,
        )
        .with_aliases("SXM SXM5"),
        define_board("H100 PCIe", [200, 350, 350], [345, 1755], &[], false),
        define_board("H100 NVL", [200, 310, 400], [345, 1785], &[], false),
        define_board("H200", [200, 700, 700], [345, 1980], &[3201, 2201], false)
            .with_aliases("SXM SXM5 141GB"),
        define_board("GH200", [100, 900, 900], [345, 1980], &[], false)
            .with_aliases("96GB 120GB 144G 144GB 480GB HBM3 HBM3e"),
        define_board("B200", [200, 1000, 1000], [120, 1965], &[3996, 3402], true)
            .with_aliases("SXM SXM6"),
        define_board("GB200", [200, 1200, 1200], [120, 2062], &[3996], true),
        define_board("B300 SXM6 AC", [200, 1100, 1100], [120, 2032], &[], true).with_aliases("SXM"),
        define_board("GB300", [200, 1400, 1400], [120, 2070], &[3996], true),
        define_instinct("MI210", 300, 1700),
        define_instinct("MI250X", 560, 1700).with_aliases("MI250"),
        define_instinct("MI300A", 550, 2100),
        define_instinct("MI300X", 750, 2100),
        define_instinct("MI325X", 1000, 2100),
        define_instinct("MI355X", 1400, 2400),
    ];

    /// Accepts a full product name, such as `NVIDIA GH200 480GB`, or some of its words.
    pub fn find(model: &str) -> Result<Self, UnknownModel> {
        let mut typed = split_words(model);
        typed.retain(|word| {
            !matches!(
                word.as_str(),
                "nvidia" | "tesla" | "amd" | "instinct" | "oam"
            )
        });
        let contains_typed = |board: &Self| {
            let words = [split_words(board.name), split_words(board.aliases)].concat();
            // Words such as "80GB" or "PCIe" do not identify a model.
            typed.contains(&words[0]) && typed.iter().all(|word| words.contains(word))
        };
        let board = Self::ALL.into_iter().find(contains_typed);
        board.ok_or_else(|| UnknownModel(model.to_owned()))
    }

    /// Further words that product names and GRES types use for this board.
    const fn with_aliases(self, aliases: &'static str) -> Self {
        Self { aliases, ..self }
    }

    pub fn get_capabilities(&self) -> Capabilities {
        let [min, default, max] = self.watts.map(|watts| Milliwatts::from_watts(watts.into()));
        let [lowest, highest] = self.megahertz;
        if self.name.starts_with("MI") {
            return Capabilities {
                name: format!("AMD Instinct {}", self.name),
                power_range: Some(instinct::build_power_range(default, max)),
                gpu_clocks: instinct::list_clock_steps(Megahertz(lowest), Megahertz(highest)),
                max_gpu_clock: Some(Megahertz(highest)),
                ..Capabilities::default()
            };
        }
        let half_steps = if self.is_blackwell { 15 } else { 30 };
        let steps = (0..).map(|step| lowest + step * half_steps / 2);
        let to_info = |&(id, priority, conflicts): &(u8, u32, &[u8])| WorkloadProfileInfo {
            id,
            priority,
            conflicts: conflicts.iter().copied().collect(),
        };
        Capabilities {
            name: format!("NVIDIA {}", self.name),
            power_range: Some(PowerRange { min, default, max }),
            gpu_clocks: steps
                .take_while(|&clock| clock <= highest)
                .map(Megahertz)
                .collect(),
            max_gpu_clock: Some(Megahertz(highest)),
            memory_clocks: self.memory.iter().rev().copied().map(Megahertz).collect(),
            workload_profiles: B200_WORKLOAD_PROFILES
                .iter()
                .filter(|_| self.is_blackwell)
                .map(to_info)
                .collect(),
        }
    }
}
