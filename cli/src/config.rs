//! The config file. Each key is a flag's name, and stands in for that flag where neither it nor its
//! variable is given.

use std::{
    ffi::OsString,
    io::Read,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, ArgMatches, CommandFactory, Parser, parser::ValueSource};
use toml::{Table, Value};

use crate::{Cli, Outcome};

const USUAL_FILE: &str = "sendoff.toml";
const MOST_BYTES: u64 = 1 << 20;
/// The commands whose own flags have a table. Those of the others belong to one run.
const TABLES: [&str; 2] = ["relay", "dashboard"];
const NOT_KEYS: [&str; 4] = ["config", "json", "help", "version"];

pub(crate) fn parse() -> Outcome<Cli> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let given = Cli::command().get_matches_from(&arguments);
    let usual = || Some(PathBuf::from(USUAL_FILE)).filter(|file| file.exists());
    if let Some(file) = given.get_one::<PathBuf>("config").cloned().or_else(usual) {
        add_flags(&file, &given, &mut arguments)
            .map_err(|error| format!("{}: {error}", file.display()))?;
    }
    Ok(Cli::parse_from(arguments))
}

fn add_flags(file: &Path, given: &ArgMatches, arguments: &mut Vec<OsString>) -> Outcome {
    for (key, value) in read(file)? {
        let Some(values) = value.as_table().filter(|_| TABLES.contains(&key.as_str())) else {
            let (id, flags) = flags(None, &key, &value, file)?;
            if is_unset(given, &id) {
                arguments.splice(1..1, flags);
            }
            continue;
        };
        for (inner, value) in values {
            let (id, flags) = flags(Some(&key), inner, value, file)?;
            if given.subcommand_matches(&key).is_some_and(|given| is_unset(given, &id)) {
                arguments.extend(flags);
            }
        }
    }
    Ok(())
}

fn is_unset(given: &ArgMatches, id: &str) -> bool {
    matches!(given.value_source(id), None | Some(ValueSource::DefaultValue))
}

fn read(file: &Path) -> Outcome<Table> {
    let mut bytes = Vec::new();
    std::fs::File::open(file)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err("it is over 1 MiB; is it the right file?".into());
    }
    let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8")?;
    // The parser's own text would quote the line, which may hold a password.
    text.parse().map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        format!("line {line}: {}; write key = \"value\", with plain quotes", error.message()).into()
    })
}

/// The id of the key's flag, and the arguments that give it this value.
fn flags(
    table: Option<&str>,
    key: &str,
    value: &Value,
    file: &Path,
) -> Outcome<(String, Vec<OsString>)> {
    let (root, id) = (Cli::command(), key.replace('-', "_"));
    let command = table.and_then(|name| root.find_subcommand(name)).unwrap_or(&root);
    let name = table.map_or_else(|| key.to_owned(), |table| format!("{table}.{key}"));
    let flag =
        keys(command).find(|flag| flag.get_id() == &id).ok_or_else(|| unknown(&name, &id))?;
    let (long, action) = (flag.get_long().unwrap_or_default(), flag.get_action());
    let values = match (value, action) {
        (Value::Boolean(is_on), ArgAction::SetTrue) => {
            return Ok((id, Vec::from_iter(is_on.then(|| format!("--{long}").into()))));
        }
        (_, ArgAction::SetTrue) => return Err(format!("`{name}` must be true or false").into()),
        (Value::Array(values), ArgAction::Append) => values.as_slice(),
        (value, _) => std::slice::from_ref(value),
    };
    let argument = |value: &Value| {
        let mut argument = OsString::from(format!("--{long}="));
        match value {
            Value::String(path) if id.ends_with("_file") => {
                argument.push(file.with_file_name(path))
            }
            Value::String(text) => argument.push(text),
            Value::Integer(number) => argument.push(number.to_string()),
            _ => return Err(format!("`{name}` must be one string or whole number")),
        }
        let alone = clap::Command::new("").no_binary_name(true).arg(flag.clone());
        let rejection =
            alone.try_get_matches_from([&argument]).err().map(|error| error.to_string());
        let why = rejection.as_deref().and_then(|text| text.split("\n\n").next());
        why.map_or(Ok(argument), |why| {
            Err(format!("`{name}` has an {}", why.trim_start_matches("error: ").replace("\n ", "")))
        })
    };
    let arguments = values.iter().map(argument).collect::<Result<_, _>>()?;
    Ok((id, arguments))
}

fn keys(command: &clap::Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|flag| !NOT_KEYS.contains(&flag.get_id().as_str()))
}

fn unknown(name: &str, id: &str) -> String {
    let root = Cli::command();
    let in_tables = TABLES.iter().filter_map(|table| root.find_subcommand(table));
    let places = in_tables
        .map(|it| (it, format!("under [{}]", it.get_name())))
        .chain([(&root, "above any table".to_owned())]);
    let all = places.flat_map(|(command, place)| {
        keys(command).map(move |flag| (flag.get_id().as_str(), place.clone()))
    });
    let tables = TABLES.map(|table| (table, "as a table".to_owned()));
    let scored =
        all.chain(tables).map(|(key, place)| (strsim::jaro(&id.to_lowercase(), key), key, place));
    match scored.filter(|(score, ..)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, key, place)) => {
            format!("there is no key `{name}`; did you mean `{key}`, {place}?")
        }
        None => format!("there is no key `{name}`; the keys are the flags of `sendoff --help`"),
    }
}
