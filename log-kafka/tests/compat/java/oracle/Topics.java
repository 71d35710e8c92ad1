package oracle;

import static org.apache.kafka.common.protocol.ApiKeys.*;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.*;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.message.CreatePartitionsRequestData.*;
import org.apache.kafka.common.message.CreateTopicsRequestData.*;
import org.apache.kafka.common.message.DeleteTopicsRequestData.DeleteTopicState;
import org.apache.kafka.common.message.MetadataRequestData.MetadataRequestTopic;
import org.apache.kafka.common.message.MetadataResponseData.MetadataResponseTopic;

/** Makes, grows, describes and deletes a run's topics, and knows which there are. */
final class Topics {
  private static final Uuid UNKNOWN_ID = new Uuid(7, 7);

  /** A partition, which need not exist. */
  record Place(String topic, Uuid id, int index, int epoch) {}

  final List<String> names;
  private final Run run;
  final Barrier barrier;
  private final Map<String, MetadataResponseTopic> existing = new TreeMap<>();

  Topics(Run run, Barrier barrier) {
    this.run = run;
    this.barrier = barrier;
    this.names = List.of(run.prefix + "a", run.prefix + "b", run.prefix + "c");
  }

  /** Mostly of a topic that exists. */
  String name() {
    return run.pickFrom(existing.isEmpty() || run.oneIn(12) ? names : existing.keySet());
  }

  Uuid id(String name) {
    return existing.containsKey(name) ? existing.get(name).topicId() : UNKNOWN_ID;
  }

  int partitions(String name) {
    return existing.containsKey(name) ? existing.get(name).partitions().size() : 0;
  }

  Place place() {
    var name = name();
    int count = partitions(name);
    return place(
        name, run.oneIn(20) ? run.pick(count, -1) : run.pick(0, run.below(Math.max(count, 1))));
  }

  Place place(String name, int index) {
    int epoch = 0;
    if (existing.containsKey(name))
      for (var partition : existing.get(name).partitions())
        if (partition.partitionIndex() == index) epoch = partition.leaderEpoch();
    return new Place(name, id(name), index, epoch);
  }

  /** Waits until all changes so far have taken effect, and every partition is served. */
  void settle() throws Exception {
    barrier.pass(run);
    Run.await(
        "partitions to be served",
        () -> {
          existing.clear();
          for (var topic :
              run.<MetadataResponseData>peek(metadata(names).setAllowAutoTopicCreation(false))
                  .topics()) if (topic.errorCode() == 0) existing.put(topic.name(), topic);
          for (var topic : existing.values())
            for (var partition : topic.partitions())
              if (partition.leaderId() < 0
                  || Reads.end(run, place(topic.name(), partition.partitionIndex())) < 0)
                return false;
          return true;
        });
  }

  void create() throws Exception {
    var name =
        run.mostly(
            run.pickFrom(names), "", ".", "..", run.prefix + "a b", run.prefix + "x".repeat(250));
    var topic =
        new CreatableTopic()
            .setName(name)
            .setNumPartitions(run.mostly(1 + run.below(3), -1, 0, -2))
            .setReplicationFactor(run.mostly(1, -1, -1, 0, 2).shortValue());
    if (run.oneIn(10)) {
      topic.setNumPartitions(run.mostly(-1, 1)).setReplicationFactor((short) -1);
      topic
          .assignments()
          .add(
              new CreatableReplicaAssignment()
                  .setPartitionIndex(run.mostly(0, 1))
                  .setBrokerIds(brokers()));
    }
    Configs.draw(run, run.below(3))
        .forEach(
            (key, value) ->
                topic.configs().add(new CreatableTopicConfig().setName(key).setValue(value)));
    var request = new CreateTopicsRequestData().setValidateOnly(run.oneIn(10));
    request.topics().add(topic);
    if (run.oneIn(30)) request.topics().add(topic.duplicate());
    run.call(request);
    for (var result : run.last("response").get("topics"))
      for (Iterator<JsonNode> configs = result.path("configs").elements(); configs.hasNext(); )
        if (!Configs.KEYS.contains(configs.next().get("name").asText())) configs.remove();
    settle();
  }

  /** Tries until there is a topic to work on. */
  void createFirst() throws Exception {
    for (int tries = 0; tries < 10 && existing.isEmpty(); tries++) create();
  }

  void grow() throws Exception {
    var name = name();
    var topic =
        new CreatePartitionsTopic()
            .setName(name)
            .setCount(partitions(name) + run.pick(1, 1, 2, 0, -1));
    topic.setAssignments(
        run.oneIn(6) ? List.of(new CreatePartitionsAssignment().setBrokerIds(brokers())) : null);
    var request =
        new CreatePartitionsRequestData()
            .setTimeoutMs(Connection.PATIENCE_MS)
            .setValidateOnly(run.oneIn(6));
    request.topics().add(topic);
    run.call(request);
    settle();
  }

  /** Never a valid assignment: tidelog refuses all, since it places replicas itself. */
  private List<Integer> brokers() {
    return run.pickFrom(List.of(List.of(9), List.of(1, 1)));
  }

  void delete() throws Exception {
    var name = run.pickFrom(names);
    short version = run.version(DELETE_TOPICS);
    var request = new DeleteTopicsRequestData().setTimeoutMs(Connection.PATIENCE_MS);
    if (version < 6) request.topicNames().add(name);
    else
      request
          .topics()
          .add(
              run.oneIn(2)
                  ? new DeleteTopicState().setName(name)
                  : new DeleteTopicState().setTopicId(id(name)));
    run.call(request, version);
    settle();
  }

  void deleteAll() throws Exception {
    run.peek(
        new DeleteTopicsRequestData().setTimeoutMs(Connection.PATIENCE_MS).setTopicNames(names),
        (short) 5);
  }

  void describe() throws Exception {
    var name = name();
    // Old versions make a missing topic, which Kafka does in its own time.
    short version = run.version(METADATA, existing.containsKey(name) ? 0 : 4);
    var request =
        metadata(List.of(version < 4 ? name : run.mostly(name, "a b")))
            .setAllowAutoTopicCreation(version < 4);
    if (version >= 12 && run.oneIn(2)) request.topics().get(0).setName(null).setTopicId(id(name));
    run.call(request, version);
  }

  private static MetadataRequestData metadata(List<String> names) {
    return new MetadataRequestData()
        .setTopics(names.stream().map(name -> new MetadataRequestTopic().setName(name)).toList());
  }
}
