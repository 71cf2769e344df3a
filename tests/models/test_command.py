import io
import json
import signal
import subprocess
import sys
from itertools import pairwise

import pytest
import tiny

import pullback as pb
from pullback._command import main

TEMPLATE = """\
{% for m in messages %}
  {% if m.content == "refuse" %}{{ raise_exception("no such question") }}{% endif %}
{{ bos_token }}{{ m.role }}:{% generation %}{{ m.content | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}{% endif %}"""


@pytest.fixture(autouse=True)
def _on_numpy():
    with pb.config(compile="never"):
        yield


def chat_model(folder, template=TEMPLATE):
    config = {"chat_template": template, "bos_token": {"content": "<turn>"}, "eos_token": "<end>"}
    (tiny.write(folder) / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def reciter(folder, text):
    """A model that follows each token of `text` with the next."""
    tokens = pb.models.load_tokenizer(tiny.write(folder)).encode(text).ids
    weights = {key: x * (x.ndim == 1) for key, x in tiny.random_weights().items()}
    for feature, (token, following) in enumerate(pairwise(tokens)):
        weights["model.embed_tokens.weight"][token, feature] = 1
        weights["lm_head.weight"][following, feature] = 1
    return str(tiny.write(folder, weights, eos_token_id=tiny.END))


def test_it_streams_whole_characters_up_to_the_end_of_text(tmp_path, monkeypatch, capsys):
    writes = []
    monkeypatch.setattr(sys.stdout, "write", writes.append)
    assert main(["generate", reciter(tmp_path, "a龜é🙂!<end>more"), "a"]) == 0
    assert [piece for piece in writes if piece] == ["a", "龜", "é", "🙂", "!", "\n"]
    assert "read 1 tokens and wrote 11, at " in capsys.readouterr().err


@pytest.mark.parametrize("own_file", [False, True])
def test_the_chat_template(tmp_path, capsys, monkeypatch, own_file):
    folder = chat_model(tmp_path, "unused" if own_file else TEMPLATE)
    if own_file:
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("<é> {{ 1 }}".encode())))
    assert main(["generate", folder, "-", "--system", "Be brief", "-n", "12"]) == 0
    tokenizer = pb.models.load_tokenizer(folder)
    prompt = tokenizer.encode('<turn>system:"Be brief"<turn>user:"<é> {{ 1 }}"<turn>').ids
    answer = tiny.greedy(tiny.random_weights(), prompt, 12)[len(prompt) :]
    out, err = capsys.readouterr()
    assert out == tokenizer.decode(answer).rstrip("\ufffd") + "\n"
    assert f"read {len(prompt)} tokens and wrote 12 (the limit" in err


def test_raw_sampling_with_a_seed(tmp_path, capsys):
    def written(seed):
        flags = f"--raw -n 20 --temperature 2 --top-p 0.9 --quantize int8 --seed {seed}"
        assert main(["generate", chat_model(tmp_path), "Once", *flags.split()]) == 0
        return capsys.readouterr().out

    assert written(1) == written(1) != written(2)
    assert written(1).startswith("Once")


@pytest.mark.parametrize(
    ("template", "arguments", "message"),
    [
        (TEMPLATE, ["refuse"], "no such question"),
        ("{{ messages.append(1) }}", ["hi"], "unsafe"),
        ("{% if %}", ["hi"], "the chat template failed"),
        (None, [""], "the prompt is empty"),
        (None, ["hi", "--system", "x"], "--system needs a chat template"),
        (None, ["hi", "--top-p", "2"], "top_p"),
        (None, ["hi", "--device", "tpu"], "tpu"),
    ],
)
def test_errors_take_one_line(tmp_path, capsys, template, arguments, message):
    assert main(["generate", chat_model(tmp_path, template), *arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and message in err


def test_folders_that_cannot_write(tmp_path, capsys):
    (tiny.write(tmp_path) / "tokenizer.json").unlink()
    assert main(["generate", str(tmp_path), "hi"]) == 1
    assert main(["generate", str(tiny.write(tmp_path, model_type="bert")), "hi"]) == 1
    err = capsys.readouterr().err
    assert "has no tokenizer.json" in err and "is a bert model" in err


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
@pytest.mark.parametrize("status", [130, 141], ids=["ctrl-c", "closed-pipe"])
@pytest.mark.slow
def test_it_ends_quietly(tmp_path, status):
    command = [sys.executable, "-m", "pullback", "generate", reciter(tmp_path, "aba"), "a"]
    with subprocess.Popen(
        [*command, "-n", "100000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job's is off
    ) as process:
        try:
            assert process.stdout.read(6) == b"ababab"
            process.send_signal(signal.SIGINT) if status == 130 else process.stdout.close()
            assert (process.wait(60), process.stderr.read()) == (status, b"")
        finally:
            process.kill()


def test_info_needs_no_extra(tmp_path, capsys, monkeypatch):
    for name in ("huggingface_hub", "tokenizers", "jinja2"):
        monkeypatch.setitem(sys.modules, name, None)
    with pb.config(cache_dir=tmp_path / "absent"):
        assert main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["version"] == f"pullback {pb.__version__}"
    assert "cpu" in rows["devices"] and "threads" in rows["processor"]
    assert rows["cache"].startswith(f"{tmp_path / 'absent'}: 0 files")


@pytest.mark.skipif(sys.platform == "win32", reason="uses modes")
def test_info_says_when_the_cache_is_not_used(tmp_path, capsys):
    tmp_path.chmod(0o1777)
    with pb.config(cache_dir=tmp_path):
        assert main(["info"]) == 0
    assert "not used, since others can write to it" in capsys.readouterr().out
