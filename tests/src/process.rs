use std::process::{ExitStatus, Stdio};

use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStderr, ChildStdout, Command},
};

/// A process that a test started. Dropping it kills it.
pub struct Process(Child);

impl Process {
    /// Starts it.
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::null()).kill_on_drop(true).spawn().unwrap())
    }

    /// Starts it, with the lines of its standard output and error.
    pub fn start_piped(
        command: &mut Command,
    ) -> (Self, Lines<BufReader<ChildStdout>>, Lines<BufReader<ChildStderr>>) {
        let mut process = Self::start(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        let (out, log) = (process.0.stdout.take().unwrap(), process.0.stderr.take().unwrap());
        (process, BufReader::new(out).lines(), BufReader::new(log).lines())
    }

    /// Its id.
    pub fn id(&self) -> u32 {
        self.0.id().expect("it has ended")
    }

    /// Sends a signal, such as `KILL` or `STOP`.
    pub async fn signal(&self, signal: &str) {
        let kill = Command::new("kill").args(["-s", signal, &self.id().to_string()]).status();
        assert!(kill.await.unwrap().success());
    }

    /// Its resident memory, in MiB.
    pub async fn memory(&self) -> u64 {
        let ps = Command::new("ps").args(["-o", "rss=", "-p", &self.id().to_string()]).output();
        String::from_utf8_lossy(&ps.await.unwrap().stdout).trim().parse().unwrap_or(0) / 1024
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }
}
