"""What may be written to a run folder, by whom, and what must stay in it."""

import shutil
from pathlib import Path

import pytest
from run_folders import before_step, state
from tiny import (
    assert_same_state,
    edit_weights,
    file_names,
    make_model,
    make_task,
    outcome,
    run_cli,
    train_flags,
    trained,
)

from minicl import Learner, MiniclError, MiniclWarning

pytestmark = pytest.mark.filterwarnings("error::minicl.MiniclWarning")


@pytest.mark.parametrize("more", [[], ["--overwrite"]])
def test_a_second_run_is_refused_while_the_first_is_alive(
    t5, tasks, tmp_path, capsys, monkeypatch, more
):
    flags, errors = train_flags(t5, tasks, tmp_path / "run"), []
    before_step(
        monkeypatch,
        "pets",
        2,
        lambda trainer: errors.append(run_cli(capsys, *flags, *more, status=1)[1]),
    )
    run_cli(capsys, *flags)
    assert "Another run is using" in errors[0]


def test_overwrite_removes_only_what_minicl_wrote(t5, tasks, tmp_path, capsys):
    run, fresh = tmp_path / "run", tmp_path / "fresh"
    run_cli(capsys, *train_flags(t5, tasks, run))
    theirs = [run / "notes.txt", run / "state/mine.safetensors"]
    for path in theirs:
        path.write_text("mine")
    for out in (run, fresh):
        run_cli(capsys, *train_flags(t5, tasks, out, "olora", "yard", "--overwrite"))
    assert outcome(run) == outcome(fresh)
    assert file_names(run) - file_names(fresh) == {path.name for path in theirs}
    (tasks / "results.json").write_text("mine")
    assert (
        "no minicl.json"
        in run_cli(capsys, *train_flags(t5, tasks, tasks), "--overwrite", status=1)[1]
    )


def test_save_replaces_only_what_the_learner_loaded_or_saved(t5, tasks, tmp_path, capsys):
    learner = trained(t5, "inflora")
    Learner(t5).save(tmp_path / "saved")
    with pytest.raises(MiniclError, match="overwrite=True"):
        learner.save(tmp_path / "saved")
    learner.save(tmp_path / "saved", overwrite=True)
    learner.save(tmp_path / "copy")
    learner.save(tmp_path / "saved")
    assert Learner.load(tmp_path / "saved").tasks == ["pets", "farm"]
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run"))
    with pytest.raises(MiniclError, match="overwrite=True"):
        learner.save(tmp_path / "run")
    with pytest.raises(MiniclError, match="lacks the subspace memory"):
        Learner.load(tmp_path / "run", after="pets").learn(make_task("yard"))


def test_overwrite_keeps_the_old_run_until_the_new_one_has_begun(t5, tasks, tmp_path, capsys):
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run"))
    before = outcome(tmp_path / "run")
    broken = make_model(tmp_path / "broken", "t5")
    edit_weights(broken, lambda weights: weights["lm_head.weight"].zero_())
    err = run_cli(
        capsys, *train_flags(broken, tasks, tmp_path / "run", "olora"), "--overwrite", status=1
    )[1]
    assert "check before task" in err
    assert outcome(tmp_path / "run") == before


def test_files_that_minicl_did_not_write_stay(t5, tasks, tmp_path, capsys):
    theirs = [tmp_path / "mine" / name for name in ("results.json", "log.jsonl", "report.html")]
    theirs[0].parent.mkdir()
    for path in theirs:
        path.write_text("mine")
    for _ in range(2):
        trained(t5, "olora", ["pets"]).save(tmp_path / "mine", overwrite=True)
    err = run_cli(capsys, "train", "--out", tmp_path / "mine", "--add", tasks / "farm", status=1)[1]
    assert "did not write" in err
    assert [path.read_text() for path in theirs] == ["mine"] * 3


def test_weights_whose_manifest_was_lost_stay(t5, tasks, tmp_path, capsys):
    run = tmp_path / "run"
    run_cli(capsys, *train_flags(t5, tasks, run))
    old = [run / name for name in outcome(run)["weights"]]
    for path in [*run.glob("*.json*"), *run.glob("*.html")]:
        path.unlink()
    run_cli(capsys, *train_flags(t5, tasks, run, "olora"))
    assert all(path.exists() for path in old)


def test_a_stale_learner_cannot_replace_newer_work(t5, tasks, tmp_path, capsys):
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", "seqlora", "pets,yard"))
    stale = Learner.load(tmp_path / "run")
    run_cli(capsys, "train", "--out", tmp_path / "run", "--add", tasks / "farm")
    with pytest.raises(MiniclError, match="work that this learner lacks"):
        stale.save(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    with pytest.warns(MiniclWarning, match="no longer has the model as it was after 'pets'"):
        stale.save(tmp_path / "copy")
    assert_same_state(state(tmp_path / "copy"), stale.adapters.state_dict())


def test_a_save_names_the_weights_that_were_trained_on(tmp_path, monkeypatch):
    make_model(tmp_path / "model", "t5")
    shutil.copytree(tmp_path / "model", tmp_path / "original")
    monkeypatch.chdir(tmp_path)
    learner = trained("model", "olora", ["pets"])
    edit_weights(tmp_path / "model", lambda weights: weights["shared.weight"].add_(1))
    monkeypatch.chdir(tmp_path / "original")
    learner.save(tmp_path / "run")
    assert Learner.load(tmp_path / "run", model=tmp_path / "original").tasks == ["pets"]
    with pytest.raises(MiniclError, match="not those that the run was trained on"):
        Learner.load(tmp_path / "run")


def test_a_reader_sees_a_whole_checkpoint(t5, tmp_path, monkeypatch):
    writer = trained(t5, "inflora", ["pets"])
    writer.save(tmp_path / "run")
    for name in ("farm", "yard"):  # after one more, the first memory is still kept for undo
        writer.learn(make_task(name), epochs=1)
    real = Path.read_bytes

    def read_bytes(path):
        if path.name.startswith("memory-"):
            monkeypatch.undo()
            writer.save(tmp_path / "run")
        return real(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    assert Learner.load(tmp_path / "run").tasks == ["pets", "farm", "yard"]


def test_only_its_owner_can_read_the_rows_that_a_run_stores(t5, tasks, tmp_path, capsys):
    run = tmp_path / "run"
    run_cli(capsys, *train_flags(t5, tasks, run, "olora", "pets"))
    prompt = outcome(run)["predictions"][0]["prompt"]
    quoting = [x for x in run.rglob("*.*") if prompt.encode() in x.read_bytes()]
    assert len(quoting) >= 2
    for path in quoting:
        assert (run / path.relative_to(run).parts[0]).stat().st_mode & 0o077 == 0
