use std::{fmt, str::FromStr, sync::Arc};

use subtle::ConstantTimeEq;

/// An HTTP bearer token, as Mooncake's metadata server asks for. `Debug` does not show it.
///
/// Unlike a [`Secret`](crate::auth::Secret), it travels with each request.
#[derive(Clone)]
pub struct Token(Arc<str>);

/// Text that cannot be a [`Token`]. It is not quoted.
#[derive(Debug, thiserror::Error)]
#[error("a token is one line of printable ASCII")]
#[non_exhaustive]
pub struct UnfitToken;

impl Token {
    /// The value of the `Authorization` header that shows it.
    pub fn authorization(&self) -> String {
        format!("Bearer {}", self.0)
    }

    /// Whether that header shows it.
    pub fn is_shown_by(&self, authorization: &str) -> bool {
        authorization
            .split_once(' ')
            .is_some_and(|(scheme, shown)| {
                let is_same = shown.trim().as_bytes().ct_eq(self.0.as_bytes());
                scheme.eq_ignore_ascii_case("bearer") && is_same.into()
            })
    }
}

/// White space at either end is no part of it.
impl FromStr for Token {
    type Err = UnfitToken;

    fn from_str(text: &str) -> Result<Self, UnfitToken> {
        let text = text.trim();
        let is_fit = !text.is_empty() && text.bytes().all(|it| matches!(it, b' '..=b'~'));
        is_fit.then(|| Self(text.into())).ok_or(UnfitToken)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
