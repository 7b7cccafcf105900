//! What the master infers of servers' prompts from their calls.

mod call;
mod history;
mod ranks;
mod table;

pub(crate) use self::call::{CallKind, CallPosition, ResolvedKeys, Role};
pub(crate) use self::history::CallHistory;
pub(crate) use self::ranks::{Choice, RankGets, RankLookup, RankPuts, Shape};
pub(crate) use self::table::{Prompt, PromptId, Prompts};
