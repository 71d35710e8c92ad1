import java.io.IOException;
import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.*;
import org.apache.kafka.streams.kstream.TimeWindows;

/**
 * `WindowedCounts ADDRESS FROM TO STATE` counts each value by the minute, until its input is
 * closed.
 */
public final class WindowedCounts {
  public static void main(String[] arguments) throws IOException {
    var settings = new Properties();
    settings.put("bootstrap.servers", arguments[0]);
    settings.put("application.id", arguments[2]);
    settings.put("state.dir", arguments[3]);
    settings.put("default.key.serde", Serdes.StringSerde.class);
    settings.put("default.value.serde", Serdes.StringSerde.class);
    settings.put("commit.interval.ms", 100);
    // Streams does not leave its group, so the next run waits this long.
    settings.put("session.timeout.ms", 6000);
    settings.put("heartbeat.interval.ms", 500);

    var builder = new StreamsBuilder();
    builder.<String, String>stream(arguments[1])
        .groupBy((key, value) -> value)
        .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMinutes(1), Duration.ofHours(1)))
        .count()
        .toStream((windowed, count) -> windowed.key() + "@" + windowed.window().start())
        .mapValues(count -> count.toString())
        .to(arguments[2]);
    try (var streams = new KafkaStreams(builder.build(), settings)) {
      streams.start();
      System.in.readAllBytes();
    }
  }
}
