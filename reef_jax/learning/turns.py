"""Joins the model calls of one episode into samples, with everything between replies masked out."""

from collections.abc import Sequence
from dataclasses import replace

from reef_jax.core.endpoint import Sampled
from reef_jax.core.records import Sample


def join_turns(turns: Sequence[Sampled]) -> list[Sample]:
    """One sample, unless a later prompt rewrote the past, as a template that drops reasoning does.

    Each token is then still trained once, in the very context that it was drawn in.
    """
    pieces: list[Sample] = []
    for turn in turns:
        prompt, reply, temperature = tuple(turn.prompt_ids), tuple(turn.token_ids), turn.temperature
        mask = (True,) * len(reply)
        piece = Sample(0, prompt, reply, tuple(turn.logprobs), temperature or 1.0, 0.0, mask)
        if pieces and (joined := _continued(pieces[-1], piece)):
            pieces[-1] = joined
        else:
            pieces.append(piece)
    total = sum(len(turn.token_ids) for turn in turns)
    return [replace(piece, share=sum(piece.mask) / max(1, total)) for piece in pieces]


def _continued(earlier: Sample, later: Sample) -> Sample | None:
    past = earlier.prompt_ids + earlier.token_ids
    if later.prompt_ids[: len(past)] != past or later.temperature != earlier.temperature:
        return None
    between = later.prompt_ids[len(past) :]
    return replace(
        earlier,
        token_ids=earlier.token_ids + between + later.token_ids,
        behaviour_logp=earlier.behaviour_logp + (0.0,) * len(between) + later.behaviour_logp,
        loss_mask=(*earlier.mask, *(False,) * len(between), *later.mask),
    )
