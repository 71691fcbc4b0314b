"""Run a function on several ranks, with the environment that torchrun gives them."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import traceback
import warnings
from datetime import timedelta
from multiprocessing import connection, forkserver
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.parallel.preloaded"])
_SERVER_ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}


class Shared(dict):
    """Holds the results of many checks that share one start of the ranks."""

    def run(self, name, function, *arguments):
        try:
            self[name] = function(*arguments)
        except Exception as error:
            error.add_note(f"In the check {name!r}.")
            raise


def on_ranks(world_size, function, *arguments, timeout=60):
    """Each rank's result, or what it raised, or None if it died."""
    listener = socket.create_server(("127.0.0.1", 0))
    port, wait = listener.getsockname()[1], timedelta(seconds=60)
    store = dist.TCPStore("127.0.0.1", port, None, True, wait, master_listen_fd=listener.detach())
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world_size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "FROSTLINE_TIMEOUT": str(timeout),
    }
    started = []
    try:
        for rank in range(world_size):
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            given = environment | {"RANK": str(rank)}, theirs, function, rank, *arguments
            started.append((_fork(_main, *given), ours))
            theirs.close()
        return [_receive(pipe) for _, pipe in started]
    finally:
        for process, pipe in started:
            process.kill()
            process.join()
            pipe.close()
        del store


def results(world_size, function, *arguments):
    found = on_ranks(world_size, function, *arguments)
    errors = [result for result in found if isinstance(result, BaseException)]
    for other in errors[1:]:  # The first may only have lost contact with the one that failed.
        errors[0].add_note("".join(["On another rank: ", *other.__notes__]))
    if errors:
        raise errors[0]
    return found


class Forked:
    """Calls a function in a session of its own, and has what the tests use of `Popen`."""

    def __init__(self, function, *arguments):
        (self._out, out), (self._err, err) = (_CONTEXT.Pipe(duplex=False) for _ in range(2))
        with out, err:
            self._process = _fork(_in_session, out, err, function, *arguments)
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def communicate(self):
        """Return the two outputs, once the process and all its children have closed them."""
        said = {self._out: b"", self._err: b""}
        with self._out, self._err:
            waiting = list(said)
            while waiting:
                if not (ready := connection.wait(waiting, 120)):
                    os.killpg(self.pid, signal.SIGKILL)
                    raise AssertionError(f"a process hangs: {said[self._err]}")
                for pipe in ready:
                    said[pipe] += (more := os.read(pipe.fileno(), 2**16))
                    if not more:
                        waiting.remove(pipe)
        self._process.join()
        return tuple(said.values())


def _fork(function, *arguments):
    """The server's imports must be found from any working folder."""
    with mock.patch.dict(os.environ, _SERVER_ENVIRONMENT):
        forkserver.ensure_running()
    (process := _CONTEXT.Process(target=function, args=arguments)).start()
    return process


def _in_session(out, err, function, *arguments):
    os.setsid()
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)
    os.environ |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    function(*arguments)


def _receive(pipe):
    assert pipe.poll(120), "a rank hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None


def _main(environment, pipe, function, *arguments):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("error")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        result = function(*arguments)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        result = error
    pipe.send_bytes(pickle.dumps(result))
