import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Semaphore;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.queue.QueueBuilder;
import org.apache.curator.framework.recipes.queue.QueueConsumer;
import org.apache.curator.framework.recipes.queue.QueueSerializer;
import org.apache.curator.framework.recipes.shared.SharedValue;
import org.apache.curator.framework.recipes.shared.SharedValueListener;
import org.apache.curator.framework.recipes.shared.SharedValueReader;
import org.apache.curator.framework.state.ConnectionState;
import org.apache.curator.retry.ExponentialBackoffRetry;
import org.apache.curator.retry.RetryNTimes;
import org.apache.zookeeper.KeeperException;
import org.apache.zookeeper.data.Stat;

/** Curator's locks, with a thread for each contender. mod.rs describes the protocol. */
public class CuratorWorker {
    static final int MIXED_HOT_KEYS = 16, ZIPF_KEYS = 10_000;
    static final BlockingQueue<String> LINES = new LinkedBlockingQueue<>();
    static volatile boolean recording, stopping;
    /** The client that receives notifications, and the recipes to close at the end of the round. */
    static CuratorFramework consumerClient;
    static final List<AutoCloseable> STARTED_RECIPES = new ArrayList<>();

    public static void main(String[] arguments) {
        start(() -> {
            System.out.println("ready for keys");
            while (true) {
                System.out.println(round(LINES.take().split(" ")));
            }
        });
        new BufferedReader(new InputStreamReader(System.in)).lines().forEach(LINES::add);
        Runtime.getRuntime().halt(0);
    }

    static String round(String[] job) throws Exception {
        String[] hosts = job[1].split(",");
        int clientCount = Integer.parseInt(job[3]), threadsEach = Integer.parseInt(job[4]);
        String[] times = job[6].split("/");
        long holdNanos = Long.parseLong(times[0]) * 1000;
        long pauseNanos = times.length > 1 ? Long.parseLong(times[1]) * 1000 : 0;

        var clients = new ArrayList<CuratorFramework>();
        boolean hasConsumer = job[0].equals("shared-value") || job[0].equals("distributed-queue");
        for (int i = 0; i < clientCount + (hasConsumer ? 1 : 0); i++) {
            // Tracking the ensemble would let a client leave the host that it was given.
            var client = CuratorFrameworkFactory.builder().connectString(hosts[i % hosts.length])
                .retryPolicy(new ExponentialBackoffRetry(1000, 3)).ensembleTracker(false).build();
            client.start();
            clients.add(client);
        }
        for (var client : clients) {
            if (!client.blockUntilConnected(30, TimeUnit.SECONDS)) {
                throw new IOException("no session with " + job[1]);
            }
        }

        consumerClient = clients.get(clients.size() - 1);
        stopping = false;
        var yetToHold = new CountDownLatch(clientCount * threadsEach);
        var waits = new ArrayList<Long>();
        var threads = new ArrayList<Thread>();
        for (int i = 0; i < clientCount * threadsEach; i++) {
            var lock = locks(job[0], clients.get(i / threadsEach), job[2], job[5], i);
            threads.add(start(() -> contend(lock, holdNanos, pauseNanos, yetToHold, waits)));
        }
        if (job[0].equals("atomic-long")) {
            // Optimistic retries are unfair, so some of many contenders may never succeed.
            yetToHold.await(1, TimeUnit.SECONDS);
        } else {
            yetToHold.await();
        }
        System.out.println("steady");
        LINES.take();
        recording = true;
        long opened = System.nanoTime();
        LINES.take();
        recording = false;
        double seconds = (System.nanoTime() - opened) / 1e9;
        LINES.take();
        stopping = true;
        join(threads);
        for (var recipe : STARTED_RECIPES) {
            recipe.close();
        }
        STARTED_RECIPES.clear();
        join(clients.stream().map(client -> start(client::close)).toList());

        waits.sort(null);
        return waits.size() + " " + seconds + " " + percentile(waits, 50) + " " + percentile(waits, 99);
    }

    /** Takes one contender's next lock. The recipes make a missing directory themselves. */
    static Callable<AutoCloseable> locks(
        String name, CuratorFramework client, String directory, String keys, int contender
    ) throws Exception {
        if (Character.isDigit(keys.charAt(0))) {
            return recipe(name, client, directory + "/" + contender % Integer.parseInt(keys));
        }
        var turn = new AtomicLong();
        return () -> {
            String key = draw(keys, contender, turn.incrementAndGet());
            return recipe(name, client, directory + "/" + key).call();
        };
    }

    /** As in keys.rs. */
    static String draw(String keys, int contender, long turn) {
        var random = ThreadLocalRandom.current();
        if (keys.equals("zipf")) {
            return String.valueOf((int) Math.pow(ZIPF_KEYS + 1, random.nextDouble()) - 1);
        }
        if (keys.equals("mixed") && random.nextBoolean()) {
            return String.valueOf(random.nextInt(MIXED_HOT_KEYS));
        }
        return contender + "-" + turn;
    }

    /**
     * Each thread gets its own lock object, which is the faster use: threads that share one share
     * its monitor, and every release wakes them all.
     */
    static Callable<AutoCloseable> recipe(String name, CuratorFramework client, String path)
        throws Exception {
        switch (name) {
            case "mutex":
                var mutex = new InterProcessMutex(client, path);
                return () -> acquire(mutex);
            case "read-write":
                var lock = new InterProcessReadWriteLock(client, path);
                return () -> acquire(
                    ThreadLocalRandom.current().nextInt(10) == 0 ? lock.writeLock() : lock.readLock());
            case "semaphore":
                var semaphore = new InterProcessSemaphoreV2(client, path, 4);
                return semaphore::acquire;
            case "stored":
                var guard = new InterProcessMutex(client, path);
                return () -> acquireAndRead(guard, client, path + "-value");
            case "stored-1kb":
            case "stored-200kb":
                var paddedGuard = new InterProcessMutex(client, path);
                int size = name.equals("stored-1kb") ? 1_000 : 200_000;
                return () -> acquireAndReadPadded(paddedGuard, client, path + "-value", size);
            case "atomic-long":
                var counter = new DistributedAtomicLong(client, path + "-value", new RetryNTimes(0, 0));
                return () -> {
                    while (!counter.increment().succeeded() && !stopping) {}
                    return () -> {};
                };
            case "transfer":
                var accounts = List.of(path + "-source", path + "-target");
                var accountLocks = new InterProcessMultiLock(client, accounts);
                return () -> acquireAndReadAccounts(accountLocks, client, accounts);
            case "shared-value":
                return notifyBySharedValue(client, path + "-" + ThreadLocalRandom.current().nextLong());
            case "distributed-queue":
                return notifyByQueue(client, path + "-" + ThreadLocalRandom.current().nextLong());
            default:
                throw new IllegalArgumentException("no recipe " + name);
        }
    }

    static AutoCloseable acquire(InterProcessMutex mutex) throws Exception {
        mutex.acquire();
        return mutex::release;
    }

    /** Reads a counter under the lock. Closing writes the next count, and releases. */
    static AutoCloseable acquireAndRead(InterProcessMutex mutex, CuratorFramework client, String node)
        throws Exception {
        mutex.acquire();
        var stat = new Stat();
        byte[] data = "0".getBytes();
        try {
            data = client.getData().storingStatIn(stat).forPath(node);
        } catch (KeeperException.NoNodeException first) {
            client.create().forPath(node, data);
        }
        byte[] next = String.valueOf(Long.parseLong(new String(data)) + 1).getBytes();
        return () -> {
            client.setData().withVersion(stat.getVersion()).forPath(node, next);
            mutex.release();
        };
    }

    /** As acquireAndRead, for a counter in the first bytes of a value of the given size. */
    static AutoCloseable acquireAndReadPadded(
        InterProcessMutex mutex, CuratorFramework client, String node, int size
    ) throws Exception {
        mutex.acquire();
        var stat = new Stat();
        byte[] next = readAndAdd(client, node, stat, size, 1);
        return () -> {
            client.setData().withVersion(stat.getVersion()).forPath(node, next);
            mutex.release();
        };
    }

    /** Reads two balances under their locks. Closing writes both in one transaction, and releases. */
    static AutoCloseable acquireAndReadAccounts(
        InterProcessMultiLock locks, CuratorFramework client, List<String> accounts
    ) throws Exception {
        locks.acquire();
        String source = accounts.get(0) + "-value", target = accounts.get(1) + "-value";
        Stat sourceStat = new Stat(), targetStat = new Stat();
        byte[] sourceData = readAndAdd(client, source, sourceStat, Long.BYTES, -1);
        byte[] targetData = readAndAdd(client, target, targetStat, Long.BYTES, 1);
        return () -> {
            client.transaction().forOperations(
                client.transactionOp().setData().withVersion(sourceStat.getVersion()).forPath(source, sourceData),
                client.transactionOp().setData().withVersion(targetStat.getVersion()).forPath(target, targetData));
            locks.release();
        };
    }

    /** Returns the node's data with amount added to its first long. Creates a missing node. */
    static byte[] readAndAdd(CuratorFramework client, String node, Stat stat, int size, long amount)
        throws Exception {
        byte[] data = new byte[0];
        try {
            data = client.getData().storingStatIn(stat).forPath(node);
        } catch (KeeperException.NoNodeException first) {
            client.create().forPath(node, data);
        }
        var buffer = ByteBuffer.wrap(Arrays.copyOf(data, size));
        return buffer.putLong(0, buffer.getLong(0) + amount).array();
    }

    /** Each call writes the value, and waits until a SharedValue of consumerClient has seen it. */
    static Callable<AutoCloseable> notifyBySharedValue(CuratorFramework client, String path)
        throws Exception {
        var notifications = new Semaphore(0);
        var consumer = new SharedValue(consumerClient, path, new byte[0]);
        consumer.start();
        STARTED_RECIPES.add(consumer);
        consumer.getListenable().addListener(new SharedValueListener() {
            public void valueHasChanged(SharedValueReader reader, byte[] value) {
                notifications.release();
            }

            public void stateChanged(CuratorFramework changedClient, ConnectionState state) {}
        });
        var count = new AtomicLong();
        return () -> {
            // This is the request of SharedValue.setValue, without a second watch on the node.
            client.setData().forPath(path, String.valueOf(count.incrementAndGet()).getBytes());
            notifications.acquire();
            return () -> {};
        };
    }

    /** Each call puts an item, and waits until a queue of consumerClient has consumed it. */
    static Callable<AutoCloseable> notifyByQueue(CuratorFramework client, String path) throws Exception {
        var notifications = new Semaphore(0);
        var serializer = new QueueSerializer<byte[]>() {
            public byte[] serialize(byte[] item) {
                return item;
            }

            public byte[] deserialize(byte[] bytes) {
                return bytes;
            }
        };
        var listener = new QueueConsumer<byte[]>() {
            public void consumeMessage(byte[] item) {
                notifications.release();
            }

            public void stateChanged(CuratorFramework changedClient, ConnectionState state) {}
        };
        var producer = QueueBuilder.builder(client, null, serializer, path).buildQueue();
        var consumer = QueueBuilder.builder(consumerClient, listener, serializer, path).buildQueue();
        for (var queue : List.of(producer, consumer)) {
            queue.start();
            STARTED_RECIPES.add(queue);
        }
        return () -> {
            producer.put(new byte[1]);
            notifications.acquire();
            return () -> {};
        };
    }

    static void contend(
        Callable<AutoCloseable> lock, long holdNanos, long pauseNanos, CountDownLatch yetToHold,
        List<Long> allWaits
    ) throws Exception {
        var waits = new ArrayList<Long>();
        for (boolean first = true; !stopping; first = false) {
            long asked = System.nanoTime();
            try (var held = lock.call()) {
                long granted = System.nanoTime();
                if (recording) {
                    waits.add(granted - asked);
                }
                if (first) {
                    yetToHold.countDown();
                }
                for (long spent = 0; spent < holdNanos && !stopping; spent = System.nanoTime() - granted) {
                    if (holdNanos >= 1_000_000) {
                        LockSupport.parkNanos(holdNanos - spent);
                    }
                }
            }
            if (pauseNanos > 0) {
                TimeUnit.NANOSECONDS.sleep(pauseNanos);
            }
        }
        synchronized (allWaits) {
            allWaits.addAll(waits);
        }
    }

    static double percentile(List<Long> sorted, int p) {
        return sorted.isEmpty() ? 0 : sorted.get(sorted.size() * p / 100) / 1e9;
    }

    interface Work {
        void run() throws Exception;
    }

    static Thread start(Work work) {
        var thread = new Thread(() -> {
            try {
                work.run();
            } catch (Exception error) {
                error.printStackTrace();
                Runtime.getRuntime().halt(1);
            }
        });
        thread.start();
        return thread;
    }

    static void join(List<Thread> threads) throws InterruptedException {
        for (var thread : threads) {
            thread.join();
        }
    }
}
