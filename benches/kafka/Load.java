import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.*;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.*;
import java.util.zip.CRC32;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.*;
import org.apache.kafka.common.serialization.*;

/**
 * Kafka's own client, which drives every contender from one warm JVM. Each line of input is a command,
 * an address, a topic and NAME=VALUE words. Names with a dot go to Kafka. Each answer is a line of numbers.
 */
public class Load {
    static final Random RANDOM = new Random(1);
    static final Map<String, byte[][]> VALUES = Map.of("random", values(1024, Load::noise), "json", values(1 << 16, Load::event));

    final String address, topic;
    final Map<String, String> own = new HashMap<>(), settings = new HashMap<>();
    /** Between `aim` and `fire`: a connected producer, and the partitions of the node that is to fail. */
    static KafkaProducer<byte[], byte[]> aimed;
    static List<Integer> targets;

    Load(String[] words) {
        address = words[1];
        topic = words[2];
        for (String word : Arrays.copyOfRange(words, 3, words.length)) {
            String[] pair = word.split("=", 2);
            (pair[0].contains(".") ? settings : own).put(pair[0], pair[1]);
        }
    }

    public static void main(String[] arguments) throws Exception {
        for (String line : (Iterable<String>) new BufferedReader(new InputStreamReader(System.in)).lines()::iterator) {
            String[] words = line.trim().split(" +");
            Load load = new Load(words);
            double[] answer = switch (words[0]) {
                case "create" -> load.create();
                case "delete" -> load.delete();
                case "produce" -> load.produce();
                case "consume" -> load.consume();
                case "latency" -> load.latency();
                case "aim" -> load.aim();
                case "fire" -> load.fire();
                default -> throw new IllegalArgumentException(line);
            };
            System.out.println(Arrays.stream(answer).mapToObj(Double::toString).collect(Collectors.joining(" ")));
        }
    }

    static byte[][] values(int count, java.util.function.Supplier<byte[]> next) {
        return Stream.generate(next).limit(count).toArray(byte[][]::new);
    }

    static byte[] noise() {
        byte[] value = new byte[1000];
        RANDOM.nextBytes(value);
        return value;
    }

    static byte[] event() {
        String kind = List.of("view", "view", "click", "scroll", "order").get(RANDOM.nextInt(5));
        return "{\"user\":%d,\"event\":\"%s\",\"page\":\"/shop/items/%d\",\"time\":%d,\"country\":\"%s\"}"
                .formatted(RANDOM.nextInt(1_000_000), kind, RANDOM.nextInt(5000), 1_700_000_000_000L + RANDOM.nextInt(1 << 24),
                        List.of("DE", "FR", "US", "JP").get(RANDOM.nextInt(4)))
                .getBytes();
    }

    static byte[] key() {
        return ByteBuffer.allocate(8).putLong(ThreadLocalRandom.current().nextLong()).array();
    }

    /** Small enough for a sum of them to be exact in a double. */
    static long checksum(byte[] value) {
        CRC32 crc = new CRC32();
        crc.update(value);
        return crc.getValue() >> 12;
    }

    static double secondsSince(long start) {
        return (System.nanoTime() - start) / 1e9;
    }

    int number(String name) {
        return Integer.parseInt(own.get(name));
    }

    Admin admin() {
        return Admin.create(Map.of("bootstrap.servers", address));
    }

    KafkaProducer<byte[], byte[]> producer() {
        Map<String, Object> all = new HashMap<>(settings);
        all.putAll(Map.of("bootstrap.servers", address, "acks", "all", "enable.idempotence", "true"));
        var producer = new KafkaProducer<>(all, new ByteArraySerializer(), new ByteArraySerializer());
        producer.partitionsFor(topic);
        return producer;
    }

    /** It reads every `step`th partition from `first` on, from the start. */
    KafkaConsumer<byte[], byte[]> consumer(int first, int step) {
        Map<String, Object> all = Map.of("bootstrap.servers", address, "auto.offset.reset", "earliest", "receive.buffer.bytes", "-1");
        var consumer = new KafkaConsumer<>(all, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var partitions = consumer.partitionsFor(topic).stream().map(PartitionInfo::partition).filter(it -> it % step == first);
        consumer.assign(partitions.map(it -> new TopicPartition(topic, it)).toList());
        consumer.assignment().forEach(consumer::position);
        return consumer;
    }

    double[] create() throws Exception {
        try (Admin admin = admin()) {
            while (admin.describeCluster().nodes().get().size() < 3) Thread.sleep(20);
            admin.createTopics(List.of(new NewTopic(topic, number("partitions"), (short) 3).configs(settings))).all().get();
        }
        return new double[0];
    }

    double[] delete() throws Exception {
        try (Admin admin = admin()) {
            admin.deleteTopics(List.of(topic)).all().get();
        }
        return new double[0];
    }

    /** As fast as it can, for `millis` or `count`. Answers the count, the seconds, and the sum of checksums. */
    double[] produce() throws Exception {
        byte[][] values = VALUES.get(own.get("values"));
        long[] checksums = Arrays.stream(values).mapToLong(Load::checksum).toArray();
        AtomicReference<Exception> failure = new AtomicReference<>();
        Callback check = (stored, error) -> failure.compareAndSet(null, error);
        consumer(0, 1).close();
        try (var producer = producer()) {
            long count = 0, sum = 0, most = number("count"), start = System.nanoTime(), end = start + number("millis") * 1_000_000L;
            for (; count < most && (count % 64 != 0 || System.nanoTime() < end); count++) {
                int index = (int) (count % values.length);
                producer.send(new ProducerRecord<>(topic, key(), values[index]), check);
                sum += checksums[index];
            }
            producer.flush();
            if (failure.get() != null) throw failure.get();
            return new double[] {count, secondsSince(start), sum};
        }
    }

    /** Reads the whole topic, and answers as `produce` does. */
    double[] consume() {
        try (var consumer = consumer(0, 1)) {
            long total = consumer.endOffsets(consumer.assignment()).values().stream().mapToLong(it -> it).sum();
            long count = 0, sum = 0, start = System.nanoTime();
            while (count < total) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    count++;
                    sum += checksum(record.value());
                }
            }
            return new double[] {count, secondsSince(start), sum};
        }
    }

    /**
     * Sends `rate` records a second through `clients` producers to as many consumers. Answers the count, then p50 and p99
     * in milliseconds from when a record was due. Those leave out the first second.
     */
    double[] latency() throws Exception {
        int rate = number("rate"), clients = number("clients"), count = (int) (rate * (1000L + number("millis")) / 1000);
        byte[][] values = VALUES.get("random");
        long[] waits = new long[count];
        var consumers = IntStream.range(0, clients).mapToObj(it -> consumer(it, clients)).toList();
        var producers = Stream.generate(this::producer).limit(clients).toList();
        AtomicInteger received = new AtomicInteger();
        long start = System.nanoTime(), pause = 1_000_000_000L / rate;
        ExecutorService threads = Executors.newCachedThreadPool();
        var reading = consumers.stream().map(consumer -> threads.submit(() -> {
            while (received.get() < count) {
                for (var record : consumer.poll(Duration.ofMillis(200))) {
                    int index = ByteBuffer.wrap(record.key()).getInt(8);
                    if (waits[index] != 0 || !Arrays.equals(record.value(), values[index % values.length])) Runtime.getRuntime().halt(1);
                    waits[index] = System.nanoTime() - start - index * pause;
                    received.incrementAndGet();
                }
            }
            consumer.close(CloseOptions.timeout(Duration.ZERO));
        })).toList();
        for (int index = 0; index < count; index++) {
            LockSupport.parkNanos(start + index * pause - System.nanoTime());
            byte[] key = ByteBuffer.allocate(12).put(key()).putInt(index).array();
            producers.get(index % clients).send(new ProducerRecord<>(topic, key, values[index % values.length]));
        }
        for (var reader : reading) reader.get(2, TimeUnit.MINUTES);
        threads.shutdown();
        producers.forEach(KafkaProducer::close);
        long[] sorted = Arrays.stream(waits, rate, count).sorted().toArray();
        return new double[] {count, sorted[sorted.length / 2] / 1e6, sorted[sorted.length / 100 * 99] / 1e6};
    }

    /** Waits until all replicas are in sync and `node` leads its share, and writes to every partition. */
    double[] aim() throws Exception {
        try (Admin admin = admin()) {
            for (targets = null; targets == null; Thread.sleep(500)) {
                try {
                    var partitions = admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic).partitions();
                    if (!partitions.stream().allMatch(it -> it.isr().size() == 3 && it.leader() != null)) continue;
                    var led = partitions.stream().filter(it -> it.leader().id() == number("node")).map(TopicPartitionInfo::partition).toList();
                    if (led.size() >= partitions.size() / 3) targets = led;
                    // Kafka would do so by itself, but only every five minutes.
                    else admin.electLeaders(ElectionType.PREFERRED, null).partitions().get();
                } catch (ExecutionException notYet) {
                    continue;
                }
            }
        }
        aimed = producer();
        writeTo(IntStream.range(0, aimed.partitionsFor(topic).size()).boxed().toList());
        return new double[0];
    }

    /** Answers the seconds until each partition that the node led has taken a record. */
    double[] fire() throws Exception {
        long start = System.nanoTime();
        writeTo(targets);
        double seconds = secondsSince(start);
        aimed.close(Duration.ZERO);
        return new double[] {seconds};
    }

    void writeTo(List<Integer> partitions) throws Exception {
        for (var sent : partitions.stream().map(it -> aimed.send(new ProducerRecord<>(topic, it, key(), key()))).toList()) sent.get();
    }
}
