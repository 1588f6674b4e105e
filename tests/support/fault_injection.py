"""Starts `fedwarden serve` with other limits, and with faults that are injected from outside.

Each start forks a process that has finished its imports, so hundreds of restarts are cheap.
"""

import errno
import multiprocessing
import os
import signal
import sqlite3
import sys
import threading
from functools import partial
from pathlib import Path

from fedwarden_common.channel import open_channel
from fedwarden_server import coordinator
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.rpc import enrolment, interceptors
from fedwarden_server.runtime.limits import CoordinatorLimits

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["pytest", "fedwarden_server.cli.serve"])


class ForkedProcess(FORK_CONTEXT.Process):
    """A process with the methods of `Popen` that the harness uses."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode


def launch_coordinator(run, *setup_hooks, arguments=(), **limits):
    """Starts `fedwarden serve` with `arguments`, and returns `run` without waiting.

    The new process calls each of `setup_hooks` first. `limits` are fields of `CoordinatorLimits`.
    """
    command = ["fedwarden", "serve", "-d", str(run.root), "-v", "--log", "json", *arguments]
    run.process = ForkedProcess(
        target=_run_command, args=(command, run.log_file, setup_hooks, CoordinatorLimits(**limits))
    )
    run.process.start()
    run.processes.append(run.process)
    return run


def start_coordinator(run, *setup_hooks, **options):
    """Like `launch_coordinator`, but waits until the process listens or exits."""
    start_count = len(run.read_log("run.started"))
    return launch_coordinator(run, *setup_hooks, **options).wait_for_start(start_count)


def _run_command(command, log_file, setup_hooks, limits):
    from fedwarden_common.cli import main

    log_descriptor = os.open(log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    for hook in setup_hooks:
        hook()
    coordinator.serve = partial(coordinator.serve, limits=limits)  # the CLI has no flag for them
    sys.argv = command
    main()


def open_enrolment_channel(run):
    authority = CertificateAuthority.load(run.directory.authority_file)
    return open_channel("127.0.0.1", run.port + 1, authority.certificate_pem)


def override_options(options, overrides):
    """Returns the gRPC `options` with `overrides`, each of which must name an existing option."""
    assert overrides.keys() <= dict(options).keys()
    return list((dict(options) | overrides).items())


def break_authentication(message):
    """A setup hook that makes every authenticated call raise `KeyError(message)`."""

    def raise_error(*_):
        raise KeyError(message)

    interceptors.authenticate_caller = raise_error


class Breakpoint:
    """A setup hook that blocks selected calls in the coordinator until `resume` is called."""

    def __init__(self):
        self._reached, self._resumed = FORK_CONTEXT.Event(), FORK_CONTEXT.Event()

    def _block_calls(self, owner, name, condition):
        function = getattr(owner, name)

        def block_and_call(*arguments):
            if condition(*arguments):
                self._reached.set()
                self._resumed.wait()
            return function(*arguments)

        setattr(owner, name, block_and_call)

    def is_reached(self):
        return self._reached.is_set()

    def resume(self):
        self._resumed.set()


class BuildBreakpoint(Breakpoint):
    """Blocks the model builds of rounds that are in `phase`."""

    def __init__(self, phase):
        super().__init__()
        self._phase = phase

    def __call__(self):
        self._block_calls(
            RoundEngine, "build_models", lambda _, plan: plan.round.phase is self._phase
        )


class TokenLookupBreakpoint(Breakpoint):
    """Blocks the journal lookup of the token `secret`."""

    def __init__(self, secret):
        super().__init__()
        self._secret = secret

    def __call__(self):
        self._block_calls(
            enrolment, "get_valid_invitation", lambda _, secret: secret == self._secret
        )


class WriteFaultInjector:
    """A setup hook that fails the first write site that is not in `sites_file`, and appends it.

    A write site is a call stack in the server that ends in a change to a file or the journal.
    With `kill`, the process is killed just before or after the write. Otherwise the disk is full.
    """

    def __init__(self, sites_file, *, kill=True):
        self.sites_file, self.kill = Path(sites_file), kill

    def read_sites(self):
        return self.sites_file.read_text().splitlines() if self.sites_file.exists() else []

    def __call__(self):
        from fedwarden_common import tensors

        self._known_sites, self._lock = set(self.read_sites()), threading.Lock()
        for name in ("fsync", "rename", "replace", "mkdir", "unlink", "rmdir"):
            setattr(os, name, self._wrap_system_call(name, getattr(os, name)))
        tensors.save_file = self._wrap_save(tensors.save_file)
        sqlite3.connect = partial(sqlite3.connect, factory=self._create_connection_class())

    def _wrap_system_call(self, name, function):
        def call_with_fault(*arguments, **options):
            if not self.kill and name not in ("unlink", "rmdir"):
                self._inject_fault(name, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
            result = function(*arguments, **options)
            if self.kill and name != "fsync":  # a kill cannot reveal whether fsync ran
                self._inject_fault(f"after {name}")
            return result

        return call_with_fault

    def _wrap_save(self, save):
        def save_with_torn_write(tensors, path, *arguments):
            Path(path).write_bytes(b"half a file")
            self._inject_fault("within save", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
            save(tensors, path, *arguments)

        return save_with_torn_write

    def _create_connection_class(self):
        injector = self

        class FaultyConnection(sqlite3.Connection):
            def commit(self):
                return injector._commit_with_fault(super().commit)

            def execute(self, query, *values):
                return self._run_statement(super().execute, query, values)

            def executemany(self, query, *values):
                return self._run_statement(super().executemany, query, values)

            def _run_statement(self, execute, query, values):
                if self.in_transaction or query.startswith(("SELECT", "PRAGMA", "BEGIN")):
                    return execute(query, *values)
                return injector._commit_with_fault(partial(execute, query, *values))

        return FaultyConnection

    def _commit_with_fault(self, commit):
        self._inject_fault("before commit", sqlite3.OperationalError("database or disk is full"))
        result = commit()
        if self.kill:
            self._inject_fault("after commit")
        return result

    def _inject_fault(self, stage, error=None):
        frame, stack = sys._getframe(), []
        while frame := frame.f_back:
            module = frame.f_globals["__name__"]
            is_wrapper = module.endswith((".serve", ".state_executor"))
            if module.startswith("fedwarden_server") and not is_wrapper:
                stack.insert(0, f"{frame.f_code.co_name}:{frame.f_lineno}")
        site = f"{' '.join(stack)} {stage}"
        with self._lock:
            if not stack or site in self._known_sites:
                return
            self._known_sites.add(site)
            with self.sites_file.open("a") as file:
                print(site, file=file)
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
        raise error
