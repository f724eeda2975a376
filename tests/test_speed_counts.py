"""What decides the speed on an accelerator, and can be counted anywhere: so the model is tiny."""

import numpy as np
import pytest
import tiny

from reef_jax import load_config
from reef_jax.bench import uneven
from reef_jax.learning.batches import Packing, pack, real_tokens


def count(folder, tmp_path, name, steps, median, overrides):
    """Prompts are as long as GSM8K's: 50 to 200 tokens, and 90 on average."""
    lengths = np.random.default_rng(0).lognormal(4.4, 0.3, 512).clip(50, 200).astype(int)
    rows = ({"question": f"{n:03d}".ljust(k - 6, "x"), "answer": 1} for n, k in enumerate(lengths))
    config = load_config(name, {"model.name": str(folder), "model.dtype": "float32"} | overrides)
    tasks = tiny.write_lines(tmp_path / "tasks.jsonl", rows)
    choice = {"tasks": tasks, "prompt_tokens": 0, "random_weights": False}
    return uneven.time_steps(config, steps=steps, median=median, **choice)


@pytest.mark.long
def test_with_default_settings_compiling_ends_early(folder, tmp_path):
    report = count(folder, tmp_path, "base", 99, 48, {})
    late = report["compiles_after_step_10"]
    print(f"100 steps: {report['compiles']:.0f} compiles, {late:.0f} of them after the tenth")
    assert late <= 3


@pytest.mark.long
@pytest.mark.parametrize("most", [0, 3200])
def test_the_cache_follows_the_tokens_that_it_holds(tmp_path, most):
    folder = tiny.write_model(tmp_path / "model", max_position_embeddings=1024)
    report = count(folder, tmp_path, "benchmark_uneven", 12, 24, {"sampling.cache_tokens": most})
    pool = report["pool_tokens"] / report["held_tokens"]
    print(
        f"sampling.cache_tokens={most}: pages in use {report['pages_in_use_to_held']:.2f} and the "
        f"whole pool {pool:.2f} of the tokens held; slot use {report['slot_use']:.3f}; "
        f"{report['preempted']:.1f} replies preempted in a step"
    )
    assert report["pages_in_use_to_held"] <= 1.3
    assert report["pool_tokens"] <= most if most else report["slot_use"] >= 0.9


@pytest.mark.long
@pytest.mark.parametrize(
    ("prompts", "median", "longest"), [(32, 512, 512), (32, 256, 512), (128, 1024, 16_000)]
)
def test_most_tokens_are_real_on_64_shards(prompts, median, longest):
    random, shapes, real, room = np.random.default_rng(0), [], 0, 0
    for _ in range(10):
        openings = random.integers(50, 200, prompts)
        lengths = random.lognormal(np.log(median), 1, (prompts, 8)).clip(1, longest).astype(int)
        samples = [tiny.sample(at, openings[at], n) for (at, _), n in np.ndenumerate(lengths)]
        batches = pack(samples, Packing(64, 256, 16_384, 4096), "seq_mean", norm=1, shapes=shapes)
        real += real_tokens(batches, samples)
        room += sum(batch.tokens.size for batch in batches)
    print(
        f"{prompts} x 8 replies of median {median}, at most {longest}: {real / room:.3f} of the "
        f"tokens are real, in {len(shapes)} shape(s)"
    )
    assert real / room >= 0.8
