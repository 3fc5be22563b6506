//! The folders of this crate import in one direction.

use std::{fs, path::Path};

/// A module may import those of its own row and of the rows above it. The empty name stands for
/// the items of `lib.rs`.
const LAYERS: [&[&str]; 9] = [
    &["catalog", "hash", "trace", "words"],
    &["model"],
    &["views"],
    &["diagnosis"],
    &["rules"],
    &["engine"],
    &["report"],
    &["", "dumps", "exported", "paces", "so_far", "speed"],
    &["diff", "jobs"],
];

fn layer(name: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&name))
}

/// What the text of a module, `depth` levels below the crate's root, takes from that root and from
/// a later layer than `own`.
fn backward_imports(own: usize, mut depth: usize, text: &str) -> Vec<String> {
    let (mut found, mut code) = (Vec::new(), String::new());
    let mut is_inline = false;
    // `super` means something else inside `mod NAME { }`, so each such block is read by itself.
    for line in text.lines().chain(["}"]) {
        code += line.split("//").next().unwrap_or_default();
        code += " ";
        let opens = line.ends_with('{') && line.split(' ').take(2).any(|word| word == "mod");
        if opens || line == "}" {
            for root in ["crate::".to_owned(), "super::".repeat(depth)] {
                found.extend(code.split(&root).skip(1).flat_map(first_segments));
            }
            code.clear();
            depth = depth + usize::from(opens) - usize::from(is_inline);
            is_inline = opens;
        }
    }
    found.retain(|name| layer(name).or(layer("")) > Some(own));
    found
}

/// `a` of `a::b`, and `a` and `c` of `{a::{b}, c}`.
fn first_segments(path: &str) -> Vec<String> {
    let first = |path: &str| {
        let mut words = path
            .trim_start()
            .split(|c: char| !c.is_alphanumeric() && c != '_' && c != '*');
        words
            .next()
            .filter(|word| !word.is_empty())
            .map(String::from)
    };
    let (mut names, mut open) = (Vec::from_iter(first(path)), 0);
    for (at, letter) in path.char_indices() {
        open += i32::from(letter == '{') - i32::from(letter == '}');
        match (open, letter) {
            (0, _) => break,
            (1, '{' | ',') => names.extend(first(&path[at + 1..])),
            _ => {}
        }
    }
    names
}

fn check(path: &Path, own: usize, depth: usize, wrong: &mut Vec<String>) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            let path = entry.unwrap().path();
            check(
                &path,
                own,
                depth + usize::from(!path.ends_with("mod.rs")),
                wrong,
            );
        }
    } else {
        let names = backward_imports(own, depth, &fs::read_to_string(path).unwrap());
        wrong.extend(
            names
                .iter()
                .map(|name| format!("{} imports {name}", path.display())),
        );
    }
}

#[test]
fn no_module_imports_a_later_one() {
    let mut wrong = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if name != "lib" && !name.ends_with("tests") {
            let own = layer(name).unwrap_or_else(|| panic!("add {name} to LAYERS"));
            check(&path, own, 1, &mut wrong);
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_backward_import_is_seen_however_it_is_written() {
    let views = layer("views").unwrap();
    for (depth, text, expected) in [
        (2, "use crate::rules::ALL;", &["rules"][..]),
        (
            2,
            "use crate::{\n model::{a, rules},\n engine::{b},\n};",
            &["engine"],
        ),
        (2, "fn f() {\n    crate::report::new()\n}", &["report"]),
        (2, "use crate::Verdict;", &["Verdict"]),
        (2, "use crate::*;", &["*"]),
        (1, "use super::{model, diff};", &["diff"]),
        (2, "use super::super::rules;", &["rules"]),
        (
            1,
            "mod a {\n    use super::*;\n}\nuse super::rules;",
            &["rules"],
        ),
        (2, "use super::rules; // crate::engine", &[]),
    ] {
        assert_eq!(backward_imports(views, depth, text), expected, "{text}");
    }
}
