//! The ports' counters. They are the host's, so no job's share of them is taken.

use std::collections::BTreeMap;

use super::series::{Page, Series};
use crate::{analysis::is_port_error, trace::environment::Counters};

const MAX_PORTS: usize = 4096;
const LABELS: [&str; 3] = ["host", "device", "port"];

/// The latest reading of each.
#[derive(Default)]
pub struct Ports(BTreeMap<[String; 3], Counters>);

impl Ports {
    pub fn add(&mut self, host: &str, counters: &Counters) {
        let key = [host, &counters.device, &counters.port.to_string()].map(String::from);
        if self.0.len() < MAX_PORTS || self.0.contains_key(&key) {
            self.0.insert(key, counters.clone());
        }
    }

    #[rustfmt::skip]
    pub fn write(&self, page: &mut Page) {
        let mut each = |name, help, value: fn(&Counters) -> Option<f64>| {
            let mut series = Series::default();
            for (labels, counters) in &self.0 {
                if let Some(value) = value(counters) {
                    *series.at(labels.each_ref().map(String::as_str)) += value;
                }
            }
            page.many(name, LABELS, help, &series);
        };
        each("port_sent_bytes_total", "What all users of a port have sent since a traced job opened it.", |it| Some(it.sent_bytes? as f64));
        each("port_received_bytes_total", "What they have received.", |it| Some(it.received_bytes? as f64));
        each("port_sent_packets_total", "The packets that they have sent.", |it| Some(it.sent_packets? as f64));
        each("port_received_packets_total", "The packets that they have received.", |it| Some(it.received_packets? as f64));
        each("port_errors_total", "The rise of all its counters of errors, without marks of congestion and RNR waits.", |it| {
            let errors = it.changes.iter().filter(|(name, _)| is_port_error(name));
            Some(errors.fold(0.0, |sum, (_, count)| sum + *count as f64))
        });
        each("port_active", "1 if the port was ACTIVE when last read.", |it| Some(u8::from(it.state.as_ref()? == "ACTIVE").into()));
        each("port_rate_bytes_per_second", "The rate of its link when last read.", |it| Some(it.rate_mbps? as f64 * 1e6 / 8.0));
        let mut named = Series::default();
        for ([host, device, port], counters) in &self.0 {
            for (name, count) in &counters.changes {
                *named.at([host, device, port, name]) += *count as f64;
            }
        }
        page.many("port_events_total", ["host", "device", "port", "counter"], "Each counter of errors or congestion that has risen, by its name in sysfs.", &named);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_reading_counts_and_congestion_is_no_error() {
        let mut ports = Ports::default();
        for (sent, lost) in [(10, 1), (4096, 3)] {
            let changes = [("packet_seq_err", lost), ("np_cnp_sent", 50)];
            let counters = Counters {
                device: "mlx5_0".into(),
                port: 1,
                sent_bytes: Some(sent),
                changes: changes.map(|(name, count)| (name.into(), count)).into(),
                ..Counters::default()
            };
            ports.add("a", &counters);
        }
        let mut page = Page::default();
        ports.write(&mut page);
        let samples = page.0.lines().filter(|it| !it.starts_with('#'));
        let short = samples.map(|it| it.replace(r#"host="a",device="mlx5_0",port="1""#, ""));
        let expected = [
            "ibtrace_port_sent_bytes_total{} 4096",
            "ibtrace_port_errors_total{} 3",
            r#"ibtrace_port_events_total{,counter="np_cnp_sent"} 50"#,
            r#"ibtrace_port_events_total{,counter="packet_seq_err"} 3"#,
        ];
        assert_eq!(Vec::from_iter(short), expected);
    }
}
