package oracle;

import static org.apache.kafka.common.protocol.ApiKeys.*;

import com.fasterxml.jackson.databind.node.ObjectNode;
import java.nio.ByteBuffer;
import java.util.*;
import oracle.Topics.Place;
import org.apache.kafka.common.compress.Compression;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.internals.RecordHeader;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.message.DeleteRecordsRequestData.*;
import org.apache.kafka.common.message.ProduceRequestData.*;
import org.apache.kafka.common.record.*;
import org.apache.kafka.common.utils.Crc32C;

/** Produces batches, sound and damaged, with and without a producer id, and deletes records. */
final class Writes {
  static final long FIRST_TIME = 1_600_000_000_000L;

  private record Batch(String description, MemoryRecords records) {
    boolean isNumberedAs(Batch other) {
      var one = records.firstBatch();
      var two = other.records.firstBatch();
      return one.producerEpoch() == two.producerEpoch()
          && one.baseSequence() == two.baseSequence()
          && one.lastSequence() == two.lastSequence();
    }
  }

  /** What the idempotent producer has stored in one partition. */
  private static final class Sequence {
    short epoch;
    int next;
    final List<Batch> sent = new ArrayList<>();
  }

  private final Run run;
  private final Topics topics;
  private final Map<Place, Sequence> sequences = new HashMap<>();
  private final Set<String> refused = new HashSet<>();
  private long producerId = -1;

  Writes(Run run, Topics topics) {
    this.run = run;
    this.topics = topics;
  }

  void produce() throws Exception {
    var batch = batch(-1, (short) -1, -1);
    send(
        topics.place(), run.oneIn(6) ? damage(batch) : batch, run.mostly(run.pick(-1, 1), 0, 0, 2));
  }

  void produceInSequence() throws Exception {
    if (producerId < 0 || run.oneIn(30)) {
      var request =
          new InitProducerIdRequestData().setTransactionalId(null).setTransactionTimeoutMs(60_000);
      producerId = run.<InitProducerIdResponseData>call(request).producerId();
      sequences.clear();
    }
    var place = topics.place();
    var sequence = sequences.computeIfAbsent(place, key -> new Sequence());
    if (!sequence.sent.isEmpty() && run.oneIn(4)) {
      // Kafka remembers five batches, and tidelog more.
      int count = sequence.sent.size();
      var again = run.pickFrom(sequence.sent.subList(Math.max(0, count - 5), count));
      send(place, new Batch("again: " + again.description, again.records), -1);
      // Kafka gives a time even under CreateTime, and even if the batch has been deleted.
      for (var answer : run.last("response").findParents("logAppendTimeMs"))
        ((ObjectNode) answer).remove("logAppendTimeMs");
      return;
    }
    short epoch = (short) Math.max(0, sequence.epoch + run.mostly(0, 1, 1, -1));
    int first = epoch > sequence.epoch ? 0 : sequence.next;
    // A producer that the log does not know may start anywhere, such as just before the wrap.
    // After a refusal, tidelog would have a later batch wait for the refused one.
    var where = place.topic() + "/" + place.index();
    if (sequence.sent.isEmpty())
      first = refused.contains(where) ? 0 : run.pick(0, 0, 5, Integer.MAX_VALUE - 2);
    else first = (first + run.mostly(0, 1, 7, -1)) & Integer.MAX_VALUE;
    var batch = batch(producerId, epoch, first);
    // Kafka takes other records under the numbers of a stored batch for a retry, and drops them.
    if (sequence.sent.stream().anyMatch(batch::isNumberedAs)) return;
    if (!send(place, batch, -1)) refused.add(where);
    else {
      sequence.epoch = epoch;
      sequence.next = (batch.records.firstBatch().lastSequence() + 1) & Integer.MAX_VALUE;
      sequence.sent.add(batch);
    }
  }

  private boolean send(Place place, Batch batch, int acks) throws Exception {
    var partition = new PartitionProduceData().setIndex(place.index()).setRecords(batch.records);
    var request =
        new ProduceRequestData().setAcks((short) acks).setTimeoutMs(Connection.PATIENCE_MS);
    request
        .topicData()
        .add(
            new TopicProduceData()
                .setName(place.topic())
                .setTopicId(place.id())
                .setPartitionData(List.of(partition)));
    short version = run.version(PRODUCE);
    boolean stored =
        acks == 0
            ? run.tell(
                request,
                version,
                new ApiVersionsRequestData()
                    .setClientSoftwareName("oracle")
                    .setClientSoftwareVersion("1"))
            : run.<ProduceResponseData>call(request, version)
                    .responses()
                    .iterator()
                    .next()
                    .partitionResponses()
                    .get(0)
                    .errorCode()
                == 0;
    run.last("request").put("topic", place.topic()).put("batch", batch.description);
    return stored;
  }

  private Batch batch(long producer, short epoch, int sequence) {
    var codec = run.pick("none", "none", "gzip", "snappy", "lz4", "zstd");
    var records = new SimpleRecord[1 + run.below(5)];
    boolean keyed = !run.oneIn(4), large = run.oneIn(8);
    var times = new ArrayList<Long>();
    for (int n = 0; n < records.length; n++) {
      var headers = new Header[run.below(3)];
      for (int h = 0; h < headers.length; h++)
        headers[h] = new RecordHeader(run.pick("a", "é", ""), field());
      // -1 is the protocol's "no timestamp".
      times.add(run.oneIn(60) ? run.pick(0L, -1L) : FIRST_TIME + run.below(100));
      var key = keyed ? run.bytes(run.below(4)) : field();
      records[n] =
          new SimpleRecord(times.get(n), key, large && n == 0 ? run.bytes(3000) : field(), headers);
    }
    var built =
        MemoryRecords.withIdempotentRecords(
            Compression.of(codec).build(), producer, epoch, sequence, records);
    var description =
        "%s, %s, times %s".formatted(codec, keyed ? "keyed" : "keys may be null", times);
    return new Batch(
        description + (producer < 0 ? "" : ", epoch %d, sequence %d".formatted(epoch, sequence)),
        built);
  }

  private byte[] field() {
    return run.pick(null, new byte[0], run.bytes(1 + run.below(12)), run.bytes(3));
  }

  private Batch damage(Batch batch) {
    int size = batch.records.sizeInBytes(), crcAt = 17, deltaAt = 23, countAt = 57;
    var bytes =
        ByteBuffer.allocate(2 * size)
            .put(batch.records.buffer())
            .put(batch.records.buffer())
            .flip()
            .limit(size);
    var how =
        run.pick("bad CRC", "cut short", "empty", "twice", "base offset", "last delta", "count");
    switch (how) {
      case "cut short" -> bytes.limit(size - 3);
      case "empty" -> bytes.limit(0);
      case "twice" -> bytes.limit(2 * size);
      case "base offset" -> bytes.putLong(0, 5);
      case "last delta" -> bytes.putInt(deltaAt, bytes.getInt(deltaAt) + 1);
      case "count" -> bytes.putInt(countAt, bytes.getInt(countAt) + 1);
      default -> {}
    }
    if (bytes.limit() == size)
      bytes.putInt(
          crcAt,
          (int) Crc32C.compute(bytes, crcAt + 4, size - crcAt - 4)
              + (how.equals("bad CRC") ? 1 : 0));
    return new Batch(how + ": " + batch.description, MemoryRecords.readableRecords(bytes));
  }

  void deleteRecords() throws Exception {
    var place = topics.place();
    int end = (int) Math.max(Reads.end(run, place), 0);
    var partition =
        new DeleteRecordsPartition()
            .setPartitionIndex(place.index())
            .setOffset(run.mostly(run.below(end + 1), -1, -2, end + 1));
    var topic = new DeleteRecordsTopic().setName(place.topic()).setPartitions(List.of(partition));
    run.call(
        new DeleteRecordsRequestData()
            .setTimeoutMs(Connection.PATIENCE_MS)
            .setTopics(List.of(topic)));
  }
}
