"""Config files."""

from run_folders import sheet
from tiny import read_lines, run_cli


def test_a_config_file_gives_each_task_its_settings(t5, tasks, tmp_path, capsys):
    sheet(tmp_path / "may.csv", "farm", ("Text", "Kind"))
    text = f"""model = '{t5}'\nepochs = 1\nlr = 0.01\nmax_target_length = 4
        [[task]]\npath = '{tasks / "pets"}'
        [[task]]\npath = 'may.csv'\ninput_field = 'Text'\noutput_field = 'Kind'
        epochs = 2\nlr = 0.5"""
    (tmp_path / "run.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    command = ["train", "--config", tmp_path / "run.toml", "--out", tmp_path / "run", "--lr", 0.02]
    run_cli(capsys, *command)
    last = {
        line["task"]: (line["epoch"], line["lr"]) for line in read_lines(tmp_path / "run/log.jsonl")
    }
    assert last == {"pets": (1, 0.02), "may": (2, 0.02)}
    for old, new, message in [
        ("epochs = 2", "epochs = 3", "for task 'may': --epochs was 2"),
        ("epochs = 2", "lora_rank = 2", "lora_rank holds for the whole run"),
        ("epochs = 2", "epoch = 2", "Did you mean epochs"),
        ("epochs = 1", "epochs = 'one'", "must be a whole number"),
        ("epochs = 1", "epochs 1", "line 2"),
    ]:
        (tmp_path / "run.toml").write_text(text.replace(old, new))
        assert message in run_cli(capsys, *command, status=1)[1]
