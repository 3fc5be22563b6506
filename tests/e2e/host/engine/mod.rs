//! The reference engine over TCP. Its failures are tested in collective/tests.

mod nodes;
mod pairs;
pub mod properties;

use support::Test;

use super::group;

pub fn tests() -> Vec<Test> {
    let groups = [
        group("properties", properties::tests()),
        group("nodes", nodes::tests()),
        group("pairs", pairs::tests()),
    ];
    groups.into_iter().flatten().collect()
}
