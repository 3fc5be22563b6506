//! Ports that are down on a host that is checked.

use super::*;

const RULE: &str = "port-down";

fn host(name: &str, is_up: bool) -> Script {
    let state = if is_up { "ACTIVE" } else { "DOWN" };
    checked(name, &[json!({}), json!({"state": state, "netdev": "ib1"})])
}

fn with_address(address: &str) -> Script {
    let mut script = host("node", false);
    let interfaces = json!([{"name": "eth0", "up": true, "addresses": ["198.51.100.1/24"]}, {"name": "ib1", "addresses": [address]}]);
    script.fact("network", json!({"interfaces": interfaces}));
    script
}

#[test]
fn an_address_or_a_name_shows_that_a_port_is_no_spare() {
    let finding = fires(with_address("192.0.2.1/24").report(), RULE, Likely);
    assert_eq!(
        finding.evidence,
        ["dev1 port 1 is DOWN, although ib1 has the address 192.0.2.1/24"]
    );
    assert_eq!(finding.drain, ["node"]);
    is_only_noted(with_address("fe80::2/64").report(), "spare");
    is_only_noted(
        with_address("192.0.2.1/24")
            .env("NCCL_IB_HCA", "^dev1")
            .report(),
        "spare",
    );

    let named = |list| host("node", false).env("NCCL_IB_HCA", list).report();
    for list in ["dev0,dev1", "=dev1:1,dev0:1"] {
        fires(named(list), RULE, Likely);
    }
    for list in ["dev", "dev,rxe", "dev0", "dev0,dev1:2", "^rxe,dev1"] {
        is_only_noted(named(list), "spare");
    }
}

#[test]
fn so_do_most_other_hosts() {
    let cluster = |states: [bool; 4]| {
        let hosts = Vec::from_iter(
            states
                .iter()
                .enumerate()
                .map(|(at, it)| host(&format!("n{at}"), *it)),
        );
        report(&Vec::from_iter(&hosts))
    };
    let finding = only(cluster([true, false, true, true]));
    assert_eq!((finding.rule, finding.drain), (RULE, vec!["n1".into()]));
    is_only_noted(cluster([false, false, true, false]), "on n0, n1, n3,");
}
