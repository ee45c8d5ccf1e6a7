"""Loads files as users save them, through the real loading code."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import pytest
from datasets import Dataset, DatasetDict
from PIL import Image
from trl import DatasetMixtureConfig, get_dataset

from recipes.config.build import RecipeArguments
from recipes.data import files
from recipes.data.rows import DataNeeds, prepare_rows
from recipes.data.sources import find_splits
from recipes.data.text import read_lines

ROWS = [
    {"prompt": "What is 3, plus 4?", "answer": "007"},
    {"prompt": "Café; or tea?", "answer": "NA"},
    {"prompt": 'Say "two"\nlines', "answer": "2024-01-02"},
    {"prompt": "Price in €", "answer": "1.50"},
]
CSV = 'prompt,answer\n"What is 3, plus 4?",007\nCafé; or tea?,NA\n"Say ""two""\nlines",2024-01-02\nPrice in €,1.50\n'
SEMICOLONS = (
    'prompt;answer\nWhat is 3, plus 4?;007\n"Café; or tea?";NA\n"Say ""two""\nlines";2024-01-02\nPrice in €;1.50'
)
TSV = 'prompt\tanswer\nWhat is 3, plus 4?\t007\nCafé; or tea?\tNA\n"Say ""two""\nlines"\t2024-01-02\nPrice in €\t1.50\n'
CHAT = [{"role": "user", "content": "Hi"}]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def save(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def load(path, split="train", column="prompt", streaming=False, needed=(), encoding=None, **needs):
    recipe = RecipeArguments(
        str(path), dataset_prompt_column=column, dataset_streaming=streaming, dataset_encoding=encoding
    )
    source = find_splits(recipe, DatasetMixtureConfig())[split]()
    return prepare_rows(source, DataNeeds(column, dict.fromkeys(needed, "the test takes"), **needs))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", CSV), ("a.tsv", TSV), ("a.jsonl", jsonl(ROWS)), ("a.json", json.dumps(ROWS, indent=1))],
    ids=["csv", "tsv", "jsonl", "json"],
)
def test_every_encoding_and_line_end_gives_the_same_rows(tmp_path, name, text, newline, encoding):
    assert list(load(save(tmp_path, name, text.replace("\n", newline).encode(encoding)))) == ROWS


SAME = {
    "semicolons.csv": SEMICOLONS,
    "tabs.csv": TSV,
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "My questions, for training\n\n" + CSV,
    "title-like-the-column.csv": "Prompt\n,\n" + CSV,
    "title-with-a-comma.csv": "My questions, for training\n" + CSV,
    "title-padded.csv": "My questions,\nSpring term,\n" + CSV,
    "title-with-values.csv": "Exported,2024-01-02\nAuthor:,Ann\n\n" + CSV,
    "blank-rows.csv": "\n" + CSV.replace("007\n", "007\n\n  \n,\n") + ",\n\n",
    "header-case.CSV": CSV.replace("prompt,answer", "Prompt ,ANSWER "),
    "spaces.csv": CSV.replace(",007", ", 007 ").replace("Café", " Café"),
    "trailing-separator.csv": CSV.replace("answer\n", "answer,\n").replace("NA\n", "NA,\n"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "a [copy] (2)/é.csv": CSV,
    "blank-lines.jsonl": "\n" + jsonl(ROWS).replace("}\n", "}\n \n"),
    "joined.jsonl": "\ufeff" + jsonl(ROWS[:2]) + "\ufeff" + jsonl(ROWS[2:]),
    "key-case.jsonl": jsonl(ROWS).replace('"prompt"', '"Prompt"').replace('"answer"', '"Answer"'),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": jsonl(ROWS),
    "row-a-line.json": "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, name):
    assert list(load(save(tmp_path, name, SAME[name]), needed=["answer"])) == ROWS


REFUSED = {
    "comma.csv": ("prompt,answer\na,1\nb, c,2\n", r"line 3: 3 cells, but the header has 2. Put a cell in double"),
    "one-column.csv": ("prompt\na\nb, c\n", r"line 3: 2 cells, but the header has 1"),
    "short.csv": ('prompt,answer\n"a\nb",1\nc\n', r"line 4: 1 cells"),
    "open-quote.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', r"line 3: a quoted cell does not end"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", r"line 1: the header has two columns named 'answer'"),
    "joined.csv": ("prompt,answer\na,1\nprompt,answer\nb,2\n", r"line 3: the header again"),
    "totals.csv": ("prompt,points\na,1\nb,2\nTotal,3\n", r"line 4: 'Total' looks like a row of totals"),
    "no-prompt.csv": ("prompt,answer\na,1\n,2\n", r"line 3: the prompt is empty"),
    "other-column.csv": ("Export\n\nproblem;answer\na, b;1\n", r"no column `prompt`.* are: 'problem', 'answer'"),
    "header-only.csv": ("prompt,answer\n", r"has no rows"),
    "fenced.csv": ("```csv\nprompt\na\n```\n", r"a Markdown code block"),
    "table.csv": ("| prompt | answer |\n| --- | :---: |\n| a | 1 |\n", r"is a Markdown table"),
    "empty.csv": ("", r"has no rows"),
    "stray-quotes.tsv": ('prompt\tanswer\n"Hi\t1\nb\t2\nsize 2"\t3\n', r"line 2: .* 3 lines that each look like a row"),
    "workbook.csv": (b"PK\x03\x04\x14\x00", r"is a workbook"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-12], r"cannot be read"),
    "wide.csv": ("prompt," + ",".join(map(str, range(1001))) + "\n" + "a," * 1001 + "a", r"limit of 1000 columns"),
    "broken.jsonl": ('{"prompt": "a"}\n\n{"prompt": "b",}\n{"prompt"\n', r"(?s)line 3: not valid JSON.*line 4: not"),
    "broken.json": ('[\n\n{"prompt": "a"},\n{"prompt": b}\n]', r"line 4: not valid JSON"),
    "strings.jsonl": ('"a"\n"b"\n', r"line 1: a row is an object"),
    "problem.jsonl": ('{"problem": "a"}\n', r"no column `prompt`.*`dataset_prompt_column`.* are: 'problem'"),
    "missing.jsonl": ('{"prompt": "a"}\n{"answer": "b"}\n', r"line 2: the prompt is empty"),
    "number.json": ('[{"prompt": "a"}, {"prompt": 7}]', r"item 2: a prompt is text or a list of chat messages"),
    "sharegpt.jsonl": (jsonl([{"prompt": [{"from": "human", "value": "a"}]}]), r"item 1: a chat message has a 'role'"),
    "both.jsonl": (jsonl([{"prompt": "a"}, {"prompt": CHAT}]), r"line 1 has a plain prompt, and line 2 has chat"),
    "surrogate.jsonl": ('{"prompt": "a"}\n{"prompt": "\\ud83d"}\n', r"line 2: holds half of a surrogate pair"),
    "deep.jsonl": ('{"prompt": "a"}\n{"x": ' + "[" * 200 + "]" * 200 + "}", r"line 2: nested deeper than the limit"),
    "deeper.json": ("[" * 100_000, r"nested deeper than the limit"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
    "reserved.jsonl": (jsonl([{"prompt": "a", "completions": "b"}]), r"column `completions`.* Rename it"),
    "image.jsonl": (jsonl([{"prompt": "a", "image": "gone.png"}] * 2), r"line 1: the image 'gone.png' cannot be"),
    "all-wrong.jsonl": ("x\n" * 100_000, r"line 10: [^\n]*\nMore rows have problems"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_doubtful_file_is_refused_with_its_line_and_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=message) as refusal:
        load(save(tmp_path, name, content))
    assert name in str(refusal.value)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.csv.gz"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "«\xa0été\xa0» €"), ("mac_roman", "café"), ("cp1250", "Łódź"), ("cp1251", "Жизнь"),
        ("shift_jis", "日本語の表"), ("gbk", "法国的首都"),
    ],
)  # fmt: skip
def test_a_legacy_encoding_is_read_only_by_its_name(tmp_path, name, encoding, text):
    prompts = ["plain"] * 3000 + [text]  # past the first block that is decoded
    lines = jsonl({"prompt": one} for one in ["plain", *prompts]) if "json" in name else "\n".join(["prompt", *prompts])
    content = lines.encode(encoding)
    path = save(tmp_path, name, gzip.compress(content) if name.endswith("gz") else content)
    with pytest.raises(ValueError, match=rf"{name}, line 3002: not valid utf-8.*`dataset_encoding`"):
        load(path)
    assert load(path, encoding=encoding)[-1]["prompt"] == text


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_comes_before_the_named_encoding(tmp_path, marked):
    assert list(load(save(tmp_path, "a.csv", CSV.encode(marked)), encoding="cp1252")) == ROWS


@pytest.mark.parametrize(
    ("content", "encoding", "line"),
    [
        (b"prompt\na\n\x81\n", "cp1252", 3),
        (b"prompt\na\n", "utf-16", 1),
        ("prompt\na\nb".encode("utf-16")[:-1], None, 3),
        ("prompt\n\ud83d\na".encode("utf-16", "surrogatepass"), None, 2),
        ("prompt\na\né".encode()[:-1], None, 3),
    ],
)
def test_whatever_does_not_decode_is_named_with_its_line(tmp_path, content, encoding, line):
    with pytest.raises(ValueError, match=rf"line {line}: not valid .*`dataset_encoding`"):
        load(save(tmp_path, "a.csv", content), encoding=encoding)


STRAY_QUOTES = [
    'a,1\nb,"\nc,"\nd,4',
    'a,1\nb,"\nc,3\nd,"',
    'a,1\n",2\n",3\nd,4',
    'a,1\nb, "\nc, "\nd, 4',
    'a,1\nb," \n\nc,"',
    'a,1\n"open,2\nsize 12",3\nd,4',
    'a,1\nb,"open\nc,3\nd,12"',
    'a,1\n"open, 2\nsize 12", 3',
    'a,1\n"open,\nsize 12",3',
    'a,1\n"open,200\nsize 12",300',
    'a,1\n"To be,2\nor not",3',
    'a,1\n"b, c","\nd,"',
]


@pytest.mark.parametrize("delimiter", ",;|")
@pytest.mark.parametrize("rows", STRAY_QUOTES)
def test_stray_quotes_never_join_rows(tmp_path, rows, delimiter):
    with pytest.raises(ValueError, match=r"line 3: a quoted cell runs over \d lines that each look like a row"):
        load(save(tmp_path, "a.csv", f"prompt,answer\n{rows}\n".replace(",", delimiter)))


@pytest.mark.parametrize(
    ("prompts", "quoting"),
    [
        (["Tom has 3, Ann has 4.\nAdd 3 and 4"], csv.QUOTE_MINIMAL),
        (
            ["Dear Bob,\nHow are you?", "It costs $1,000.\nWhat is half?", "\nTwo\nlines\n", "Halve 1,000.\n"],
            csv.QUOTE_MINIMAL,
        ),
        (["Add 1,2\nand 3"], csv.QUOTE_ALL),
        (["Add 1,2\nand 3"] + ["Two\nlines"] * 5, csv.QUOTE_MINIMAL),
    ],
)
def test_cells_of_several_lines_are_read_where_they_are_evidently_meant(tmp_path, prompts, quoting):
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerows([["prompt", "answer"], *([one, "7"] for one in prompts)])
    assert load(save(tmp_path, "a.csv", text.getvalue()))["prompt"] == prompts


@pytest.mark.parametrize(
    "text",
    [
        "question,answer\na,1\nprompt,2\nb,3",
        "question,answer\nprompt,2\nb,3",
        "question;answer\nOn time?;Prompt\nb;3",
        "question,answer\n\na,1\n\nprompt,2\n\nb,3",
        "Title\n\nquestion,answer\na,\nprompt,2\nb,3",
        ",question,answer\n0,a,1\n1,prompt,2\n2,b,3",
        "question, answer\na, 1\nprompt, 2\nb, 3",
        "question\na b\nprompt\nc",
        "question\nprompt\nc",
        "question,answer,note\na,1,\nprompt,2,\nb,3,",
    ],
)
def test_a_cell_that_says_prompt_is_not_the_header(tmp_path, text):
    with pytest.raises(ValueError, match=r"no column `prompt`.*`dataset_prompt_column`.* are: .*'question'"):
        load(save(tmp_path, "a.csv", text))


def test_a_title_may_stand_above_a_single_column(tmp_path):
    assert load(save(tmp_path, "a.csv", "My questions\n\nprompt\na\nprompt\n"))["prompt"] == ["a", "prompt"]


@pytest.mark.parametrize("role", ["User", "USER", " user "])
def test_a_role_is_read_in_any_letter_case(tmp_path, role):
    chat = [{"role": "System", "content": "Mine"}, {"role": role, "content": "Hi"}]
    rows = load(save(tmp_path, "a.json", json.dumps([{"prompt": chat}])), system_prompt="Ours")
    assert rows[0]["prompt"] == [{"role": "system", "content": "Mine"}, *CHAT]


@pytest.mark.parametrize("streaming", [False, True])
def test_the_answer_that_a_chat_ends_in_reaches_the_rewards_and_not_the_prompt(tmp_path, streaming, caplog):
    def said(*roles):
        return [{"role": role, "content": "42"} for role in roles]

    turns = [*CHAT, *said("assistant"), *CHAT]
    chats = [CHAT + said("assistant"), turns + said("Assistant"), CHAT + said("assistant", "tool", "gpt"), turns]
    Dataset.from_dict({"messages": chats}).to_parquet(tmp_path / "a.parquet")
    rows = list(load(tmp_path / "a.parquet", column="messages", streaming=streaming))
    assert [row["prompt"] for row in rows] == [CHAT, turns, CHAT, turns]
    assert [row["messages"] for row in rows] == chats
    assert "3 chats end in the assistant's answer" in caplog.text
    with pytest.raises(ValueError, match="item 1: the chat ends in the assistant's answer"):
        load(save(tmp_path, "a.json", json.dumps([{"prompt": chats[0]}])))
    with pytest.raises(ValueError, match="no question before it"):
        load(save(tmp_path, "a.json", json.dumps([{"messages": said("system", "assistant")}])), column="messages")


def mix(*entries, streaming=False, encoding=None):
    mixture = DatasetMixtureConfig(list(entries), streaming)
    source = find_splits(RecipeArguments(dataset_encoding=encoding), mixture)["train"]()
    return list(prepare_rows(source, DataNeeds("prompt", {})))


@pytest.mark.parametrize(
    "entry",
    [
        {"path": "csv", "data_files": "data/train.csv"},
        {"path": "csv", "data_files": {"train": ["data/*.csv"]}, "columns": ["Prompt", "answer"]},
        {"path": "csv", "data_dir": "data"},
        {"path": "csv", "data_files": "rows.txt"},
        {"path": "json", "data_files": "rows.jsonl"},
        {"path": "data"},
        {"path": "data/train.csv"},
    ],
    ids=str,
)
def test_a_text_file_under_datasets_is_read_as_under_dataset_name(tmp_path, monkeypatch, entry):
    monkeypatch.chdir(tmp_path)
    for name, text in {"data/train.csv": "Title\n" + SEMICOLONS, "rows.txt": CSV, "rows.jsonl": jsonl(ROWS)}.items():
        save(tmp_path, name, text.encode("cp1252"))
    assert mix(entry, encoding="cp1252") == ROWS
    with pytest.raises(ValueError, match=r"line \d: not valid utf-8.*`dataset_encoding`"):
        mix(entry)


@pytest.mark.parametrize("streaming", [False, True])
def test_each_part_of_a_mixture_keeps_its_own_types(tmp_path, streaming):
    own = [{"Prompt": "a", "answer": [1, {"b": None}]}]
    Dataset.from_list([{"prompt": "b", "answer": 7}]).to_parquet(tmp_path / "table/train.parquet")
    paths = [save(tmp_path, "a.csv", CSV), save(tmp_path, "a.jsonl", jsonl(own)), tmp_path / "table"]
    rows = mix(*({"path": str(path)} for path in paths), streaming=streaming)
    assert rows == [*ROWS, {"prompt": "a", "answer": own[0]["answer"]}, {"prompt": "b", "answer": 7}]


def test_a_mixture_names_a_bad_rows_file_and_finds_images_beside_each(tmp_path):
    for folder, width in (("a", 2), ("b", 3)):
        save(tmp_path, f"{folder}/rows.csv", "prompt,image\nHi,dot.png\n")
        Image.new("L", (width, 1)).save(tmp_path / folder / "dot.png")
    entries = [{"path": str(tmp_path / folder / "rows.csv")} for folder in "ab"]
    assert [row["image"].width for row in mix(*entries)] == [2, 3]
    (tmp_path / "b/dot.png").unlink()
    with pytest.raises(ValueError, match=r"line 2 of .*b/rows\.csv: the image"):
        mix(*entries)


def test_slices_and_fractions_of_text_files_take_the_rows_that_trl_takes(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for name in ("a/train", "a/test", "b/train"):
        save(tmp_path, f"{name}.csv", "prompt,note\n" + "".join(f"{name} {n},x\n" for n in range(23)))
    entries = [
        {"path": str(tmp_path / "a"), "split": "test[-5:]+train[10%:60%]", "fraction": 3, "columns": ["prompt"]},
        {"path": str(tmp_path / "b"), "fraction": 1, "columns": ["prompt"]},
    ]
    assert mix(*entries) == list(get_dataset(DatasetMixtureConfig(entries))["train"])


def test_valid_utf8_is_read_as_that_however_odd(tmp_path):
    rng = random.Random(0)
    blocks = [(1, 32), (32, 127), (0x80, 0x100), (0x100, 0x600), (0x4E00, 0x9000), (0xE000, 0xF000), (0x1F300, 0x1F700)]
    for _ in range(300):
        own = rng.sample(blocks, 2)
        text = "".join(chr(rng.randrange(*rng.choice(own))) for _ in range(rng.choice([1, 3, 40]))).replace("\r", "")
        assert "".join(read_lines(save(tmp_path, "a.csv", text))) == text


def test_a_header_inside_a_quoted_cell_is_not_the_header(tmp_path):
    rows = load(save(tmp_path, "a.csv", 'prompt\nfirst\n"Parse this:\nprompt,answer\na,1"\nlast\n'))
    assert [row["prompt"] for row in rows] == ["first", "Parse this:\nprompt,answer\na,1", "last"]


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_row_that_reads_as_a_header_with_another_separator_is_a_row(tmp_path, delimiter):
    rows = load(save(tmp_path, "a.csv", "prompt;answer\nfirst;1\nprompt, please;2\n".replace(";", delimiter)))
    assert [row["prompt"] for row in rows] == ["first", "prompt, please"]


def test_a_tsv_file_may_hold_quotes_as_plain_text(tmp_path):
    prompts = ['"Hello" means what?', '"Open', 'size 2"']
    rows = load(save(tmp_path, "a.tsv", "prompt\tanswer\n" + "".join(f"{one}\t1\n" for one in prompts)))
    assert [row["prompt"] for row in rows] == prompts


def test_quoted_spaces_and_unnamed_columns_are_kept(tmp_path):
    rows = load(save(tmp_path, "a.csv", ',prompt,A,a\n0,"The sky is ",x,y\n'))
    assert list(rows) == [{"column_1": "0", "prompt": "The sky is ", "A": "x", "a": "y"}]


@pytest.mark.parametrize("chunk", [1, 2, 1000])
def test_json_values_keep_their_types_and_shapes(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(files, "_CHUNK", chunk)
    answers = [None, 7, 0.3, "7", 10**30, True, {"a": 1}, {"b": [1, "x"]}, "null"]
    rows = [{"prompt": "p", "answer": one, "big": 10**at**2, "share": 0.1 * at} for at, one in enumerate(answers)]
    rows[3]["late"] = "x"
    loaded = load(save(tmp_path, "a.jsonl", jsonl(rows)))
    assert json.dumps(list(loaded)) == json.dumps([row | {"late": row.get("late")} for row in rows])


def test_schemas_that_differ_by_row_arrive_as_their_own_text(tmp_path):
    schemas = [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {"const": None}}}]
    path = save(tmp_path, "a.jsonl", jsonl({"prompt": "p", "schema": schema} for schema in schemas))
    assert [row["schema"] for row in load(path, needed=["schema"], schema_column="schema")] == list(
        map(json.dumps, schemas)
    )


@pytest.mark.parametrize("cell", [json.dumps(CHAT), repr(CHAT)])
def test_chat_messages_in_a_cell_are_read_as_messages(tmp_path, cell):
    assert load(save(tmp_path, "a.csv", 'prompt\n"' + cell.replace('"', '""') + '"\n'))[0]["prompt"] == CHAT


def test_a_named_column_and_a_system_prompt_make_the_prompt(tmp_path):
    own = [{"role": "system", "content": "Mine"}, *CHAT]
    path = save(tmp_path, "a.jsonl", jsonl({"Q": one, "prompt": "unused"} for one in ("Hi", CHAT, own)))
    rows = load(path, column="q", system_prompt="Ours", as_chat=True)
    ours = [{"role": "system", "content": "Ours"}, *CHAT]
    assert [row["prompt"] for row in rows] == [ours, ours, own]
    assert rows[0]["q"] == "Hi"
    assert load(path, column="q", system_prompt="", as_chat=True)[0]["prompt"] == CHAT


@pytest.mark.parametrize("streaming", [False, True])
def test_parquet_loses_the_nulls_that_arrow_pads_messages_with(tmp_path, streaming):
    named = [{"role": "user", "content": "Hi", "name": "me"}]
    path = tmp_path / "part [1].parquet"
    Dataset.from_list([{"Question": CHAT, "n": "007"}, {"Question": named, "n": "NA"}]).to_parquet(tmp_path / "a")
    rows = load((tmp_path / "a").rename(path), column="question", streaming=streaming)
    assert isinstance(rows, Dataset) != streaming
    assert [(row["prompt"], row["n"]) for row in rows] == [(CHAT, "007"), (named, "NA")]


def test_a_saved_folder_gives_its_rows_and_not_its_metadata(tmp_path):
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "one")
    DatasetDict(train=Dataset.from_list(ROWS[:1]), test=Dataset.from_list(ROWS[1:])).save_to_disk(tmp_path / "two")
    assert list(load(tmp_path / "one")) == ROWS
    assert list(load(tmp_path / "two", "test")) == ROWS[1:]


def test_a_folder_of_text_files_is_read_like_each_file(tmp_path):
    save(tmp_path, "train-1.csv", CSV)
    save(tmp_path, "train-2.csv", SEMICOLONS.encode("utf-16"))
    save(tmp_path, "test.csv", "prompt,answer\na,01\n")
    assert list(load(tmp_path)) == ROWS + ROWS
    assert list(load(tmp_path, "test")) == [{"prompt": "a", "answer": "01"}]
    save(tmp_path, "train-2.csv", "prompt,answer\n,1\n")
    with pytest.raises(ValueError, match=r"line 2 of train-2\.csv: the prompt is empty"):
        load(tmp_path)


def test_images_are_found_beside_the_file(tmp_path):
    Image.new("L", (5, 3)).save(tmp_path / "dot.png")
    (row,) = load(save(tmp_path, "a.csv", "prompt,image\nHi,dot.png\n"))
    assert (row["prompt"], row["image"].size, row["image"].mode) == (CHAT, (5, 3), "RGB")


def test_what_is_skipped_odd_or_empty_is_said(tmp_path, caplog):
    load(save(tmp_path, "a.csv", "Title\nprompt,answer\nThé,1\nb,\n"), needed=["answer"])
    assert "the header is on line 2" in caplog.text
    load(save(tmp_path, "a.jsonl", jsonl([{"prompt": CHAT}] + [{"prompt": [{"role": "critic", "content": "Hi"}]}] * 2)))
    assert caplog.text.count("the role") == caplog.text.count("line 2: the role 'critic' is none of") == 1
    assert "`answer` is empty in 1 of the rows, first in line 4" in caplog.text


def test_a_mistyped_file_name_is_not_looked_for_on_the_hub(tmp_path):
    save(tmp_path, "questions.csv", CSV)
    with pytest.raises(ValueError, match=r"no such file .* Did you mean `questions\.csv`"):
        load(tmp_path / "question.csv")


@pytest.mark.parametrize(
    ("name", "header", "row"), [("a.csv", "prompt,n\n", "Add {0} up,{0}\n"), ("a.jsonl", "", '{{"prompt":"{}"}}\n')]
)
def test_checking_holds_no_python_rows(tmp_path, name, header, row):
    path = save(tmp_path, name, header + "".join(map(row.format, range(60_000))))
    load(path)  # so that what it imports is not counted
    tracemalloc.start()
    assert len(load(path)) == 60_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60_000 * 150  # a dict for each row would take twice that
