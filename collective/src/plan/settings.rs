use std::time::Duration;

use super::NameFilter;
use super::variables::{self, Variables, integer};
use crate::Error;

/// The innermost launcher's first.
const LOCAL_RANKS: [&str; 4] = [
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
];

/// What carries the data between ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Transport {
    /// RC queue pairs, on InfiniBand or RoCE.
    Verbs,
    /// Sockets.
    Tcp,
}

/// What a user may choose about a connection. The defaults are NCCL's.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Settings {
    /// The slot of the GID table to use, instead of the best one.
    pub gid_index: Option<u8>,
    /// The traffic class in the global route header.
    pub traffic_class: u8,
    /// The service level.
    pub service_level: u8,
    /// A packet is sent again after 4.096 µs × 2 to this power.
    pub timeout: u8,
    /// How often a packet is sent again before the connection fails.
    pub retry_count: u8,
    /// The slot of the partition table to use.
    pub pkey_index: u16,
    /// The requests that a connection's queues have room for.
    #[doc(hidden)]
    pub queue_depth: u16,
    /// How long the engine waits for a peer before it gives up. `Duration::MAX` is for ever.
    pub peer_timeout: Duration,
    /// Whether ranks that call different collectives get an error. If not, they wait, as in NCCL.
    pub check_collectives: bool,
    /// The transport to insist on. Without one it is verbs if there is a usable port, or else TCP.
    pub transport: Option<Transport>,
    /// The variable that has ruled out verbs, in words.
    pub(crate) transport_variable: Option<&'static str>,
    /// Whether to take the first active port, and not the nearest.
    pub(crate) first_port: bool,
    /// The launcher's number for this rank on its host, and the `CUdevice` that the rank uses.
    pub(crate) local_rank: Option<usize>,
    pub(crate) gpu: Option<i32>,
    pub(crate) devices: NameFilter,
    pub(crate) interfaces: NameFilter,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            timeout: 20,
            retry_count: 7,
            pkey_index: 0,
            queue_depth: 256,
            // Longer than the device's own retries (34 s), whose failure says more.
            peer_timeout: Duration::from_secs(60),
            check_collectives: true,
            transport: None,
            transport_variable: None,
            first_port: false,
            local_rank: None,
            gpu: None,
            devices: NameFilter::default(),
            interfaces: NameFilter::default(),
        }
    }
}

impl Settings {
    /// The defaults, changed by the environment and by NCCL's configuration files.
    ///
    /// The variables are listed in `docs/reference-engine.md`.
    #[cfg(feature = "engine")]
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(&variables::of_this_process())
    }

    fn from_variables(v: &Variables<impl Fn(&str) -> Option<String>>) -> Result<Self, Error> {
        let switch = |name| v.get(name, "0 or 1", |text| Some(integer(text)? != 0));
        let net = v.get(
            "NCCL_NET",
            "IB or Socket; the engine loads no plugin, so unset it",
            |text| match text.to_ascii_lowercase().as_str() {
                "ib" => Some(Transport::Verbs),
                "socket" => Some(Transport::Tcp),
                _ => None,
            },
        )?;
        let (transport, transport_variable) = match (switch("NCCL_IB_DISABLE")?, net) {
            (Some(true), Some(Transport::Verbs)) => {
                let (name, expected) = (
                    "NCCL_NET",
                    "Socket or nothing, since NCCL_IB_DISABLE is set",
                );
                return Err(Error::Setting {
                    name,
                    value: "IB".to_owned(),
                    expected,
                });
            }
            (Some(true), _) => (Some(Transport::Tcp), Some("NCCL_IB_DISABLE is set")),
            (_, Some(Transport::Tcp)) => (net, Some("NCCL_NET is Socket")),
            _ => (net, None),
        };
        let devices =
            "a list such as mlx5_0,mlx5_1:1, after ^ to exclude or = to match whole names";
        let interfaces = "a list such as eth0,ib, after ^ to exclude or = to match whole names";
        let seconds = |text: &str| match text.trim() {
            "off" => Some(Duration::MAX),
            number => Duration::try_from_secs_f64(number.parse().ok()?)
                .ok()
                .filter(|d| !d.is_zero()),
        };
        let default = Self::default();
        Ok(Self {
            gid_index: v.number("NCCL_IB_GID_INDEX", "0 to 255, or -1 for the best one", 255)?,
            traffic_class: v
                .number("NCCL_IB_TC", "0 to 255", 255)?
                .unwrap_or(default.traffic_class),
            service_level: v
                .number("NCCL_IB_SL", "0 to 15", 15)?
                .unwrap_or(default.service_level),
            timeout: v
                .number("NCCL_IB_TIMEOUT", "0 to 31", 31)?
                .unwrap_or(default.timeout),
            retry_count: v
                .number("NCCL_IB_RETRY_CNT", "0 to 7", 7)?
                .unwrap_or(default.retry_count),
            pkey_index: v
                .number("NCCL_IB_PKEY", "0 to 65535", u16::MAX)?
                .unwrap_or(default.pkey_index),
            peer_timeout: v
                .get("IBTRACE_TIMEOUT", "seconds above 0, or off", seconds)?
                .unwrap_or(default.peer_timeout),
            check_collectives: switch("IBTRACE_CHECK_COLLECTIVES")?.unwrap_or(true),
            transport,
            transport_variable,
            first_port: switch("IBTRACE_FIRST_PORT")?.unwrap_or(false),
            local_rank: (LOCAL_RANKS.into_iter())
                .find_map(|name| (v.environment)(name)?.trim().parse().ok()),
            devices: v
                .get("NCCL_IB_HCA", devices, NameFilter::parse)?
                .unwrap_or_default(),
            interfaces: v
                .get("NCCL_SOCKET_IFNAME", interfaces, NameFilter::parse)?
                .unwrap_or_default(),
            ..default
        })
    }

    /// Whether `NCCL_IB_HCA` allows this port.
    #[doc(hidden)]
    pub fn admits(&self, device: &str, port: u8) -> bool {
        self.devices.admits(device, port)
    }

    /// These settings, for verbs on one port and nothing else.
    pub(crate) fn only_port(&self, device: &str, port: u8) -> Self {
        Self {
            transport: Some(Transport::Verbs),
            devices: NameFilter::only(device, port),
            interfaces: NameFilter::default(),
            ..self.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(set: &[(&str, &str)], files: &[&str]) -> Result<Settings, Error> {
        Settings::from_variables(&Variables {
            environment: |name: &str| Some(set.iter().find(|(n, _)| *n == name)?.1.to_owned()),
            files: files.iter().map(|text| text.to_string()).collect(),
        })
    }

    fn with(name: &str, value: &str) -> Settings {
        read(&[(name, value)], &[]).unwrap()
    }

    #[test]
    fn variables_change_the_defaults() {
        assert_eq!(with("NCCL_IB_GID_INDEX", "3").gid_index, Some(3));
        assert_eq!(with("NCCL_IB_SL", "5").service_level, 5);
        assert_eq!(with("NCCL_IB_TIMEOUT", "22").timeout, 22);
        assert_eq!(with("NCCL_IB_DISABLE", "2").transport, Some(Transport::Tcp));
        assert_eq!(with("NCCL_NET", "ib").transport, Some(Transport::Verbs));
        assert_eq!(with("IBTRACE_TIMEOUT", "0.5").peer_timeout.as_millis(), 500);
        assert_eq!(with("IBTRACE_TIMEOUT", "off").peer_timeout, Duration::MAX);
        assert!(!with("IBTRACE_CHECK_COLLECTIVES", "0").check_collectives);
        assert!(!with("NCCL_IB_HCA", "mlx5").devices.admits("rxe0", 1));
        assert!(
            !with("NCCL_SOCKET_IFNAME", "^lo")
                .interfaces
                .admits_name("lo")
        );
        for (name, unset) in [
            ("NCCL_IB_GID_INDEX", "-1"),
            ("NCCL_IB_TC", ""),
            ("NCCL_IB_DISABLE", "0"),
        ] {
            assert_eq!(with(name, unset), Settings::default());
        }
    }

    #[test]
    fn numbers_are_read_as_in_c() {
        for text in ["106", "0x6a", "0152", " +106", "106 # lossless"] {
            assert_eq!(with("NCCL_IB_TC", text).traffic_class, 106, "{text}");
        }
    }

    #[test]
    fn the_environment_wins_and_then_the_first_line() {
        let user =
            "#NCCL_IB_SL=9\nNCCL_IB_SL=1\nNCCL_IB_SL=2\nexport NCCL_IB_TC=9\nNCCL_IB_TIMEOUT=9";
        let system = "NCCL_IB_SL=3\nNCCL_IB_TC=4\nNCCL_IB_GID_INDEX=9\n";
        let set = [("NCCL_IB_TIMEOUT", "14"), ("NCCL_IB_GID_INDEX", "")];
        let s = read(&set, &[user, system]).unwrap();
        assert_eq!(
            (s.service_level, s.traffic_class, s.timeout, s.gid_index),
            (1, 4, 14, None)
        );
    }

    #[test]
    fn a_bad_value_is_named() {
        for (name, value) in [
            ("NCCL_IB_GID_INDEX", "256"),
            ("NCCL_IB_GID_INDEX", "three"),
            ("NCCL_IB_SL", "16"),
            ("NCCL_IB_DISABLE", "true"),
            ("NCCL_IB_HCA", "mlx5_0:one"),
            ("IBTRACE_TIMEOUT", "-1"),
        ] {
            let message = read(&[(name, value)], &[]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name} is {value:?}")));
        }
    }
}
