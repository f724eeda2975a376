"""`reef-jax records`. It works whether or not the server is running."""

import argparse
import contextlib
import json
import time

from reef_jax.cli.arguments import Commands, add_command
from reef_jax.core.errors import UserError
from reef_jax.store.records import DAY, Records
from reef_jax.store.run_directory import RunDirectory


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "records", records)
    parser.add_argument("workdir", metavar="D", help="a server's run directory")
    parser.add_argument("receipt", nargs="?", help="without one, count the records by fate")
    parser.add_argument("--scenario", help="only this scenario")
    parser.add_argument("--content", action="store_true", help="print the stored chat too")
    parser.add_argument("--delete", action="store_true", help="erase the chosen records' content")
    parser.add_argument("--all", action="store_true", help="with --delete: choose every record")
    parser.add_argument("--older_than", metavar="DAYS", type=float, help="with --delete")


def records(options: argparse.Namespace) -> None:
    """Say which release a receipt trained or why it did not, or delete records."""
    run = RunDirectory.existing(options.workdir)
    if not run.records_file.exists():
        raise UserError(f"{options.workdir} has no records. `reef-jax serve` makes them.")
    is_bulk = options.all or options.older_than is not None
    if is_bulk and not options.delete:
        raise UserError("--all and --older_than choose what --delete erases.")
    if options.delete and is_bulk == (options.receipt is not None):
        raise UserError("Give --delete a receipt, or else --all or --older_than.")
    if options.older_than is not None and not options.older_than >= 0:
        raise UserError("--older_than must be 0 or more days.")
    names = [run.releases(options.scenario).find("first").scenario] if options.scenario else None
    with contextlib.closing(Records(run.records_file)) as store:
        for name in names or run.scenario_names():
            store.settle(run.releases(name).all())
        record = store.find(options.receipt, options.scenario) if options.receipt else None
        if options.receipt is not None and record is None:
            raise UserError(f"There is no record {options.receipt!r}.")
        if options.delete and record:
            print(
                json.dumps({"deleted": store.delete(scenario=record.scenario, record_id=record.id)})
            )
        elif options.delete:
            before = None if options.older_than is None else time.time() - options.older_than * DAY
            print(json.dumps({"deleted": store.delete(scenario=options.scenario, before=before)}))
        elif record:
            print(json.dumps(store.explain(record) | (record.content if options.content else {})))
        else:
            print(json.dumps({name: store.counts(name) for name in names or run.scenario_names()}))
