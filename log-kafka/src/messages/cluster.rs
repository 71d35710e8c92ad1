//! What a client asks first: the versions, its login, and the cluster.

use bytes::Bytes;

use crate::code::Code;
use crate::wire::{Uuid, message};

/// In place of a set of authorized operations that was not asked for.
const OMITTED: i32 = i32::MIN;

message! {
    ApiVersionsRequest { software_name: String [3..], software_version: String [3..] }
    ApiVersionsResponse { error: Code, apis: Vec<ApiVersion>, throttle_ms: i32 [1..] }
    ApiVersion { key: i16, min: i16, max: i16 }

    SaslHandshakeRequest { mechanism: String }
    SaslHandshakeResponse { error: Code, mechanisms: Vec<String> }

    SaslAuthenticateRequest { token: Bytes }
    SaslAuthenticateResponse {
        error: Code,
        message: Option<String>,
        token: Bytes,
        session_lifetime_ms: i64 [1..],
    }

    MetadataRequest {
        topics: Option<Vec<MetadataRequestTopic>>,
        allow_auto_creation: bool [4..] = true,
        include_cluster_operations: bool [8..=10],
        include_topic_operations: bool [8..],
    }
    MetadataRequestTopic { id: Uuid [10..], name: Option<String> }
    MetadataResponse {
        throttle_ms: i32 [3..],
        brokers: Vec<MetadataBroker>,
        cluster_id: String [2..],
        controller_id: i32 [1..],
        topics: Vec<MetadataTopic>,
        cluster_operations: i32 [8..=10] = OMITTED,
        error: Code [13..],
    }
    MetadataBroker { id: i32, host: String, port: i32, rack: Option<String> [1..] }
    MetadataTopic {
        error: Code,
        name: Option<String>,
        id: Uuid [10..],
        is_internal: bool [1..],
        partitions: Vec<MetadataPartition>,
        operations: i32 [8..] = OMITTED,
    }
    MetadataPartition {
        error: Code,
        index: i32,
        leader: i32,
        leader_epoch: i32 [7..],
        replicas: Vec<i32>,
        in_sync: Vec<i32>,
        offline: Vec<i32> [5..],
    }

    DescribeClusterRequest {
        include_operations: bool,
        endpoint_type: i8 [1..] = 1,
        include_fenced: bool [2..],
    }
    DescribeClusterResponse {
        throttle_ms: i32,
        error: Code,
        message: Option<String>,
        endpoint_type: i8 [1..] = 1,
        cluster_id: String,
        controller_id: i32 = -1,
        brokers: Vec<DescribedBroker>,
        operations: i32 = OMITTED,
    }
    DescribedBroker { id: i32, host: String, port: i32, rack: Option<String>, is_fenced: bool [2..] }
}
