import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs.Ids;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/**
 * Writes a snapshot of directories that have used up most of their sequence numbers.
 *
 * <p>Arguments: the data directory, then PATH NEXT_NUMBER DATA for each directory.
 */
public class OldDirectories {
    public static void main(String[] args) throws Exception {
        // The digest would not match counters that no transaction produced.
        System.setProperty("zookeeper.digest.enabled", "false");
        DataTree tree = new DataTree();
        for (int i = 1; i < args.length; i += 3) {
            long zxid = ++tree.lastProcessedZxid;
            tree.createNode(args[i], args[i + 2].getBytes(UTF_8), Ids.OPEN_ACL_UNSAFE, 0, -1, zxid, 0);
            tree.setCversionPzxid(args[i], Integer.parseInt(args[i + 1]), zxid);
        }
        File data = new File(args[0]);
        new FileTxnSnapLog(data, data).save(tree, new ConcurrentHashMap<>(), true);
        System.exit(0);
    }
}
