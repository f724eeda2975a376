import json

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from served import assistant, user

from reef_jax import UserError
from reef_jax.core.chat import Chat
from reef_jax.core.reply_format import ReplyFormat
from reef_jax.core.tool_format import tool_call

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "7", "days": 2}}\n</tool_call>'
FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, CALL[12:-13], "<", "{"]


@given(
    st.lists(st.sampled_from([*FRAGMENTS, "a", " ", "\n", "é"]), max_size=8),
    st.booleans(),
    st.booleans(),
)
@settings(max_examples=400)
def test_a_stream_never_has_to_take_anything_back(fragments, opens_reasoning, has_tools):
    text, reader = "".join(fragments), ReplyFormat(opens_reasoning, TOOLS if has_tools else ())
    reasoning, answer, _ = reader.whole(text)
    for end in range(len(text) + 1):
        early_reasoning, early_answer = reader.so_far(text[:end])
        assert reasoning.startswith(early_reasoning)
        assert answer.startswith(early_answer)


def test_plain_text_streams_at_once_but_for_what_may_become_a_stop_string():
    assert ReplyFormat(stop=["END"]).so_far("It is the EN") == ("", "It is the ")
    assert ReplyFormat(tools=TOOLS).so_far("<think>so</think>\n\nLet me") == ("so", "Let me")


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        '{"name": "weather", "parameters": {"city": "7", "days": 2}}',
        "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ],
)
def test_each_familys_tool_call_is_read(text):
    _, answer, [call] = ReplyFormat(tools=TOOLS).whole(text)
    assert (answer, call["function"]["name"]) == ("", "weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "7", "days": 2}


@pytest.mark.parametrize(
    "text",
    [CALL[:-5], CALL + CALL.replace("}}", "}"), '{"name": "Ana"}', "<tool_call>" + "[" * 9999],
)
def test_a_call_that_cannot_be_read_is_text(text):
    assert ReplyFormat(tools=TOOLS).whole(text) == ("", text, [])


def test_reasoning_that_is_cut_off_is_not_the_answer():
    assert ReplyFormat(opens_reasoning=True).whole("It may be 4") == ("It may be 4", "", [])


def chat_with(tmp_path, template):
    tiny.write_tokenizer(tmp_path, template)
    return Chat(tmp_path)


def history(arguments):
    call = tool_call("weather", {}) | {"function": {"name": "weather", "arguments": arguments}}
    return [user("Rain?"), assistant("", tool_calls=[call]), {"role": "tool", "content": "dry"}]


def test_a_template_without_tools_still_shows_them_their_calls_and_their_results(tmp_path):
    chat = chat_with(tmp_path, tiny.TEMPLATE)
    text = chat.decode(chat.encode(history('{"days":2}'), TOOLS))
    assert json.dumps(TOOLS[0]["function"]) in text
    assert '<tool_call>{"name": "weather", "arguments": {"days": 2}}</tool_call>' in text
    assert "u:<tool_response>dry</tool_response>" in text


WITH_TOOLS = (
    "{{ tools | tojson }}{{ mood }}{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
    "</s>{% endfor %}"
)
TAKES_TEXT = WITH_TOOLS.replace("arguments | tojson", "arguments if c.function.arguments is string")


@pytest.mark.parametrize(("template", "shown"), [(WITH_TOOLS, '{"a": 1}'), (TAKES_TEXT, '{"a":1}')])
def test_arguments_reach_a_template_in_the_form_that_it_takes(tmp_path, template, shown):
    chat = chat_with(tmp_path, template)
    assert chat.decode(chat.encode(history('{"a":1}'))).endswith(f"{shown}dry")


def test_special_token_text_stays_text_in_every_field(tmp_path):
    chat = chat_with(tmp_path, WITH_TOOLS)
    messages = history('{"</s>": "\\u003c/s>"}')
    messages[1]["reasoning_content"] = "</s>"
    tools = [{"function": {"name": "f", "description": "</s>"}}]
    ids = chat.encode(messages, tools, {"mood": "</s>"})
    assert (ids.count(tiny.END), chat.decode(ids).count("</s>")) == (3, 5)


def test_a_client_cannot_send_a_template_of_its_own(tmp_path):
    with pytest.raises(UserError, match="may not set chat_template"):
        chat_with(tmp_path, tiny.TEMPLATE).encode([user("hi")], (), {"chat_template": "{{ 7 }}"})


@given(st.text())
@settings(max_examples=50)
def test_the_bytes_of_tokens_add_up_to_their_text(opened, text):
    chat = opened[0].chat
    assert b"".join(map(chat.token_bytes, chat.encode_text(text)[1:])) == text.encode()
