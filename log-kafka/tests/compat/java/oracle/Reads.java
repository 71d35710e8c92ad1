package oracle;

import static org.apache.kafka.common.protocol.ApiKeys.*;

import com.fasterxml.jackson.databind.node.ArrayNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.*;
import oracle.Topics.Place;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.message.FetchRequestData.*;
import org.apache.kafka.common.message.ListOffsetsRequestData.*;
import org.apache.kafka.common.message.OffsetForLeaderEpochRequestData.*;
import org.apache.kafka.common.record.*;
import org.apache.kafka.common.utils.Utils;

/** Fetches records, and looks offsets up. */
record Reads(Run run, Topics topics) {
  private static final long LATEST = -1, EARLIEST = -2, MAX_TIME = -3, EARLIEST_LOCAL = -4;

  /** Negative if the partition is not served. */
  static long end(Run run, Place place) throws IOException {
    return offset(run, place, LATEST).offset();
  }

  private static ListOffsetsResponseData.ListOffsetsPartitionResponse offset(
      Run run, Place place, long time) throws IOException {
    return run.<ListOffsetsResponseData>peek(listOffsets(place, time, -1))
        .topics()
        .get(0)
        .partitions()
        .get(0);
  }

  private static ListOffsetsRequestData listOffsets(Place place, long time, int epoch) {
    var partition =
        new ListOffsetsPartition()
            .setPartitionIndex(place.index())
            .setTimestamp(time)
            .setCurrentLeaderEpoch(epoch);
    var topic = new ListOffsetsTopic().setName(place.topic()).setPartitions(List.of(partition));
    return new ListOffsetsRequestData()
        .setReplicaId(-1)
        .setTimeoutMs(Connection.PATIENCE_MS)
        .setTopics(List.of(topic));
  }

  private int epoch(Place place) {
    return run.mostly(run.pick(-1, place.epoch()), place.epoch() + 1);
  }

  void listOffsets() throws Exception {
    var place = topics.place();
    long time =
        run.pick(
            LATEST,
            EARLIEST,
            MAX_TIME,
            EARLIEST_LOCAL,
            0L,
            Writes.FIRST_TIME + run.below(110),
            Writes.FIRST_TIME + run.below(110));
    // Which of the broker's own timestamps is the greatest depends on its clock.
    if (time == MAX_TIME && offset(run, place, Writes.FIRST_TIME + 1000).offset() >= 0)
      time = LATEST;
    // Kafka may answer with a record that has been deleted.
    if (time == MAX_TIME && offset(run, place, EARLIEST).offset() > 0) time = LATEST;
    // Kafka searches one segment, and finds nothing if the matches there have been deleted. It
    // starts a segment where the timestamps leap to its own clock.
    if (time >= 0
        && offset(run, place, EARLIEST).offset() > 0
        && offset(run, place, Writes.FIRST_TIME + 1000).offset() >= 0) time = LATEST;
    short version = run.version(LIST_OFFSETS, time == MAX_TIME ? 6 : 0);
    run.call(
        listOffsets(place, time, epoch(place))
            .setIsolationLevel((byte) (version < 2 ? 0 : run.below(2))),
        version);
  }

  void endOfEpoch() throws Exception {
    var place = topics.place();
    var partition =
        new OffsetForLeaderPartition()
            .setPartition(place.index())
            .setCurrentLeaderEpoch(epoch(place))
            .setLeaderEpoch(run.mostly(place.epoch(), -1, place.epoch() + 1));
    var request = new OffsetForLeaderEpochRequestData().setReplicaId(-1);
    request
        .topics()
        .add(new OffsetForLeaderTopic().setTopic(place.topic()).setPartitions(List.of(partition)));
    run.call(request);
  }

  void fetch() throws Exception {
    var place = topics.place();
    int end = (int) Math.max(end(run, place), 0);
    fetch(place, run.mostly(run.below(end + 1), end + 1, -1), epoch(place), run.version(FETCH));
  }

  void fetchAll() throws Exception {
    for (var name : topics.names)
      for (int index = 0; index < topics.partitions(name); index++) {
        var place = topics.place(name, index);
        fetch(place, offset(run, place, EARLIEST).offset(), -1, run.version(FETCH, 10));
      }
  }

  /** A broker may end an answer early, so this notes all records from `offset` to the end. */
  private void fetch(Place place, long offset, int epoch, short version) throws Exception {
    var partition =
        new FetchPartition()
            .setPartition(place.index())
            .setFetchOffset(offset)
            .setCurrentLeaderEpoch(epoch)
            .setPartitionMaxBytes(run.pick(1, 200, 1 << 20));
    var topic =
        new FetchTopic()
            .setTopic(place.topic())
            .setTopicId(place.id())
            .setPartitions(List.of(partition));
    var request =
        new FetchRequestData()
            .setTopics(List.of(topic))
            .setMaxBytes(run.pick(1, 300, 1 << 20, 1 << 20))
            .setIsolationLevel((byte) run.below(2));
    int limit = Math.min(partition.partitionMaxBytes(), request.maxBytes());
    FetchResponseData response = run.call(request, version);
    run.last("request").put("topic", place.topic());
    var records = run.last("response").putArray("records");
    while (!response.responses().isEmpty()) {
      var answer = response.responses().get(0).partitions().get(0);
      if (answer.errorCode() != 0) {
        if (!records.isEmpty()) run.last("response").put("laterErrorCode", answer.errorCode());
        return;
      }
      if (answer.records() == null) throw new IllegalStateException("the records are null");
      long from = partition.fetchOffset();
      int bytes = 0;
      for (var batch : ((MemoryRecords) answer.records()).batches()) {
        if (bytes > 0 && bytes + batch.sizeInBytes() > limit)
          throw new IllegalStateException("the answer is above its limit");
        bytes += batch.sizeInBytes();
        note(batch, from, records);
        partition.setFetchOffset(batch.nextOffset());
      }
      if (partition.fetchOffset() <= from || partition.fetchOffset() >= answer.highWatermark())
        return;
      response = run.peek(request, version);
    }
  }

  private static void note(RecordBatch batch, long from, ArrayNode records) {
    batch.ensureValid();
    for (var record : batch) {
      if (record.offset() < from) continue;
      var noted =
          records
              .addObject()
              .put("offset", record.offset())
              .put("timestamp", record.timestamp())
              .put("key", text(record.key()))
              .put("value", text(record.value()))
              .put("codec", batch.compressionType().name)
              .put("timestampType", batch.timestampType().name)
              .put("producerId", batch.producerId())
              .put("producerEpoch", batch.producerEpoch())
              .put("sequence", record.sequence())
              .put("leaderEpoch", batch.partitionLeaderEpoch());
      noted.put(
          "headers",
          Arrays.stream(record.headers())
              .map(h -> h.key() + "=" + Arrays.toString(h.value()))
              .toList()
              .toString());
    }
  }

  private static String text(ByteBuffer field) {
    if (field == null) return null;
    var bytes = Utils.toArray(field);
    return bytes.length < 20
        ? HexFormat.of().formatHex(bytes)
        : bytes.length + " bytes, hash " + Arrays.hashCode(bytes);
  }
}
