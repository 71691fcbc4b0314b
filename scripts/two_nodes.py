"""Train with `--shard` on two nodes of two processes each, and compare that with one process.

Each node is a network namespace of its own, and a virtual cable joins the two. Nothing else can be
reached from either. This needs Linux, `unshare`, `nsenter` and `ip`, and exits with 1 on a failure.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import frostline as fl
from frostline.data.shapes import draw_set

_ADDRESSES = "10.0.0.1", "10.0.0.2"
_CONV = "[convolutional] size=3 pad=1 stride=2 activation=leaky filters=16"
_NETWORK = (
    "[net] width=64 height=64 channels=3 batch=8 subdivisions=1 max_batches=20 learning_rate=0.002 "
    f"{_CONV} batch_normalize=1 stopbackward=1 {_CONV} {_CONV} [convolutional] filters=7 size=1 "
    "activation=linear [yolo] classes=2 num=1 anchors=20,20 "
)


def connect_nodes() -> tuple[subprocess.Popen[bytes], list[list[str]]]:
    """Return the process that holds the second namespace, and how to run a command on each node."""
    holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    while Path(f"/proc/{holder.pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
        time.sleep(0.01)
    nodes = [[], ["nsenter", f"--target={holder.pid}", "--net"]]
    cable = f"ip link add cable type veth peer name cable netns {holder.pid}"
    subprocess.run(cable.split(), check=True)
    for node, address in zip(nodes, _ADDRESSES, strict=True):
        for line in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
            subprocess.run([*node, "ip", *line.split()], check=True)
    return holder, nodes


def compare(folder: Path, nodes: list[list[str]]) -> bool:
    (cfg := folder / "net.cfg").write_text(_NETWORK.replace(" ", "\n"))
    data = draw_set(folder / "set", ["disc", "cross"], train=24, valid=9, seed=0)
    train = "-m", "frostline", "train", str(cfg), f"--data={data}", "--device=cpu", "--json"
    launcher = "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    started = []
    for number, node in enumerate(nodes):
        place = f"--node-rank={number}", f"--master-addr={_ADDRESSES[0]}"
        command = *node, sys.executable, *launcher, *place, f"--local-addr={_ADDRESSES[number]}"
        words = *train, "--shard", f"--out={folder / str(number)}"
        started.append(subprocess.Popen([*command, *words], env=variables))
    if any([process.wait() for process in started]):  # noqa: C419
        return False
    subprocess.run([sys.executable, *train, f"--out={folder / 'alone'}"], check=True)
    runs = folder / "0", folder / "alone"
    ours, theirs = (fl.load(cfg, run / "final.weights").state_dict() for run in runs)
    gap = max(float(torch.dist(ours[n].double(), theirs[n].double(), torch.inf)) for n in ours)
    starts = [json.loads((run / "ledger.jsonl").read_text().partition("\n")[0]) for run in runs]
    verdicts = {
        "weights": gap < 1e-5,
        "digests": all(starts[0][key] == starts[1][key] for key in ("frozen", "free")),
        "verify": not subprocess.run([sys.executable, *train[:2], "verify", runs[0]]).returncode,
        "no folder on the second node": not (folder / "1").exists(),
    }
    results = ", ".join(f"{name} {'ok' if ok else 'FAILED'}" for name, ok in verdicts.items())
    print(f"The largest difference from one process is {gap:.2g}; {results}")
    return all(verdicts.values())


def main() -> None:
    if sys.argv[1:] != ["--inside"]:
        inside = "unshare", "--map-root-user", "--net", sys.executable, __file__, "--inside"
        sys.exit(subprocess.run(inside).returncode)
    holder, nodes = connect_nodes()
    with holder, tempfile.TemporaryDirectory() as folder:
        passed = compare(Path(folder), nodes)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
