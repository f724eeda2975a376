"""Runs the product's own formulas on numeric cases. REEF_SPEC_VECTORS may name another file."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reef_jax.learning import advantages, losses
from reef_jax.learning.batches import sample_weights

DEFAULT = Path(__file__).parent / "data" / "weight-recipes.json"
VECTORS = json.loads(Path(os.environ.get("REEF_SPEC_VECTORS") or DEFAULT).read_text())


def group_advantages(rewards, normalize_std=False):
    return {
        "advantages": [
            advantages.group_advantages(r, normalize_std=normalize_std) for r in rewards
        ],
        "keep_group": [advantages.has_spread(group) for group in rewards],
    }


def overlong_penalty(lengths, **settings):
    return {"penalty": [advantages.overlong_penalty(length, **settings) for length in lengths]}


def k3_kl(logp, ref_logp):
    logp, ref_logp = jnp.array(logp, float), jnp.array(ref_logp, float)
    gradient = jax.grad(lambda logp: losses.k3_kl(logp, ref_logp).sum())(logp)
    return {"kl": losses.k3_kl(logp, ref_logp), "grad_logp": gradient}


def tis_weights(old_logp, behaviour_logp, cap):
    return {"weights": losses.tis_weights(jnp.array(old_logp), jnp.array(behaviour_logp), cap=cap)}


def clipped_loss(logp, mask, aggregation, ratio, eps_low, eps_high, norm=0, **rest):
    mask = np.array(mask, bool)
    settings = losses.LossSettings(
        ratio, eps_low, eps_high, rest.pop("kl_coef", 0.0), rest.pop("tis_cap", 0.0)
    )
    arrays = {name: jnp.array(values, float) for name, values in rest.items()}
    (loss, sums), gradient = jax.value_and_grad(losses.policy_loss, has_aux=True)(
        jnp.array(logp, float),
        **{"ref_logp": None, "behaviour_logp": arrays["old_logp"], **arrays},
        weights=mask * sample_weights(mask.sum(axis=1), aggregation, norm=norm)[:, None],
        mask=mask,
        segments=np.ones(mask.shape, np.int32),
        settings=settings,
    )
    fraction = int(sums["clip_fraction"]) / max(1, mask.sum())
    return {"loss": loss, "grad_logp": gradient, "clip_fraction": fraction}


FORMULAS = {
    formula.__name__: formula
    for formula in (group_advantages, overlong_penalty, k3_kl, tis_weights, clipped_loss)
}


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize(
    "case", [case for case in VECTORS["cases"] if case["fn"] in FORMULAS], ids=lambda c: c["id"]
)
def test_formula_gives_the_expected_values(case, precision):
    with jax.enable_x64(precision == "float64"):
        got = FORMULAS[case["fn"]](**case["inputs"])
    for key, expected in case["expected"].items():
        values = np.asarray(got[key], np.float64)
        np.testing.assert_allclose(values, expected, **VECTORS["tolerance"][precision], err_msg=key)


@pytest.mark.parametrize("name", sorted({case["fn"] for case in VECTORS["cases"]} - set(FORMULAS)))
def test_formula_of_a_recipe_that_is_not_built(name):
    pytest.skip("its recipe is not part of reef_jax yet")
