//! Routing what clients and operators ask. Every request gets exactly one answer.

use log_core::Offset;
use log_segment::{Error, ErrorKind};

use super::action::{Refusal, Reply, Request, RequestId};
use super::context::Context;
use super::job::Work;
use super::leader::Leader;
use super::membership::Wish;
use super::participant::{Part, Participant};
use super::transfer::{Cause, Transfer, redirect};

impl Participant {
    pub fn on_request(&mut self, id: RequestId, request: Request) {
        let known = self.leader();
        let cx = &mut self.cx;
        let is_handover = matches!(request, Request::HandOver);
        cx.retiring |= is_handover;
        let Part::Leader(leader) = &mut self.part else {
            let result = if is_handover { Ok(Reply::Done) } else { Err(redirect(cx, known)) };
            return cx.reply(id, result);
        };
        if self.transfer.is_some() && !matches!(request, Request::ConfirmMark) {
            return match is_handover {
                true => cx.refuse(id, ErrorKind::Unavailable, "leadership is already moving"),
                false => cx.reply(id, Err(redirect(cx, None))),
            };
        }
        let (heir, cause) = match request {
            Request::Append { batch, ack, pipelined } => {
                return leader.append(cx, id, batch, ack, pipelined);
            }
            Request::ConfirmMark => return leader.confirm(cx, id, None),
            Request::Trim { before } => return trim(cx, leader, id, before),
            Request::Retain(_) if self.cleaner.least_cursor.is_none() => {
                return cx.refuse(id, ErrorKind::Unavailable, "the cursors are not known yet");
            }
            Request::Retain(retention) => {
                let plan = self.cleaner.plan(cx, Some(retention));
                return cx.start(Work::Retain(id, plan));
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

    /// Makes the others follow a trim that retention has done on this node.
    pub fn on_retained(&mut self, id: RequestId, result: Result<(), Error>) {
        match result {
            Ok(()) => self.on_request(id, Request::Trim { before: self.cx.log.first_offset() }),
            Err(error) => self.cx.reply(id, Err(Refusal::Error(error))),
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
