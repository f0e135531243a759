import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicReference;
import javax.security.sasl.SaslException;
import org.apache.jute.OutputArchive;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.ZKDatabase;
import org.apache.zookeeper.server.quorum.QuorumPeer;
import org.apache.zookeeper.server.quorum.QuorumPeerMain;

/**
 * An ensemble member that can pause a snapshot between its ACL table and its nodes, as a large tree
 * does by chance. It writes and replays snapshots with the server's own code.
 *
 * <p>The property control.port names a loopback port. snapshots.rs describes the protocol.
 */
public class PausableServer extends QuorumPeerMain {
    private static final int START_SNAPSHOT = 'S';
    private static final int ACKNOWLEDGMENT = '.';

    /** The control connection for which the next snapshot pauses. */
    private final AtomicReference<Socket> pauseRequest = new AtomicReference<>();
    private final Semaphore nodesWritten = new Semaphore(0);

    public static void main(String[] args) {
        try {
            new PausableServer().runServer(args);
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    private void runServer(String[] args) throws Exception {
        int port = Integer.getInteger("control.port");
        ServerSocket listener = new ServerSocket(port, 0, InetAddress.getByName("127.0.0.1"));
        Thread controlThread = new Thread(() -> serveControlConnections(listener));
        controlThread.setDaemon(true);
        controlThread.start();
        initializeAndRun(args);
    }

    private void serveControlConnections(ServerSocket listener) {
        while (true) {
            try (Socket control = listener.accept()) {
                int command = control.getInputStream().read();
                pauseRequest.set(control);
                control.getOutputStream().write(ACKNOWLEDGMENT);
                if (command == START_SNAPSHOT) {
                    quorumPeer.getActiveServer().takeSnapshot();
                }
                nodesWritten.acquire();
            } catch (Exception error) {
                error.printStackTrace();
            }
        }
    }

    @Override
    protected QuorumPeer getQuorumPeer() throws SaslException {
        return new QuorumPeer() {
            @Override
            public void setZKDatabase(ZKDatabase unused) {
                super.setZKDatabase(new ZKDatabase(getTxnFactory()) {
                    @Override
                    public DataTree createDataTree() {
                        return new PausableTree();
                    }
                });
            }
        };
    }

    private class PausableTree extends DataTree {
        @Override
        public void serializeNodes(OutputArchive archive) throws IOException {
            Socket control = pauseRequest.getAndSet(null);
            if (control == null) {
                super.serializeNodes(archive);
                return;
            }
            try {
                control.getOutputStream().write(ACKNOWLEDGMENT);
                control.getInputStream().read();
                super.serializeNodes(archive);
            } finally {
                nodesWritten.release();
            }
        }
    }
}
