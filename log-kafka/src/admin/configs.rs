//! `DescribeConfigs`, `AlterConfigs` and `IncrementalAlterConfigs`.

use log_replica::gateway::{Mode, Shape, Use, check_name};
use log_replica::{Error, ErrorKind};

use super::{catch_up, distinct, existing, mode, refusal};
use crate::call::{Call, broker_id};
use crate::code::{Code, Failure, Outcome};
use crate::messages::*;
use crate::settings::{Configs, Key, ValueType};

/// The kinds of resources.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;

/// Where a value comes from.
const FROM_TOPIC: i8 = 1;
const FROM_BROKER: i8 = 4;
const FROM_DEFAULT: i8 = 5;

/// The operations of a change.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

fn entry(name: &str, value: String, value_type: ValueType, source: i8) -> DescribedConfig {
    DescribedConfig {
        name: name.into(),
        value,
        source,
        value_type: value_type as i8,
        ..Default::default()
    }
}

/// Every setting of a topic that has an effect.
pub(super) fn entries(call: &Call<'_>, shape: &Shape) -> Vec<DescribedConfig> {
    let (configs, limits) = (Configs::of(shape), call.session.limits());
    let describe = |key: &Key| {
        let (value, source) = match configs.get(*key) {
            Some(value) => (value, FROM_TOPIC),
            None => (key.default(shape, &limits), FROM_DEFAULT),
        };
        entry(key.name(), key.show(value), key.value_type(), source)
    };
    Key::ALL.iter().map(describe).collect()
}

/// What a new topic gets, under the names that a Kafka broker has for that.
fn node_entries(call: &Call<'_>) -> Vec<DescribedConfig> {
    let (session, defaults) = (call.session, call.session.topic_defaults());
    let number = |name, value: u32| entry(name, value.to_string(), ValueType::Int, FROM_BROKER);
    let creates = session.creates_topics_on_first_use().to_string();
    let mut all = vec![
        entry("auto.create.topics.enable", creates, ValueType::Boolean, FROM_BROKER),
        number("default.replication.factor", defaults.replicas.unwrap_or(1)),
        number("node.id", broker_id(session.node_id()).cast_unsigned()),
        number("num.partitions", defaults.partitions.unwrap_or(1)),
    ];
    all.extend(Key::ALL.iter().zip(entries(call, &defaults)).map(|(key, entry)| DescribedConfig {
        name: key.broker_name().into(),
        source: if entry.source == FROM_TOPIC { FROM_BROKER } else { FROM_DEFAULT },
        ..entry
    }));
    all.into_iter().map(|entry| DescribedConfig { is_read_only: true, ..entry }).collect()
}

fn describe(call: &Call<'_>, kind: i8, name: &str) -> Outcome<Vec<DescribedConfig>> {
    match kind {
        TOPIC => {
            check_name(name).map_err(|error| Code::INVALID_TOPIC.because(error))?;
            Ok(entries(call, &Shape::of(&existing(call, Use::Look, name)?.label)))
        }
        // These would be the settings that were changed for all brokers while they ran.
        BROKER if name.is_empty() => Ok(Vec::new()),
        BROKER if name == call.session.node_id().to_string() => Ok(node_entries(call)),
        BROKER => Err(Code::INVALID_REQUEST.because("a node describes only its own settings")),
        _ => Err(Code::INVALID_REQUEST.because("only topics and brokers have settings here")),
    }
}

pub(crate) async fn describe_configs(
    call: &Call<'_>,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let has_topics = request.resources.iter().any(|it| it.kind == TOPIC);
    let is_current = if has_topics { catch_up(call).await } else { Ok(()) };
    let mut response = DescribeConfigsResponse::default();
    for (asked, _) in distinct(request.resources, |it| (it.kind, it.name.clone())) {
        let ResourceToDescribe { kind, name, keys } = asked;
        let (mut configs, Failure { code, message }) =
            match is_current.clone().and_then(|()| describe(call, kind, &name)) {
                Ok(configs) => (configs, Failure::default()),
                Err(failure) => (Vec::new(), failure),
            };
        configs.retain(|it| {
            keys.as_ref().is_none_or(|keys| keys.is_empty() || keys.contains(&it.name))
        });
        for config in configs.iter_mut().filter(|_| request.include_synonyms) {
            let (name, value) = (config.name.clone(), config.value.clone());
            config.synonyms.push(Synonym { name, value, source: config.source });
        }
        response.resources.push(DescribedResource { error: code, message, kind, name, configs });
    }
    response
}

/// Whatever the request does not name goes back to its default.
pub(crate) async fn replace_configs(
    call: &Call<'_>,
    request: AlterConfigsRequest,
) -> AlterConfigsResponse {
    let as_changes = |ResourceToReplace { kind, name, configs }| {
        let set = |NewConfig { name, value }| ConfigChange { name, operation: SET, value };
        ResourceToAlter { kind, name, changes: configs.into_iter().map(set).collect() }
    };
    let resources = request.resources.into_iter().map(as_changes).collect();
    alter_all(call, resources, mode(request.validate_only), true).await
}

pub(crate) async fn alter_configs(
    call: &Call<'_>,
    request: IncrementalAlterConfigsRequest,
) -> AlterConfigsResponse {
    alter_all(call, request.resources, mode(request.validate_only), false).await
}

async fn alter_all(
    call: &Call<'_>,
    resources: Vec<ResourceToAlter>,
    mode: Mode,
    replaces: bool,
) -> AlterConfigsResponse {
    let (mut response, is_current) = (AlterConfigsResponse::default(), catch_up(call).await);
    for (asked, is_once) in distinct(resources, |it| (it.kind, it.name.clone())) {
        let ResourceToAlter { kind, name, changes } = asked;
        let altered = async {
            is_once.and(is_current.clone())?;
            match kind {
                TOPIC => alter(call, &name, changes, mode, replaces).await,
                _ => Err(Code::INVALID_REQUEST.because(
                    "only a topic's settings can be altered: a node's are flags of `tidelog serve`",
                )),
            }
        };
        let Failure { code, message } = altered.await.err().unwrap_or_default();
        response.resources.push(AlteredResource { error: code, message, kind, name });
    }
    response
}

async fn alter(
    call: &Call<'_>,
    name: &str,
    changes: Vec<ConfigChange>,
    mode: Mode,
    replaces: bool,
) -> Outcome<()> {
    let mut checked = Vec::new();
    for (change, is_once) in distinct(changes, |it| it.name.clone()) {
        is_once?;
        if change.operation != DELETE && change.value.is_none() {
            return Err(Code::INVALID_REQUEST.because(format!("{:?} needs a value", change.name)));
        }
        checked.push(change);
    }
    let limits = call.session.limits();
    let changed = |mut configs: Configs| {
        for ConfigChange { name, operation, value } in &checked {
            match (*operation, value.as_deref()) {
                (SET, value) => configs.set(name, value, &limits)?,
                (DELETE, _) => configs.reset(name),
                (APPEND, Some(value)) => configs.edit_list(name, value, true)?,
                (SUBTRACT, Some(value)) => configs.edit_list(name, value, false)?,
                _ => return Err(Code::INVALID_REQUEST.because("there is no such operation")),
            }
        }
        Ok(configs)
    };
    changed(Configs::default())?;
    let topic = existing(call, Use::Manage, name)?;
    // The defaults for new topics play no part. They could bring a retention that nobody asked for.
    let next = |shape: Shape| {
        changed(if replaces { Configs::default() } else { Configs::of(&shape) })?
            .for_existing(shape)
    };
    next(Shape::of(&topic.label))?;
    let invalid = |it: Failure| Error::new(ErrorKind::InvalidInput, it.message.unwrap_or_default());
    let altered =
        call.session.alter_topic(&topic, mode, |shape| next(shape).map_err(invalid)).await;
    altered.map_err(|error| refusal(error, Code::INVALID_CONFIG))
}
