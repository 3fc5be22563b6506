//! What is on the screen, and how the keys change it.

use std::collections::{HashMap, VecDeque};

use anstyle::{Color as Paint, Effects};
use clap::ValueEnum;
use ratatui::{
    Frame,
    style::{Color, Modifier, Style},
    text::{self, Span},
    widgets::Paragraph,
};

use super::{
    Board, Column, Line,
    keys::Key,
    pages::{self, Figures, Row},
    table::{Order, Table, clipped},
};
use crate::output::terminal::{FAINT, PLAIN, STRONG, escape};

const REVERSED: anstyle::Style = anstyle::Style::new().invert();
/// Of each rank, the figures of so many intervals are kept.
const HISTORY: usize = 60;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Page {
    Ranks,
    Rank,
    Report,
    Ports,
    Help,
}

pub struct Viewer {
    /// `None` until the first interval has passed.
    board: Option<Board>,
    /// By pid, the latest last.
    history: HashMap<u32, VecDeque<Figures>>,
    order: Order,
    /// A pid, so that it stays with its rank when the order changes.
    selected: Option<u32>,
    page: Page,
    /// The first row that is shown of the ranks, and of another page.
    first_rank: usize,
    first_line: usize,
    /// How many rows fitted when the page was last drawn.
    rows: usize,
    colour: bool,
}

impl Viewer {
    pub fn new(by: Column, colour: bool) -> Self {
        Self {
            board: None,
            history: HashMap::new(),
            order: Order::by(by),
            selected: None,
            page: Page::Ranks,
            first_rank: 0,
            first_line: 0,
            rows: 1,
            colour,
        }
    }

    pub fn update(&mut self, board: Board) {
        let mut earlier = std::mem::take(&mut self.history);
        for rank in &board.ranks {
            let mut history = earlier.remove(&rank.pid).unwrap_or_default();
            history.drain(..history.len().saturating_sub(HISTORY - 1));
            history.push_back([rank.collectives_per_second, rank.waiting]);
            self.history.insert(rank.pid, history);
        }
        self.board = Some(board);
    }

    /// The pids in the order of their rows, and the place of the selected one.
    fn selection(&self) -> (Vec<u32>, usize) {
        let ranks = self
            .board
            .iter()
            .flat_map(|it| self.order.sorted(&it.ranks));
        let pids = Vec::from_iter(ranks.map(|it| it.pid));
        let at = pids.iter().position(|pid| Some(*pid) == self.selected);
        (pids, at.unwrap_or(0))
    }

    pub fn press(&mut self, key: Key) {
        let (pids, at) = self.selection();
        let moved = |from: usize| match key {
            Key::Up => Some(from.saturating_sub(1)),
            Key::Down => Some(from.saturating_add(1)),
            Key::PageUp => Some(from.saturating_sub(self.rows)),
            Key::PageDown => Some(from.saturating_add(self.rows)),
            Key::Home => Some(0),
            Key::End => Some(usize::MAX),
            _ => None,
        };
        match (self.page, moved(at), moved(self.first_line)) {
            (Page::Ranks, Some(to), _) => self.selected = pids.get(to).or(pids.last()).copied(),
            (_, _, Some(to)) => self.first_line = to,
            _ => {}
        }
        let columns = Column::value_variants();
        let column = columns
            .iter()
            .position(|it| *it == self.order.by)
            .unwrap_or(0);
        let toggled = |page| if self.page == page { Page::Ranks } else { page };
        let page = match key {
            Key::NextOrder | Key::PreviousOrder | Key::Reverse if self.page == Page::Ranks => {
                let step = |by: usize| Order::by(columns[(column + by) % columns.len()]);
                match key {
                    Key::NextOrder => self.order = step(1),
                    Key::PreviousOrder => self.order = step(columns.len() - 1),
                    _ => self.order.is_reversed ^= true,
                }
                // One sorts to see who comes first.
                self.selected = None;
                return;
            }
            Key::Open if self.page == Page::Ranks && !pids.is_empty() => {
                self.selected = Some(pids[at]);
                Page::Rank
            }
            Key::Open | Key::Back => Page::Ranks,
            Key::Report => toggled(Page::Report),
            Key::Ports => toggled(Page::Ports),
            Key::Help => toggled(Page::Help),
            _ => return,
        };
        (self.page, self.first_line) = (page, 0);
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let area = frame.area();
        let rows = self.rows_for(area.width.into(), area.height.into());
        let lines = rows.into_iter().map(|row| {
            let mut room = usize::from(area.width);
            text::Line::from_iter(row.into_iter().map(|(style, text)| {
                let text = clipped(&escape(&text), room);
                room -= text.chars().count();
                Span::styled(text, self.style(style))
            }))
        });
        frame.render_widget(Paragraph::new(Vec::from_iter(lines)), area);
    }

    fn style(&self, style: anstyle::Style) -> Style {
        let mut own = Style::new();
        if let (true, Some(Paint::Ansi(colour))) = (self.colour, style.get_fg_color()) {
            own = own.fg(Color::Indexed(colour as u8));
        }
        for (effect, modifier) in [
            (Effects::BOLD, Modifier::BOLD),
            (Effects::DIMMED, Modifier::DIM),
            (Effects::INVERT, Modifier::REVERSED),
        ] {
            if style.get_effects().contains(effect) {
                own = own.add_modifier(modifier);
            }
        }
        own
    }

    /// A window that is too low for all loses the title and the keys first.
    fn rows_for(&mut self, width: usize, height: usize) -> Vec<Row> {
        let has_bars = height >= 6;
        let room = height - 2 * usize::from(has_bars);
        let (mut body, position) = match self.page {
            Page::Ranks => self.overview(width, room),
            _ => self.text_page(width, room),
        };
        body.resize(room, Row::new());
        if !has_bars {
            return body;
        }
        let keys = match self.page {
            Page::Ranks => "q quit  s sort  enter rank  d report  p ports  ? help",
            _ => "q quit  esc back",
        };
        let keys = clipped(keys, width.saturating_sub(position.len() + 1));
        let space = " ".repeat(width.saturating_sub(keys.len() + position.len()));
        let title = self.board.as_ref().map(Board::title).unwrap_or_default();
        let title = vec![(STRONG, "ibtrace top  ".into()), (PLAIN, title)];
        let footer = vec![(FAINT, keys + &space), (PLAIN, position)];
        [vec![title], body, vec![footer]].concat()
    }

    /// The diagnosis, the ranks and the ports; and which ranks these are, unless they all fit.
    fn overview(&mut self, width: usize, height: usize) -> (Vec<Row>, String) {
        let Some(board) = &self.board else {
            let text = "the first figures come after one interval";
            return (vec![vec![(FAINT, text.into())]], String::new());
        };
        let ranks = Table::of_ranks(&self.order.sorted(&board.ranks), Some(self.order));
        let count = ranks.rows.len();
        // The diagnosis and the ports may each have a third, or what the others leave.
        let room = |used: usize| (height / 3).max(height.saturating_sub(count.max(1) + 2 + used));
        let mut rows = pages::diagnosis(board, width, room(board.ports.len() + 1).max(1));
        let ports = pages::port_summary(board, room(rows.len()));
        rows.extend((height >= 12).then(Row::new));

        let bar = |(style, text): Line| vec![(style, format!("{text:width$}"))];
        rows.push(bar((REVERSED, format!(" {}", ranks.heading))));
        self.rows = height.saturating_sub(rows.len() + ports.len()).max(1);
        let (_, selected) = self.selection();
        let lowest = (selected + 1).saturating_sub(self.rows);
        let first = self.first_rank.min(count.saturating_sub(self.rows));
        self.first_rank = first.clamp(lowest, selected);
        let shown = ranks.rows.into_iter().enumerate().skip(self.first_rank);
        rows.extend(
            shown
                .take(self.rows)
                .map(|(at, (style, text))| match at == selected {
                    true => vec![(style.bold(), format!(">{text}"))],
                    false => vec![(style, format!(" {text}"))],
                }),
        );
        if count == 0 {
            let text = " no process is a rank, or has used NCCL or libibverbs yet";
            rows.push(vec![(FAINT, text.into())]);
        }
        rows.extend(
            ports
                .into_iter()
                .map(|(style, text)| match style == STRONG {
                    true => bar((REVERSED, format!(" {text}"))),
                    false => vec![(style, format!(" {text}"))],
                }),
        );
        (rows, position("rows", self.first_rank, self.rows, count))
    }

    fn text_page(&mut self, width: usize, height: usize) -> (Vec<Row>, String) {
        let (empty, pid) = (Board::default(), self.selected.unwrap_or(0));
        let board = self.board.as_ref().unwrap_or(&empty);
        let all = match self.page {
            Page::Rank => pages::rank(board, pid, self.history.get(&pid), width),
            Page::Report => pages::reports(board, width),
            Page::Ports => pages::ports(board, width),
            Page::Help | Page::Ranks => pages::help(width),
        };
        self.rows = height.max(1);
        self.first_line = self.first_line.min(all.len().saturating_sub(self.rows));
        let position = position("lines", self.first_line, self.rows, all.len());
        (all.into_iter().skip(self.first_line).collect(), position)
    }
}

fn position(noun: &str, first: usize, shown: usize, count: usize) -> String {
    match count > shown {
        true => format!("{noun} {}-{} of {count}", first + 1, first + shown),
        false => String::new(),
    }
}
