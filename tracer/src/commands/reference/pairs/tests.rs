//! Whom the survey blames, in simulated clusters.

use clap::Parser;
use ibtrace_collective::pairs::{Failure, Measurement};

use super::{
    Options,
    evidence::Outcome,
    report::Report,
    simulated::{Attempt, Simulated, at_rate, dead, port},
    text,
};
use crate::{
    analysis::Verdict,
    output::{export::name_of, terminal::Painter},
};

const FULL: f64 = 48.0;

fn options(flags: &str) -> Options {
    #[derive(Parser)]
    struct CommandLine {
        #[command(flatten)]
        options: super::super::Options,
    }
    let words = ["reference", "--pairs"]
        .into_iter()
        .chain(flags.split_whitespace());
    CommandLine::parse_from(words).options.pairs
}

/// Two rails, at the full rate unless `fault` says otherwise.
fn cluster(hosts: usize, fault: impl Fn(&Attempt) -> Option<Outcome> + 'static) -> Simulated {
    Simulated::new(hosts, 2, move |it| fault(it).unwrap_or(at_rate(FULL)))
}

fn survey(hosts: usize, fault: impl Fn(&Attempt) -> Option<Outcome> + 'static) -> Report {
    cluster(hosts, fault).report(&options(""))
}

impl Attempt {
    fn has(&self, host: usize, rail: usize) -> bool {
        self.hosts.contains(&host) && self.rail == rail
    }
}

/// The findings, what was not tested, and the hosts to drain.
fn gist(report: &Report) -> String {
    let findings = report.findings.iter();
    let findings =
        findings.map(|it| format!("{} {} {}", name_of(it.fault), name_of(it.scope), it.place));
    let untested = report
        .not_tested
        .iter()
        .map(|it| format!("untested {}", it.what));
    let drain = report.drain.iter().map(|host| format!("drain {host}"));
    Vec::from_iter(findings.chain(untested).chain(drain))
        .join("; ")
        .replace(":1", "")
}

#[test]
fn a_clean_cluster_takes_as_many_rounds_at_any_size() {
    for hosts in [3, 4, 5, 64, 1001] {
        let report = survey(hosts, |_| None);
        assert_eq!((report.verdict, report.rounds), (Verdict::Healthy, 6));
        assert!(report.rails.iter().all(|rail| rail.tested == hosts));
    }
    assert_eq!(
        cluster(9, |_| None).report(&options("--rounds all")).rounds,
        18
    );
}

#[test]
fn a_bad_port_is_blamed_and_none_of_its_partners() {
    for (hosts, flags) in
        (3..10).flat_map(|it| [(it, ""), (it, "--rounds 1"), (it, "--rounds all")])
    {
        for (slow, lost) in (0..hosts * hosts).map(|it| (it / hosts, it % hosts)) {
            let fault = move |it: &Attempt| match it.has(slow, 0) {
                true => Some(at_rate(24.0)),
                false => it.has(lost, 1).then(dead),
            };
            let found = gist(&cluster(hosts, fault).report(&options(flags)));
            let expected = format!("dead port sim{lost} mlx5_1; slow port sim{slow} mlx5_0; drain");
            // One round of three hosts may measure no good pair to compare with.
            let is_blind = (hosts, flags) == (3, "--rounds 1");
            assert!(
                found.starts_with(&expected) || is_blind,
                "{hosts} {flags}: {found}"
            );
            let innocent = (0..hosts).filter(|it| ![slow, lost].contains(it));
            assert!(
                innocent
                    .into_iter()
                    .all(|it| !found.contains(&format!("sim{it}"))),
                "{found}"
            );
        }
    }
}

#[test]
fn a_port_whose_partners_were_all_bad_is_cleared() {
    for bad in 1_usize..256 {
        let is_bad = move |host: usize| bad >> host & 1 == 1;
        let report = survey(8, move |it| {
            (it.rail == 0 && it.hosts.into_iter().any(is_bad)).then(dead)
        });
        let expected = (0..8).filter(|it| is_bad(*it) && bad.count_ones() < 7);
        let expected = Vec::from_iter(expected.map(|it| format!("sim{it}")));
        let drained = Vec::from_iter(report.drain.iter().cloned());
        assert_eq!(report.verdict, Verdict::Diverged);
        // The only two good ports of a rail may never meet.
        assert!(
            drained == expected || bad.count_ones() == 6 && drained.is_empty(),
            "{bad:b}: {}",
            gist(&report)
        );
    }
}

#[test]
fn a_bad_path_blames_the_pair_and_drains_nobody() {
    for hosts in [3, 4] {
        let report = survey(hosts, |it| (it.has(0, 1) && it.has(2, 1)).then(dead));
        assert_eq!(gist(&report), "dead pair sim0 mlx5_1 and sim2 mlx5_1");
    }
    let report = survey(4, |it| {
        (it.has(0, 1) && !it.has(3, 1)).then(|| at_rate(9.0))
    });
    assert_eq!(
        gist(&report),
        "slow pair sim0 mlx5_1 and sim1 mlx5_1; slow pair sim0 mlx5_1 and sim2 mlx5_1"
    );
}

#[test]
fn two_hosts_cannot_tell_which_end() {
    for (fault, outcome) in [("dead", dead()), ("slow", at_rate(20.0))] {
        let report = survey(2, move |it| it.has(1, 0).then(|| outcome.clone()));
        assert_eq!(
            gist(&report),
            format!("{fault} either-end sim0 mlx5_0 and sim1 mlx5_0")
        );
        assert!(report.summary.ends_with("two hosts cannot tell which end"));
    }
}

#[test]
fn a_bad_rail_is_one_finding() {
    for (fault, outcome, from) in [
        ("dead", dead(), 0),
        ("slow", at_rate(20.0), 0),
        ("dead", dead(), 5),
    ] {
        let report = survey(9, move |it| {
            (it.rail == 1 && it.round >= from).then(|| outcome.clone())
        });
        assert_eq!(gist(&report), format!("{fault} rail 9 ports of rail 1"));
    }
}

#[test]
fn a_rail_is_compared_only_with_its_own_kind() {
    let slower = || {
        let mut cluster = cluster(4, |it| (it.rail == 1).then(|| at_rate(12.0)));
        cluster
            .hosts
            .iter_mut()
            .for_each(|host| host.ports[1].rate = 100.0);
        cluster
    };
    assert_eq!(gist(&slower().report(&options(""))), "");
    assert_eq!(
        gist(&slower().report(&options("--min-bandwidth 40"))),
        "slow rail 4 ports of rail 1"
    );
}

#[test]
fn a_port_that_dies_during_the_run_is_blamed() {
    for from in 0..=4 {
        let report = survey(6, move |it| (it.has(2, 0) && it.round >= from).then(dead));
        assert_eq!(gist(&report), "dead port sim2 mlx5_0; drain sim2", "{from}");
    }
}

#[test]
fn what_does_not_repeat_is_a_note_unless_data_was_wrong() {
    let once = |outcome: Outcome| {
        survey(4, move |it| {
            (it.has(0, 0) && it.round == 0).then(|| outcome.clone())
        })
    };
    for (outcome, note) in [
        (dead(), "1 failed trial did not"),
        (at_rate(1.0), "1 slow trial did not"),
    ] {
        let report = once(outcome);
        assert_eq!(report.verdict, Verdict::Healthy);
        assert!(report.notes[0].starts_with(note), "{:?}", report.notes);
    }
    let report = once(Outcome::Failed(Failure::WrongData));
    assert_eq!(gist(&report), "wrong-data pair sim0 mlx5_0 and sim3 mlx5_0");
}

#[test]
fn machines_that_become_busy_blame_nobody() {
    for from in 0..8 {
        let report = survey(4, move |it| {
            (it.round >= from).then(|| at_rate(10.0 + it.chance))
        });
        assert_eq!(gist(&report), "", "{from}");
    }
}

#[test]
fn a_starved_rank_is_not_taken_for_a_bad_port() {
    let with = |bandwidth, latency, starved| {
        let outcome = Outcome::Measured(
            [Measurement {
                bandwidth,
                latency,
                spread: 1.0,
                starved,
            }; 2],
        );
        gist(&survey(4, move |it| it.has(1, 0).then(|| outcome.clone())))
    };
    assert_eq!(with(24.0, 2.0, 0.5), "untested sim1 mlx5_0");
    assert_eq!(with(4.0, 2.0, 0.5), "slow port sim1 mlx5_0; drain sim1");
    assert_eq!(with(FULL, 9.0, 0.0), "");
    assert_eq!(
        with(FULL, 90.0, 0.0),
        "latency port sim1 mlx5_0; drain sim1"
    );
}

#[test]
fn a_lost_host_is_not_drained_and_its_partners_get_others() {
    for (round, flags) in [(0, "--rounds 1"), (0, ""), (3, "")] {
        let mut cluster = cluster(4, |it| it.has(3, 1).then(dead));
        cluster.doomed = Some((1, round));
        let report = cluster.report(&options(flags));
        assert_eq!(
            gist(&report),
            "dead port sim3 mlx5_1; untested sim1; drain sim3"
        );
    }
}

#[test]
fn a_port_that_is_down_or_will_not_open_is_its_own_evidence() {
    let with_down = |hosts: &[usize]| {
        let mut cluster = cluster(5, |_| None);
        hosts
            .iter()
            .for_each(|it| cluster.hosts[*it].ports[1].down = Some("DOWN".into()));
        gist(&cluster.report(&options("")))
    };
    assert_eq!(with_down(&[2]), "down port sim2 mlx5_1; drain sim2");
    assert_eq!(
        [with_down(&[0, 1, 2]), with_down(&[0, 1, 2, 3, 4])],
        ["", ""]
    );
    let refusal =
        |it: &Attempt| Outcome::Unopened(it.hosts.map(|host| (host == 1).then(|| "no GID".into())));
    let report = survey(4, move |it| it.has(1, 0).then(|| refusal(it)));
    assert_eq!(gist(&report), "unusable port sim1 mlx5_0");
}

#[test]
fn unequal_hosts_are_tested_as_far_as_they_go() {
    let mut cluster = cluster(5, |it| it.has(4, 0).then(dead));
    cluster.hosts[0].ports.truncate(1);
    cluster.hosts[1].ports.push(port("mlx5_9"));
    cluster.hosts[3].ports.clear();
    cluster.hosts[4].ports = vec![port("ibp1s0")];
    let report = cluster.report(&options(""));
    assert_eq!(
        gist(&report),
        "dead port sim4 ibp1s0; untested sim3; untested sim1 mlx5_9"
    );
    assert!(
        report
            .notes
            .contains(&"rail 1 (mlx5_1) has no port on sim0, sim3, sim4".into())
    );
    let report = survey(1, |_| None);
    assert_eq!(
        (report.verdict, gist(&report)),
        (Verdict::Inconclusive, "untested sim0".into())
    );
}

#[test]
fn the_text_has_the_outliers_and_a_hosts_name_stays_text() {
    let mut cluster = Simulated::faulty(8);
    cluster.hosts[3].name = "sim\x1b[2J".into();
    let text = text::render(&cluster.report(&options("")), Painter { colour: false });
    let lines = Vec::from_iter(
        text.lines()
            .map(|it| Vec::from_iter(it.split_whitespace()).join(" ")),
    );
    for start in [
        "FAILED sim7 mlx5_7:1, with each of 5 partners: no data passes (transport retry",
        "drain sim7: check the adapter",
        r"sim\u{1b}[2J mlx5_3:1 slow 3 6 24.0 4",
        "3 mlx5_3 InfiniBand 400 Gb/s 8 of 8 24.0 4",
        "not tested sim1: its rank left the run",
        r"drain sim\u{1b}[2J,sim7",
    ] {
        assert!(
            lines.iter().any(|it| it.starts_with(start)),
            "{start}: {text}"
        );
    }
    assert!(!text.contains('\x1b'));
}

/// Each trial reaches from half to all of the rate, and one in fifty fails.
#[test]
fn heavy_noise_drains_nobody_and_hides_no_bad_port() {
    let report = survey(300, |it| match it.chance {
        _ if it.has(17, 1) => Some(at_rate(FULL / 4.0)),
        ..0.02 => Some(dead()),
        chance => Some(at_rate(FULL * (0.5 + chance / 2.0))),
    });
    assert_eq!(
        Vec::from_iter(&report.drain),
        ["sim17"],
        "{}",
        gist(&report)
    );
}

#[test]
fn a_slow_rail_hides_no_port_that_is_worse() {
    let report = survey(6, |it| match it.rail {
        1 if it.has(2, 1) => Some(dead()),
        1 if it.has(4, 1) => Some(at_rate(2.0)),
        rail => (rail == 1).then(|| at_rate(20.0)),
    });
    let findings = "dead port sim2 mlx5_1; slow port sim4 mlx5_1; slow rail 4 ports of rail 1";
    assert_eq!(gist(&report), format!("{findings}; drain sim2; drain sim4"));
}

#[test]
fn unsteady_measurements_lower_the_bar_and_say_so() {
    let report = survey(4, |it| {
        let share = if it.has(1, 0) {
            0.5
        } else if it.has(2, 1) {
            0.1
        } else {
            1.0
        };
        let (bandwidth, latency, spread, starved) = (FULL * share, 2.0, 2.0, 0.0);
        Some(Outcome::Measured(
            [Measurement {
                bandwidth,
                latency,
                spread,
                starved,
            }; 2],
        ))
    });
    assert_eq!(gist(&report), "slow port sim2 mlx5_1; drain sim2");
    assert!(
        report.notes[0].contains("slow only below 35%"),
        "{:?}",
        report.notes
    );
}
