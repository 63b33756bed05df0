"""More data for a task gets the task's wording."""

from routed_run import write

from minicl import load_task


def test_new_train_and_dev_rows_get_the_template(tmp_path):
    for folder, splits in (("old", ["train", "test"]), ("new", ["train", "dev"])):
        (tmp_path / folder).mkdir()
        for split in splits:
            write(tmp_path / folder / f"{split}.csv", [("text", "label"), (folder + split, "x")])
    task = load_task(tmp_path / "old", template="Sort {text} now")
    task = task.with_more(load_task(tmp_path / "new", need_test=False))
    prompts = [example.prompt for example in task.train + task.dev]
    assert prompts == ["Sort newtrain now", "Sort newdev now"]
