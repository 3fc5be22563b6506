//! A window of tmux, on a server of the test's own, in which a shell runs `ibtrace top`.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use support::{Process, Scratch, wait_for_file, wait_until};

use crate::host::job;

/// It is on the screen before `top` starts, and again afterwards.
const PROMPT: &str = "the shell's own screen";

pub struct Window<'a> {
    scratch: &'a Scratch,
    pub server: Process,
}

impl<'a> Window<'a> {
    /// `setup` is a command of the shell, and `options` are those of `top`.
    pub fn open(scratch: &'a Scratch, height: u16, setup: &str, options: &str) -> Result<Self> {
        let script = format!(
            r#"trap : INT; echo "{PROMPT}"; stty -g >before; {setup}
            sh -c 'echo $$ >pid; exec "$IBTRACE" top {options}'
            code=$?; stty -g >after; echo $code >code; read -r line"#
        );
        fs::write(scratch.path("script"), script)?;
        let mut server = job::shell("exec tmux -u -f /dev/null -S socket -D");
        let server = scratch.spawn("tmux", server.env("SHELL", "/bin/sh"))?;
        wait_for_file(&scratch.path("socket"))?;
        let window = Self { scratch, server };
        let session = format!("-N new-session -d -x 80 -y {height} sh script");
        // Its socket is there a moment before it listens.
        wait_until("tmux to listen", || {
            Ok(window.tmux("-N start-server").is_ok())
        })?;
        window.tmux(&session)?;
        Ok(window)
    }

    pub fn tmux(&self, words: &str) -> Result<String> {
        let mut client = Command::new("tmux");
        client.args(["-u", "-S", "socket"]).args(words.split(' '));
        let run = self.scratch.run("client", &mut client)?;
        Ok(run.expect_code(0)?.stdout)
    }

    pub fn press(&self, keys: &str) -> Result<()> {
        self.tmux(&format!("send-keys {keys}")).map(drop)
    }

    /// That of ibtrace.
    pub fn pid(&self) -> Result<u32> {
        Ok(fs::read_to_string(self.scratch.path("pid"))?
            .trim()
            .parse()?)
    }

    /// Waits until the screen has all of `parts`, and gives it.
    pub fn wait_for(&self, parts: &[&str]) -> Result<String> {
        let mut screen = String::new();
        let waited = wait_until(&format!("{parts:?} on the screen"), || {
            screen = self.tmux("capture-pane -p")?;
            Ok(parts.iter().all(|part| screen.contains(part)))
        });
        waited.with_context(|| format!("it was:\n{screen}"))?;
        Ok(screen)
    }

    /// Waits for ibtrace to exit with `code` and leave the terminal as it was. Gives all that it shows.
    pub fn expect_restored(&self, code: u8) -> Result<String> {
        let file = |name| fs::read_to_string(self.scratch.path(name)).unwrap_or_default();
        wait_until("top to end", || Ok(file("code").ends_with('\n')))?;
        let mut shown = String::new();
        wait_until("the report", || {
            shown = self.tmux("capture-pane -p -J -S -")?;
            Ok(["healthy: ", "diverged: ", "inconclusive: "]
                .iter()
                .any(|it| shown.contains(it)))
        })?;
        assert_eq!(file("code").trim(), code.to_string(), "{shown}");
        assert_eq!(file("before"), file("after"));
        assert_eq!(
            self.tmux("display -p #{alternate_on},#{cursor_flag}")?,
            "0,1\n"
        );
        ensure!(
            shown.starts_with(PROMPT) && !shown.contains("q quit"),
            "{shown}"
        );
        Ok(shown)
    }
}
