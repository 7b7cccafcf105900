//! A trace for those who have none.

use fastrand::Rng;

use super::trace::Prompt;

const OPEN_CONVERSATIONS: usize = 200;
const MAX_BLOCKS: usize = 200;

/// Chats that share one system block, and whose every turn extends the one before.
/// The same count always gives the same trace.
pub(super) fn conversations(requests: usize) -> Vec<Prompt> {
    let mut rng = Rng::with_seed(0);
    let mut new_ids = 1..;
    let mut open = vec![vec![0]; OPEN_CONVERSATIONS];
    let turn = |_| {
        let chat = &mut open[rng.usize(..OPEN_CONVERSATIONS)];
        if rng.bool() || chat.len() > MAX_BLOCKS {
            chat.truncate(1);
        }
        chat.extend(new_ids.by_ref().take(rng.usize(1..=24)));
        chat.clone()
    };
    (0..requests).map(turn).collect()
}
