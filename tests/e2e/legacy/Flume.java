import java.io.FileInputStream;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.security.KeyStore;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;
import org.apache.avro.Protocol;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.ipc.NettyServer;
import org.apache.avro.ipc.NettyTransceiver;
import org.apache.avro.ipc.generic.GenericRequestor;
import org.apache.avro.ipc.generic.GenericResponder;
import org.jboss.netty.channel.ChannelPipeline;
import org.jboss.netty.channel.Channels;
import org.jboss.netty.channel.socket.SocketChannel;
import org.jboss.netty.channel.socket.nio.NioClientSocketChannelFactory;
import org.jboss.netty.channel.socket.nio.NioServerSocketChannelFactory;
import org.jboss.netty.handler.codec.compression.ZlibDecoder;
import org.jboss.netty.handler.codec.compression.ZlibEncoder;
import org.jboss.netty.handler.ssl.SslHandler;

/**
 * Both ends of Flume's protocol on Apache Avro's own Netty classes: {@code send|serve PORT:LAYERS...},
 * where the layers are any of tls and zlib, from the application outwards.
 */
public final class Flume {
  private static final Protocol PROTOCOL = Protocol.parse("""
      {"protocol": "AvroSourceProtocol", "namespace": "org.apache.flume.source.avro", "doc": "for tests",
       "types": [{"name": "Status", "type": "enum", "symbols": ["OK", "FAILED", "UNKNOWN"]},
                 {"name": "AvroFlumeEvent", "type": "record", "fields": [
                   {"name": "headers", "type": {"type": "map", "values": "string"}}, {"name": "body", "type": "bytes"}]}],
       "messages": {
         "append": {"response": "Status", "request": [{"name": "event", "type": "AvroFlumeEvent"}]},
         "appendBatch": {"response": "Status",
                         "request": [{"name": "events", "type": {"type": "array", "items": "AvroFlumeEvent"}}]}}}""");

  public static void main(String[] arguments) throws Exception {
    for (int index = 1; index < arguments.length; index++) {
      var words = arguments[index].split(":");
      var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(words[0]));
      if (arguments[0].equals("send")) {
        send(address, words);
      } else {
        serve(address, words);
      }
    }
    if (arguments[0].equals("serve")) {
      System.in.read();
    }
    System.exit(0);
  }

  private static void send(InetSocketAddress address, String[] layers) throws Exception {
    var channels = new NioClientSocketChannelFactory() {
      @Override
      public SocketChannel newChannel(ChannelPipeline pipeline) {
        return super.newChannel(stack(pipeline, layers, true));
      }
    };
    var client = new GenericRequestor(PROTOCOL, new NettyTransceiver(address, channels, 20_000L));
    var batch = new ArrayList<GenericRecord>();
    for (int number = 1; number < 2000; number++) {
      batch.add(event(number));
    }
    for (var call : List.of(Map.entry("append", event(0)), Map.entry("appendBatch", batch))) {
      var parameters = new GenericData.Record(PROTOCOL.getMessages().get(call.getKey()).getRequest());
      parameters.put(0, call.getValue());
      System.out.println(client.request(call.getKey(), parameters));
    }
  }

  private static GenericRecord event(int number) {
    var event = new GenericData.Record(PROTOCOL.getType(PROTOCOL.getNamespace() + ".AvroFlumeEvent"));
    event.put("headers", Map.of("n", "" + number, "timestamp", "1000000000123"));
    event.put("body", ByteBuffer.wrap(("é" + number + "x".repeat(number % 3 * 5000)).getBytes(StandardCharsets.UTF_8)));
    return event;
  }

  /** Fails its first call, and prints the events of the others. */
  private static void serve(InetSocketAddress address, String[] layers) {
    var responder = new GenericResponder(PROTOCOL) {
      private boolean ready;

      @Override
      public Object respond(Protocol.Message message, Object request) {
        var status = new GenericData.EnumSymbol(message.getResponse(), ready ? "OK" : "FAILED");
        for (var item : ready ? (List<?>) ((GenericRecord) request).get(0) : List.of()) {
          var event = (GenericRecord) item;
          var headers = new TreeMap<Object, Object>((Map<?, ?>) event.get("headers"));
          System.out.println(address.getPort() + "|" + headers + "|" + StandardCharsets.UTF_8.decode((ByteBuffer) event.get("body")));
        }
        ready = true;
        return status;
      }
    };
    new NettyServer(responder, address, new NioServerSocketChannelFactory(), () -> stack(Channels.pipeline(), layers, false), null).start();
  }

  private static ChannelPipeline stack(ChannelPipeline pipeline, String[] layers, boolean client) {
    for (var layer : layers) {
      if (layer.equals("zlib")) {
        pipeline.addFirst("deflater", new ZlibEncoder());
        pipeline.addFirst("inflater", new ZlibDecoder());
      } else if (layer.equals("tls")) {
        var engine = context().createSSLEngine();
        engine.setUseClientMode(client);
        // This Netty is older than TLS 1.3.
        engine.setEnabledProtocols(new String[] {"TLSv1.2"});
        pipeline.addFirst("tls", new SslHandler(engine));
      }
    }
    return pipeline;
  }

  private static SSLContext context() {
    try (var file = new FileInputStream("keys.p12")) {
      var store = KeyStore.getInstance("PKCS12");
      store.load(file, "secret".toCharArray());
      var keys = KeyManagerFactory.getInstance("PKIX");
      keys.init(store, "secret".toCharArray());
      var trust = TrustManagerFactory.getInstance("SunX509");
      trust.init(store);
      var context = SSLContext.getInstance("TLSv1.2");
      context.init(keys.getKeyManagers(), trust.getTrustManagers(), null);
      return context;
    } catch (Exception error) {
      throw new IllegalStateException(error);
    }
  }
}
