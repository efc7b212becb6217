//! All output goes through here, so that no stored text can drive the terminal.

use std::{
    fmt::Display,
    io::{self, BufRead, Read, Write},
};

use clap::Args;
use sendoff::operations::{Finding, Payload, Run};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::Outcome;

#[derive(Clone, Copy)]
pub(crate) struct Terminal {
    pub(crate) json: bool,
}

/// Text for people, with aligned columns.
#[derive(Default)]
pub(crate) struct Text(String);

/// The flags of a command that destroys something.
#[derive(Args)]
pub(crate) struct Consent {
    /// Only say what would happen
    #[arg(long)]
    pub(crate) dry_run: bool,

    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    /// For an action that needs none.
    pub(crate) fn given(self) -> Self {
        Self { yes: true, ..self }
    }
}

/// Makes a row of anything that can be displayed.
macro_rules! row {
    ($text:expr, $($cell:expr),+ $(,)?) => {
        $text.cells(&[$(&$cell),+])
    };
}
pub(crate) use row;

impl Text {
    pub(crate) fn cells(&mut self, cells: &[&dyn Display]) {
        self.0 += &Vec::from_iter(cells.iter().map(|cell| safe(&cell.to_string()))).join("\t");
        self.0.push('\n');
    }

    pub(crate) fn line(&mut self, line: impl Display) {
        row!(self, line);
    }

    /// Begins a part, with columns of its own.
    pub(crate) fn gap(&mut self) {
        self.0.push('\n');
    }

    pub(crate) fn payload(&mut self, payload: &Payload) {
        self.gap();
        self.line(format_args!(
            "{} bytes{}",
            payload.bytes,
            if payload.is_base64 { ", in base64:" } else { ":" }
        ));
        payload
            .text
            .lines()
            .for_each(|line| self.line(format_args!("  {}", line.replace('\t', "    "))));
    }

    pub(crate) fn findings(&mut self, findings: &[Finding]) {
        for Finding { severity, check, detail, remedy, .. } in findings {
            row!(self, severity, check, detail);
            remedy.iter().for_each(|remedy| row!(self, "", "", format_args!("→ {remedy}")));
        }
    }
}

impl Terminal {
    /// Prints `value` as one line of JSON, or else as `describe` writes it.
    pub(crate) fn show<T: Serialize + ?Sized>(
        self,
        value: &T,
        describe: impl FnOnce(&mut Text, &T),
    ) -> Outcome {
        if self.json {
            // Such characters occur only inside strings, where an escape means the same.
            let json =
                escaped(&serde_json::to_string(value)?, |it| format!("\\u{:04x}", u32::from(it)));
            return Ok(writeln!(io::stdout(), "{json}")?);
        }
        let (mut text, mut columns) = (Text::default(), TabWriter::new(io::stdout().lock()));
        describe(&mut text, value);
        columns.write_all(text.0.as_bytes())?;
        Ok(columns.flush()?)
    }

    /// Says what `action` would do, asks, does it, and says what it did. `describe` is told which it is.
    pub(crate) async fn carry_out<T: Serialize>(
        self,
        consent: &Consent,
        mut action: impl AsyncFnMut(Run) -> Result<T, sendoff::Error>,
        needs_consent: impl FnOnce(&T) -> bool,
        describe: impl Fn(&mut Text, &T, Run),
    ) -> Outcome {
        if consent.dry_run || !consent.yes {
            let plan = action(Run::Dry).await?;
            if consent.dry_run {
                return self.show(&plan, |text, plan| describe(text, plan, Run::Dry));
            } else if needs_consent(&plan) {
                let mut text = Text::default();
                describe(&mut text, &plan, Run::Dry);
                ask(&text)?;
            }
        }
        self.show(&action(Run::Real).await?, |text, done| describe(text, done, Run::Real))
    }
}

fn ask(plan: &Text) -> Outcome {
    write!(io::stderr(), "{}Go on? [y/N] ", plan.0.replace('\t', "  "))?;
    let mut answer = String::new();
    io::stdin().lock().take(100).read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ if answer.is_empty() => {
            note("");
            Err("nothing was changed, since nobody answered; pass --yes to go on without asking"
                .into())
        }
        _ => Err("nothing was changed".into()),
    }
}

/// Writes a line to standard error, which is for people even with `--json`.
pub(crate) fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", safe(line));
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// A verb for a dry run or a real one.
pub(crate) fn tense<'a>(run: Run, would: &'a str, did: &'a str) -> &'a str {
    if run == Run::Dry { would } else { did }
}

fn safe(text: &str) -> String {
    escaped(text, |it| it.escape_default().to_string())
}

/// Escapes control characters, and those that turn the direction of text.
fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for it in text.chars() {
        if it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe += &escape(it);
        } else {
            safe.push(it);
        }
    }
    safe
}
