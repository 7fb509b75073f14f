//! A job's comment fields.

use std::str::FromStr;

use gpupower_base::text::{UnknownChoiceError, find_choice};

/// A job's text fields in Slurm's database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommentField {
    AdminComment,
    SystemComment,
    Comment,
}

impl CommentField {
    pub const ALL: [Self; 3] = [Self::AdminComment, Self::SystemComment, Self::Comment];

    pub fn name(self) -> &'static str {
        ["AdminComment", "SystemComment", "Comment"][self as usize]
    }

    /// A job's owner can rewrite its Comment.
    pub fn is_trusted(self) -> bool {
        self != Self::Comment
    }
}

impl FromStr for CommentField {
    type Err = UnknownChoiceError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let joined = text.replace(['_', '-', ' '], "");
        find_choice(
            "field",
            &joined,
            &Self::ALL.map(|field| (field.name(), field)),
        )
    }
}
