use super::*;

const RULE: &str = "gpu-throttled";

/// A reading of a busy GPU.
fn gpu(clock: u32, reasons: &[&str]) -> Value {
    json!({"index": 3, "bus": "0000:03:00.0", "utilization_percent": 99, "clock_mhz": clock, "max_clock_mhz": 1980,
        "power_limit_watts": 700, "default_power_limit_watts": 700, "clock_reasons": reasons})
}

fn changed(mut gpu: Value, field: &str, value: u32) -> Value {
    gpu[field] = value.into();
    gpu
}

/// Each reading, so many times.
fn read<'a>(script: &'a mut Script, readings: &[(&Value, usize)]) -> &'a mut Script {
    for (reading, times) in readings {
        for _ in 0..*times {
            script.fact("gpu", (*reading).clone());
        }
    }
    script
}

fn job(readings: &[(&Value, usize)]) -> Report {
    read(&mut connected(0, &[1]), readings).report()
}

#[test]
fn a_hot_gpu_is_as_sure_as_it_is_often_slowed() {
    let (cool, hot) = (gpu(1980, &[]), gpu(900, &["sw_thermal_slowdown"]));
    let finding = slows(job(&[(&hot, 3)]), RULE, Likely);
    assert_eq!(finding.cause, "GPU 3 (0000:03:00.0) is slowed by heat");
    assert_eq!(
        (finding.ranks, finding.drain),
        (vec![0], vec!["node0".into()])
    );
    slows(job(&[(&cool, 200), (&hot, 10)]), RULE, Likely);
    assert!(
        slows(job(&[(&cool, 10), (&hot, 3), (&cool, 10)]), RULE, Possible)
            .drain
            .is_empty()
    );
    is_silent(job(&[(&hot, 1), (&cool, 1)]), RULE);
}

#[test]
fn a_host_is_not_drained_for_anothers_surer_finding() {
    let (cool, hot) = (gpu(1980, &[]), gpu(900, &["sw_thermal_slowdown"]));
    let (mut often, mut seldom) = (connected(0, &[1]), connected(1, &[0]));
    read(&mut often, &[(&hot, 9)]);
    read(&mut seldom, &[(&hot, 3), (&cool, 9)]);
    assert_eq!(report(&[&often, &seldom]).headline.drain, ["node0"]);
}

#[test]
fn an_idle_gpu_a_step_of_the_clock_and_the_ordinary_power_cap_are_no_fault() {
    let idle = changed(
        gpu(210, &["gpu_idle", "sw_thermal_slowdown"]),
        "utilization_percent",
        0,
    );
    let warm = gpu(1950, &["sw_thermal_slowdown"]);
    for reading in [
        idle,
        warm,
        gpu(1400, &["sw_power_cap"]),
        gpu(1000, &["applications_clocks_setting"]),
    ] {
        is_silent(job(&[(&reading, 9)]), RULE);
        is_silent(
            read(&mut checked("node", &[json!({})]), &[(&reading, 3)]).report(),
            RULE,
        );
    }
}

#[test]
fn a_low_power_limit_counts_only_beside_a_higher_one() {
    let beside = |watts| {
        let ranks = [(0, 400), (1, watts)].map(|(rank, watts)| {
            let reading = changed(gpu(1100, &["sw_power_cap"]), "power_limit_watts", watts);
            let mut script = connected(rank, &[1 - rank]);
            read(&mut script, &[(&reading, 4)]);
            script
        });
        report(&ranks.each_ref())
    };
    let finding = slows(beside(700), RULE, Likely);
    assert_eq!((finding.action, finding.ranks), (Action::Fix, vec![0]));
    is_silent(beside(400), RULE);
}

#[test]
fn a_check_finds_an_idle_gpu_that_its_hardware_holds_down() {
    let idle = |reasons| changed(gpu(210, reasons), "utilization_percent", 0);
    let (braked, free) = (
        idle(&["hw_slowdown", "hw_power_brake_slowdown"]),
        idle(&["gpu_idle"]),
    );
    let check = |readings| read(&mut checked("node", &[json!({})]), readings).report();
    let always = [(&braked, 3)];
    assert!(
        slows(check(&always), RULE, Likely)
            .cause
            .ends_with("its power supply's alarm")
    );
    is_silent(check(&[(&braked, 2), (&free, 1)]), RULE);
}
