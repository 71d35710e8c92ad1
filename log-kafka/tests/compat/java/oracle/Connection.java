package oracle;

import java.io.*;
import java.net.*;
import java.nio.ByteBuffer;
import org.apache.kafka.common.protocol.*;
import org.apache.kafka.common.requests.*;

/** One socket to a broker on loopback, with one request in flight. */
final class Connection implements Closeable {
  static final int PATIENCE_MS = 60_000;

  private final Socket socket;
  private final DataInputStream in;
  private RequestHeader header;
  private int correlation;

  Connection(int port) throws IOException {
    socket = new Socket("127.0.0.1", port);
    socket.setTcpNoDelay(true);
    socket.setSoTimeout(PATIENCE_MS);
    in = new DataInputStream(new BufferedInputStream(socket.getInputStream()));
  }

  void send(ApiMessage request, short version) throws IOException {
    header = new RequestHeader(ApiKeys.forId(request.apiKey()), version, "oracle", ++correlation);
    var body = RequestUtils.serialize(header.data(), header.headerVersion(), request, version);
    var frame = ByteBuffer.allocate(4 + body.remaining()).putInt(body.remaining()).put(body);
    socket.getOutputStream().write(frame.array());
  }

  boolean hasAnswer() throws IOException {
    return in.available() > 0;
  }

  ApiMessage receive(short version) throws IOException {
    var frame = ByteBuffer.wrap(new byte[in.readInt()]);
    in.readFully(frame.array());
    var api = header.apiKey();
    if (ResponseHeader.parse(frame, api.responseHeaderVersion(version)).correlationId()
        != correlation) throw new IllegalStateException("the answer is to another request");
    var response = api.messageType.newResponse();
    response.read(new ByteBufferAccessor(frame), version);
    if (frame.hasRemaining()) throw new IllegalStateException("bytes are left after the answer");
    return response;
  }

  @Override
  public void close() throws IOException {
    socket.close();
  }
}
