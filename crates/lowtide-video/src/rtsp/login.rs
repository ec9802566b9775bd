//! Basic and digest authentication, which ends for good at the first refusal.
//!
//! Cameras lock an address out after a handful of failed logins, so a wrong password is never tried again. It is known to
//! be wrong when the answer to a challenge that has just come is refused. A refusal of an answer to an older challenge,
//! or one that is marked as stale, means only that the camera has changed its nonce.

use std::cell::Cell;

use http_auth::{ChallengeRef, PasswordClient, PasswordParams};
use lowtide_error::{Error, Result, ensure, error};

use super::message::Response;
use crate::address::Camera;

const UNAUTHORIZED: u16 = 401;
const FORBIDDEN: u16 = 403;
/// Of the nonces in a row that may be stale as soon as they are given.
const MAX_STALE: usize = 2;

/// The state of one connection.
pub(super) struct Login<'a> {
    camera: &'a Camera,
    /// It outlasts the connection, so that the feed makes no other.
    is_refused: &'a Cell<bool>,
    client: Option<PasswordClient>,
    /// The number of the first request that answered the present challenge.
    first_answer: u32,
    /// The challenges since a request last got through.
    challenges: usize,
}

impl<'a> Login<'a> {
    pub fn new(camera: &'a Camera, is_refused: &'a Cell<bool>) -> Self {
        Self { camera, is_refused, client: None, first_answer: 0, challenges: 0 }
    }

    /// The value of a request's `Authorization` header, once the camera has asked for one.
    pub fn authorization(&mut self, method: &str, uri: &str) -> Result<Option<String>> {
        let (Some(client), Some((username, password))) = (&mut self.client, &self.camera.credentials) else {
            return Ok(None);
        };
        let answer = client.respond(&PasswordParams { username, password, uri, method, body: Some(&[]) });
        answer.map(Some).map_err(|_| self.refuse("the user name has characters that the camera cannot take"))
    }

    /// Takes each response, and tells whether it is a challenge, which the request with `next_number` must answer.
    pub fn is_challenged(&mut self, response: &Response, next_number: u32) -> Result<bool> {
        const WRONG: &str = "the camera refused the user name or password";
        // A request that was on its way when the last challenge came says nothing of the answer to it.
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
