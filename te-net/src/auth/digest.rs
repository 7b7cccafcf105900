//! The secret as the password of HTTP Digest (RFC 7616) with SHA-256, which curl and browsers speak.
//!
//! It proves the caller to the server, and not the reverse. The user's name may be anything.

use std::{
    collections::HashSet,
    io, mem,
    time::{Duration, Instant},
};

use http_auth::ChallengeParser;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{Secret, random};

/// What to tell a caller along with a challenge.
pub const ADVICE: &str = "This route requires the cluster secret, as the password of HTTP Digest: \
    curl --digest --user kvferry …\n";

const REALM: &str = "kvferry";

/// A nonce is given out for this long or until it has this many answers, and then taken for as long again.
const NONCE_LIFETIME: Duration = Duration::from_secs(300);
const MAX_ANSWERS: usize = 1 << 16;

/// The server's side. It takes each answer once.
#[derive(Debug)]
pub struct Verifier {
    secret: Secret,
    /// The present one, and the one before.
    nonces: Mutex<[Option<Nonce>; 2]>,
}

#[derive(Debug)]
struct Nonce {
    text: String,
    born: Instant,
    answers: HashSet<String>,
}

/// A request that is to get status 401.
#[derive(Debug)]
#[non_exhaustive]
pub struct Challenge {
    /// The value of its `WWW-Authenticate` header.
    pub header: String,
}

impl Verifier {
    /// One that takes answers made with `secret`.
    pub fn new(secret: Secret) -> Self {
        Self {
            secret,
            nonces: Mutex::default(),
        }
    }

    /// Judges a request by its method, its path and query, and its `Authorization` header.
    pub fn check(
        &self,
        method: &str,
        target: &str,
        authorization: Option<&str>,
    ) -> Result<(), Challenge> {
        self.check_at(Instant::now(), method, target, authorization)
    }

    fn check_at(
        &self,
        now: Instant,
        method: &str,
        target: &str,
        authorization: Option<&str>,
    ) -> Result<(), Challenge> {
        let proven = authorization.and_then(|header| self.verify(method, target, header));
        let mut nonces = self.nonces.lock();
        let [present, earlier] = &mut *nonces;
        if present
            .as_ref()
            .is_none_or(|it| now >= it.born + NONCE_LIFETIME || it.is_full())
        {
            *earlier = mem::replace(present, Nonce::new(now).ok());
        }
        earlier.take_if(|it| {
            now >= it.born + 2 * NONCE_LIFETIME || it.answers.len() >= 2 * MAX_ANSWERS
        });

        // Tells a browser to answer again without asking its user.
        let is_stale = proven.is_some();
        if let Some((text, answer)) = proven
            && let Some(nonce) = nonces.iter_mut().flatten().find(|it| it.text == text)
            && nonce.answers.insert(answer)
        {
            return Ok(());
        }
        let nonce = nonces[0].as_ref().map_or("", |it| &it.text);
        Err(Challenge {
            header: format!(
                "Digest realm=\"{REALM}\", qop=\"auth\", algorithm=SHA-256, \
                 nonce=\"{nonce}\", stale={is_stale}"
            ),
        })
    }

    /// The nonce and the answer, if that is the right one for this request.
    fn verify(&self, method: &str, target: &str, header: &str) -> Option<(String, String)> {
        let names = ["username", "nonce", "nc", "cnonce", "response"];
        let [user, nonce, count, cnonce, shown] = parameters(header, names)?;
        let right = digest(
            &self.secret,
            &user,
            [&nonce, &count, &cnonce],
            method,
            target,
        );
        bool::from(right.as_bytes().ct_eq(shown.as_bytes())).then_some((nonce, right))
    }
}

impl Nonce {
    fn new(now: Instant) -> io::Result<Self> {
        Ok(Self {
            text: hex::encode(random::<16>()?),
            born: now,
            answers: HashSet::new(),
        })
    }

    fn is_full(&self) -> bool {
        self.answers.len() >= MAX_ANSWERS
    }
}

/// The client's side. After one challenge, its requests need no round trip of their own.
#[derive(Debug)]
pub struct Prover {
    secret: Secret,
    nonce: Mutex<Option<String>>,
}

impl Prover {
    /// One that answers with `secret`.
    pub fn new(secret: Secret) -> Self {
        Self {
            secret,
            nonce: Mutex::default(),
        }
    }

    /// Takes in the `WWW-Authenticate` header of a refusal.
    pub fn hear(&self, challenge: &str) {
        let nonce = parameters(challenge, ["nonce"]).map(|[nonce]| nonce);
        *self.nonce.lock() = nonce.filter(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit()));
    }

    /// The `Authorization` header for one request, once a challenge was heard. `target` is its path
    /// and query, percent-encoded.
    pub fn authorization(&self, method: &str, target: &str) -> Option<String> {
        let nonce = self.nonce.lock().clone()?;
        let (count, cnonce) = ("00000001", hex::encode(random::<16>().ok()?));
        let answer = digest(
            &self.secret,
            REALM,
            [&nonce, count, &cnonce],
            method,
            target,
        );
        Some(format!(
            "Digest username=\"{REALM}\", realm=\"{REALM}\", uri=\"{target}\", algorithm=SHA-256, \
             qop=auth, nonce=\"{nonce}\", nc={count}, cnonce=\"{cnonce}\", response=\"{answer}\""
        ))
    }
}

fn digest(
    secret: &Secret,
    user: &str,
    [nonce, count, cnonce]: [&str; 3],
    method: &str,
    target: &str,
) -> String {
    let hash = |parts: &[&str]| hex::encode(Sha256::digest(parts.join(":")));
    let (caller, request) = (hash(&[user, REALM, secret.text()]), hash(&[method, target]));
    hash(&[&caller, nonce, count, cnonce, "auth", &request])
}

fn parameters<const N: usize>(header: &str, names: [&str; N]) -> Option<[String; N]> {
    let parsed = ChallengeParser::new(header).next()?.ok()?;
    let value_of = |name| {
        let (_, value) = parsed
            .params
            .iter()
            .find(|(it, _)| it.eq_ignore_ascii_case(name))?;
        Some(value.to_unescaped())
    };
    let values: Option<Vec<_>> = names.into_iter().map(value_of).collect();
    values?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(verifiers: &str, provers: &str) -> (Verifier, Prover) {
        let secret = |letter: &str| Secret::new(&letter.repeat(16)).unwrap();
        let (verifier, prover) = (
            Verifier::new(secret(verifiers)),
            Prover::new(secret(provers)),
        );
        prover.hear(&verifier.check("GET", "/", None).unwrap_err().header);
        (verifier, prover)
    }

    #[test]
    fn an_answer_opens_one_request_at_one_verifier_once() {
        let (verifier, prover) = pair("a", "a");
        let answer = prover.authorization("GET", "/keys?a=1");
        let opens = |verifier: &Verifier, method, target| {
            verifier.check(method, target, answer.as_deref()).is_ok()
        };
        assert!(!opens(&verifier, "DELETE", "/keys?a=1") && !opens(&verifier, "GET", "/keys?a=2"));
        assert!(!opens(&pair("a", "a").0, "GET", "/keys?a=1"));
        assert!(opens(&verifier, "GET", "/keys?a=1"));
        assert!(!opens(&verifier, "GET", "/keys?a=1"));

        let (verifier, prover) = pair("a", "b");
        let refusal = verifier.check("GET", "/", prover.authorization("GET", "/").as_deref());
        assert!(refusal.unwrap_err().header.ends_with("stale=false"));
    }

    #[test]
    fn a_nonce_outlasts_its_successors_birth_and_then_goes_stale() {
        let (verifier, prover) = pair("a", "a");
        let start = Instant::now();
        let ask = |age| {
            verifier.check_at(
                start + age,
                "GET",
                "/",
                prover.authorization("GET", "/").as_deref(),
            )
        };
        ask(NONCE_LIFETIME).unwrap();
        let challenge = ask(2 * NONCE_LIFETIME).unwrap_err().header;
        assert!(challenge.ends_with("stale=true"));
        prover.hear(&challenge);
        ask(2 * NONCE_LIFETIME).unwrap();
    }
}
