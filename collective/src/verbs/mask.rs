use std::fmt;
use std::ops::BitOr;

/// The `attr_mask` of `ibv_modify_qp`: which attributes the call sets.
///
/// Displays as `IBV_QP_STATE|IBV_QP_AV`, with bits that have no name in hex.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct QpMask(pub u32);

macro_rules! bits {
    ($($name:ident = $bit:literal,)+) => {
        impl QpMask {
            $(
                #[doc = concat!("`IBV_QP_", stringify!($name), "`")]
                pub const $name: Self = Self(1 << $bit);
            )+

            pub(crate) const NAMED: &[(Self, &str)] =
                &[$((Self::$name, concat!("IBV_QP_", stringify!($name)))),+];
        }
    };
}

bits! {
    STATE = 0,
    CUR_STATE = 1,
    EN_SQD_ASYNC_NOTIFY = 2,
    ACCESS_FLAGS = 3,
    PKEY_INDEX = 4,
    PORT = 5,
    QKEY = 6,
    AV = 7,
    PATH_MTU = 8,
    TIMEOUT = 9,
    RETRY_CNT = 10,
    RNR_RETRY = 11,
    RQ_PSN = 12,
    MAX_QP_RD_ATOMIC = 13,
    ALT_PATH = 14,
    MIN_RNR_TIMER = 15,
    SQ_PSN = 16,
    MAX_DEST_RD_ATOMIC = 17,
    PATH_MIG_STATE = 18,
    CAP = 19,
    DEST_QPN = 20,
    RATE_LIMIT = 25,
}

impl QpMask {
    /// The C names of its bits, lowest first. Bits without a name are left out.
    pub fn names(self) -> Vec<&'static str> {
        let set = Self::NAMED.iter().filter(|(bit, _)| self.contains(*bit));
        set.map(|(_, name)| *name).collect()
    }

    /// The one bit that `verbs.h` calls `name`.
    pub fn from_c_name(name: &str) -> Option<Self> {
        let (bit, _) = Self::NAMED.iter().find(|(_, known)| *known == name)?;
        Some(*bit)
    }

    /// Whether every bit of `other` is set.
    pub(crate) fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether no bit is set.
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitOr for QpMask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for QpMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unnamed = Self::NAMED
            .iter()
            .fold(*self, |rest, (bit, _)| rest.without(*bit));
        let hex = format!("{:#x}", unnamed.0);
        let mut parts: Vec<&str> = self.names();
        if parts.is_empty() || !unnamed.is_empty() {
            parts.push(&hex);
        }
        f.pad(&parts.join("|"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_go_by_their_c_names() {
        assert_eq!(QpMask(0x81).names(), ["IBV_QP_STATE", "IBV_QP_AV"]);
        assert_eq!(QpMask::from_c_name("IBV_QP_PORT"), Some(QpMask(0x20)));
        assert_eq!(QpMask::from_c_name("PORT"), None);
    }

    #[test]
    fn unnamed_bits_stay_visible() {
        assert_eq!(QpMask(0x4000_0001).to_string(), "IBV_QP_STATE|0x40000000");
        assert_eq!(QpMask(0).to_string(), "0x0");
    }
}
