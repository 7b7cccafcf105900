//! YAML whose scalars are as they were written. The library's loader would call the tenant `007`
//! 7, and knows no lines.

use std::{collections::BTreeMap, str::Chars};

use anyhow::{Result, bail, ensure};
use yaml_rust2::{Event, parser::Parser, scanner::TScalarStyle};

const MAX_DEPTH: usize = 8;
const MAX_ALIASED_BYTES: usize = 256;

#[derive(Debug)]
pub(super) struct Node {
    pub(super) line: usize,
    value: Value,
}

#[derive(Debug)]
enum Value {
    Null,
    Text(String),
    List(Vec<Node>),
    /// Keys and values take turns.
    Mapping(Vec<Node>),
}

struct Reader<'a> {
    parser: Parser<Chars<'a>>,
    /// Only texts, so that aliases cannot multiply one another.
    anchors: BTreeMap<usize, String>,
}

/// The documents of `text` that are not empty.
pub(super) fn documents(text: &str) -> Result<Vec<Node>> {
    let mut reader = Reader {
        parser: Parser::new_from_str(text),
        anchors: BTreeMap::new(),
    };
    let mut documents = reader.nodes(0)?;
    documents.retain(|it| !matches!(it.value, Value::Null));
    Ok(documents)
}

impl Reader<'_> {
    /// Reads to the end of the list, mapping or stream that has begun.
    fn nodes(&mut self, depth: usize) -> Result<Vec<Node>> {
        let mut nodes = Vec::new();
        loop {
            let (event, mark) = self.parser.next_token()?;
            let line = mark.line();
            ensure!(depth <= MAX_DEPTH, "line {line} is nested too deeply");
            let value = match event {
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(nodes),
                Event::SequenceStart(..) => Value::List(self.nodes(depth + 1)?),
                Event::MappingStart(..) => Value::Mapping(self.nodes(depth + 1)?),
                Event::Scalar(text, TScalarStyle::Plain, ..) if is_null(&text) => Value::Null,
                Event::Scalar(text, _, anchor, _) => {
                    if anchor != 0 && text.len() <= MAX_ALIASED_BYTES {
                        self.anchors.insert(anchor, text.clone());
                    }
                    Value::Text(text)
                }
                Event::Alias(anchor) => match self.anchors.get(&anchor) {
                    Some(text) => Value::Text(text.clone()),
                    None => bail!("line {line}: an alias may stand only for one short value"),
                },
                _ => continue,
            };
            nodes.push(Node { line, value });
        }
    }
}

impl Node {
    pub(super) fn text(&self, what: &str) -> Result<&str> {
        match &self.value {
            Value::Text(text) if !text.is_empty() => Ok(text),
            Value::Text(_) | Value::Null => bail!("line {}: {what} is empty", self.line),
            _ => bail!("line {}: {what} must be one value", self.line),
        }
    }

    pub(super) fn list(&self, what: &str) -> Result<&[Self]> {
        match &self.value {
            Value::List(items) => Ok(items),
            Value::Null => Ok(&[]),
            _ => bail!("line {}: {what} must be a list", self.line),
        }
    }

    /// The values of a mapping that has these two keys, in any letter case, and no other.
    pub(super) fn fields(&self, names: [&str; 2]) -> Result<[&Self; 2]> {
        let expected = || format!("expected `{}:` and `{}:`", names[0], names[1]);
        let Value::Mapping(nodes) = &self.value else {
            bail!("line {}: {}", self.line, expected());
        };
        let mut found = [None; 2];
        for [key, value] in nodes.as_chunks().0 {
            let (line, key) = (key.line, key.text("a key")?);
            let Some(at) = names.iter().position(|it| it.eq_ignore_ascii_case(key)) else {
                bail!("line {line}: {}, not {key:?}", expected());
            };
            ensure!(
                found[at].replace(value).is_none(),
                "line {line}: {key:?} is there twice"
            );
        }
        match found {
            [Some(first), Some(second)] => Ok([first, second]),
            _ => bail!("line {}: {}, and one is missing", self.line, expected()),
        }
    }
}

fn is_null(text: &str) -> bool {
    matches!(text, "" | "~" | "null" | "Null" | "NULL")
}
