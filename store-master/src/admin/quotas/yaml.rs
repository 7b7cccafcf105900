//! YAML whose scalars are as they were written. The library's loader would call the tenant `007`
//! 7, and knows no lines.

use std::{collections::BTreeMap, str::Chars};

use yaml_rust2::{Event, parser::Parser, scanner::TScalarStyle};

use crate::admin::error::PolicyError;

type Result<T> = std::result::Result<T, PolicyError>;

const MAX_DEPTH: usize = 8;
const MAX_ALIASED_BYTES: usize = 256;

#[derive(Debug)]
pub(super) struct Node {
    line: usize,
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
            let (event, mark) = (self.parser.next_token())
                .map_err(|it| PolicyError::invalid(it.marker().line(), it.info()))?;
            let line = mark.line();
            if depth > MAX_DEPTH {
                return Err(PolicyError::invalid(line, "it is nested too deeply"));
            }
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
                Event::Alias(anchor) => {
                    let reason = "an alias may stand only for one short value";
                    let text = self.anchors.get(&anchor).cloned();
                    Value::Text(text.ok_or_else(|| PolicyError::invalid(line, reason))?)
                }
                _ => continue,
            };
            nodes.push(Node { line, value });
        }
    }
}

impl Node {
    pub(super) fn error(&self, reason: String) -> PolicyError {
        PolicyError::invalid(self.line, reason)
    }

    pub(super) fn text(&self, what: &str) -> Result<&str> {
        match &self.value {
            Value::Text(text) if !text.is_empty() => Ok(text),
            Value::Text(_) | Value::Null => Err(self.error(format!("{what} is empty"))),
            _ => Err(self.error(format!("{what} must be one value"))),
        }
    }

    pub(super) fn list(&self, what: &str) -> Result<&[Self]> {
        match &self.value {
            Value::List(items) => Ok(items),
            Value::Null => Ok(&[]),
            _ => Err(self.error(format!("{what} must be a list"))),
        }
    }

    /// The values of a mapping that has these two keys, in any letter case, and no other.
    pub(super) fn fields(&self, names: [&str; 2]) -> Result<[&Self; 2]> {
        let expected = || format!("expected `{}:` and `{}:`", names[0], names[1]);
        let Value::Mapping(nodes) = &self.value else {
            return Err(self.error(expected()));
        };
        let mut found = [None; 2];
        for [key, value] in nodes.as_chunks().0 {
            let name = key.text("a key")?;
            let Some(at) = names.iter().position(|it| it.eq_ignore_ascii_case(name)) else {
                return Err(key.error(format!("{}, not {name:?}", expected())));
            };
            if found[at].replace(value).is_some() {
                return Err(key.error(format!("{name:?} is there twice")));
            }
        }
        match found {
            [Some(first), Some(second)] => Ok([first, second]),
            _ => Err(self.error(expected() + ", and one is missing")),
        }
    }
}

fn is_null(text: &str) -> bool {
    matches!(text, "" | "~" | "null" | "Null" | "NULL")
}
