package oracle;

import java.io.IOException;
import java.nio.file.*;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.*;
import org.apache.kafka.common.message.*;
import org.apache.kafka.common.protocol.ApiKeys;

/**
 * `Oracle PORT PORT FIRST COUNT DIR` runs each seed on two brokers, and writes DIR/SEED.0 and
 * DIR/SEED.1: the requests and answers as JSON, for test_oracle.py to compare.
 */
public final class Oracle {
  private static final int THREADS = 6, STEPS = 40;

  /** A broker that keeps a run waiting would otherwise cost a minute for each seed. */
  private static final int MOST_STALLS = 6;

  private interface Operation {
    void run() throws Exception;
  }

  public static void main(String[] arguments) throws Exception {
    int[] ports = {Integer.parseInt(arguments[0]), Integer.parseInt(arguments[1])};
    var next = new AtomicLong(Long.parseLong(arguments[2]));
    long end = next.get() + Long.parseLong(arguments[3]);
    var versions = commonVersions(ports);
    var stalls = new AtomicInteger();
    Callable<Void> worker =
        () -> {
          var barriers = new Barrier[2];
          for (int side = 0; side < 2; side++)
            try (var run = new Run(0, ports[side], versions)) {
              barriers[side] = new Barrier(run, "barrier-" + UUID.randomUUID());
            }
          for (long seed; stalls.get() < MOST_STALLS && (seed = next.getAndIncrement()) < end; )
            for (int side = 0; side < 2; side++)
              try (var run = new Run(seed, ports[side], versions)) {
                long start = System.nanoTime();
                try {
                  play(run, barriers[side]);
                } catch (Exception failure) {
                  run.note("Failure").put("cause", failure + " at " + origin(failure));
                  if (System.nanoTime() - start > Connection.PATIENCE_MS * 1_000_000L)
                    stalls.incrementAndGet();
                }
                Files.writeString(Path.of(arguments[4], seed + "." + side), run.transcript());
              }
          return null;
        };
    var pool = Executors.newFixedThreadPool(THREADS);
    var results = pool.invokeAll(Collections.nCopies(THREADS, worker));
    pool.shutdown();
    for (var result : results) result.get();
  }

  private static void play(Run run, Barrier barrier) throws Exception {
    var topics = new Topics(run, barrier);
    var configs = new Configs(run, topics);
    var writes = new Writes(run, topics);
    var reads = new Reads(run, topics);
    topics.createFirst();
    Group group = run.oneIn(3) ? new ConsumerGroup(run, topics) : new ClassicGroup(run, topics);

    List<Operation> onTopics =
        List.of(
            topics::create,
            topics::grow,
            topics::delete,
            topics::describe,
            configs::describe,
            configs::alter,
            configs::replace);
    List<Operation> onRecords =
        List.of(
            writes::produce,
            writes::produce,
            writes::produceInSequence,
            writes::produceInSequence,
            writes::produceInSequence,
            reads::fetch,
            reads::fetch,
            reads::listOffsets,
            () ->
                run.<Operation>pick(writes::deleteRecords, reads::endOfEpoch, topics::describe)
                    .run());
    List<Operation> onGroups =
        List.of(
            group::act,
            group::act,
            group::act,
            group::act,
            group::commit,
            group::commit,
            group::fetchOffsets,
            group::describe,
            () ->
                run.<Operation>pick(
                        group::list, group::deleteOffset, group::delete, group::findCoordinator)
                    .run());

    // A run keeps to records or to groups, so that it gets far, and a difference in one hides none
    // in the other.
    var theme = run.oneIn(2) ? onRecords : onGroups;
    for (int step = 0; step < STEPS; step++) {
      var operations = run.oneIn(12) ? onTopics : theme;
      run.pickFrom(operations).run();
      if (operations == onTopics) group.settle();
    }
    reads.fetchAll();
    if (theme == onGroups) {
      group.leaveAll();
      group.fetchOffsets();
      group.delete();
    }
    topics.deleteAll();
  }

  /**
   * What both brokers offer. A request that one lacks keeps the other's versions, and so shows as a
   * difference.
   */
  private static Map<ApiKeys, short[]> commonVersions(int[] ports) throws IOException {
    var versions = new EnumMap<ApiKeys, short[]>(ApiKeys.class);
    for (int port : ports)
      try (var connection = new Connection(port)) {
        connection.send(new ApiVersionsRequestData(), (short) 0);
        for (var offer : ((ApiVersionsResponseData) connection.receive((short) 0)).apiKeys()) {
          var api = ApiKeys.forId(offer.apiKey());
          var range =
              versions.computeIfAbsent(
                  api, key -> new short[] {api.oldestVersion(), api.latestVersion(false)});
          range[0] = (short) Math.max(range[0], offer.minVersion());
          range[1] = (short) Math.min(range[1], offer.maxVersion());
        }
      }
    return versions;
  }

  private static List<String> origin(Exception failure) {
    return Arrays.stream(failure.getStackTrace())
        .filter(frame -> frame.getClassName().startsWith("oracle."))
        .limit(4)
        .map(frame -> frame.getFileName() + ":" + frame.getLineNumber())
        .toList();
  }
}
