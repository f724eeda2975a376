"""`reef-jax tasks` and `reef-jax verify`: see the data and the verifier as training will."""

import argparse
import json

from reef_jax.cli.arguments import Commands, add_command
from reef_jax.core.errors import UserError
from reef_jax.core.records import Prompt, Task
from reef_jax.core.text_files import read_json_objects
from reef_jax.tasks.cells import plain_name
from reef_jax.tasks.columns import Columns, cell_text
from reef_jax.tasks.math_answers import extract_answer
from reef_jax.tasks.rewards import as_scored, load_reward
from reef_jax.tasks.sources import Source, read_tasks


def add_commands(commands: Commands) -> None:
    listing = add_command(commands, "tasks", tasks)
    listing.add_argument("source", metavar="F", help="a file, a folder, a hub id or a generator")
    listing.add_argument("--split", default="train", help="of a data set or a generator")
    listing.add_argument("--subset", default="", help="of a data set")
    listing.add_argument("--limit", type=int, default=0, help="print only the first N")
    listing.add_argument("--question_column", default="")
    listing.add_argument("--answer_column", default="")
    scoring = add_command(commands, "verify", verify)
    scoring.add_argument("file", metavar="F", help='one {"response", "gold"} a line; - is stdin')
    for parser in (listing, scoring):
        parser.add_argument("--reward", default="math", help="as config.reward (default: math)")


def tasks(options: argparse.Namespace) -> None:
    """Print tasks as they are read, and check that the reward can read their answers."""
    if options.limit < 0:
        raise UserError("--limit may not be negative.")
    columns = Columns(options.question_column, options.answer_column)
    found = read_tasks(
        Source(options.source, options.split, options.subset, columns), options.limit
    )
    load_reward(options.reward).check_golds(found)
    for task in found:
        history = {"history": task.history} if task.history else {}
        print(json.dumps({**history, "question": task.question, "answer": task.answer}))


def verify(options: argparse.Namespace) -> None:
    """Score responses against gold answers, and print each reward and the number that was read."""
    reward, cases = load_reward(options.reward), []
    needed = (
        ("response",)
        if options.reward.startswith("code") and ":" not in options.reward
        else ("response", "gold")
    )
    for origin, raw in read_json_objects(options.file):
        row = {plain_name(key): value for key, value in raw.items()}
        if missing := [key for key in needed if row.get(key) is None]:
            raise UserError(f"{origin}: no {' and no '.join(missing)}.")
        response, gold = (cell_text(origin, key, row.get(key, "")) for key in ("response", "gold"))
        task = Task(str(row.get("question") or row.get("prompt") or ""), gold, raw, origin)
        cases.append((Prompt(task, (), row.get("opens_reasoning") is True), response))
    reward.check_golds([prompt.task for prompt, _ in cases])
    for prompt, response in cases:
        number = extract_answer(as_scored(prompt, response))
        print(json.dumps({"reward": reward(prompt, response), "extracted": number and str(number)}))
