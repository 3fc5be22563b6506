//! `ibtrace top`: on a real terminal, and without one.

mod batch;
mod screen;
mod tmux;

pub use batch::wait_for_board;
use support::Test;

pub fn tests() -> Vec<Test> {
    screen::tests().into_iter().chain(batch::tests()).collect()
}
