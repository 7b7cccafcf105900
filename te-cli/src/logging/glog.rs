//! The flags of glog, which Mooncake's programs log with.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, symlink},
    path::PathBuf,
    process,
    sync::Mutex,
    time::SystemTime,
};

use anyhow::{Context, Result};
use clap::Arg;
use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use crate::ignored::{self, Handling, Ignored};

const IGNORED: &[Ignored] = &[
    Ignored {
        handling: Handling::Needless("lines that cannot be written are dropped"),
        flags: "stop_logging_if_full_disk=false",
    },
    Ignored {
        handling: Handling::Tuning,
        flags: "alsologtoemail= colorlogtostderr=false drop_log_memory=true log_backtrace_at=
            log_link= log_prefix=true logbuflevel=0 logbufsecs=30 logemaillevel=999
            logmailer=/bin/mail symbolize_stacktrace=true vmodule=",
    },
];

const VARIABLES: [&str; 8] = [
    "GLOG_alsologtostderr",
    "GLOG_log_dir",
    "GLOG_logfile_mode",
    "GLOG_logtostderr",
    "GLOG_max_log_size",
    "GLOG_minloglevel",
    "GLOG_stderrthreshold",
    "GLOG_v",
];

#[derive(Debug, Default, clap::Args)]
#[command(rename_all = "snake_case", args = ignored::flags(IGNORED))]
pub(super) struct GlogFlags {
    #[arg(long, hide = true, default_value_t = 0, allow_negative_numbers = true)]
    v: i32,
    #[arg(long, hide = true, default_value_t = 0, allow_negative_numbers = true)]
    minloglevel: i32,
    #[arg(long, hide = true)]
    log_dir: Option<OsString>,
    #[arg(long, hide = true)]
    logtostderr: bool,
    #[arg(long, hide = true)]
    alsologtostderr: bool,
    #[arg(long, hide = true, default_value_t = 2, allow_negative_numbers = true)]
    stderrthreshold: i32,
    /// In MiB.
    #[arg(long, hide = true, default_value_t = 1800)]
    max_log_size: u32,
    /// In decimal.
    #[arg(long, hide = true, default_value_t = 0o664)]
    logfile_mode: u32,
}

/// Has `flag` default to its variable, if it is one of these.
pub(crate) fn with_variable(flag: Arg) -> Arg {
    let is_its = |name: &&str| name.strip_prefix("GLOG_") == Some(flag.get_id().as_str());
    let is_set = |name: &&str| env::var_os(name).is_some_and(|it| !it.is_empty());
    match VARIABLES.into_iter().find(is_its).filter(is_set) {
        Some(name) => flag.env(name),
        None => flag,
    }
}

impl GlogFlags {
    pub(super) fn level(&self) -> Option<LevelFilter> {
        match (self.minloglevel, self.v) {
            (1.., _) => Some(level_of(self.minloglevel).into()),
            (_, 1..) => Some(LevelFilter::DEBUG),
            _ => None,
        }
    }

    /// Where the lines of `program` go, unless that is just standard error.
    pub(super) fn writer(&self, program: &str) -> Result<Option<BoxMakeWriter>> {
        let is_used = |it: &&OsString| !it.is_empty() && !self.logtostderr;
        let Some(folder) = self.log_dir.as_ref().filter(is_used).map(PathBuf::from) else {
            return Ok(None);
        };
        let mut files = Files {
            stem: folder.join(program),
            mode: self.logfile_mode,
            max_bytes: u64::from(self.max_log_size.max(1)) << 20,
            present: None,
            room: 0,
        };
        let started = fs::create_dir_all(&folder).and_then(|()| files.with_room_for(0).map(drop));
        started.with_context(|| format!("cannot log to {}", folder.display()))?;
        let copied = match self.alsologtostderr {
            true => Level::TRACE,
            false => level_of(self.stderrthreshold),
        };
        let both = Mutex::new(files).and(io::stderr.with_max_level(copied));
        Ok(Some(BoxMakeWriter::new(both)))
    }
}

fn level_of(severity: i32) -> Level {
    match severity {
        ..=0 => Level::TRACE,
        1 => Level::WARN,
        2.. => Level::ERROR,
    }
}

/// The files `PROGRAM.TIME.PID`, to the latest of which `PROGRAM.INFO` links.
struct Files {
    stem: PathBuf,
    mode: u32,
    max_bytes: u64,
    present: Option<File>,
    room: u64,
}

impl Files {
    fn with_room_for(&mut self, len: u64) -> io::Result<&File> {
        let file = match self.present.take().filter(|_| len <= self.room) {
            Some(file) => file,
            None => self.start()?,
        };
        self.room = self.room.saturating_sub(len);
        Ok(self.present.insert(file))
    }

    fn start(&mut self) -> io::Result<File> {
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let time = time.replace(['-', ':', '.', 'Z'], "").replace('T', "-");
        let path = self
            .stem
            .with_extension(format!("{time}.{}", process::id()));
        let file = (File::options()
            .append(true)
            .create_new(true)
            .mode(self.mode))
        .open(&path)?;
        self.room = self.max_bytes;
        // Some file systems have no links, and processes may race for this one.
        let link = self.stem.with_extension("INFO");
        let _ = fs::remove_file(&link);
        let _ = symlink(path.file_name().unwrap_or_default(), link);
        Ok(file)
    }
}

impl Write for Files {
    /// A line that cannot be written is dropped.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = (self.with_room_for(line.len() as u64)).and_then(|mut file| file.write_all(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_file_gives_way_to_another_which_the_link_follows() {
        let folder = tempfile::tempdir().unwrap();
        let mut files = Files {
            stem: folder.path().join("master"),
            mode: 0o600,
            max_bytes: 8,
            present: None,
            room: 0,
        };
        for line in ["one\n", "two\n", "three\n"] {
            files.write_all(line.as_bytes()).unwrap();
        }
        let entries = fs::read_dir(&folder).unwrap();
        let mut paths: Vec<_> = entries.map(|it| it.unwrap().path()).collect();
        paths.sort();
        let texts = paths.iter().map(|it| fs::read_to_string(it).unwrap());
        assert!(texts.eq(["one\ntwo\n", "three\n", "three\n"]));
    }
}
