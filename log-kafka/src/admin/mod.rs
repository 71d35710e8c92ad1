//! What admin clients ask about topics. Any node answers.

mod configs;
mod topics;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use log_replica::gateway::{Mode, Topic, Use};
use log_replica::{Error, ErrorKind};

pub(crate) use self::configs::{alter_configs, describe_configs, replace_configs};
pub(crate) use self::topics::{create_partitions, create_topics, delete_topics};
use crate::call::Call;
use crate::code::{Code, Failure, Outcome};

fn mode(validate_only: bool) -> Mode {
    if validate_only { Mode::Check } else { Mode::Apply }
}

/// For an error of the catalog. `invalid` stands for a change that it does not allow.
fn refusal(error: Error, invalid: Code) -> Failure {
    let code = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::TooLarge => invalid,
        ErrorKind::Conflict => Code::TOPIC_ALREADY_EXISTS,
        ErrorKind::NotALog => Code::UNKNOWN_TOPIC_OR_PARTITION,
        _ => Code::REQUEST_TIMED_OUT,
    };
    code.because(error)
}

/// Brings this node's catalog up to date, so that a topic which it lacks is really missing.
async fn catch_up(call: &Call<'_>) -> Outcome<()> {
    call.session.catch_up().await.map_err(|error| refusal(error, Code::INVALID_REQUEST))
}

fn existing(call: &Call<'_>, wanted: Use, name: &str) -> Outcome<Arc<Topic>> {
    call.topic(wanted, name).map_err(|failure| match failure.message {
        None => failure.code.because(format!("there is no topic {name:?}")),
        Some(_) => failure,
    })
}

/// The first item with each key, and a refusal if the request has more with that key.
fn distinct<T, K: Eq + Hash>(items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<(T, Outcome<()>)> {
    let (mut places, mut firsts) = (HashMap::new(), Vec::<(T, Outcome<()>)>::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(firsts.len());
        match firsts.get_mut(place) {
            Some(first) => first.1 = Err(Code::INVALID_REQUEST.because("it is named twice")),
            None => firsts.push((item, Ok(()))),
        }
    }
    firsts
}
