//! The requests that are served, in which versions, and the headers around them.

use std::io;
use std::ops::RangeInclusive;

use bytes::Bytes;

use crate::code::Code;
use crate::messages::*;
use crate::wire::{Field, Layout, Malformed, Reader, Writer};

macro_rules! apis {
    ($($name:ident($request:ty) = $key:literal, $versions:expr, flexible $flexible:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(clippy::enum_variant_names, reason = "they are Kafka's names")]
        pub(crate) enum Api { $($name = $key),* }

        #[derive(Debug)]
        #[allow(dead_code, reason = "some are answered whatever they hold")]
        pub(crate) enum Request { $($name($request)),* }

        impl Api {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn versions(self) -> RangeInclusive<i16> {
                match self { $(Self::$name => $versions),* }
            }

            fn layout(self, version: i16) -> Layout {
                Layout { version, is_flexible: version >= match self { $(Self::$name => $flexible),* } }
            }

            fn read(self, reader: &mut Reader) -> Result<Request, Malformed> {
                match self { $(Self::$name => reader.read().map(Request::$name)),* }
            }
        }
    };
}

// The oldest versions are those that Kafka 4.1 advertises. It refuses Produce below version 3, and
// so do we, but librdkafka compresses only if version 0 is listed.
apis! {
    Produce(ProduceRequest) = 0, 0..=12, flexible 9;
    Fetch(FetchRequest) = 1, 4..=17, flexible 12;
    ListOffsets(ListOffsetsRequest) = 2, 1..=10, flexible 6;
    Metadata(MetadataRequest) = 3, 0..=13, flexible 9;
    OffsetCommit(OffsetCommitRequest) = 8, 2..=9, flexible 8;
    OffsetFetch(OffsetFetchRequest) = 9, 1..=9, flexible 6;
    FindCoordinator(FindCoordinatorRequest) = 10, 0..=6, flexible 3;
    JoinGroup(JoinGroupRequest) = 11, 0..=9, flexible 6;
    Heartbeat(HeartbeatRequest) = 12, 0..=4, flexible 4;
    LeaveGroup(LeaveGroupRequest) = 13, 0..=5, flexible 4;
    SyncGroup(SyncGroupRequest) = 14, 0..=5, flexible 4;
    DescribeGroups(DescribeGroupsRequest) = 15, 0..=6, flexible 5;
    ListGroups(ListGroupsRequest) = 16, 0..=5, flexible 3;
    SaslHandshake(SaslHandshakeRequest) = 17, 0..=1, flexible i16::MAX;
    ApiVersions(ApiVersionsRequest) = 18, 0..=4, flexible 3;
    CreateTopics(CreateTopicsRequest) = 19, 2..=7, flexible 5;
    DeleteTopics(DeleteTopicsRequest) = 20, 1..=6, flexible 4;
    DeleteRecords(DeleteRecordsRequest) = 21, 0..=2, flexible 2;
    InitProducerId(InitProducerIdRequest) = 22, 0..=5, flexible 2;
    OffsetForLeaderEpoch(OffsetForLeaderEpochRequest) = 23, 2..=4, flexible 4;
    DescribeConfigs(DescribeConfigsRequest) = 32, 1..=4, flexible 4;
    AlterConfigs(AlterConfigsRequest) = 33, 0..=2, flexible 2;
    SaslAuthenticate(SaslAuthenticateRequest) = 36, 0..=2, flexible 2;
    CreatePartitions(CreatePartitionsRequest) = 37, 0..=3, flexible 2;
    DeleteGroups(DeleteGroupsRequest) = 42, 0..=2, flexible 2;
    IncrementalAlterConfigs(IncrementalAlterConfigsRequest) = 44, 0..=1, flexible 1;
    OffsetDelete(OffsetDeleteRequest) = 47, 0..=0, flexible i16::MAX;
    DescribeCluster(DescribeClusterRequest) = 60, 0..=2, flexible 0;
    ConsumerGroupHeartbeat(ConsumerGroupHeartbeatRequest) = 68, 0..=1, flexible 0;
    ConsumerGroupDescribe(ConsumerGroupDescribeRequest) = 69, 0..=1, flexible 0;
}

#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub api: Api,
    pub version: i16,
    correlation_id: i32,
    pub client_id: String,
}

/// Reads a request, and says how much memory that takes beside the frame.
///
/// Kafka has no answer to a request or a version that it does not know, except to `ApiVersions`.
pub(crate) fn decode(frame: Bytes) -> io::Result<(Header, Request, usize)> {
    let mut reader = Reader::new(frame);
    let (key, version, correlation_id) = (reader.read::<i16>()?, reader.read()?, reader.read()?);
    let api = Api::ALL.iter().copied().find(|api| *api as i16 == key);
    let Some(api) = api.filter(|&it| it.versions().contains(&version) || it == Api::ApiVersions)
    else {
        let name = api.map_or_else(|| key.to_string(), |api| format!("{api:?}"));
        let message = format!("version {version} of Kafka's request {name} is not supported");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    };
    let mut header = Header { api, version, correlation_id, client_id: String::new() };
    if !api.versions().contains(&version) {
        return Ok((header, Request::ApiVersions(ApiVersionsRequest::default()), 0));
    }
    header.client_id = reader.read::<Option<String>>()?.unwrap_or_default();
    reader.layout = api.layout(version);
    reader.skip_tagged_fields()?;
    Ok((header, api.read(&mut reader)?, reader.memory()))
}

impl Header {
    /// The bytes of the answer to this request.
    pub fn answer(&self, body: &impl Field) -> Vec<Bytes> {
        let version = if self.api.versions().contains(&self.version) { self.version } else { 0 };
        let mut writer = Writer::new(self.api.layout(version));
        writer.write(&self.correlation_id);
        // A client reads this answer before it knows which versions there are.
        if self.api != Api::ApiVersions {
            writer.no_tagged_fields();
        }
        writer.write(body);
        writer.finish()
    }

    /// The answer to `ApiVersions`.
    pub fn answer_with_versions(&self) -> Vec<Bytes> {
        let (error, apis) = match self.api.versions().contains(&self.version) {
            true => (Code::NONE, Api::ALL),
            false => (Code::UNSUPPORTED_VERSION, &[Api::ApiVersions][..]),
        };
        let range = |&api: &Api| {
            let (min, max) = api.versions().into_inner();
            ApiVersion { key: api as i16, min, max }
        };
        let apis = apis.iter().map(range).collect();
        self.answer(&ApiVersionsResponse { error, apis, throttle_ms: 0 })
    }
}
