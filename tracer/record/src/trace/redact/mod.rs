//! Replaces the hosts, users, paths and addresses in records, each in the same way wherever it stands.
//!
//! It goes through every string of a record, so a field that is added later is searched too. What is
//! known about a field only makes it stricter, or exempts a constant.

mod addresses;
mod names;
#[cfg(test)]
mod tests;
mod text;

use addresses::Addresses;
use ipnet::IpNet;
use names::Names;
use serde_json::{Map, Value};
use text::Unknown;

use super::{
    Record, reader,
    secrets::{self, Scrubber},
};

/// Fields that hold a constant of ibtrace, of a library or of the kernel.
const CONSTANTS: &[&str] = &[
    "type",
    "time",
    "since",
    "until",
    "previous",
    "clock_reasons",
    "model",
    "kind",
    "mode",
    "reason",
    "family",
    "launcher",
    "ibtrace",
    "version",
    "fw_ver",
    "gpu_driver_version",
    "architecture",
    "symbol",
    "within",
    "call",
    "calls",
    "failed_call",
    "state",
    "physical_state",
    "link_layer",
    "gid_type",
    "driver",
    "provider",
    "resource",
    "iommu",
    "sign",
    "stage",
    "layer",
    "errno",
    "operation",
    "via",
    "event",
    "syscall",
    "wchan",
    "function",
    "bus",
    "job",
];
/// Fields in which every word counts as private unless it is a common one.
const PRIVATE: &[&str] = &[
    "path", "file", "cgroup", "service", "command", "waits_on", "addr", "tensors",
];
const HOST_VARIABLES: [&str; 4] = [
    "MASTER_ADDR",
    "NCCL_COMM_ID",
    "NCCL_HOSTID",
    "NCCL_RAS_ADDR",
];
const PATH_VARIABLES: [&str; 7] = ["FILE", "PATH", "DIR", "PRELOAD", "HOME", "PLUGIN", "NAME"];
/// How the names of the threads of PyTorch, NCCL and CUDA begin.
const LIBRARY_THREADS: [&str; 4] = ["pt_", "NCCL ", "cuda", "gloo"];

/// Every record must be shown to [`Self::learn`] first: a name can stand in a message long before the
/// record that shows it to be a host's.
#[derive(Default)]
pub struct Redactor {
    names: Names,
    addresses: Addresses,
}

/// A redactor that has learnt all that it will.
pub struct Filter(Redactor, Scrubber);

impl Filter {
    /// `None` for a finding, which is to be derived anew from the redacted records.
    pub fn apply(&mut self, record: &Record) -> Option<Record> {
        // It may be from an earlier version, or have been stored with --full-command-line.
        let mut record = record.clone();
        self.1.scrub(&mut record);
        reader::record(&serde_json::to_vec(&self.0.redacted(&record)).ok()?)
    }
}

impl Redactor {
    pub fn learn(&mut self, record: &Record) {
        self.redacted(record);
    }

    pub fn into_filter(mut self) -> Filter {
        self.names.seal();
        Filter(self, Scrubber::default())
    }

    fn redacted(&mut self, record: &Record) -> Value {
        let mut value = serde_json::to_value(record).unwrap_or_default();
        self.walk(&mut value, "", "");
        value
    }

    /// `within` is the type of a record, the kind of a message, or else the field that holds the object.
    fn walk(&mut self, value: &mut Value, field: &str, within: &str) {
        match value {
            Value::String(text) => *text = self.string(text, field, within),
            Value::Number(uid) if field == "uid" => {
                *uid = self.names.uid(uid.as_u64().unwrap_or(0)).into();
            }
            Value::Array(words) if field == "command" => self.command(words),
            Value::Array(items) => items
                .iter_mut()
                .for_each(|item| self.walk(item, field, within)),
            Value::Object(fields) => self.object(fields, field),
            _ => {}
        }
    }

    fn object(&mut self, fields: &mut Map<String, Value>, field: &str) {
        let text = |name| fields.get(name).and_then(Value::as_str).map(String::from);
        let within = match field {
            "" => text("type"),
            "message" => text("kind"),
            _ => None,
        };
        let (within, setting) = (within.as_deref().unwrap_or(field), text("name"));
        for (name, value) in fields {
            match (within, &mut *value) {
                ("env", Value::String(text)) => *text = self.variable(name, text),
                ("setting", Value::String(text)) if name == "value" => {
                    *text = self.variable(setting.as_deref().unwrap_or_default(), text);
                }
                ("nccl_conf", Value::Object(setting)) => {
                    for (part, value) in setting {
                        let old = value.as_str().unwrap_or_default();
                        *value = self
                            .variable(if part == "file" { "FILE" } else { name }, old)
                            .into();
                    }
                }
                _ => self.walk(value, name, within),
            }
        }
    }

    fn string(&mut self, text: &str, field: &str, within: &str) -> String {
        let is_constant = || {
            let is_shouted = text.contains('_') && !text.contains(char::is_lowercase);
            text.starts_with("0x") || text.starts_with("nccl") || is_shouted
        };
        match (field, within) {
            _ if field.ends_with("guid") => {
                format!("0x{}", self.guid(text.trim_start_matches("0x")))
            }
            ("host", _) | ("node", "args") | ("name", "unresolved") => self.host(text),
            ("name", "thread") if LIBRARY_THREADS.iter().any(|start| text.starts_with(start)) => {
                self.text(text, Unknown::Stays)
            }
            ("name", "thread" | "inherited_from" | "args") => self.text(text, Unknown::Replaced),
            (
                "name",
                "call" | "inner" | "error" | "status" | "exception" | "network" | "setting",
            ) => text.into(),
            ("destination", _) => {
                let new = self.text(text, Unknown::Stays);
                new.parse::<IpNet>()
                    .map_or(new, |net| net.trunc().to_string())
            }
            ("address", "gpus" | "adapters" | "bridges") => text.into(),
            _ if CONSTANTS.contains(&field) => text.into(),
            _ if PRIVATE.contains(&field) && !text.starts_with("family ") => {
                self.text(text, Unknown::Replaced)
            }
            _ if is_constant() && !text.contains([' ', '/', '.', ':']) => text.into(),
            _ => self.text(&secrets::mask_text(text), Unknown::InProse),
        }
    }

    fn variable(&mut self, name: &str, value: &str) -> String {
        let value = secrets::mask_value(name, value);
        let is_path = name.split('_').any(|word| PATH_VARIABLES.contains(&word));
        match name {
            _ if HOST_VARIABLES.contains(&name) => self.host(&value),
            _ if is_path || name.ends_with("RUN_ID") => self.text(&value, Unknown::Replaced),
            _ => self.text(&value, Unknown::InProse),
        }
    }

    fn command(&mut self, words: &mut Vec<Value>) {
        let old: Vec<_> = words
            .iter()
            .filter_map(Value::as_str)
            .map(String::from)
            .collect();
        // What is given as a host here is one wherever else it stands.
        let parts: Vec<_> = old.iter().flat_map(|word| word.split([' ', '='])).collect();
        for pair in parts.windows(2) {
            let option = pair[0].to_ascii_lowercase();
            if ["addr", "endpoint", "host"]
                .iter()
                .any(|end| option.ends_with(end))
                && !pair[1].starts_with('-')
            {
                pair[1].split(',').for_each(|host| drop(self.host(host)));
            }
        }
        let new = old
            .iter()
            .map(|word| self.text(word, Unknown::Replaced).into());
        *words = new.collect();
    }
}
