"""What `plan` works out without the TPU compiler."""

import pytest
import tiny

from reef_jax.bench.plan.workload import Workload
from reef_jax.loop.models import configured_lora, open_model


def test_the_disk_holds_one_checkpoint_more_than_is_kept_and_every_release(opened):
    config = tiny.config_for("unused", {"steps": 10, "release.every": 4, "checkpoint.keep": 2})
    size = sum(tensor.size for tensor in opened[1].values())
    disk = Workload(config, opened[0].policy).disk_bytes()
    assert (disk["each host: base model"], disk["run: releases"]) == (2 * size, 3 * 4 * size)
    assert disk["run: checkpoints"] == pytest.approx(3 * 12 * size, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "uses_engine", "has_critic"),
    [("quickstart", False, False), ("sao", True, True), ("serve_openclaw", True, False)],
)
def test_a_recipe_says_what_its_programs_need(folder, name, uses_engine, has_critic):
    config = tiny.recipe_config(name, folder, {"data.max_prompt_tokens": 32})
    work = Workload(config, open_model(config, configured_lora(config)).policy)
    assert (work.uses_engine, "critic or reward model" in work.held) == (uses_engine, has_critic)
    assert "stablehlo" in work.phases["optimizer"].lower().as_text()


@pytest.mark.parametrize("name", ["quickstart", "serve_openclaw"])
def test_every_program_lowers_on_a_mesh_with_stacked_layers(folder, use_devices, name):
    use_devices(4)
    own = {"mesh.data": 1, "mesh.fsdp": 2, "mesh.tensor": 2, "model.scan_layers": True}
    config = tiny.recipe_config(name, folder, own | {"data.max_prompt_tokens": 32})
    work = Workload(config, open_model(config, configured_lora(config)).policy)
    texts = {phase: each.lower().as_text() for phase, each in work.phases.items()}
    assert all("stablehlo" in texts[phase] for phase in ("prefill", "cache", "decode", "gradient"))
