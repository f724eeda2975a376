import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from reef_jax import Task, UserError
from reef_jax.core.chat import Chat, conversation, render_prompts
from reef_jax.core.reply_format import as_scored
from reef_jax.tasks.rewards import load_reward


def chat_with(tmp_path, template, **options):
    tiny.write_tokenizer(tmp_path, template)
    return Chat(tmp_path, **options)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None], ids=["template", "no template"])
def test_a_prompt_has_exactly_one_start_token(tmp_path, template):
    ids = chat_with(tmp_path, template).encode(conversation("hi", "be brief"))
    assert ids[0] == tiny.START
    assert ids.count(tiny.START) == 1


@given(st.lists(st.sampled_from(["</s>", "<s>", "<end>", "<", "x", " ", "\ufdd00\ufdd1", "{{a}}"])))
def test_special_token_text_in_a_message_stays_text(opened, pieces):
    chat, text = opened[0].chat, "".join(pieces)
    ids = chat.encode(conversation(text, ""))
    assert [token for token in ids if token <= tiny.OTHER_END] == [tiny.START, tiny.END]
    assert chat.decode(ids) == f"u:{text}a:"


def test_every_listed_end_token_is_known(opened):
    assert opened[0].chat.end_ids == (tiny.END, tiny.OTHER_END)


def test_a_reply_inside_a_block_that_the_prompt_opened_scores_only_after_closing_it(
    tmp_path, folder
):
    template = tiny.TEMPLATE + "{% if enable_thinking %}<think>\n{% endif %}"
    data, task, reward = tiny.config_for(folder).data, Task("?", "18"), load_reward("math")
    [opened] = render_prompts([task], chat_with(tmp_path, template, thinking="on"), data)
    [plain] = render_prompts([task], chat_with(tmp_path, template, thinking="off"), data)
    assert reward(task, as_scored("The answer is 18", opened.opens_reasoning)) == 0
    assert reward(task, as_scored("Hmm.</think>The answer is 18", opened.opens_reasoning)) == 1
    assert reward(task, as_scored("The answer is 18", plain.opens_reasoning)) == 1


def test_a_prompt_one_token_too_long_is_refused_or_skipped_and_never_cut(opened, folder, caplog):
    chat = opened[0].chat
    tasks = [Task("x" * size, origin=f"tasks.csv, line {size}") for size in (10, 11)]
    fits = chat.encode(conversation("x" * 10, ""))
    data = tiny.config_for(folder, {"data.max_prompt_tokens": len(fits)}).data
    with pytest.raises(UserError, match=rf"line 11: the prompt has {len(fits) + 1} tokens"):
        render_prompts(tasks, chat, data)

    data.skip_long_prompts = True
    assert [prompt.ids for prompt in render_prompts(tasks, chat, data)] == [fits]
    assert "Skipped 1 of 2" in caplog.text


def test_a_template_that_refuses_the_messages_is_quoted(tmp_path):
    chat = chat_with(tmp_path, "{{ raise_exception('No system role here') }}")
    with pytest.raises(UserError, match="No system role here"):
        chat.encode(conversation("hi", "system"))
