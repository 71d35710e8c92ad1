//! Routing what clients and operators ask. Every request gets exactly one answer.

use log_core::Offset;
use log_segment::{Error, ErrorKind};

use super::action::{Refusal, Reply, Request, RequestId};
use super::cleaning::RetentionRequest;
use super::context::Context;
use super::job::Work;
use super::leader::{Claim, Leader};
use super::membership::Wish;
use super::participant::{Part, Participant};
use super::transfer::{Cause, Transfer, redirect};

impl Request {
    /// The reply of a node that does not lead, if the request needs no leader.
    pub(super) fn without_leading(&self) -> Option<Reply> {
        matches!(self, Self::HandOver | Self::RollCall).then_some(Reply::Done)
    }
}

impl Participant {
    pub fn on_request(&mut self, id: RequestId, request: Request) {
        let known = self.leader();
        let cx = &mut self.cx;
        let is_handover = matches!(request, Request::HandOver);
        cx.retiring |= is_handover;
        let Part::Leader(leader) = &mut self.part else {
            return cx.reply(id, request.without_leading().ok_or_else(|| redirect(cx, known)));
        };
        let is_question =
            matches!(request, Request::ConfirmMark | Request::ConfirmStart | Request::RollCall);
        let trims = matches!(request, Request::Retain(_));
        if self.transfer.is_some() && !is_question {
            return match is_handover {
                true => cx.refuse(id, ErrorKind::Unavailable, "leadership is already moving"),
                false => cx.reply(id, Err(redirect(cx, None))),
            };
        }
        let (heir, cause) = match request {
            Request::Append { batch, ack, pipelined } => {
                return leader.append(cx, id, batch, ack, pipelined);
            }
            Request::ConfirmMark => return leader.confirm(cx, id, Claim::Mark),
            Request::ConfirmStart => return leader.confirm(cx, id, Claim::Start),
            Request::RollCall => return leader.call_roll(cx, id),
            Request::Trim { before } => return trim(cx, leader, id, before),
            Request::Retain(_) | Request::PlanRetention(_)
                if self.cleaner.least_cursor.is_none() =>
            {
                return cx.refuse(id, ErrorKind::Unavailable, "the cursors are not known yet");
            }
            Request::Retain(retention) | Request::PlanRetention(retention) => {
                let plan = self.cleaner.plan(cx, Some(retention));
                return cx.start(Work::PlanRetention(RetentionRequest { id, trims }, plan));
            }
            Request::AddMember { id: member, address } => {
                return leader.wish(cx, id, Wish::Add(member, address));
            }
            Request::MoveMember { id: member, address } => {
                return leader.wish(cx, id, Wish::Move(member, address));
            }
            Request::RemoveMember { id: member } if member != cx.id() => {
                return leader.wish(cx, id, Wish::Remove(member));
            }
            Request::RemoveMember { .. } if cx.record().seats().count() == 1 => {
                return cx.refuse(id, ErrorKind::InvalidInput, "the only voter cannot be removed");
            }
            Request::RemoveMember { .. } => (leader.heir(cx), Cause::Removal(id)),
            Request::TransferLeader { to } if to == cx.id() => {
                return cx.reply(id, Ok(Reply::Done));
            }
            Request::TransferLeader { to } => match leader.check_heir(cx, to) {
                Ok(heir) => (Some(heir), Cause::Asked(id)),
                Err(refusal) => return cx.reply(id, Err(refusal)),
            },
            Request::HandOver if cx.record().seats().count() == 1 => {
                return cx.reply(id, Ok(Reply::Done));
            }
            Request::HandOver => (leader.heir(cx), Cause::Stopping(id)),
        };
        match heir {
            Some(heir) => self.transfer = Some(Transfer::new(cx, heir, cause)),
            None => cx.refuse(id, ErrorKind::Unavailable, "no other member is fit to take over"),
        }
    }

    pub fn on_retention_planned(
        &mut self,
        request: RetentionRequest,
        start: Result<Offset, Error>,
    ) {
        match start {
            Ok(before) if request.trims => self.on_request(request.id, Request::Trim { before }),
            start => self.cx.reply(request.id, start.map(Reply::Mark).map_err(Refusal::Error)),
        }
    }
}

fn trim(cx: &mut Context, leader: &mut Leader, id: RequestId, before: Offset) {
    let (mark, end) = (cx.mark, cx.log.position().offset);
    if before <= mark {
        return leader.wish(cx, id, Wish::Trim(before));
    }
    let may_be_committed = !leader.is_established && before <= end;
    let kind = if may_be_committed { ErrorKind::Unavailable } else { ErrorKind::InvalidInput };
    cx.refuse(id, kind, format!("cannot trim before {before}: the high-water mark is {mark}"));
}
