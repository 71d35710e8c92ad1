//! One SASL exchange. `rsasl` has the mechanisms, and asks here for the users.

use std::sync::Arc;

use log_replica::gateway::Rights;
use rsasl::callback::{Context, Request, SessionCallback, SessionData};
use rsasl::mechanisms::scram::properties::ScramStoredPassword;
use rsasl::prelude::{Mechname, SASLConfig, SASLServer, Session, SessionError};
use rsasl::property::{AuthId, AuthzId, Password};
use rsasl::validate::{Validate, Validation, ValidationError};

use crate::users::{Hash, Secret, Users};

pub(super) const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

struct LoggedIn;

impl Validation for LoggedIn {
    type Value = Rights;
}

struct Directory {
    users: Arc<Users>,
    /// It keeps an unknown user's salt the same from one login to the next.
    seed: [u8; 16],
    /// `None` for PLAIN, which is checked against any of a user's salted passwords.
    hash: Option<Hash>,
}

impl Directory {
    fn secret(&self, name: &str) -> Secret {
        let mut secrets = self.users.get(name).into_iter().flat_map(|user| &user.secrets);
        let found =
            secrets.find(|secret| self.hash.is_none_or(|hash| hash == secret.hash)).cloned();
        found.unwrap_or_else(|| Secret::decoy(self.hash.unwrap_or(Hash::Sha256), &self.seed, name))
    }
}

impl SessionCallback for Directory {
    fn callback(
        &self,
        _: &SessionData,
        context: &Context,
        request: &mut Request,
    ) -> Result<(), SessionError> {
        let Secret { iterations, salt, stored_key, server_key, .. } =
            self.secret(context.get_ref::<AuthId>().unwrap_or_default());
        let stored = ScramStoredPassword::new(iterations, &salt, &stored_key, &server_key);
        request.satisfy::<ScramStoredPassword>(&stored).map(drop)
    }

    /// For SCRAM, this is called only once the proof has been found right.
    fn validate(
        &self,
        _: &SessionData,
        context: &Context,
        validate: &mut Validate<'_>,
    ) -> Result<(), ValidationError> {
        let name = context.get_ref::<AuthId>().unwrap_or_default();
        let is_proven = self.hash.is_some()
            || context
                .get_ref::<Password>()
                .is_some_and(|password| self.secret(name).fits(password));
        let is_as_itself =
            context.get_ref::<AuthzId>().is_none_or(|it| it.is_empty() || it == name);
        if let Some(user) = self.users.get(name).filter(|_| is_proven && is_as_itself) {
            validate.finalize::<LoggedIn>(user.rights.clone());
        }
        Ok(())
    }
}

/// What to send for a token of the client's.
pub(crate) enum Step {
    Challenge(Vec<u8>),
    Accepted(Vec<u8>, Rights),
    Refused,
}

pub(crate) struct Exchange {
    session: Session<LoggedIn>,
    is_scram: bool,
    is_first: bool,
}

impl Exchange {
    /// `None` if there is no such mechanism.
    pub fn start(mechanism: &str, users: Arc<Users>, seed: [u8; 16]) -> Option<Self> {
        let name = MECHANISMS.into_iter().find(|known| *known == mechanism)?;
        let hash = Hash::ALL.into_iter().find(|hash| hash.mechanism() == name);
        let config =
            SASLConfig::builder().with_defaults().with_callback(Directory { users, seed, hash });
        let session =
            SASLServer::new(config.ok()?).start_suggested(Mechname::parse(name.as_bytes()).ok()?);
        Some(Self { session: session.ok()?, is_scram: hash.is_some(), is_first: true })
    }

    /// It may hash a password, which takes milliseconds. Only a challenge may be followed by more.
    pub fn step(&mut self, token: &[u8]) -> Step {
        let is_first = std::mem::take(&mut self.is_first);
        if self.is_scram && !has_whole_attributes(token, is_first) {
            return Step::Refused;
        }
        let mut answer = Vec::new();
        match self.session.step(Some(token), &mut answer) {
            Ok(state) if state.is_running() => Step::Challenge(answer),
            Ok(_) => {
                self.session.validation().map_or(Step::Refused, |it| Step::Accepted(answer, it))
            }
            Err(_) => Step::Refused,
        }
    }
}

/// `rsasl` panics on an attribute that is shorter than `a=`. The first message starts with two fields
/// that may be: whether it binds the channel, and an identity that is usually empty.
fn has_whole_attributes(token: &[u8], is_first: bool) -> bool {
    token.split(|&byte| byte == b',').enumerate().all(|(index, field)| {
        matches!(
            (is_first, index, field),
            (_, _, [_, b'=', ..]) | (true, 0, b"n" | b"y") | (true, 1, b"")
        )
    })
}
