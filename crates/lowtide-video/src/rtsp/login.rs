//! Answers a camera's basic or digest authentication, and gives up for good at the first refusal.
//!
//! Cameras lock an address out after a handful of failed logins, so a wrong password is never tried again. A password
//! is known to be wrong when the camera refuses the answer to its newest challenge. If it refuses an answer to an older
//! challenge, or marks its refusal as stale, then it has only changed its nonce.

use std::cell::Cell;

use http_auth::{ChallengeRef, PasswordClient, PasswordParams};
use lowtide_error::{Error, Result, ensure, error};

use super::message::Response;
use crate::address::Camera;

const UNAUTHORIZED: u16 = 401;
const FORBIDDEN: u16 = 403;
/// The most nonces in a row that a camera may declare stale as soon as it has issued them.
const MAX_STALE: usize = 2;

/// The authentication state of one connection.
pub(super) struct Login<'a> {
    camera: &'a Camera,
    /// This is set when the password is refused. It outlives the connection, so that the feed does not reconnect.
    is_refused: &'a Cell<bool>,
    client: Option<PasswordClient>,
    /// The `CSeq` number of the first request that answered the current challenge.
    first_answer: u32,
    /// The number of challenges since a request last succeeded.
    challenges: usize,
}

impl<'a> Login<'a> {
    pub fn new(camera: &'a Camera, is_refused: &'a Cell<bool>) -> Self {
        Self { camera, is_refused, client: None, first_answer: 0, challenges: 0 }
    }

    /// Returns the value of a request's `Authorization` header, once the camera has asked for one.
    pub fn authorization(&mut self, method: &str, uri: &str) -> Result<Option<String>> {
        let (Some(client), Some((username, password))) = (&mut self.client, &self.camera.credentials) else {
            return Ok(None);
        };
        let answer = client.respond(&PasswordParams { username, password, uri, method, body: Some(&[]) });
        answer.map(Some).map_err(|_| self.refuse("the user name has characters that the camera cannot take"))
    }

    /// Examines a response, and returns whether it is a new challenge. If so, the request whose `CSeq` is `next_number`
    /// will be the first to answer it.
    pub fn is_challenged(&mut self, response: &Response, next_number: u32) -> Result<bool> {
        const WRONG: &str = "the camera refused the user name or password";
        // A request that was sent before the latest challenge arrived says nothing about whether the password is right.
        if response
            .header("CSeq")
            .and_then(|number| number.parse().ok())
            .is_some_and(|n: u32| (1..self.first_answer).contains(&n))
        {
            return Ok(false);
        }
        match response.status {
            UNAUTHORIZED => {}
            FORBIDDEN if self.challenges > 0 => {
                return Err(self.refuse(&format!("{WRONG} (403), or this user may not watch")));
            }
            _ => {
                self.challenges = 0;
                return Ok(false);
            }
        }
        if self.camera.credentials.is_none() {
            self.is_refused.set(true);
            return Err(error!(
                Feed,
                "the camera wants a user name and password (401). Write rtsp://user:password@host/path"
            ));
        }
        let lists = response.headers("WWW-Authenticate").filter_map(|text| http_auth::parse_challenges(text).ok());
        let challenges: Vec<ChallengeRef> = lists.flatten().collect();
        if self.challenges > 0 && !challenges.iter().any(is_stale) {
            return Err(self.refuse(&format!("{WRONG} (401)")));
        }
        ensure!(
            self.challenges <= MAX_STALE,
            Feed,
            "the camera calls each nonce stale as soon as it has given it (401)"
        );
        // Digest authentication is preferred, since basic authentication shows the password to the network.
        let client =
            challenges.iter().fold(PasswordClient::builder(), |builder, challenge| builder.challenge(challenge));
        let unknown = |_| self.refuse(&format!("{WRONG} (401), and offers neither basic nor digest authentication"));
        self.client = Some(client.build().map_err(unknown)?);
        (self.first_answer, self.challenges) = (next_number, self.challenges + 1);
        Ok(true)
    }

    fn refuse(&mut self, cause: &str) -> Error {
        self.is_refused.set(true);
        self.client = None;
        error!(Feed, "{cause}. lowtide does not try again, since cameras lock out those who do")
            .with_remedy("Check the user name and password, and open the feed again")
    }
}

fn is_stale(challenge: &ChallengeRef) -> bool {
    let mut parameters = challenge.params.iter();
    parameters
        .any(|(name, value)| name.eq_ignore_ascii_case("stale") && value.as_escaped().eq_ignore_ascii_case("true"))
}
