//! Rounds of disjoint pairs.

use std::collections::HashSet;

use super::rails::Pair;

/// How many rounds it takes for each of so many to meet every other.
pub fn rounds_for_all(count: usize) -> usize {
    match count {
        0 | 1 => 0,
        _ => count.next_multiple_of(2) - 1,
    }
}

/// Round `number` of a round-robin tournament, by the circle method. Of an odd count, one sits out.
pub fn round(ports: &[usize], number: usize) -> Vec<Pair> {
    let circle = rounds_for_all(ports.len());
    let Some(pivot) = number.checked_rem(circle) else {
        return Vec::new();
    };
    let mirrored = |step| [pivot + step, pivot + circle - step].map(|at| ports[at % circle]);
    let with_centre = ports.get(circle).map(|centre| [ports[pivot], *centre]);
    (1..=circle / 2).map(mirrored).chain(with_centre).collect()
}

/// Round `index` of `wanted`, which lie as far apart as they can, so that a port's partners hang on
/// different switches. Each rail begins elsewhere.
pub fn screening(ports: &[usize], rail: usize, index: usize, wanted: usize) -> Vec<Pair> {
    let all = rounds_for_all(ports.len());
    match index < wanted.min(all) {
        true => round(ports, rail + index * all / wanted.min(all)),
        false => Vec::new(),
    }
}

/// Deals the trials of one rail into so many rounds, each alone if they are few. Those that fit into
/// none are left out.
pub fn deal<T>(trials: Vec<(Pair, T)>, rounds: usize) -> Vec<Vec<(Pair, T)>> {
    let count = rounds.min(trials.len());
    let (mut dealt, mut busy) = (
        Vec::from_iter((0..count).map(|_| Vec::new())),
        HashSet::new(),
    );
    for (number, (pair, purpose)) in trials.into_iter().enumerate() {
        let is_free = |round: &usize| pair.iter().all(|port| !busy.contains(&(*round, *port)));
        if let Some(round) = (number..number + count).map(|it| it % count).find(is_free) {
            busy.extend(pair.map(|port| (round, port)));
            dealt[round].push((pair, purpose));
        }
    }
    dealt
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every pair of the rounds, which must be disjoint and never repeat one.
    fn met(count: usize, wanted: usize) -> HashSet<Pair> {
        let (ports, mut met) = (Vec::from_iter(0..count), HashSet::new());
        for index in 0..count {
            let round = screening(&ports, 5, index, wanted);
            let busy = HashSet::<_>::from_iter(round.as_flattened());
            assert_eq!(busy.len(), 2 * round.len());
            assert!(round.is_empty() || round.len() == count / 2);
            assert!(round.iter().all(|&[a, b]| met.insert([a.min(b), a.max(b)])));
        }
        met
    }

    #[test]
    fn all_rounds_have_each_pair_once() {
        for count in 1..40 {
            assert_eq!(met(count, usize::MAX).len(), count * (count - 1) / 2);
        }
    }

    #[test]
    fn three_rounds_give_each_at_least_two_partners() {
        for count in 3..40 {
            let met = met(count, 3);
            let partners = |port| met.iter().filter(|pair| pair.contains(&port)).count();
            assert!((0..count).all(|port| (3 - count % 2..=3).contains(&partners(port))));
        }
    }

    #[test]
    fn no_port_is_dealt_twice_into_a_round() {
        let trials = [[0, 1], [0, 2], [0, 3], [4, 1]].map(|pair| (pair, ()));
        let expected = [vec![trials[0]], vec![trials[1], trials[3]]];
        assert_eq!(deal(trials.into(), 2), expected);
    }
}
