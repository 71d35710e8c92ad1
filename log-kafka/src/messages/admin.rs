//! Making and changing topics and their settings.

use crate::code::Code;
use crate::wire::{Uuid, message};

message! {
    CreateTopicsRequest { topics: Vec<NewTopic>, timeout_ms: i32, validate_only: bool }
    NewTopic {
        name: String,
        partitions: i32,
        replicas: i16,
        assignments: Vec<NewAssignment>,
        configs: Vec<NewConfig>,
    }
    NewAssignment { index: i32, brokers: Vec<i32> }
    NewConfig { name: String, value: Option<String> }
    CreateTopicsResponse { throttle_ms: i32, topics: Vec<CreatedTopic> }
    CreatedTopic {
        name: String,
        id: Uuid [7..],
        error: Code,
        message: Option<String>,
        partitions: i32 [5..] = -1,
        replicas: i16 [5..] = -1,
        configs: Vec<CreatedConfig> [5..],
    }
    CreatedConfig { name: String, value: String, is_read_only: bool, source: i8, is_sensitive: bool }

    DeleteTopicsRequest { topics: Vec<TopicToDelete> [6..], names: Vec<String> [..6], timeout_ms: i32 }
    TopicToDelete { name: Option<String>, id: Uuid }
    DeleteTopicsResponse { throttle_ms: i32, topics: Vec<DeletedTopic> }
    DeletedTopic { name: Option<String>, id: Uuid [6..], error: Code, message: Option<String> [5..] }

    CreatePartitionsRequest { topics: Vec<TopicToGrow>, timeout_ms: i32, validate_only: bool }
    TopicToGrow { name: String, count: i32, assignments: Option<Vec<GrowthAssignment>> }
    GrowthAssignment { brokers: Vec<i32> }
    CreatePartitionsResponse { throttle_ms: i32, topics: Vec<GrownTopic> }
    GrownTopic { name: String, error: Code, message: Option<String> }

    DescribeConfigsRequest {
        resources: Vec<ResourceToDescribe>,
        include_synonyms: bool,
        include_documentation: bool [3..],
    }
    ResourceToDescribe { kind: i8, name: String, keys: Option<Vec<String>> }
    DescribeConfigsResponse { throttle_ms: i32, resources: Vec<DescribedResource> }
    DescribedResource {
        error: Code,
        message: Option<String>,
        kind: i8,
        name: String,
        configs: Vec<DescribedConfig>,
    }
    DescribedConfig {
        name: String,
        value: String,
        is_read_only: bool,
        source: i8,
        is_sensitive: bool,
        synonyms: Vec<Synonym>,
        value_type: i8 [3..],
        documentation: Option<String> [3..],
    }
    Synonym { name: String, value: String, source: i8 }

    AlterConfigsRequest { resources: Vec<ResourceToReplace>, validate_only: bool }
    ResourceToReplace { kind: i8, name: String, configs: Vec<NewConfig> }
    IncrementalAlterConfigsRequest { resources: Vec<ResourceToAlter>, validate_only: bool }
    ResourceToAlter { kind: i8, name: String, changes: Vec<ConfigChange> }
    ConfigChange { name: String, operation: i8, value: Option<String> }
    /// It answers both of those.
    AlterConfigsResponse { throttle_ms: i32, resources: Vec<AlteredResource> }
    AlteredResource { error: Code, message: Option<String>, kind: i8, name: String }
}
