import runpy
from pathlib import Path

import pytest
import tiny

import pullback as pb

main = runpy.run_path(str(Path(__file__).parents[2] / "examples/lora.py"))["main"]
LINE = "żółw walks slowly. "


def test_it_learns_a_text_and_the_saved_corrections_are_enough(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(LINE * 20, "utf-8-sig")
    common = [str(text), "--model", str(tiny.write(tmp_path)), "--quantize", "int8"]
    saved = str(tmp_path / "lora.safetensors")
    main([*common, "--steps", "200", "--lr", "0.02", "--save", saved])
    _, before, *_, after = capsys.readouterr().out.splitlines()
    assert LINE not in before and 2 * LINE in after
    assert len(pb.load(saved)) == 2 * 7 * 2  # blocks, linear layers, and factors
    main([*common, "--steps", "0", "--load", saved])
    assert 2 * LINE in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "text.txt"), (b"a", "too short"), (LINE.encode("utf-16"), "not UTF-8")],
)
def test_bad_files(tmp_path, content, message):
    if content:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / "text.txt"), "--model", str(tiny.write(tmp_path))])


def test_generation_follows_a_change_of_the_weights(tmp_path):
    def change(model):
        pb.random.seed(0)
        pb.nn.lora(pb.nn.quantize(model, 4), 2)
        for name, x in model.named_parameters():
            if name.endswith(".up"):
                pb.nn.init.normal_(x)
        return model

    used, fresh = (pb.models.load(tiny.write(tmp_path)) for _ in range(2))
    before = used.generate([5, 9], 6).tolist()
    after = change(used).generate([5, 9], 6).tolist()
    assert before != after == change(fresh).generate([5, 9], 6).tolist()
    # The inputs of a merged weight are not rounded, so a near tie may go the other way.
    merged = pb.nn.merge_lora(used).generate([5, 9], 6).tolist()
    assert merged[2:] == pb.argmax(pb.nn.merge_lora(fresh)(merged), axis=-1).tolist()[1:-1]
