"""The layouts of preferences, documents and exchanges."""

import json

import pytest

DPO = {"trainer": {"type": "dpo"}, "input_features": [{"name": "prompt"}], "output_features": [{"name": "chosen"}]}
CHAT = {"input_features": None, "output_features": None, "prompt": {"chat": {"column": "messages"}}}
KTO = {"trainer": {"type": "kto"}}
ASKED = "<s>[user]\n\nq</s>[assistant]\n\n"
DOCUMENTS = {"input_features": None, "output_features": None, "prompt": {"text": {"column": "text"}}}


def turn(role, content):
    return {"role": role, "content": content}


QUESTION, GOOD, BAD = [turn("user", "q")], [turn("assistant", "yes")], [turn("assistant", "no")]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}, {}),
        ({"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}, CHAT),
        ({"prompt": "q", "chosen": "yes", "rejected": "no"}, CHAT),
        ({"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, {}),
        ({"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD, "score_chosen": 9}, CHAT),
        ({"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, CHAT | {"prompt": {"chat": {"column": "chosen"}}}),
        ({"prompt": "q", "chosen": json.dumps(QUESTION + GOOD), "rejected": json.dumps(QUESTION + BAD)}, {}),
        ({"instruction": "q", "chosen": "yes", "rejected": "no"}, {"prompt": {"chat": {"user": "{instruction}"}}}),
        (
            {
                "conversations": [{"from": "human", "value": "q"}],
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": {"from": "gpt", "value": "no"},
            },
            CHAT | {"prompt": {"chat": {"column": "conversations"}}},
        ),
        ({"messages": QUESTION + GOOD, "rejected_response": "no"}, CHAT),
        ({"messages": QUESTION + GOOD, "rejected_messages": QUESTION + BAD}, CHAT),
        ({"messages": QUESTION + GOOD, "chosen": "yes", "rejected": "no"}, CHAT),
        ({"chosen_messages": QUESTION + GOOD, "rejected_messages": QUESTION + BAD}, CHAT),
        ({"chosen": QUESTION + GOOD, "rejected": "no"}, CHAT),
        ({"input": {"messages": QUESTION}, "preferred_output": GOOD, "non_preferred_output": BAD}, CHAT),
        ({"q": "q", "chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, {"prompt": {"chat": {"user": "{q}"}}}),
        ({"q": "q", "chosen": GOOD, "rejected": BAD[0]}, {"prompt": {"chat": {"user": "{q}"}}}),
    ],
)
def test_pairs_of_conversations(data, row, keys):
    loaded = data.rows([row], **DPO | keys)
    assert loaded.pairs() == [(ASKED, "yes</s>"), (ASKED, "no</s>")]
    assert "warning" not in loaded.log


def test_answers_to_different_prompts_are_no_pair(data):
    rows = [{"chosen": QUESTION + GOOD, "rejected": [turn("user", asked), *BAD]} for asked in ("other", "q")]
    loaded = data.rows(rows, **DPO)
    assert len(loaded.pairs()) == 2 and "follow different prompts" in loaded.log


@pytest.mark.parametrize(
    "keys",
    [{}, {"prompt": {"template": "Q: {q}"}}, DOCUMENTS | {"prompt": {"text": {"column": "a"}}}],
)
def test_turns_are_not_learned_as_json_text(data, keys):
    assert "line 2: 'a' holds turns" in data.rows([{"q": "q", "a": "x"}, {"q": "q", "a": GOOD}], code=3, **keys).log
    assert (
        '"role"'
        in data.rows([{"q": "q", "a": GOOD}], preprocessing={"allow_turns_as_text": True}, **keys).pairs()[0][1]
    )
    staff = json.dumps([{"name": "x", "role": "engineer"}])
    assert data.rows([{"q": "q", "a": staff}], **keys).pairs()[0][1] == staff + "</s>"


@pytest.mark.parametrize(
    ("row", "verdict", "keys"),
    [
        ({"messages": QUESTION + GOOD}, "label", CHAT),
        ({"q": "q", "completion": "a"}, "label", {"output_features": [{"name": "completion"}]}),
        ({"q": "q", "a": "a"}, "kto_tag", {}),
    ],
)
def test_bad_answers_are_not_learned_as_supervised_rows(data, row, verdict, keys):
    rows = [row | {verdict: good} for good in (True, 0)]
    assert "1 of the answers as bad" in data.rows(rows, code=3, **keys).log
    assert len(data.rows(rows, **keys | KTO).pairs()) == 2
    assert len(data.rows([row | {verdict: "travel"}], **keys).pairs()) == 1


def test_only_what_follows_the_common_turns_is_compared(data):
    history = [turn("user", "hi"), turn("assistant", "hello"), *QUESTION]
    loaded = data.rows([{"chosen": history + GOOD, "rejected": history + BAD}], **DPO)
    assert [learned for _, learned in loaded.pairs()] == ["yes</s>", "no</s>"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue", "rejected": " black"},
        {"chosen": "The sky is blue", "rejected": "The sky is black"},
        {"prompt_ids": [256, *b"The sky is"], "chosen_ids": [*b" blue", 257], "rejected_ids": [*b" black", 257]},
    ],
)
def test_pairs_of_text(data, row):
    assert data.rows([row], **DPO).pairs() == [("<s>The sky is", " blue</s>"), ("<s>The sky is", " black</s>")]


def test_a_prompt_is_cut_alike_for_both_answers(data):
    row = {"prompt": "0123456789", "chosen": "a", "rejected": "bcdefgh"}
    loaded = data.rows([row], preprocessing={"global_max_sequence_length": 8}, **DPO)
    assert loaded.pairs() == [("<s>019", "a</s>"), ("<s>019", "bcde")]
    assert "Truncated the prompt of 1 row" in loaded.log and "Truncated the target of 1 row" in loaded.log


def test_equal_and_missing_answers_are_reported(data):
    rows = [{"prompt": "q", "chosen": "a", "rejected": other} for other in ("b", "a", None, "a")]
    loaded = data.rows(rows, **DPO)
    assert len(loaded.pairs()) == 2
    assert "line 2) whose chosen and rejected answers are equal" in loaded.log and "Dropped 2 rows" in loaded.log
    assert "Dropped 1 row" in loaded.log
    assert (
        "no column 'rejected', which trainer.rejected_column needs"
        in data.rows([{"prompt": "q", "chosen": "a"}], code=3, **DPO).log
    )


@pytest.mark.parametrize(
    "row",
    [{"messages": QUESTION + GOOD, "label": False}, {"prompt": QUESTION, "completion": GOOD, "label": "TRUE "}],
)
def test_single_answers_for_kto(data, row):
    loaded = data.rows([row], **CHAT | KTO)
    assert loaded.pairs() == [(ASKED, "yes</s>")]
    assert "warning" not in loaded.log
    assert "line 1: 'label' is 'maybe'" in data.rows([row | {"label": "maybe"}], code=3, **CHAT | KTO).log


def test_a_csv_as_one_exchange(data):
    rows = data.write("rows.csv", 'q,a,topic\n"[{""role"": 1}]",yes,cats\nnext,,dogs\n')
    chat = {"system": "Be brief on {topic}.", "user": "{q}", "assistant": "{a}"}
    loaded = data.rows(rows, **CHAT | {"prompt": {"chat": chat}})
    assert loaded.pairs() == [
        ('<s>[system]\n\nBe brief on cats.</s>[user]\n\n[{"role": 1}]</s>[assistant]\n\n', "yes</s>")
    ]
    assert "Dropped 1 row" in loaded.log


@pytest.mark.parametrize("length", [2, 5, 6, 11, 12, 100])
def test_each_token_of_a_document_is_learned_once(data, length):
    loaded = data.rows([{"text": "0123456789"}], preprocessing={"global_max_sequence_length": length}, **DOCUMENTS)
    assert "".join(learned for _, learned in loaded.pairs()) == "0123456789</s>"
    assert [read for read, _ in loaded.pairs()] == ["<s>"] + [learned[-1] for _, learned in loaded.pairs()[:-1]]
    assert all(len(row["input_ids"]) == length for row in loaded.parts[0][:-1])
    assert "Truncated" not in loaded.log


def test_a_document_starts_with_eos_where_there_is_no_bos(data):
    tokenizer = json.loads((data.model / "tokenizer.json").read_text())
    data.write("model/tokenizer.json", json.dumps(tokenizer | {"post_processor": None}))
    assert data.rows([{"text": "ab</s>"}], **DOCUMENTS).pairs() == [("</s>", "ab</s>")]


def test_a_folder_of_documents(data):
    files = {
        "2.txt": "a,b\r\n1,2\r\n",
        "10.md": '{"text": 1}',
        "deep/test.TXT": "é".encode("utf-16"),
        "empty.txt": "\n",
    }
    for name, content in (files | {"list.json": "[]"}).items():
        data.write(f"notes/{name}", content)
    loaded = data.rows(str(data.folder / "notes"), **DOCUMENTS)
    assert [learned for _, learned in loaded.pairs()] == ["a,b\n1,2\n</s>", '{"text": 1}</s>', "é</s>"]
    assert "empty.txt" in loaded.log and "list.json" in loaded.log


def test_a_datasets_readme_is_no_document(data):
    data.write("set/README.md", "About")
    data.write("set/rows.jsonl", [{"text": "a"}])
    assert data.rows(str(data.folder / "set"), **DOCUMENTS).pairs() == [("<s>", "a</s>")]


def test_one_column_as_input_and_output_is_pointed_to_documents(data, finetune):
    config = data.config([{"q": "a"}], output_features=[{"name": "q"}])
    assert "set prompt.text.column" in finetune("validate", "--config", config).stderr


def test_where_a_prompt_is_cut_says_nothing_of_its_label(data):
    rows = [{"q": "0123456789", "a": " y"}, {"q": "0123456789", "a": "no "}]
    keys = {"output_features": [{"name": "a", "type": "category"}], "preprocessing": {"global_max_sequence_length": 8}}
    assert data.rows(rows, **keys).pairs() == [("<s>0189", "y</s>"), ("<s>0189", "no</s>")]
