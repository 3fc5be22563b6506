//! Which calls are probed.

use wildmatch::WildMatchPattern;

use super::{Entry, entries, types::Tier};
use crate::trace::Family;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub data_path: bool,
    pub launches: bool,
    /// Whether the incidental calls are left out.
    pub lean: bool,
    /// Empty for all.
    pub families: Vec<Family>,
    /// Names, in which `*` stands for anything. Empty for all.
    pub names: Vec<String>,
}

impl Selection {
    pub fn admits(&self, entry: &Entry) -> bool {
        let name = entry.name;
        let asked_for = match entry.signature.tier {
            Tier::Always => !(self.lean && entry.signature.is_incidental),
            Tier::DataPath => self.data_path,
            Tier::Launches => self.launches,
        };
        // To name a call in full is to ask for it.
        (asked_for || self.names.iter().any(|pattern| pattern == name))
            && (self.families.is_empty() || self.families.contains(&entry.family))
            && (self.names.is_empty() || self.names.iter().any(|pattern| matches(pattern, name)))
    }

    pub fn is_filtered(&self) -> bool {
        !self.families.is_empty() || !self.names.is_empty()
    }

    /// A name that selects nothing, and so is a mistake.
    pub fn idle_name(&self) -> Option<&str> {
        let selects = |pattern: &str| {
            entries()
                .iter()
                .any(|entry| matches(pattern, entry.name) && self.admits(entry))
        };
        self.names
            .iter()
            .map(String::as_str)
            .find(|pattern| !selects(pattern))
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    WildMatchPattern::<'*', '\0'>::new(pattern).matches(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns() {
        for pattern in ["ibv_create_qp", "ibv_*", "*_qp", "*create*", "i*_*p", "*"] {
            assert!(matches(pattern, "ibv_create_qp"), "{pattern}");
        }
        for pattern in ["ibv_create", "create*", "*_cq", "ibv_create_qp*p", ""] {
            assert!(!matches(pattern, "ibv_create_qp"), "{pattern}");
        }
    }

    #[test]
    fn a_pattern_does_not_ask_for_the_data_path_but_a_name_does() {
        let with = |name: &str| Selection {
            names: vec![name.into()],
            ..Selection::default()
        };
        assert_eq!(with("ibv_post_*").idle_name(), Some("ibv_post_*"));
        assert_eq!(with("ibv_post_send").idle_name(), None);
    }
}
