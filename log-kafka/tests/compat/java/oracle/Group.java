package oracle;

import static org.apache.kafka.common.protocol.ApiKeys.*;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.*;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.message.OffsetCommitRequestData.*;
import org.apache.kafka.common.message.OffsetDeleteRequestData.*;
import org.apache.kafka.common.message.OffsetFetchRequestData.*;

/** A run's one group: its offsets and its administration, whichever protocol its members speak. */
abstract class Group {
  /** Who a request says that it is from. */
  record Identity(String id, String instance, int generation) {}

  static final Identity NOBODY = new Identity("", null, -1);

  /** So long that no member times out in a run. */
  static final int TIMEOUT_MS = 600_000;

  final Run run;
  final Topics topics;
  final String name;

  Group(Run run, Topics topics) {
    this.run = run;
    this.topics = topics;
    this.name = run.prefix + "group";
  }

  /** One thing that a member does. */
  abstract void act() throws Exception;

  /** Mostly a member as it is, and otherwise a stale or unknown one. */
  abstract Identity identity();

  /** Lets the members catch up with a change of the topics. */
  void settle() throws Exception {}

  abstract void leaveAll() throws Exception;

  void commit() throws Exception {
    var from = run.oneIn(3) ? NOBODY : identity();
    var place = topics.place();
    // Kafka keeps an empty group when it refuses a commit from no member: a listed difference.
    var note = run.pick("", "note", null);
    var metadata = from.generation < 0 ? note : run.mostly(note, "x".repeat(4097));
    var partition =
        new OffsetCommitRequestPartition()
            .setPartitionIndex(place.index())
            .setCommittedOffset(run.mostly(run.below(50), -1))
            .setCommittedLeaderEpoch(run.pick(-1, place.epoch()))
            .setCommittedMetadata(metadata);
    short version = run.oneIn(2) ? run.newest(OFFSET_COMMIT) : run.version(OFFSET_COMMIT);
    run.call(
        new OffsetCommitRequestData()
            .setGroupId(name)
            .setMemberId(from.id)
            .setGenerationIdOrMemberEpoch(from.generation)
            .setGroupInstanceId(version < 7 ? null : from.instance)
            .setTopics(
                List.of(
                    new OffsetCommitRequestTopic()
                        .setName(place.topic())
                        .setPartitions(List.of(partition)))),
        version);
  }

  void fetchOffsets() throws Exception {
    short version = run.version(OFFSET_FETCH);
    boolean all = version >= 2 && run.oneIn(2);
    var topic = topics.name();
    var partitions = List.of(0, 1, 9);
    var request = new OffsetFetchRequestData().setRequireStable(version >= 7 && run.oneIn(2));
    if (version < 8) {
      request
          .setGroupId(name)
          .setTopics(
              all
                  ? null
                  : List.of(
                      new OffsetFetchRequestTopic()
                          .setName(topic)
                          .setPartitionIndexes(partitions)));
    } else {
      var group =
          new OffsetFetchRequestGroup()
              .setGroupId(name)
              .setTopics(
                  all
                      ? null
                      : List.of(
                          new OffsetFetchRequestTopics()
                              .setName(topic)
                              .setPartitionIndexes(partitions)));
      var from = identity();
      if (this instanceof ConsumerGroup && run.oneIn(2))
        group.setMemberId(from.id).setMemberEpoch(from.generation);
      request.groups().add(group);
    }
    run.call(request, version);
  }

  void deleteOffset() throws Exception {
    var place = topics.place();
    var request = new OffsetDeleteRequestData().setGroupId(name);
    var partition = new OffsetDeleteRequestPartition().setPartitionIndex(place.index());
    request
        .topics()
        .add(
            new OffsetDeleteRequestTopic()
                .setName(place.topic())
                .setPartitions(List.of(partition)));
    run.call(request);
  }

  void findCoordinator() throws Exception {
    short version = run.version(FIND_COORDINATOR);
    var request = new FindCoordinatorRequestData();
    run.call(
        version < 4 ? request.setKey(name) : request.setCoordinatorKeys(List.of(name, name + "2")),
        version);
  }

  void describe() throws Exception {
    topics.barrier.showGroups(run);
    if (run.oneIn(2)) run.call(new DescribeGroupsRequestData().setGroups(List.of(name)));
    else run.call(new ConsumerGroupDescribeRequestData().setGroupIds(List.of(name)));
  }

  void list() throws Exception {
    topics.barrier.showGroups(run);
    short version = run.version(LIST_GROUPS);
    var request = new ListGroupsRequestData();
    if (version >= 4 && run.oneIn(2))
      request.statesFilter().add(run.pick("Stable", "Empty", "empty"));
    if (version >= 5 && run.oneIn(2))
      request.typesFilter().add(run.pick("classic", "consumer", "Consumer"));
    run.call(request, version);
    // Other seeds run at the same time.
    for (Iterator<JsonNode> groups = run.last("response").get("groups").elements();
        groups.hasNext(); )
      if (!groups.next().get("groupId").asText().equals(name)) groups.remove();
  }

  void delete() throws Exception {
    run.call(new DeleteGroupsRequestData().setGroupsNames(List.of(name)));
  }
}
