//! The FAST '25 traces: JSON Lines, one request each.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use lzma_rust2::XzReader;
use serde_json::Value;

/// The blocks of one request. Equal ids mean equal prefixes.
pub(super) type Prompt = Vec<u64>;

const MAX_LINE_BYTES: u64 = 4 << 20;
const MAX_BLOCKS: usize = 1 << 16;
const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";
/// A header may ask for a dictionary of 4 GiB, where `xz -9` uses 64 MiB.
const MAX_XZ_KIB: u32 = 1 << 20;

/// The first `limit` requests of the file, which may be compressed with xz.
pub(super) fn read(path: &Path, limit: usize) -> Result<Vec<Prompt>> {
    let prompts = File::open(path)
        .map_err(Into::into)
        .and_then(|file| unpack(BufReader::new(file), limit));
    prompts.with_context(|| format!("cannot read the trace {}", path.display()))
}

fn unpack(mut file: impl BufRead, limit: usize) -> Result<Vec<Prompt>> {
    if !file.fill_buf()?.starts_with(XZ_MAGIC) {
        return parse(file, limit);
    }
    let text = XzReader::new_mem_limit(file, true, MAX_XZ_KIB);
    parse(BufReader::new(text), limit)
}

pub(crate) fn parse(mut reader: impl BufRead, limit: usize) -> Result<Vec<Prompt>> {
    let mut prompts = Vec::new();
    for number in 1_u64.. {
        let place = || format!("line {number}");
        let mut line = String::new();
        let len = reader
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_line(&mut line)
            .with_context(place)?;
        ensure!(
            (len as u64) < MAX_LINE_BYTES,
            "{}: longer than {MAX_LINE_BYTES} bytes",
            place()
        );
        // Files that were joined keep their byte order marks.
        let line = line.trim_start_matches('\u{feff}').trim_end();
        if !line.is_empty() {
            prompts.push(parse_line(line).with_context(place)?);
        }
        if len == 0 || prompts.len() == limit {
            break;
        }
    }
    ensure!(
        prompts.iter().any(|prompt| !prompt.is_empty()),
        "it holds no request with blocks"
    );
    Ok(prompts)
}

fn parse_line(line: &str) -> Result<Prompt> {
    let request = serde_json::from_str(line)
        .map_err(|error| anyhow!("not one whole JSON object (column {})", error.column()))?;
    let Value::Object(fields) = request else {
        bail!("not a JSON object; each line holds one request");
    };
    let mut named = fields
        .iter()
        .filter(|(name, _)| name.eq_ignore_ascii_case("hash_ids"));
    let (_, ids) = named.next().context("`hash_ids` is missing")?;
    ensure!(
        named.next().is_none(),
        "`hash_ids` is there twice, in different letter case"
    );
    let ids = ids.as_array().context("`hash_ids` is not a list")?;
    ensure!(ids.len() <= MAX_BLOCKS, "more than {MAX_BLOCKS} blocks");
    let parse_id = |id: &Value| {
        id.as_u64()
            .with_context(|| format!("the hash id {id} is not a whole number from 0 up"))
    };
    ids.iter().map(parse_id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let text = "\u{feff}{\"hash_ids\": [1, 2]}\r\n\r\n  \r\n{\"Hash_IDs\": [], \"x\": 0}\r\n{\"hash_ids\": [3]}";
        assert_eq!(
            parse(text.as_bytes(), usize::MAX).unwrap(),
            [vec![1, 2], vec![], vec![3]]
        );
        assert_eq!(parse(text.as_bytes(), 1).unwrap(), [[1, 2]]);
    }

    #[test]
    fn joined_xz_files_are_read_and_a_cut_one_is_refused() {
        let xz = b"\xfd7zXZ\0\0\x01i\x22\xde6\x02\0!\x01\x16\0\0\0t/\xe5\xa3\x01\0\x14{\x22h\
            ash_ids\x22:\x20[1,\x202]}\x0a\0\0\0\0v\xb6\xfeE\0\x01)\x15+\xce\x1d\x09\x90\
            B\x99\x0d\x01\0\0\0\0\x01YZ";
        let prompts = unpack(&xz.repeat(2)[..], usize::MAX).unwrap();
        assert_eq!(prompts, [[1, 2], [1, 2]]);
        assert!(unpack(&xz[..xz.len() - 20], usize::MAX).is_err());
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (line, cause) in [
            (&b"{\"hash_ids\": [1"[..], "not one whole JSON object"),
            (b"[1]", "not a JSON object"),
            (b"{}", "`hash_ids` is missing"),
            (b"{\"hash_ids\": [-1]}", "the hash id -1"),
            (b"\xff\xfe{\0", "UTF-8"),
        ] {
            let text = [b"{\"hash_ids\": [1]}\n\n", line].concat();
            let error = format!("{:#}", parse(&text[..], usize::MAX).unwrap_err());
            assert!(
                error.starts_with("line 3: ") && error.contains(cause),
                "{error}"
            );
        }
    }
}
