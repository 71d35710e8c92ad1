//! A named offset that the cluster keeps in its coordinator.

use log_core::Offset;

use super::Client;
use crate::Call;
use crate::api::{ClientRequest, Response};

/// A named, durable offset that survives failover. Reading never moves it.
#[derive(Clone, Debug)]
pub struct Cursor {
    pub(super) client: Client,
    pub(super) name: String,
}

impl Cursor {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it stands, or `None` if it was never committed.
    pub fn offset(&self) -> Call<Option<Offset>> {
        self.client.ask_leader(
            ClientRequest::Cursor(self.name.clone()),
            |response| match response {
                Response::Number(offset) => Some(offset.map(Offset)),
                _ => None,
            },
        )
    }

    /// Moves it to `offset`, which may not pass the high-water mark.
    pub fn commit(&self, offset: impl Into<Offset>) -> Call<()> {
        self.change(None, Some(offset.into()))
    }

    /// Moves it only if it stands at `expected`, and otherwise fails with `Conflict`.
    pub fn commit_if(&self, expected: Option<Offset>, offset: impl Into<Offset>) -> Call<()> {
        self.change(Some(expected), Some(offset.into()))
    }

    /// Removes it, so that it holds back no cleaning.
    pub fn delete(&self) -> Call<()> {
        self.change(None, None)
    }

    fn change(&self, expected: Option<Option<Offset>>, to: Option<Offset>) -> Call<()> {
        self.client.command(ClientRequest::MoveCursor { name: self.name.clone(), expected, to })
    }
}
