use std::collections::BTreeSet;

use crate::{Fence, LinkToken};

/// The link tokens that a target has fenced.
///
/// It remembers [`LIMIT`](Self::LIMIT) single tokens. Past that it trades the least of them for a
/// fence on everything up to it: fencing too much only sends a link's owner for a new token. So
/// after any [`add`](Self::add), test every link against [`contains`](Self::contains).
#[derive(Debug, Default)]
pub struct FencedTokens {
    below: Option<LinkToken>,
    tokens: BTreeSet<LinkToken>,
}

impl FencedTokens {
    /// How many single tokens are remembered.
    pub const LIMIT: usize = 1 << 16;

    /// Fences the tokens that `fence` names.
    pub fn add(&mut self, fence: Fence) {
        match fence {
            Fence::Token(token) if self.contains(Some(token)) => {}
            Fence::Token(token) => {
                self.tokens.insert(token);
                if self.tokens.len() > Self::LIMIT {
                    self.tokens.pop_first();
                    self.below = self.tokens.first().copied();
                }
            }
            Fence::Below(token) => {
                self.below = self.below.max(Some(token));
                self.tokens = self.tokens.split_off(&token);
            }
        }
    }

    /// Whether a link opened under `token` is fenced.
    pub fn contains(&self, token: Option<LinkToken>) -> bool {
        token.is_some_and(|token| Some(token) < self.below || self.tokens.contains(&token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(epoch: u64, serial: u64) -> LinkToken {
        LinkToken { epoch, serial }
    }

    #[test]
    fn a_fence_is_never_lifted() {
        let mut fenced = FencedTokens::default();
        fenced.add(Fence::Token(token(5, 7)));
        fenced.add(Fence::Below(token(5, 0)));
        fenced.add(Fence::Below(token(2, 0)));
        assert!(fenced.contains(Some(token(4, u64::MAX))) && fenced.contains(Some(token(5, 7))));
        assert!(!fenced.contains(Some(token(5, 0))) && !fenced.contains(None));
    }

    #[test]
    fn past_the_limit_old_tokens_stay_fenced() {
        let mut fenced = FencedTokens::default();
        let serials = (0..FencedTokens::LIMIT as u64 + 10).map(|n| 2 * n);
        serials
            .clone()
            .for_each(|serial| fenced.add(Fence::Token(token(1, serial))));

        assert_eq!(fenced.tokens.len(), FencedTokens::LIMIT);
        assert!(
            serials
                .into_iter()
                .all(|serial| fenced.contains(Some(token(1, serial))))
        );
        assert!(!fenced.contains(Some(token(1, 101))));
    }
}
