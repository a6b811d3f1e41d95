import java.nio.charset.StandardCharsets;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.BytesWritable;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.SequenceFile;
import org.apache.hadoop.io.Writable;
import org.apache.thrift.transport.TFileTransport;

/** Prints the events of files, one a line, as Hadoop's or Thrift's own reader gives them. */
public final class Read {
  public static void main(String[] arguments) throws Exception {
    for (String path : arguments) {
      if (path.endsWith(".thrift")) {
        thrift(path);
      } else {
        sequence(path);
      }
    }
  }

  private static void sequence(String path) throws Exception {
    try (var reader = new SequenceFile.Reader(new Configuration(), SequenceFile.Reader.file(new Path("file://" + path)))) {
      var key = new LongWritable();
      var value = (Writable) reader.getValueClass().getConstructor().newInstance();
      while (reader.next(key, value)) {
        var text = value instanceof BytesWritable ? new String(((BytesWritable) value).copyBytes(), StandardCharsets.UTF_8) : value;
        System.out.println(key + " " + text);
      }
    }
  }

  private static void thrift(String path) throws Exception {
    var transport = new TFileTransport(path, true);
    transport.open();
    var event = new byte[16 << 20];
    for (int size; (size = transport.read(event, 0, event.length)) > 0; ) {
      System.out.println(new String(event, 0, size, StandardCharsets.UTF_8));
    }
    transport.close();
  }
}
