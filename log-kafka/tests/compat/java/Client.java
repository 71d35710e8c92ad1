import java.io.*;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.*;

/**
 * Kafka's Java client, called as programs.py describes. Further arguments are settings: KEY=VALUE.
 */
public final class Client {
  public static void main(String[] arguments) throws IOException {
    boolean produces = arguments[0].equals("produce");
    var settings = new Properties();
    settings.put("bootstrap.servers", arguments[1]);
    for (int n = produces ? 4 : 5; n < arguments.length; n++)
      settings.load(new StringReader(arguments[n]));
    if (produces) produce(settings, arguments[2], arguments[3]);
    else consume(settings, arguments[2], arguments[3], Integer.parseInt(arguments[4]));
  }

  private static void produce(Properties settings, String topic, String codec) throws IOException {
    settings.put("compression.type", codec);
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    try (var producer =
        new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
      if (settings.containsKey("transactional.id")) producer.initTransactions();
      for (String line; (line = input.readLine()) != null; ) {
        var fields = line.split("\t", 2);
        producer.send(
            new ProducerRecord<>(topic, fields[0], fields[1]),
            (stored, failure) -> {
              if (failure == null) return;
              failure.printStackTrace();
              Runtime.getRuntime().halt(1);
            });
      }
    }
  }

  private static void consume(Properties settings, String topic, String group, int count) {
    settings.put("group.id", group);
    settings.put("auto.offset.reset", "earliest");
    var output = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    try (var consumer =
        new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
      consumer.subscribe(List.of(topic));
      while (count > 0)
        for (var record : consumer.poll(Duration.ofSeconds(1))) {
          output.println(record.key() + "\t" + record.value());
          count--;
        }
      consumer.commitSync();
    }
  }
}
