//! A key-value store in memory, made durable by a log: every change is appended before it is
//! applied, and a checkpoint now and then lets the log be trimmed.
//!
//!     cargo run --example kv -- DIR set KEY VALUE | get KEY | delete KEY | list

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{BufReader, BufWriter};

use log_segment::{Log, Offset, Record};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A real store would wait for many thousands.
const CHANGES_PER_CHECKPOINT: u64 = 5;

struct Kv {
    log: Log,
    table: BTreeMap<String, String>,
    checkpointed: Offset,
}

impl Kv {
    /// Loads the newest checkpoint, and replays what came after it.
    fn open(dir: &str) -> Result<Self> {
        let log = Log::open(dir)?;
        let (table, checkpointed) = match log.latest_checkpoint()? {
            Some(saved) => {
                (serde_json::from_reader(BufReader::new(saved.reader()))?, saved.offset())
            }
            None => (BTreeMap::new(), Offset(0)),
        };
        let mut kv = Self { log, table, checkpointed };
        for entry in kv.log.read(checkpointed..)? {
            let entry = entry?;
            let key = str::from_utf8(entry.key().ok_or("an entry has no key")?)?;
            kv.apply(key, entry.value().map(str::from_utf8).transpose()?);
        }
        Ok(kv)
    }

    fn apply(&mut self, key: &str, value: Option<&str>) {
        match value {
            Some(value) => self.table.insert(key.into(), value.into()),
            None => self.table.remove(key),
        };
    }

    fn change(&mut self, key: &str, value: Option<&str>) -> Result<()> {
        let offset = self.log.append(match value {
            Some(value) => Record::new(value.as_bytes()).key(key.as_bytes()),
            None => Record::tombstone(key.as_bytes()),
        })?;
        self.apply(key, value);
        if offset + 1 - self.checkpointed >= CHANGES_PER_CHECKPOINT {
            self.checkpoint(offset + 1)?;
        }
        Ok(())
    }

    fn checkpoint(&mut self, offset: Offset) -> Result<()> {
        let mut writer = BufWriter::new(self.log.checkpoint(offset)?);
        serde_json::to_writer(&mut writer, &self.table)?;
        writer.into_inner()?.commit()?;
        // The log still reaches the checkpoint before, in case this one is ever damaged.
        self.log.trim_before(std::mem::replace(&mut self.checkpointed, offset))?;
        Ok(())
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    match *arguments {
        [dir, "set", key, value] => Kv::open(dir)?.change(key, Some(value))?,
        [dir, "delete", key] => Kv::open(dir)?.change(key, None)?,
        [dir, "get", key] => println!("{}", Kv::open(dir)?.table.get(key).ok_or("no such key")?),
        [dir, "list"] => {
            Kv::open(dir)?.table.iter().for_each(|(key, value)| println!("{key:?} = {value:?}"))
        }
        _ => return Err("usage: kv DIR set KEY VALUE | get KEY | delete KEY | list".into()),
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcome = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    u8::from(outcome.inspect_err(|error| eprintln!("kv: {error}")).is_err()).into()
}

#[test]
fn the_table_survives_restarts_while_its_log_stays_short() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path().to_str().unwrap();
    for number in 0..21 {
        run(&[dir, "set", &format!("key {}", number % 3), &number.to_string()]).unwrap();
    }
    run(&[dir, "delete", "key 1"]).unwrap();
    let kv = Kv::open(dir).unwrap();
    assert_eq!(kv.table, [("key 0".into(), "18".into()), ("key 2".into(), "20".into())].into());
    assert_eq!((kv.log.first_offset(), kv.checkpointed), (Offset(15), Offset(20)));
}
