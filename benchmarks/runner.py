"""Start the contenders' processes, and time one update of each in turn while the others wait."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median

from safetensors.torch import load_file


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def peak_megabytes() -> float:
    """Return this process's peak memory. `getrusage` would count the parent's memory too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Runner:
    """Holds the processes of one contender, and the times of their updates."""

    def __init__(
        self,
        workload: str,
        contender: str,
        folder: Path,
        processes: int = 1,
        threads: int = 0,
        program: str = "benchmarks.contender",
    ) -> None:
        print(f"{workload}: {contender}", file=sys.stderr)
        self.name, self.stem = contender, folder / f"{workload}-{contender}-{processes}"
        self.seconds: list[float] = []
        self.megabytes = self.cache_megabytes = self.first_loss = 0.0
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
        command = [sys.executable, "-m", program, workload, contender]
        self._processes = [
            subprocess.Popen(
                [*command, f"{self.stem}-{rank}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment | variables,
                text=True,
            )
            for rank, variables in enumerate(rank_variables(processes))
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
        """Return the distance between the two first updates, relative to the size of `other`'s.

        A masked block decays where a skipped one does not, but that is far below rounding.
        """
        start, ours, theirs = (
            load_file(f"{runner.stem}-0.{when}")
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
        self.cache_megabytes = max(answer.get("cache_megabytes", 0) for answer in answers)
        self.first_loss = answers[0].get("first_loss", 0)
        return max(answer["seconds"] for answer in answers)


def time_in_turns(runners: Iterable[Runner], rounds: int) -> None:
    """Time `rounds` updates of each runner, after one round to warm up. Then close them."""
    runners = list(runners)
    for number in range(1 + rounds):
        for runner in runners:
            seconds = runner.update()
            runner.seconds += [seconds] if number else []
    for runner in runners:
        runner.close()


def rank_variables(count: int) -> list[Mapping[str, str]]:
    """Return the environment variables that each rank needs to join the others."""
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return [shared | {"RANK": str(rank)} for rank in range(count)]
