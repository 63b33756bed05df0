"""The flags of the command line."""


def test_no_flag_abbreviates_one_of_torchrun():
    from torch.distributed.run import get_args_parser

    from minicl.cli.flags import make_parser

    (commands,) = make_parser()._subparsers._group_actions
    ours = {
        name for command in commands.choices.values() for name in command._option_string_actions
    } - {"-h", "--help"}
    theirs = get_args_parser()._option_string_actions
    assert len(ours) > 50
    assert [name for name in ours if any(other.startswith(name) for other in theirs)] == []
