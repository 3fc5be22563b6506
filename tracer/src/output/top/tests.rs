//! The screen, drawn into memory. `host::top` has it on a real terminal.

use ratatui::{Terminal, backend::TestBackend};

use super::{keys, viewer::Viewer, *};
use crate::analysis::Analysis;

const HOSTILE: &str = "\x1b[2J\n\u{202e}漢字";

/// Rank 5 waits least, the waiting of rank 0 is unknown, and the last port has errors.
fn board(ranks: u32, ports: u8, text: &str) -> Board {
    let rank = |rank: u32| RankRow {
        job: None,
        rank: Some(rank),
        pid: 4_000_000 + rank,
        state: if rank == 5 {
            State::Slow
        } else {
            State::Running
        },
        collectives_per_second: Some(12.5),
        waiting: (rank > 0).then_some(if rank == 5 { 0.02 } else { 0.75 }),
        place: Some(format!("{text} (train.py:22)")),
        stack: Some(text.into()),
        unknown: None,
    };
    let port = |number: u8| PortRow {
        device: format!("mlx5_{number}"),
        port: 1,
        state: Some("ACTIVE".into()),
        rate_mbps: Some(400_000),
        sent_bytes_per_second: Some(4.5e10),
        received_bytes_per_second: None,
        errors_per_second: Some(0.0),
        errors: Vec::from_iter((number + 1 == ports).then(|| (text.to_owned(), 17))),
    };
    Board {
        host: text.into(),
        jobs: vec![JobRow {
            job: None,
            status: "slow".into(),
            headline: text.repeat(3),
            is_final: false,
            report: Arc::new(Analysis::default().report()),
        }],
        ranks: (0..ranks).map(rank).collect(),
        ports: (0..ports).map(port).collect(),
        ..Board::default()
    }
}

fn viewer(board: Board) -> Viewer {
    let mut viewer = Viewer::new(Column::Rank, true);
    viewer.update(board);
    viewer
}

fn screen(viewer: &mut Viewer, typed: &str, (width, height): (u16, u16)) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| viewer.draw(frame)).unwrap();
    (keys::parse(typed.as_bytes()).into_iter()).for_each(|key| viewer.press(key));
    terminal.draw(|frame| viewer.draw(frame)).unwrap();
    let rows = terminal
        .backend()
        .buffer()
        .content
        .chunks(width.max(1).into());
    let rows = rows.map(|row| String::from_iter(row.iter().map(|cell| cell.symbol())));
    rows.map(|row| row.trim_end().into()).collect()
}

#[test]
fn eight_ranks_and_eight_ports_fit_an_ordinary_window() {
    let shown = screen(&mut viewer(board(8, 8, "step")), "", (80, 24));
    let count = |part| shown.iter().filter(|row| row.contains(part)).count();
    assert_eq!(
        (count("(train.py:22)"), count("mlx5_")),
        (8, 8),
        "{shown:#?}"
    );
    for row in [
        ">    0  4000000  running     12.5      ?  step (train.py:22)",
        " mlx5_7:1  active        400    360.0        ?    0.0  17 step",
    ] {
        assert_eq!(count(row), 1, "{shown:#?}");
    }
}

#[test]
fn a_crowded_screen_says_what_it_leaves_out_and_keeps_the_bad_port() {
    let shown = screen(&mut viewer(board(72, 18, "step")), "G", (80, 24)).join("\n");
    for part in [
        ">   71 ",
        "-72 of 72",
        "mlx5_17:1",
        "of 18 ports not shown, 0 of them",
    ] {
        assert!(shown.contains(part), "{part} in\n{shown}");
    }
}

#[test]
fn the_unknown_sorts_last_either_way_and_a_selection_follows_its_rank() {
    let mut viewer = viewer(board(8, 0, "step"));
    let order = |viewer: &mut Viewer, typed| {
        let rows = screen(viewer, typed, (80, 24)).into_iter();
        let rows = rows.filter(|row| row.contains("train.py"));
        String::from_iter(rows.map(|row| row[..6].replace(' ', "")))
    };
    assert_eq!(order(&mut viewer, "sss"), ">51234670");
    assert_eq!(order(&mut viewer, "rjj"), "12>346750");
    let mut next = board(8, 0, "step");
    next.ranks[3].waiting = Some(0.9);
    viewer.update(next);
    assert_eq!(order(&mut viewer, ""), ">31246750");
    let opened = screen(&mut viewer, "\n", (80, 24)).join("\n");
    assert!(opened.contains("90% now, 82% over the last 2"), "{opened}");
}

#[test]
fn every_page_keeps_text_as_text_in_a_window_of_any_size() {
    let is_inert = |text: &str| !text.contains(['\x1b', '\n', '\u{202e}']);
    for size in [0, 1, 2, 3, 5, 6, 7, 12, 40]
        .into_iter()
        .flat_map(|it| [(it, 9), (80, it), (it, it)])
    {
        for (ranks, ports) in [(0, 0), (1, 1), (30, 9)] {
            let mut viewer = viewer(board(ranks, ports, HOSTILE));
            for typed in ["", "G", "\nG", "dG", "pG", "?G ", "\x1bSr \x1b[5~"] {
                let shown = screen(&mut viewer, typed, size);
                assert!(shown.iter().all(|row| is_inert(row)), "{shown:#?}");
            }
        }
    }
    let block = board(2, 1, HOSTILE).block(Painter { colour: false });
    assert!(
        block.lines().all(is_inert) && block.lines().count() == 8,
        "{block}"
    );
}
