import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs.Ids;
import org.apache.zookeeper.data.ACL;
import org.apache.zookeeper.data.Id;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/**
 * Writes the snapshot that results from transactions in the past.
 *
 * <p>Arguments: the data directory, and a file with one transaction on each line: OPERATION, PATH,
 * AGE_IN_HOURS and DATA, separated by tabs.
 */
public class IdleTree {
    public static void main(String[] args) throws Exception {
        System.setProperty("zookeeper.digest.enabled", "false");
        List<ACL> privateAcl = List.of(new ACL(31, new Id("digest", "operator:hash")));
        DataTree tree = new DataTree();
        for (String line : (Iterable<String>) Files.lines(Path.of(args[1]))::iterator) {
            String[] fields = line.split("\t", -1);
            String path = fields[1];
            long time = System.currentTimeMillis() - Long.parseLong(fields[2]) * 3_600_000;
            byte[] data = fields[3].getBytes(UTF_8);
            long zxid = ++tree.lastProcessedZxid;
            switch (fields[0]) {
                case "create" -> tree.createNode(path, data, Ids.OPEN_ACL_UNSAFE, 0, -1, zxid, time);
                case "create-private" -> tree.createNode(path, data, privateAcl, 0, -1, zxid, time);
                case "set" -> {
                    int version = tree.statNode(path, null).getVersion() + 1;
                    tree.setData(path, data, version, zxid, time);
                }
                case "set-acl" -> tree.setACL(path, Ids.OPEN_ACL_UNSAFE, 1);
                case "delete" -> tree.deleteNode(path, zxid);
                default -> throw new IllegalArgumentException(line);
            }
        }
        File dataDirectory = new File(args[0]);
        new FileTxnSnapLog(dataDirectory, dataDirectory).save(tree, new ConcurrentHashMap<>(), true);
        System.exit(0);
    }
}
