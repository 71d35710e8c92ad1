//! Answers the requests of wire version 3, after checking that the caller may make them.

use std::io;
use std::sync::Arc;

use log_core::{Epoch, Offset, Position};
use log_segment::{Error, ErrorKind, Result};
use tokio::task::JoinSet;

use super::bucket::{restore, uploads};
use super::driver::Driver;
use super::groups::{self, Caller};
use super::log::{TopicLog, not_here};
use super::{admin, calls, health, holds, lag, members, recovery};
use crate::api::topics::{KnownMarks, PeerRequest, TopicRequest};
use crate::api::{Answer, ClientRequest, Failure, LONG_POLL, NodeInfo, Response};
use crate::net::Stream;
use crate::net::service::{self, Responder};
use crate::net::tls::{Access, Right, Use};
use crate::node::host::Host;
use crate::node::host::requests::{answer_for, append};
use crate::node::hosted::Hosted;
use crate::protocol::Request;
use crate::topics::admin::{check_name, is_internal};
use crate::topics::rebuild::is_recovered_between;
use crate::topics::{LogKey, Machine, NodeReport, TopicId};

pub(in crate::node::host) async fn serve(
    host: &Arc<Host>,
    stream: Stream,
    access: Arc<Access>,
) -> io::Result<()> {
    let (mut calls, caller) = (JoinSet::new(), Arc::new(Caller::new(host, access.clone())));
    let handle = |request: TopicRequest, mut responder: Responder<Answer>| match request {
        TopicRequest::Log(key, ClientRequest::Append { batch, ack, pipelined }) => {
            let driver = host.topics.driver();
            let check =
                |it: &Machine| Some(allow(&access, Use::Write, &it.topic_of(key)?.label.name));
            match driver.and_then(|driver| Some((driver.look(check)?, driver))) {
                Some((Ok(()), driver)) => {
                    return append(
                        host,
                        Arc::new(TopicLog { driver, key }),
                        (batch, ack, pipelined),
                        responder,
                    );
                }
                Some((Err(error), _)) => responder.send(Err(error.into())),
                // The client then looks for the leader, and learns what is the matter.
                None => responder.send(Err(Failure::NotLeader)),
            }
            None
        }
        request => {
            let (host, caller) = (host.clone(), caller.clone());
            while calls.try_join_next().is_some() {}
            calls.spawn(async move {
                let answer = answer(&host, request, &caller, &mut responder).await;
                responder.send(answer);
            });
            None
        }
    };
    service::serve(stream, &host.budgets.for_many_logs(), handle).await
}

/// Checks a caller's right to a topic. Nobody changes an internal one.
pub(super) fn allow(access: &Access, wanted: Use, name: &str) -> Result<()> {
    check_name(name)?;
    if is_internal(name) && matches!(wanted, Use::Write | Use::Manage) {
        let message = format!("{name:?} starts with \"__\", which is kept for internal topics");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    access.require(wanted, name)
}

async fn answer(
    host: &Host,
    request: TopicRequest,
    caller: &Caller,
    responder: &mut Responder<Answer>,
) -> Answer {
    let access = &*caller.access;
    match &request {
        TopicRequest::Find(name) | TopicRequest::Describe(_, name) => {
            allow(access, Use::Look, name)?
        }
        TopicRequest::Create(_, name, _)
        | TopicRequest::Alter(_, name, _)
        | TopicRequest::Delete(_, name) => allow(access, Use::Manage, name)?,
        TopicRequest::Recover(Some(name), _) => {
            check_name(name).and_then(|()| access.require(Use::Manage, name))?;
        }
        TopicRequest::Health => {
            access.require_unlimited(Right::Client, "seeing the whole cluster")?
        }
        TopicRequest::AddNode(..)
        | TopicRequest::Recover(None, _)
        | TopicRequest::BeginRestore(_)
        | TopicRequest::RestoreTopic(_) => {
            access.require_unlimited(Right::Admin, "changing the cluster")?;
        }
        TopicRequest::Peer(_) => access.right.require(Right::Peer, "joining in as a node")?,
        // These name no topic, and are checked once it is known.
        TopicRequest::Log(..)
        | TopicRequest::Marks(..)
        | TopicRequest::Span(..)
        | TopicRequest::List
        | TopicRequest::FindGroups(_)
        | TopicRequest::Group(..)
        | TopicRequest::ListGroups
        | TopicRequest::DescribeGroup(_) => {}
    }
    let done = |()| Response::Done;
    Ok(match request {
        TopicRequest::Log(key, request) => {
            let driver = known(host, key, access, use_of(&request)).await?;
            return answer_for_log(host, &TopicLog { driver, key }, request, responder).await;
        }
        TopicRequest::Marks(id, marks) => {
            let driver = known(host, id.log(0), access, Use::Look).await?;
            Response::packed(&news(&driver, id, &marks).await)?
        }
        TopicRequest::Span(key, epoch) => {
            let driver = known(host, key, access, Use::Read).await?;
            Response::packed(&TopicLog { driver, key }.span(epoch).await?)?
        }
        TopicRequest::FindGroups(creates) => Response::packed(&groups::find(host, creates).await?)?,
        TopicRequest::Group(name, request) => {
            Response::packed(&groups::answer(host, caller, &name, request).await?)?
        }
        TopicRequest::ListGroups => Response::report(&lag::list(host, access).await?)?,
        TopicRequest::DescribeGroup(name) => {
            Response::report(&lag::describe(host, access, &name).await?)?
        }
        TopicRequest::Find(name) => Response::packed(&admin::find(host, &name).await?)?,
        TopicRequest::Create(id, name, options) => {
            done(admin::create(host, id, name, options).await?)
        }
        TopicRequest::Alter(id, name, options) => {
            done(admin::alter(host, id, &name, options).await?)
        }
        TopicRequest::Delete(id, name) => done(admin::delete(host, id, &name).await?),
        TopicRequest::List => {
            let mut topics = admin::list(host).await?;
            topics.retain(|topic| access.allows(Use::Look, &topic.name));
            Response::report(&topics)?
        }
        TopicRequest::Describe(id, name) => {
            Response::report(&health::describe(host, id, &name).await?)?
        }
        TopicRequest::Health => Response::report(&health::gather(host).await?)?,
        TopicRequest::AddNode(id, address) => done(members::add(host, id, address).await?),
        TopicRequest::Recover(topic, index) => {
            Response::report(&recovery::restart(host, topic, index).await?)?
        }
        TopicRequest::BeginRestore(url) => Response::packed(&restore::begin(host, url).await?)?,
        TopicRequest::RestoreTopic(id) => Response::report(&restore::topic(host, id).await?)?,
        TopicRequest::Peer(request) => answer_peer(host, request).await?,
    })
}

pub(super) async fn answer_peer(host: &Host, request: PeerRequest) -> Result<Response> {
    let at = async |version| {
        let driver = host.topics.started().await?;
        driver.await_version(version).await.map(|()| driver)
    };
    match request {
        PeerRequest::Describe(id) => Response::packed(&at(0).await?.look(|it| it.describe(id))),
        PeerRequest::Report(version) => {
            let topic_defaults = host.config.topic_defaults.to_string();
            let report = host.topics.report_of(&*at(version).await?);
            Response::report(&NodeReport { topic_defaults, ..report })
        }
        PeerRequest::Lagging => Response::packed(&at(0).await?.look(Machine::lagging)),
        PeerRequest::Inventory(version) => {
            Response::packed(&at(version).await?.look(Machine::inventory))
        }
        PeerRequest::Ancestry => Response::packed(&recovery::ancestry(host).await?),
        PeerRequest::Bounds(ids) => {
            let bounds =
                |it: &Machine| Vec::from_iter(ids.iter().map(|&id| Vec::from_iter(it.marks(id))));
            Response::packed(&at(0).await?.look(bounds))
        }
        PeerRequest::Span(key, epoch) => {
            Response::packed(&TopicLog { driver: at(0).await?, key }.span(epoch).await?)
        }
        PeerRequest::Published(key, url, deed) => {
            let log = TopicLog { driver: at(0).await?, key };
            Response::packed(&uploads::published(host, &log, (url, deed)).await?)
        }
        PeerRequest::Holds(id, index) => Response::packed(&holds::answer(host, id, index).await?),
        request => calls::coordinate(host, request).await,
    }
}

fn use_of(request: &ClientRequest) -> Use {
    match request {
        _ if request.needs_admin() => Use::Manage,
        ClientRequest::Append { .. } | ClientRequest::LastSequence(_) => Use::Write,
        ClientRequest::Locate { .. }
        | ClientRequest::ConfirmMark
        | ClientRequest::Stats
        | ClientRequest::Status => Use::Look,
        _ => Use::Read,
    }
}

/// Checks that a partition exists, and that the caller may do this with it.
pub(super) async fn known(
    host: &Host,
    key: LogKey,
    access: &Access,
    wanted: Use,
) -> Result<Arc<Driver>> {
    let driver = host.topics.started().await?;
    let check = |machine: &Machine| {
        let topic = machine.topic_of(key).filter(|topic| key.index < topic.label.partitions)?;
        Some(allow(access, wanted, &topic.label.name))
    };
    if driver.look(check).is_none() {
        driver.catch_up().await?;
    }
    let gone = || Err(Error::new(ErrorKind::NotALog, "the topic has been deleted"));
    driver.look(check).unwrap_or_else(gone).map(|()| driver)
}

async fn answer_for_log(
    host: &Host,
    log: &TopicLog,
    request: ClientRequest,
    responder: &mut Responder<Answer>,
) -> Answer {
    match request {
        ClientRequest::Locate { leading } => {
            Ok(Response::NodeInfo(locate(host, log, leading).await))
        }
        ClientRequest::Status => {
            if log.leadership().is_leader {
                log.ask(Request::RollCall).await?;
            }
            let status = log.driver.look(|machine| machine.status(log.key)).ok_or_else(not_here)?;
            Ok(Response::Status(status.into(), None))
        }
        ClientRequest::AddMember(..)
        | ClientRequest::MoveMember(..)
        | ClientRequest::RemoveMember(_)
        | ClientRequest::TransferLeader(_) => {
            let message = "the cluster chooses a partition's members and leader: give its own URL to \
                           change its nodes, or alter the topic's replicas";
            Err(Error::new(ErrorKind::InvalidInput, message).into())
        }
        request => answer_for(host, log, request, responder).await,
    }
}

async fn locate(host: &Host, log: &TopicLog, leading: Option<Epoch>) -> NodeInfo {
    let (driver, key) = (&log.driver, log.key);
    driver.tell(|machine, _| machine.hasten(key));
    if let Some(least) = leading {
        let leads = |machine: &Machine| {
            let view = machine.view(key);
            (view.leader == Some(machine.id()) && view.epoch >= least).then_some(())
        };
        driver.await_log(key, LONG_POLL, leads).await;
    }
    let (leadership, bounds) = (log.leadership(), log.bounds().ok());
    NodeInfo {
        // A client reads only from a node that names its cluster.
        cluster: host.cluster().filter(|_| bounds.is_some()),
        epoch: leadership.epoch,
        leads: leadership.is_leader,
        has_leader: leadership.leader.is_some(),
        addresses: log.addresses(true),
        limits: host.config.limits,
        mark: bounds.map_or(Offset(0), |bounds| bounds.mark),
    }
}

async fn news(driver: &Driver, id: TopicId, marks: &KnownMarks) -> Vec<(u32, Position)> {
    let is_news = |&(index, now): &(u32, Position)| {
        match marks.known.binary_search_by_key(&index, |it| it.0).map(|at| marks.known[at]) {
            Ok((_, Some(epoch), _)) if is_recovered_between(epoch, now.epoch) => true,
            // This replica has been left behind by a recovery.
            Ok((_, Some(epoch), _)) if is_recovered_between(now.epoch, epoch) => false,
            Ok((_, _, mark)) => now.offset > mark,
            Err(_) => index >= marks.beyond && now.offset > Offset(0),
        }
    };
    let found = |machine: &Machine| {
        let marks = machine.marks(id).map(|(index, _, mark)| (index, mark));
        Some(marks.filter(is_news).collect::<Vec<_>>()).filter(|it| !it.is_empty())
    };
    driver.await_topic(id, LONG_POLL, found).await.unwrap_or_default()
}
