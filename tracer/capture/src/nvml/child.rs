//! The process that calls NVML for ibtrace. A call can block on a broken GPU, or crash.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::process::CommandExt,
    process::{self, ChildStdin, Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Instant,
};

use super::server::{Answer, Subject};

/// ibtrace is that child when it is started under this name.
pub const NAME: &str = "ibtrace-nvml";
const MAX_LINE: u64 = 1 << 20;

pub struct Child {
    process: Option<process::Child>,
    input: ChildStdin,
    answers: Receiver<Answer>,
}

impl Child {
    /// It loads the library that ibtrace's own loader finds, and never one of the job's.
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        // In a group of its own, it gets none of the terminal's signals.
        command.arg0(NAME).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.stderr(Stdio::null()).spawn()?;
        let pipes = process.stdin.take().zip(process.stdout.take());
        let (input, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let (sender, answers) = mpsc::channel();
        let child = Self {
            process: Some(process),
            input,
            answers,
        };
        thread::Builder::new().spawn(move || {
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
            while let Ok(1..) = (&mut output).take(MAX_LINE).read_until(b'\n', &mut line) {
                let _ = serde_json::from_slice(&line).map(|answer: Answer| sender.send(answer));
                line.clear();
            }
        })?;
        Ok(child)
    }

    /// After an error, which says what became of the question, the child is of no more use.
    pub fn ask(&mut self, subject: &Subject, deadline: Instant) -> Result<Answer, &'static str> {
        const CRASHED: &str = "the process that called it has crashed";
        let line = serde_json::to_string(subject).unwrap_or_default() + "\n";
        self.input.write_all(line.as_bytes()).or(Err(CRASHED))?;
        let left = deadline.saturating_duration_since(Instant::now());
        self.answers.recv_timeout(left).map_err(|why| match why {
            RecvTimeoutError::Timeout => "it did not answer in time",
            RecvTimeoutError::Disconnected => CRASHED,
        })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            // One that is stuck in the kernel does not die.
            let _ = thread::Builder::new().spawn(move || process.wait());
        }
    }
}
