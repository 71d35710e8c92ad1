package oracle;

import java.util.*;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.message.DescribeConfigsRequestData.DescribeConfigsResource;

/** Draws topics' settings, good and bad, and describes and alters them. */
record Configs(Run run, Topics topics) {
  static final byte TOPIC = 2;
  // Each key, then its values. None is so small that retention or compaction would begin in a run.
  private static final String[][] GOOD = {
    {"retention.ms", "-1", "9000000000000"},
    {"retention.bytes", "-1", "1000000000"},
    {"segment.ms", "9000000000000"},
    {"segment.bytes", "1048576", "100000000"},
    {"cleanup.policy", "delete", "compact", "compact,delete"},
    {"min.compaction.lag.ms", "0", "60000"},
    {"delete.retention.ms", "0", "60000"},
    {"max.message.bytes", "2000", "100000"},
    {"compression.type", "producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"},
    {"min.insync.replicas", "1"},
    {"message.timestamp.type", "CreateTime", "LogAppendTime"},
  };
  private static final String[][] BAD = {
    {"no.such.key", "1"},
    {"retention.ms", "-2", "soon", ""},
    {"segment.ms", "0"},
    {"segment.bytes", "10", "4294967296"},
    {"cleanup.policy", "shred"},
    {"max.message.bytes", "-1"},
    {"compression.type", "brotli"},
    {"min.insync.replicas", "0"},
    {"message.timestamp.type", "Never"},
  };
  static final List<String> KEYS = Arrays.stream(GOOD).map(row -> row[0]).toList();

  static Map<String, String> draw(Run run, int count) {
    var drawn = new TreeMap<String, String>();
    for (int n = 0; n < count; n++) {
      var row = run.pickFrom(List.of(run.oneIn(12) ? BAD : GOOD));
      drawn.put(row[0], row[1 + run.below(row.length - 1)]);
    }
    return drawn;
  }

  static DescribeConfigsRequestData describe(String topic, List<String> keys) {
    var resource = new DescribeConfigsResource().setResourceType(TOPIC).setResourceName(topic);
    return new DescribeConfigsRequestData()
        .setResources(List.of(resource.setConfigurationKeys(keys)));
  }

  void describe() throws Exception {
    run.call(
        describe(topics.name(), run.oneIn(2) ? KEYS : List.of(run.pickFrom(KEYS), "no.such.key")));
  }

  void replace() throws Exception {
    var name = topics.name();
    var resource =
        new AlterConfigsRequestData.AlterConfigsResource()
            .setResourceType(TOPIC)
            .setResourceName(name);
    draw(run, run.below(3))
        .forEach(
            (key, value) ->
                resource
                    .configs()
                    .add(
                        new AlterConfigsRequestData.AlterableConfig()
                            .setName(key)
                            .setValue(value)));
    var request = new AlterConfigsRequestData().setValidateOnly(run.oneIn(6));
    request.resources().add(resource);
    run.call(request);
    readBack(name);
  }

  void alter() throws Exception {
    var name = topics.name();
    var resource =
        new IncrementalAlterConfigsRequestData.AlterConfigsResource()
            .setResourceType(TOPIC)
            .setResourceName(name);
    draw(run, 1 + run.below(2))
        .forEach(
            (key, value) -> {
              // Set, delete, append and subtract. The last two are for lists only.
              int operation =
                  key.equals("cleanup.policy") ? run.below(4) : run.mostly(run.pick(0, 0, 1), 2, 3);
              resource
                  .configs()
                  .add(
                      new IncrementalAlterConfigsRequestData.AlterableConfig()
                          .setName(key)
                          .setConfigOperation((byte) operation)
                          .setValue(operation == 1 ? null : value));
            });
    var request = new IncrementalAlterConfigsRequestData().setValidateOnly(run.oneIn(6));
    request.resources().add(resource);
    run.call(request);
    readBack(name);
  }

  private void readBack(String name) throws Exception {
    topics.settle();
    run.call(describe(name, KEYS));
  }
}
