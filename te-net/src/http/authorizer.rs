use hyper::{
    Request, Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, ORIGIN, WWW_AUTHENTICATE},
};

use crate::{
    Admission,
    auth::digest::{ADVICE, Verifier},
};

/// Asks the callers of private routes for any cluster secret, and keeps other sites' pages from
/// acting through an operator's browser.
#[derive(Debug)]
pub struct Authorizer(Option<Verifier>);

impl Authorizer {
    /// For a port with this `admission`.
    pub fn new(admission: &Admission) -> Self {
        Self(admission.secret.clone().map(Verifier::new))
    }

    /// The answer to `request`, if it may not reach its route.
    pub fn refusal<B>(&self, request: &Request<B>) -> Option<Response<String>> {
        let (method, headers) = (request.method(), request.headers());
        let answer = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok());
        if let Some(verifier) = &self.0
            && let Err(challenge) =
                verifier.check(method.as_str(), &request.uri().to_string(), answer)
        {
            let mut refusal = plain_text(StatusCode::UNAUTHORIZED, ADVICE);
            let header = challenge.header.try_into().ok();
            (refusal.headers_mut()).extend(header.map(|it| (WWW_AUTHENTICATE, it)));
            return Some(refusal);
        }
        // A browser answers challenges by itself once it has the secret. It also names the page
        // behind each POST, and the status page makes none.
        (!method.is_safe() && headers.contains_key(ORIGIN)).then(|| {
            plain_text(
                StatusCode::FORBIDDEN,
                "A web page may not change the store.\n",
            )
        })
    }
}

fn plain_text(status: StatusCode, text: &str) -> Response<String> {
    let mut response = Response::new(text.to_owned());
    *response.status_mut() = status;
    let content_type = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}
