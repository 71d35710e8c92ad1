package oracle;

import java.util.List;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.message.CreateTopicsRequestData.CreatableTopic;
import org.apache.kafka.common.message.IncrementalAlterConfigsRequestData.*;

/**
 * Waits until a broker has applied every change that its controller has acknowledged.
 *
 * <p>Kafka applies them in order, and shows each before it has finished applying it. So this
 * changes a topic of its own twice: once the second change shows, all up to the first are complete.
 */
final class Barrier {
  private final String topic;
  private long mark = 1_000_000;

  Barrier(Run run, String topic) throws Exception {
    this.topic = topic;
    var create = new CreateTopicsRequestData();
    create
        .topics()
        .add(
            new CreatableTopic()
                .setName(topic)
                .setNumPartitions(1)
                .setReplicationFactor((short) 1));
    run.peek(create);
    // Kafka makes its topic of offsets when it is first asked for a coordinator.
    Run.await(
        "a coordinator",
        () -> {
          FindCoordinatorResponseData found =
              run.peek(new FindCoordinatorRequestData().setKey(topic), (short) 3);
          DescribeGroupsResponseData group =
              run.peek(new DescribeGroupsRequestData().setGroups(List.of(topic)), (short) 5);
          return found.errorCode() == 0 && group.groups().get(0).errorCode() == 0;
        });
    Run.await(
        "producer ids",
        () ->
            run.<InitProducerIdResponseData>peek(
                        new InitProducerIdRequestData().setTransactionalId(null))
                    .errorCode()
                == 0);
    pass(run);
  }

  /** Kafka's reads see a change to a group only once its coordinator has stored something since. */
  void showGroups(Run run) throws Exception {
    var partition = new OffsetCommitRequestData.OffsetCommitRequestPartition();
    var offsets =
        new OffsetCommitRequestData.OffsetCommitRequestTopic()
            .setName(topic)
            .setPartitions(List.of(partition));
    run.peek(new OffsetCommitRequestData().setGroupId(topic).setTopics(List.of(offsets)));
  }

  void pass(Run run) throws Exception {
    for (int round = 0; round < 2; round++) {
      var value = Long.toString(++mark);
      var resource =
          new AlterConfigsResource().setResourceType(Configs.TOPIC).setResourceName(topic);
      resource.configs().add(new AlterableConfig().setName("retention.ms").setValue(value));
      var alter = new IncrementalAlterConfigsRequestData();
      alter.resources().add(resource);
      run.peek(alter);
      Run.await(
          "a setting to show",
          () -> {
            DescribeConfigsResponseData shown =
                run.peek(Configs.describe(topic, List.of("retention.ms")));
            return shown.results().get(0).configs().stream()
                .anyMatch(config -> value.equals(config.value()));
          });
    }
  }
}
