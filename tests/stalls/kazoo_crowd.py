"""The crowd that crowd.rs describes, made of kazoo's clients."""

import json
import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kazoo.client import KazooClient

hosts, root, size, timeout = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
logging.getLogger("kazoo").setLevel(logging.CRITICAL)
granted = []


def pass_gate(index, gate):
    with gate:
        granted.append(index)


def update(path: str) -> None:
    with clients[0].Lock(path):
        data, stat = clients[0].get(f"{path}%stored-value")
        clients[0].set(f"{path}%stored-value", data, stat.version)


def load(path: str) -> None:
    clients[0].get(f"{path}%stored-value")


def lock(path: str) -> None:
    with clients[0].Lock(path):
        pass


def try_lock(path: str) -> None:
    assert not clients[0].Lock(path).acquire(blocking=False)


def watch(path: str) -> None:
    clients[0].exists(path, watch=print)


clients = [KazooClient(hosts, timeout=timeout) for _ in range(size)]
for index, client in enumerate(clients):
    client.start(timeout=60)
    client.Lock(f"{root}/own-{index}").acquire()
sessions = [client.client_id for client in clients]

gates = [client.Lock(f"{root}/gate") for client in clients]
gates[0].acquire()
waiters = []
for index in range(1, size):
    waiters.append(threading.Thread(target=pass_gate, args=[index, gates[index]], daemon=True))
    waiters[-1].start()
    while len(clients[0].get_children(f"{root}/gate")) <= index:
        time.sleep(0.005)

print("ready", flush=True)
with ThreadPoolExecutor(max_workers=128) as executor:
    calls = []
    while (words := sys.stdin.readline().split()) != ["open"]:
        calls += [executor.submit(globals()[words[0]], path) for path in words[1:]]
    for call in calls:
        call.result()

opened = time.monotonic()
threading.Thread(target=clients[0].retry, args=[gates[0].release], daemon=True).start()
for waiter in waiters:
    waiter.join(max(0, opened + 3 * timeout - time.monotonic()))
print(f"kazoo: {len(granted)} granted in {time.monotonic() - opened:.2f}s", file=sys.stderr)
lost = sum(client.client_id != session for client, session in zip(clients, sessions))
print(json.dumps({"lost": lost, "granted": granted}), flush=True)
