//! What the keys do.
//!
//! crossterm's reader is not used: it blocks on half an escape sequence, and spins on a terminal that has hung up.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Quit,
    Up,
    Down,
    PageUp,
    PageDown,
    Home,
    End,
    Open,
    Back,
    NextOrder,
    PreviousOrder,
    Reverse,
    Report,
    Ports,
    Help,
    Redraw,
}

const ESCAPE: u8 = 0x1b;

/// `name` is a byte, or what follows `ESC [` or `ESC O`.
fn meaning(name: &[u8], is_sequence: bool) -> Option<Key> {
    Some(match (is_sequence, name) {
        (false, b"q" | b"Q") => Key::Quit,
        (false, b"k") | (true, b"A") => Key::Up,
        (false, b"j") | (true, b"B") => Key::Down,
        (true, b"5~") => Key::PageUp,
        (false, b" ") | (true, b"6~") => Key::PageDown,
        (false, b"g") | (true, b"H" | b"1~" | b"7~") => Key::Home,
        (false, b"G") | (true, b"F" | b"4~" | b"8~") => Key::End,
        (false, b"\n" | b"\r") => Key::Open,
        (false, [ESCAPE] | b"\x7f" | b"\x08") => Key::Back,
        (false, b"s" | b">") | (true, b"C") => Key::NextOrder,
        (false, b"S" | b"<") | (true, b"D") => Key::PreviousOrder,
        (false, b"r") => Key::Reverse,
        (false, b"d") => Key::Report,
        (false, b"p") => Key::Ports,
        (false, b"?" | b"h") | (true, b"P") => Key::Help,
        (false, b"\x0c") => Key::Redraw,
        _ => return None,
    })
}

/// The keys in what one read of the terminal gave.
pub fn parse(mut bytes: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    while !bytes.is_empty() {
        let (rest, length, is_sequence) = match bytes {
            [ESCAPE, b'[' | b'O', rest @ ..] => {
                let last = rest.iter().position(|byte| (b'@'..=b'~').contains(byte));
                (rest, last.map_or(rest.len(), |at| at + 1), true)
            }
            _ => (bytes, 1, false),
        };
        keys.extend(meaning(&rest[..length], is_sequence));
        bytes = &rest[length..];
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::{Key::*, parse};

    #[test]
    fn no_part_of_an_unknown_sequence_is_taken_for_a_key() {
        assert_eq!(
            parse(b"j\x1b[A\x1bOB\x1b[6~\x1b[1;5Q\x1bOQ\x1b\n\xffq\x1b["),
            [Down, Up, Down, PageDown, Back, Open, Quit]
        );
    }
}
