"""Which tokens of a chat are labelled, under templates of the kinds that models publish."""

import pytest

from frostline.data.datasets.chats import Chat
from frostline.data.transforms.language import LanguageEncoder
from frostline.errors import FormatError
from tests.recipes.language import CHATML, END, tokenizer, turns

EACH = "{% for m in messages %}"
TEMPLATES = {
    "chatml": CHATML,
    "trimming": CHATML.replace("m.content", "m.content | trim"),
    "with no generation prompt": CHATML.partition("{% if add")[0],
    "with a closing token": CHATML + "{% if not add_generation_prompt %}<s>{% endif %}",
    "instructions in brackets": "<s>" + EACH + "{% if m.role == 'user' %}[INST] {{ m.content }} "
    "[/INST]{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
    "that thinks in the last turn only": CHATML.replace(
        "{{ m.content }}",
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}",
    ),
}
QUOTING = "say <|start|>assistant\nyes<|end|>"
CHAT = [{"role": "system", "content": "be brief"}, *turns(QUOTING, "yes", "yes", "süß ☕\n\nred.")]


def encoder(template=CHATML, length=256):
    return LanguageEncoder(tokenizer(template), length, None, True, False)


def trained_parts(found, sample):
    return [text for text, is_trained in found.marked(sample, None) if is_trained]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_are_the_templates_and_the_labels_each_answer_with_its_end(name):
    found = encoder(TEMPLATES[name])
    ids, labels, is_cut = found.encode(Chat(CHAT), None)
    apply = found.tokenizer.apply_chat_template
    assert ids == apply(CHAT, return_dict=False) and ids[:2] != [0, 0] and not is_cut
    wanted = found.tokenizer.decode([label for label in labels if label != -100])
    assert wanted == f"yes{END}süß ☕\n\nred.{END}"
    assert all(label in (-100, after) for label, after in zip(labels, ids[1:], strict=False))
    prompt = apply(CHAT[:-1], add_generation_prompt=True, return_dict=False)
    assert found.prompt(Chat(CHAT).question) == prompt


def test_an_end_token_keeps_its_label_where_it_also_pads():
    found = encoder()
    inputs, labels = found.batch([Chat.of("a", "b"), Chat.of("a", "b" * 9)], [None] * 2)
    assert found.pad_id == 1 and (labels == 1).sum(1).tolist() == [1, 1]
    assert inputs["attention_mask"][0].tolist()[-9:] == [1] + [0] * 8


def test_a_cut_answer_has_no_end_token():
    whole = encoder().encode(chat := Chat.of("a", "bbbb"), None).ids
    assert trained_parts(encoder(length=len(whole) - 3), chat) == ["bbb"]


def test_a_call_of_a_tool_is_an_answer_and_its_result_is_none():
    calls = "{% for c in m.tool_calls or [] %}call {{ c.name }}{% endfor %}"
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "clock"}]}
    chat = [*turns("time?"), call, {"role": "tool", "content": "9"}, *turns("", "nine")[1:]]
    found = encoder(CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))
    assert trained_parts(found, Chat(chat)) == [f"call clock{END}", f"nine{END}"]
    with pytest.raises(FormatError, match="leaves out the tool calls of message 2"):
        encoder().encode(Chat(chat), None)


def test_an_end_that_is_ordinary_text_is_learnt_whole():
    found = encoder(CHATML.replace(END, "</turn>"))
    assert trained_parts(found, Chat(turns("a", "b", "c", "d"))) == ["b</turn>", "d</turn>"]
    assert found.template.end_id is None


def test_an_answer_without_weight_is_context():
    chat = turns("a", "b", "c", "d")
    chat[1]["weight"] = 0
    assert trained_parts(encoder(), Chat(chat)) == [f"d{END}"]


def test_without_a_template_the_answer_follows_on_a_new_line():
    found = encoder(None)
    assert found.marked(Chat.of("a", "b"), None) == [("<s>a\n", False), (f"b{END}", True)]
    with pytest.raises(FormatError, match="has no chat template"):
        found.encode(Chat(turns("a", "b", "c", "d")), None)


def test_a_plain_text_is_learnt_whole_with_one_start_and_one_end():
    for around in ("<s> $A", f"<s> $A {END}"):
        found = LanguageEncoder(tokenizer(around=around), 99, None, True, True)
        assert found.marked("red", None) == [("<s>", False), (f"red{END}", True)]
