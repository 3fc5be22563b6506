//! A process that is not there, and a user who may not trace.

use anyhow::Result;
use support::{Need, Scratch, Test, ibtrace};

use super::job::{expect_message, shell};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("no_such_process", &[], |scratch| {
            // Above the kernel's highest pid.
            let run = scratch.run("live", ibtrace().args(["-p", "4194305"]))?;
            expect_message(&run.expect_code(2)?, &["no such process", "4194305"])
        }),
        Test::new(
            "no_permission",
            &[Need::Root, Need::Program("setpriv")],
            no_permission,
        ),
    ]
}

fn no_permission(scratch: &Scratch) -> Result<()> {
    // The checkout may lie where other users cannot enter.
    scratch
        .run("copy", &mut shell(r#"install "$IBTRACE" ibtrace"#))?
        .expect_code(0)?;
    let job = scratch.spawn("job", &mut shell("exec cat"))?;
    let attach = format!("-p {}", job.pid());
    for (words, repeated, code) in [
        (&*attach, &*attach, 2),
        ("-- echo --lr 3", "-- echo --lr 3", 125),
        ("-q -- echo --hf Zq7Xk2", "-q -- COMMAND", 125),
    ] {
        let script =
            format!("setpriv --reuid 65534 --regid 65534 --clear-groups ./ibtrace {words}");
        let run = scratch
            .run("live", &mut shell(&script))?
            .expect_code(code)?;
        let sudo_line = format!(
            "sudo {} {repeated}",
            scratch.path("ibtrace").canonicalize()?.display()
        );
        expect_message(&run, &["CAP_SYS_ADMIN", &sudo_line])?;
        assert_eq!(run.stdout, "");
    }
    Ok(())
}
