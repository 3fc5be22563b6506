//! Changes to one value in one line of JSON.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::{
    mutator::{edge, pick},
    text::{self, FORGERY},
};

const MAX_VALUES: usize = 256;
const EDGE_TIMES: [&str; 2] = ["1970-01-01T00:00:00Z", "9999-12-31T23:59:59Z"];

/// The values that the seeds have under each key.
pub struct Fields(BTreeMap<String, Vec<Value>>);

/// Shows `each` every value within `value`, with its key and its JSON pointer.
fn visit(value: &Value, key: &str, path: &str, each: &mut impl FnMut(&str, &str, &Value)) {
    each(key, path, value);
    for (key, member) in value.as_object().into_iter().flatten() {
        visit(member, key, &format!("{path}/{key}"), each);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        visit(item, &format!("{key}[]"), &format!("{path}/{index}"), each);
    }
}

impl Fields {
    pub fn of(seeds: &[Vec<u8>]) -> Self {
        let mut all = BTreeMap::<_, Vec<Value>>::new();
        let lines = seeds.iter().flat_map(|seed| seed.split(|it| *it == b'\n'));
        let lines: std::collections::BTreeSet<_> = lines.collect();
        for record in lines.iter().flat_map(|it| serde_json::from_slice(it)) {
            visit(&record, "", "", &mut |key, _, value| {
                let known = all.entry(key.to_owned()).or_default();
                if known.len() < MAX_VALUES && !known.contains(value) {
                    known.push(value.clone());
                }
            });
        }
        Self(all)
    }

    pub fn mutate(&self, input: &mut Vec<u8>, words: &[String], rng: &mut Rng) {
        let line = text::line(input, rng);
        let Ok(mut record) = serde_json::from_slice(&input[line.clone()]) else {
            return;
        };
        let mut places = Vec::new();
        visit(&record, "", "", &mut |key, path, _| {
            places.push((key.to_owned(), path.to_owned()))
        });
        let (key, path) = pick(&places, rng);
        let Some(value) = record.pointer_mut(path) else {
            return;
        };
        let old = format!(":{value}");
        let usual = self.0.get(key).map(|known| pick(known, rng).clone());
        match (usual, rng.u8(..16)) {
            (_, 0) => *value = Value::Null,
            (Some(Value::Object(others)), 1..=8) if value.is_object() => {
                let other = rng.choice(Vec::from_iter(others));
                value
                    .as_object_mut()
                    .into_iter()
                    .zip(other)
                    .for_each(|(own, (key, member))| drop(own.insert(key, member)));
            }
            (Some(usual), 1..=6) => *value = usual,
            _ => change(value, words, rng),
        }
        let new = format!(":{value}");
        // A handle, a name or a number that changes throughout stays tied to its other uses.
        if rng.u8(..3) == 0 && old.len() > 4 {
            *input = String::from_utf8_lossy(input).replace(&old, &new).into();
        } else {
            input.splice(line, record.to_string().into_bytes());
        }
    }
}

/// Into an extreme of the same type.
fn change(value: &mut Value, words: &[String], rng: &mut Rng) {
    match (&mut *value, rng.u8(..8)) {
        (Value::Bool(truth), _) => *truth ^= true,
        (Value::Number(_), 0) => *value = edge(rng).cast_signed().into(),
        (Value::Number(_), 1 | 2) => *value = rng.u8(..4).into(),
        (Value::Number(_), 3 | 4) => *value = (edge(rng) as u32).into(),
        (Value::Number(_) | Value::Null, _) => *value = edge(rng).into(),
        (Value::String(text), 0..=5) if text.ends_with('Z') && text.contains(':') => {
            *text = (*pick(&EDGE_TIMES, rng)).into()
        }
        (Value::String(text), 0..=4) if text.starts_with("0x") => {
            *text = format!("{:#x}", edge(rng))
        }
        (Value::String(text), 0) => text.clear(),
        (Value::String(text), 1 | 2) => *text += FORGERY,
        (Value::String(text), _) => {
            let mut bytes = text.clone().into_bytes();
            text::change_word(&mut bytes, words, rng);
            *text = String::from_utf8_lossy(&bytes).into();
        }
        (Value::Array(items), 0..=2) => items.clear(),
        (Value::Array(items), 3) => items.push(json!(edge(rng))),
        (Value::Array(items), _) => items.extend(items.last().cloned()),
        (Value::Object(members), _) => {
            let key = rng.choice(members.keys()).cloned();
            key.and_then(|key| members.shift_remove(&key));
        }
    }
}
