import contextlib
import threading

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reef_jax import RunError
from reef_jax.core.cpu_heap import cpu_heap
from reef_jax.sampling.engine import Engine
from reef_jax.sampling.held_weights import HeldWeights
from support import tiny
from support.schedulers import CONTEXT, conversations_for, drain, submit


@pytest.fixture(scope="module")
def releases(opened):
    weights = opened[1]
    return HeldWeights(weights), HeldWeights({name: 1.2 * w for name, w in weights.items()})


def started(scheduler, first):
    engine = Engine(lambda capacity: scheduler, lambda requests: scheduler.capacity)
    engine.start(first)
    return contextlib.closing(engine)


def assert_drawn_from_its_weights(model, job):
    reply, prompt = job.future.result(0), job.reply.request.prompt_ids
    expected = tiny.plain_logprobs(model.policy, job.held.weights, prompt, reply.token_ids)
    np.testing.assert_allclose(reply.logprobs, expected, atol=5e-5)


def test_a_call_gives_back_surplus_memory_before_it_is_waited_for(opened, releases, monkeypatch):
    threads = []
    monkeypatch.setattr(
        cpu_heap, "release_surplus", lambda during: threads.append(threading.current_thread().name)
    )
    with started(conversations_for(opened[0]), releases[0]) as engine:
        threads.clear()
        assert engine.call(lambda: ("no array", jax.numpy.ones(2)))[1].sum() == 2
        assert engine.call(lambda: "no array") == "no array"
    assert threads == ["device"]


def test_the_engine_draws_what_the_batch_sampler_draws(opened, releases):
    conversations = conversations_for(opened[0])
    jobs = [submit(conversations, releases[0], tiny.ids(n), seed=n) for n in (1, 2, 33, 60, 9, 7)]
    drain(conversations)
    expected = opened[0].sampler.generate(opened[1], [job.reply.request for job in jobs])
    assert [job.future.result().token_ids for job in jobs] == [c.token_ids for c in expected]


ACTIONS = st.tuples(
    st.integers(0, 1),  # The release.
    st.none() | st.integers(0, 9),  # The earlier request whose conversation it continues.
    st.sampled_from([1, 20, 140]),  # New tokens of prompt.
    st.integers(0, 3),  # Rounds before the next one.
    st.sampled_from([False, False, False, True]),  # Whether it is cancelled after them.
)


@given(st.lists(ACTIONS, min_size=3, max_size=9), st.sampled_from([1, 4000]))
@settings(max_examples=16)
def test_any_mix_of_conversations_releases_and_cancellations_gives_exact_log_probs(
    opened, releases, actions, cache_tokens
):
    conversations, jobs = conversations_for(opened[0], cache_tokens=cache_tokens), []
    for release, earlier, added, rounds, is_cancelled in actions:
        history = ()
        if jobs and earlier is not None:
            reply = jobs[earlier % len(jobs)].reply
            history = (*reply.request.prompt_ids, *reply.token_ids)[:220]
        jobs.append(submit(conversations, releases[release], history + tiny.ids(added, len(jobs))))
        for _ in range(rounds):
            conversations.advance()
        if is_cancelled:
            jobs[-1].future.cancel()
    drain(conversations)
    for job in jobs:
        if not job.future.cancelled():
            assert_drawn_from_its_weights(opened[0], job)


def test_earlier_turns_are_not_computed_again_until_the_weights_change(opened, releases):
    conversations = conversations_for(opened[0])
    histories = [tiny.ids(150, seed) for seed in range(4)]
    for turn, release in enumerate([0, 0, 0, 1]):
        for at, history in enumerate(histories):  # Four conversations take turns in four slots.
            job = submit(conversations, releases[release], history + tiny.ids(5))
            drain(conversations)
            reply = job.future.result()
            assert reply.cached_tokens == (len(history) - 1 if turn in (1, 2) else 0)
            assert_drawn_from_its_weights(opened[0], job)
            histories[at] = job.reply.request.prompt_ids + reply.token_ids


def test_a_reply_may_fill_the_context_to_its_last_token(opened, releases):
    conversations = conversations_for(opened[0])
    job = submit(conversations, releases[0], tiny.ids(CONTEXT - 12))
    drain(conversations)
    assert_drawn_from_its_weights(opened[0], job)


def test_a_cancelled_request_frees_its_slot_and_a_short_one_does_not_wait(opened, releases):
    conversations = conversations_for(opened[0])
    long = [submit(conversations, releases[0], tiny.ids(9), 400) for _ in range(4)]
    short = submit(conversations, releases[0], tiny.ids(9), 4)
    conversations.advance()
    assert not short.future.done()
    long[2].future.cancel()
    conversations.advance()
    assert short.future.done()
    assert [len(job.reply.token_ids) for job in long] == [16, 16, 8, 16]


def test_diverged_weights_fail_their_own_request_and_no_other(opened, releases):
    broken = HeldWeights({name: w * np.nan for name, w in opened[1].items()})
    conversations = conversations_for(opened[0], cache_tokens=1)
    failed = submit(conversations, broken, tiny.ids(540))
    beside = submit(conversations, releases[0], tiny.ids(40))
    drain(conversations)
    after = submit(conversations, releases[0], tiny.ids(99, 1))  # In the pages that held NaN.
    drain(conversations)
    assert isinstance(failed.future.exception(), RunError)
    for job in (beside, after):
        assert_drawn_from_its_weights(opened[0], job)


def test_alternatives_are_the_likeliest_tokens(opened, releases):
    conversations, prompt = conversations_for(opened[0]), tiny.ids(9)
    job = submit(conversations, releases[0], prompt, 3, alternatives=5, temperature=0.5)
    drain(conversations)
    expected = jax.nn.log_softmax(tiny.plain_logits(opened[0].policy, opened[1], prompt)[-1] / 0.5)
    ids, logprobs = zip(*job.future.result().alternatives[0], strict=True)
    assert list(ids) == np.argsort(-expected)[:5].tolist()
    np.testing.assert_allclose(logprobs, expected[np.array(ids)], atol=2e-5)


def test_no_request_waits_for_a_compile(opened, releases, compiles):
    with started(conversations_for(opened[0]), releases[0]) as engine:
        compiles.clear()
        jobs = [
            submit(engine, releases[n % 2], tiny.ids(n), alternatives=n % 3) for n in (1, 50, 301)
        ]
        for job in jobs:
            job.future.result(60)
        submit(engine, releases[0], tiny.ids(50) + tiny.ids(9)).future.result(60)
    assert compiles == []


def test_other_programs_run_on_the_device_thread_and_take_turns_with_replies(opened, releases):
    with started(conversations_for(opened[0]), releases[0]) as engine:
        job, seen = submit(engine, releases[0], tiny.ids(9), 500), set()
        while not job.future.done():
            seen.add(
                engine.call(lambda: (threading.current_thread().name, len(job.reply.token_ids)))
            )
    assert {name for name, _ in seen} == {"device"}
    assert len(seen) > 2


def test_the_engine_goes_on_after_a_fault_of_the_device(opened, releases):
    with started(conversations_for(opened[0]), releases[0]) as engine:
        with pytest.raises(RunError, match="Decoding failed"):
            submit(engine, HeldWeights({}), tiny.ids(9)).future.result(60)
        job = submit(engine, releases[0], tiny.ids(9))
        job.future.result(60)
    assert_drawn_from_its_weights(opened[0], job)


def test_a_mesh_serves_what_one_device_does(folder, opened, use_devices):
    use_devices(4)
    model, weights = tiny.open_model(folder, {"mesh.data": 1, "mesh.fsdp": 2, "mesh.tensor": 2})
    conversations, held = conversations_for(model), HeldWeights(weights)
    for prompt in (tiny.ids(20, 1), tiny.ids(20, 2), tiny.ids(20, 1) + tiny.ids(4)):
        job = submit(conversations, held, prompt)
        drain(conversations)
    assert job.future.result().cached_tokens == 20
    job.held = HeldWeights(opened[1])
    assert_drawn_from_its_weights(opened[0], job)


def test_a_learners_program_is_compiled_before_it_reaches_the_device_thread(opened, releases):
    threads = []

    def listen(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            threads.append(threading.current_thread().name)

    with started(conversations_for(opened[0]), releases[0]) as engine:
        jax.monitoring.register_event_duration_secs_listener(listen)
        program = jax.jit(static_argnums=0)(lambda scale, x: scale * x.sum())
        assert [
            engine.issue(program, n, np.ones(size)) for n, size in [(2, 3), (2, 4), (3, 4)]
        ] == [6, 8, 12]
        jax.monitoring.unregister_event_duration_listener(listen)
    assert set(threads) == {threading.current_thread().name}
