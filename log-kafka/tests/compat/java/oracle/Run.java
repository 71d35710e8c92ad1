package oracle;

import com.fasterxml.jackson.databind.*;
import com.fasterxml.jackson.databind.node.*;
import java.io.*;
import java.net.SocketException;
import java.util.*;
import java.util.concurrent.Callable;
import org.apache.kafka.common.protocol.*;

/**
 * One seed on one broker: its dice, its connection and the steps noted so far.
 *
 * <p>Two runs of a seed make the same choices for as long as they get the same answers. So no draw
 * may depend on timing: what is asked while waiting draws nothing, and is not noted.
 */
final class Run implements Closeable {
  static final ObjectMapper JSON = new ObjectMapper();

  final String prefix;
  final int port;
  private final Random dice;
  private final Map<ApiKeys, short[]> versions;
  private final ArrayNode steps = JSON.createArrayNode();
  private final Map<String, String> aliases = new LinkedHashMap<>();
  private Connection connection;

  Run(long seed, int port, Map<ApiKeys, short[]> versions) throws IOException {
    this.prefix = "s" + seed + "-";
    this.port = port;
    this.dice = new Random(new SplittableRandom(seed).nextLong());
    this.versions = versions;
    this.connection = new Connection(port);
  }

  int below(int bound) {
    return dice.nextInt(bound);
  }

  boolean oneIn(int chances) {
    return below(chances) == 0;
  }

  @SafeVarargs
  final <T> T pick(T... choices) {
    return choices[below(choices.length)];
  }

  <T> T pickFrom(Collection<T> choices) {
    return new ArrayList<>(choices).get(below(choices.size()));
  }

  /** Mostly `usual`, and now and then one of the others. */
  @SafeVarargs
  final <T> T mostly(T usual, T... others) {
    return oneIn(10) ? others[below(others.length)] : usual;
  }

  byte[] bytes(int length) {
    var bytes = new byte[length];
    dice.nextBytes(bytes);
    return bytes;
  }

  short newest(ApiKeys api) {
    return versions.get(api)[1];
  }

  short version(ApiKeys api) {
    return version(api, 0);
  }

  short version(ApiKeys api, int atLeast) {
    int oldest = Math.max(atLeast, versions.get(api)[0]);
    return (short) (oldest + below(newest(api) - oldest + 1));
  }

  /** Asks without a note. */
  <T extends ApiMessage> T peek(ApiMessage request) throws IOException {
    return peek(request, newest(ApiKeys.forId(request.apiKey())));
  }

  @SuppressWarnings("unchecked")
  <T extends ApiMessage> T peek(ApiMessage request, short version) throws IOException {
    connection.send(request, version);
    return (T) connection.receive(version);
  }

  <T extends ApiMessage> T call(ApiMessage request) throws Exception {
    return call(request, version(ApiKeys.forId(request.apiKey())));
  }

  <T extends ApiMessage> T call(ApiMessage request, short version) throws Exception {
    connection.send(request, version);
    return collect(connection, request, version);
  }

  /** Notes a request that has been sent, and its answer. */
  @SuppressWarnings("unchecked")
  <T extends ApiMessage> T collect(Connection from, ApiMessage request, short version)
      throws Exception {
    var step = note(request, version);
    var response = from.receive(version);
    step.set("response", json(response, version));
    return (T) response;
  }

  /** Sends a request that has no answer, and notes whether the broker closed the connection. */
  boolean tell(ApiMessage request, short version, ApiMessage probe) throws Exception {
    var response = note(request, version).putObject("response");
    connection.send(request, version);
    try {
      peek(probe);
      response.put("closed", false);
      return true;
    } catch (EOFException | SocketException closed) {
      response.put("closed", true);
      connection.close();
      connection = new Connection(port);
      return false;
    }
  }

  private ObjectNode note(ApiMessage request, short version) throws Exception {
    var step = note(ApiKeys.forId(request.apiKey()).name).put("version", version);
    return step.set("request", json(request, version));
  }

  ObjectNode note(String name) {
    return steps.addObject().put("name", name);
  }

  /** The "request" or "response" of the last step, to add to it what its JSON leaves out. */
  ObjectNode last(String part) {
    return (ObjectNode) steps.get(steps.size() - 1).get(part);
  }

  /** Names a member id by the order in which the broker gave it out. */
  void alias(String id) {
    if (!id.isEmpty()) aliases.putIfAbsent(id, "member " + aliases.size());
  }

  String transcript() {
    var text = steps.toString();
    for (var alias : aliases.entrySet())
      text = text.replace('"' + alias.getKey() + '"', '"' + alias.getValue() + '"');
    return text;
  }

  static void await(String what, Callable<Boolean> condition) throws Exception {
    long deadline = System.nanoTime() + Connection.PATIENCE_MS * 1_000_000L;
    while (!condition.call()) {
      if (System.nanoTime() > deadline)
        throw new IllegalStateException("waited in vain for " + what);
      Thread.sleep(2);
    }
  }

  private static JsonNode json(ApiMessage message, short version) throws Exception {
    var type = message.getClass();
    var write =
        Class.forName(type.getName() + "JsonConverter")
            .getMethod("write", type, short.class, boolean.class);
    return (JsonNode) write.invoke(null, message, version, false);
  }

  @Override
  public void close() throws IOException {
    connection.close();
  }
}
