import pandas as pd
import pytest

from fedloom.config import ReadOptions
from fedloom.corpus import Chat
from fedloom.data.load_unlabelled import read_texts

ASK, REPLY = {"role": "user", "content": "Hi, you"}, {"role": "assistant", "content": "Hello"}
CALL = {"type": "function", "function": {"name": "price", "arguments": {"days": 5}}}


@pytest.mark.parametrize(
    "content",
    [
        [{"messages": [ASK, REPLY]}],
        [[ASK, REPLY], [ASK, REPLY]],
        [{"id": "a", "conversations": [{"from": "human", "value": "Hi, you"}, {"from": "gpt", "value": "Hello"}]}],
        [{"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi, you"}]}, REPLY]}],
        [{"prompt": [ASK], "completion": [REPLY]}],
        pd.DataFrame({"messages": [[ASK, REPLY]] * 2}).to_csv(),
        pd.DataFrame({"messages": [[ASK, REPLY]] * 2}).to_csv(index=False),
        pd.DataFrame({"prompt": ["Hi, you"], "messages": [[ASK | {"name": None}, REPLY]]}).to_parquet(),
    ],
    ids=range(8),
)
def test_chats_in_any_layout(load, content):
    rows = load(content)
    assert (rows.form, rows.texts[0], rows.answers[0]) == ("chat", "Hi, you\nHello", Chat([ASK, REPLY]))
    assert load(content, form="chat", prefer=rows.columns).answers == rows.answers


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "function_call": {"name": "price", "arguments": '{"days": 5}'}},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"from": "function_call", "value": '{"name": "price", "arguments": {"days": 5}}'},
    ],
)
def test_calls_and_tools_take_one_layout(load, turn):
    result = {"role": "function", "name": "price", "content": "3"}
    (chat,) = load([{"messages": [ASK, turn, result], "functions": [{"name": "price"}]}]).answers
    assert chat.messages[1:] == [{"role": "assistant", "content": "", "tool_calls": [CALL]}, result | {"role": "tool"}]
    assert chat.tools == [{"type": "function", "function": {"name": "price"}}]


def test_chats_that_teach_nothing_are_counted(load):
    picture = {"role": "user", "content": [{"type": "image_url"}]}
    chats = [[ASK, REPLY], [ASK], [ASK, REPLY | {"content": " "}], [picture, REPLY], [ASK | {"role": "cat"}], "Hi", []]
    assert load([{"messages": chat} for chat in chats]).skipped == {
        "no assistant turn": 2,
        "content that is not text": 1,
        "the unknown role 'cat'": 1,
        "messages that cannot be read": 1,
        "no messages": 1,
    }


def test_a_chat_to_predict_on_needs_no_reply(save):
    corpus = read_texts(save([{"messages": [ASK]}]), ReadOptions(), prefer={"text": ["messages"]})
    assert (corpus.texts, corpus.answers) == (["Hi, you"], [Chat([ASK])])


def test_a_reply_of_weight_0_keeps_its_mark_and_teaches_nothing(load):
    rows = load([{"messages": [ASK, REPLY | {"weight": 0}, ASK, REPLY | {"weight": weight}]} for weight in (1, 0)])
    assert rows.answers == [Chat([ASK, REPLY | {"weight": 0}, ASK, REPLY])]
    assert rows.skipped == {"no assistant turn": 1}
