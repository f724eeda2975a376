"""`reef-jax serve`."""

import argparse
import signal
import threading

from ml_collections import ConfigDict

from reef_jax.assembly.launched import on_launched_hosts
from reef_jax.cli.arguments import Commands, add_command, add_config
from reef_jax.core import preemption
from reef_jax.core.config import load_config
from reef_jax.store.run_directory import RunDirectory

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve)
    add_config(parser, required=True)
    parser.add_argument("--workdir", metavar="D", required=True, help="the run directory")


def serve(options: argparse.Namespace) -> None:
    """Serve chats, record them, and learn from them with the config's recipe."""
    config = load_config(options.config, options.overrides)
    on_launched_hosts(lambda: _serve(config, options.workdir))


def _serve(config: ConfigDict, workdir: str) -> None:
    from reef_jax.assembly.service import running_server

    with running_server(config, RunDirectory(workdir)) as url:
        stop = threading.Event()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: stop.set())
        print(f"Serving at {url}/v1", flush=True)
        # In short waits: a signal may reach another thread, which would not end a long one.
        while not (stop.wait(0.2) or preemption.requested.is_set()):
            pass
        for number in STOP_SIGNALS:  # A second one ends it at once, which loses nothing.
            signal.signal(number, signal.SIG_DFL)
