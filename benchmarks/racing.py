"""Contenders' processes, which take turns: one update each, while the others sleep."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median

from safetensors.torch import load_file


class Runner:
    def __init__(
        self, workload: str, contender: str, folder: Path, processes: int = 1, threads: int = 0
    ) -> None:
        print(f"{workload}: {contender}", file=sys.stderr)
        self.name, self._file = contender, folder / f"{workload}-{contender}-{processes}"
        self.seconds: list[float] = []
        self.megabytes = 0.0
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
        command = [sys.executable, "-m", "benchmarks.contender", workload, contender]
        self._processes = [
            subprocess.Popen(
                [*command, f"{self._file}-{rank}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment | place,
                text=True,
            )
            for rank, place in enumerate(_places(processes))
        ]
        self.first = self._answer()

    @property
    def median(self) -> float:
        return median(self.seconds)

    def update(self) -> float:
        for process in self._processes:
            print(file=process.stdin, flush=True)
        return self._answer()

    def distance_from(self, other: "Runner") -> float:
        """Between their first updates. A masked block decays where a skipped one does not, which
        is far below rounding."""
        start, ours, theirs = (
            load_file(f"{runner._file}-0.{when}")
            for runner, when in ((other, 0), (self, 1), (other, 1))
        )
        gap = sum(float((ours[name] - theirs[name]).square().sum()) for name in start)
        return (gap / sum(float((theirs[n] - start[n]).square().sum()) for n in start)) ** 0.5

    def close(self) -> None:
        for process in self._processes:
            process.stdin.close()
        for process in self._processes:
            process.wait()

    def _answer(self) -> float:
        answers = [json.loads(process.stdout.readline()) for process in self._processes]
        self.megabytes = max(answer["megabytes"] for answer in answers)
        return max(answer["seconds"] for answer in answers)


def race(runners: Iterable[Runner], rounds: int) -> None:
    """After one more round to warm up."""
    runners = list(runners)
    for number in range(1 + rounds):
        for runner in runners:
            seconds = runner.update()
            runner.seconds += [seconds] if number else []
    for runner in runners:
        runner.close()


def _places(count: int) -> list[Mapping[str, str]]:
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return [shared | {"RANK": str(rank)} for rank in range(count)]
