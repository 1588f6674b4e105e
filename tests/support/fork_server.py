"""A `fedwarden` command whose processes are forked from one that has already imported torch.

Importing torch takes longer than a small federation does. Each command is still a process of its
own, with the caller's arguments, directory, environment and standard streams.
"""

import json
import os
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module

PRELOAD_VARIABLE = "FORK_SERVER_PRELOAD"  # further modules to import before the fork
_PRELOADED_MODULES = (
    "fedwarden_client.trainer",
    "fedwarden_server.admin.prepare_run",
    "fedwarden_server.cli.invite",
    "fedwarden_server.cli.queries",
    "fedwarden_server.cli.serve",
    "sklearn.metrics",
    "torch._dynamo",  # every optimizer imports it
)
_MAX_REQUEST_BYTES = 1 << 17


def create_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def request_command(socket_path, arguments):
    """Runs `fedwarden` with `arguments` in the server at `socket_path`. Returns its exit code."""
    with create_socket() as connection:
        connection.connect(socket_path)
        request = json.dumps([arguments, os.getcwd(), dict(os.environ)])  # noqa: PTH109
        socket.send_fds(connection, [request.encode()], [0, 1, 2])
        return int(connection.recv(16) or 1)


def serve_commands(listener):
    """Forks a process for each request on `listener`."""
    while True:
        connection, _ = listener.accept()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # reaps the commands that have exited
                pass
        request, streams, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
        arguments, directory, environment = json.loads(request)
        for name in [*_PRELOADED_MODULES, *environment.get(PRELOAD_VARIABLE, "").split()]:
            import_module(name)
        if not os.fork():
            for target, stream in enumerate(streams):
                os.dup2(stream, target)
            os.chdir(directory)
            os.environ.update(environment)
            connection.send(str(_run_command(arguments)).encode())
            os._exit(0)
        for descriptor in [connection.detach(), *streams]:
            os.close(descriptor)


def _run_command(arguments):
    sys.argv = ["fedwarden", *arguments]
    try:
        import_module("fedwarden_common.cli").main()
    except SystemExit as error:
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
            return 1
        return error.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve_commands(socket.socket(fileno=int(sys.argv[2])))
    sys.exit(request_command(sys.argv[2], sys.argv[3:]))
