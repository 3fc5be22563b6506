//! Small pieces of wording.

use std::collections::{BTreeSet, HashMap};

use crate::trace::{Call, Status, Who, environment::Limit};

/// `64 KiB`, `1.5 MiB`, `100 bytes`.
pub fn bytes(count: u64) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    match units.into_iter().find(|(size, _)| count >= *size) {
        Some((size, unit)) if count.is_multiple_of(size) => format!("{} {unit}", count / size),
        Some((size, unit)) => format!("{:.1} {unit}", count as f64 / size as f64),
        None => counted(count, "byte"),
    }
}

/// `12.5 MB/s`, `187 GB/s`: in powers of ten, as nccl-tests and links count.
pub fn rate(bytes_per_second: f64) -> String {
    let units = [(1e9, "GB/s"), (1e6, "MB/s"), (1e3, "kB/s")];
    let unit = units.into_iter().find(|it| bytes_per_second >= it.0);
    let (value, unit) = unit.map_or((bytes_per_second, "B/s"), |it| {
        (bytes_per_second / it.0, it.1)
    });
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {unit}")
}

/// `1 call`, `2 calls`, `2 processes`.
pub fn counted(count: u64, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}

/// `was killed by SIGKILL` and `were killed by SIGKILL`: how one process ended, and how several did.
pub fn ended(status: Status) -> (String, String) {
    let one = status.to_string();
    let many = one.replacen("was ", "were ", 1);
    (one, many)
}

/// `0.5 s`, `12 s`.
pub fn seconds(time: std::time::Duration) -> String {
    let decimals = usize::from(time.as_secs() < 10);
    format!("{:.decimals$} s", time.as_secs_f64())
}

/// `0-3, 7`, from numbers in any order. A long list is cut short.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    const MAX_RANGES: usize = 12;
    let numbers: Vec<_> = BTreeSet::from_iter(numbers).into_iter().collect();
    let runs: Vec<_> = numbers.chunk_by(|a, b| a + 1 == *b).collect();
    let shown = runs.iter().take(MAX_RANGES).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let rest: usize = runs.iter().skip(MAX_RANGES).map(|run| run.len()).sum();
    let more = (rest > 0).then(|| format!("and {rest} more"));
    shown.chain(more).collect::<Vec<_>>().join(", ")
}

/// `rank 3`, `ranks 0, 2-3`.
pub fn ranks(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers = BTreeSet::from_iter(numbers);
    let noun = if numbers.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", ranges(numbers))
}

/// `ranks 0, 2-3`, `pid 4121`, `rank 0 and pids 4121-4122`.
pub fn processes(all: &[Who]) -> String {
    let others = || all.iter().filter(|who| who.rank.is_none());
    let numbers: Vec<_> = all.iter().filter_map(|who| who.rank).collect();
    let pids: BTreeSet<_> = others().filter_map(|who| who.pid).collect();
    let noun = if pids.len() == 1 { "pid" } else { "pids" };
    let parts = [
        (!numbers.is_empty()).then(|| ranks(numbers)),
        (!pids.is_empty()).then(|| format!("{noun} {}", ranges(pids))),
        others().find(|who| who.pid.is_none()).map(Who::short),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(" and ")
}

/// `node1`, `node1, node2, node3, node4 and 60 more hosts`.
pub fn hosts<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    const MAX_HOSTS: usize = 4;
    let names = names.into_iter().map(String::as_str);
    let names: BTreeSet<_> = names.filter(|name| !name.is_empty()).collect();
    let shown = Vec::from_iter(names.iter().copied().take(MAX_HOSTS)).join(", ");
    match names.len().saturating_sub(MAX_HOSTS) {
        0 => shown,
        rest => format!("{shown} and {}", counted(rest as u64, "more host")),
    }
}

/// `rank 317 on node40`, `ranks 0-511 on 64 hosts`.
pub fn located(all: &[Who]) -> String {
    let hosts = all.iter().map(|who| who.host.as_str());
    let hosts: BTreeSet<_> = hosts.filter(|host| !host.is_empty()).collect();
    let place = match (hosts.first(), hosts.len()) {
        (None, _) => return processes(all),
        (Some(host), 1) => (*host).to_owned(),
        (_, count) => format!("{count} hosts"),
    };
    if all.iter().all(|who| who.rank.or(who.pid).is_none()) {
        return place;
    }
    format!("{} on {place}", processes(all))
}

/// Gathers those of whom the same is said, in order of first mention. Texts that differ only in
/// what was measured are the same, and get its range: `after 3.1 to 3.4 s`.
pub fn fold<'a, T>(items: impl IntoIterator<Item = (&'a str, T)>) -> Vec<(String, Vec<T>)> {
    /// Each word, or the least and the greatest number in its place.
    type Words<'a> = Vec<[(f64, &'a str); 2]>;
    let mut groups: Vec<(Words, Vec<T>)> = Vec::new();
    let mut places = HashMap::new();
    for (text, item) in items {
        let words: Vec<_> = text.split(' ').collect();
        let amount = |at: usize| {
            // A unit or a noun in the plural follows an amount, and not a name such as `rank 3`.
            let unit = words
                .get(at + 1)?
                .trim_end_matches([',', ';', ':', '.', ')']);
            let is_amount = unit.ends_with('s')
                && !["is", "was", "has", "as"].contains(&unit)
                && words[at].starts_with(|first: char| first.is_ascii_digit());
            words[at].parse::<f64>().ok().filter(|_| is_amount)
        };
        let own = (0..words.len()).map(|at| (amount(at).unwrap_or(0.0), words[at]));
        let key = (0..words.len()).map(|at| amount(at).is_none().then_some(words[at]));
        let at = *places.entry(Vec::from_iter(key)).or_insert_with(|| {
            groups.push((own.clone().map(|word| [word; 2]).collect(), Vec::new()));
            groups.len() - 1
        });
        for ([least, greatest], word) in groups[at].0.iter_mut().zip(own) {
            *least = std::cmp::min_by(*least, word, |a, b| a.0.total_cmp(&b.0));
            *greatest = std::cmp::max_by(word, *greatest, |a, b| a.0.total_cmp(&b.0));
        }
        groups[at].1.push(item);
    }
    let word = |[(_, least), (_, greatest)]: [(f64, &str); 2]| match least == greatest {
        true => least.to_owned(),
        false => format!("{least} to {greatest}"),
    };
    let text = |words: Words| Vec::from_iter(words.into_iter().map(word)).join(" ");
    (groups
        .into_iter()
        .map(|(words, items)| (text(words), items)))
    .collect()
}

/// Whether [`processes`] names more than one.
pub fn are_several(all: &[Who]) -> bool {
    all.iter().any(|who| who.short() != all[0].short())
}

/// The processes and what they did, which is given in the singular: `ranks 0, 2-3 were stopped`.
pub fn sentence(all: &[Who], predicate: &str) -> String {
    match predicate.strip_prefix("was ") {
        Some(rest) if are_several(all) => format!("{} were {rest}", processes(all)),
        _ => format!("{} {predicate}", processes(all)),
    }
}

/// The address or the name that a call of the socket API was given.
pub fn socket(call: &Call) -> Option<&str> {
    call.text("addr").or_else(|| call.text("node"))
}

/// A word that the target chose, made safe to paste into a shell.
pub fn quoted(word: &str) -> String {
    let word = word.replace(|letter: char| letter.is_control() || letter == '`', "?");
    shlex::try_quote(&word)
        .map(String::from)
        .unwrap_or_default()
}

/// Where a limit comes from, if that is known.
pub fn inheritance(limit: &Limit) -> Option<String> {
    let origin = limit.inherited_from.as_ref()?;
    Some(format!(
        "the limit is inherited from {} (pid {})",
        origin.name, origin.pid
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn amounts_fold_into_a_range_and_names_stay_apart() {
        let texts = [
            "qp 18 was idle for 10.5 s, after 7 calls",
            "exited with 1",
            "qp 18 was idle for 9.5 s, after 7 calls",
            "qp 19 was idle for 9.5 s, after 7 calls",
            "exited with 139",
        ];
        let folded = super::fold(texts.into_iter().zip(0..));
        let folded = Vec::from_iter(folded.iter().map(|(text, all)| (&text[..], &all[..])));
        let first = "qp 18 was idle for 9.5 to 10.5 s, after 7 calls";
        assert_eq!(
            folded,
            [
                (first, &[0, 2][..]),
                (texts[1], &[1]),
                (texts[3], &[3]),
                (texts[4], &[4])
            ]
        );
    }
}
