"""The named sets of shapes."""

from triton_conv.problem import Problem, describe


def _leaderboard(size: int, filter_size: int, channels: int, batch: int) -> Problem:
    return describe((batch, channels, size, size), (channels, channels, filter_size, filter_size))


# GPU MODE's conv2d_v2 checks a submission on these, then times it on the `board` suite.
LEADERBOARD_TESTS = (
    _leaderboard(32, 4, 16, 1),
    _leaderboard(32, 4, 16, 2),
    _leaderboard(64, 4, 32, 1),
    _leaderboard(64, 8, 32, 2),
    _leaderboard(128, 8, 64, 1),
)
RANKED = _leaderboard(256, 32, 128, 1)

SUITES: dict[str, tuple[Problem, ...]] = {
    "smoke": (
        describe((1, 4, 12, 12), (4, 4, 4, 4)),
        describe((2, 3, 17, 14), (5, 3, 3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
    ),
    "board": (
        _leaderboard(128, 8, 64, 4),
        _leaderboard(128, 16, 64, 4),
        _leaderboard(256, 16, 128, 2),
        RANKED,
    ),
    "ranked": (RANKED,),
    "batch": (RANKED, _leaderboard(256, 32, 128, 10)),
    "cnn": (
        describe((32, 64, 56, 56), (64, 64, 3, 3), padding=1),
        describe((32, 256, 14, 14), (256, 256, 3, 3), padding=1),
        describe((32, 256, 56, 56), (64, 256, 1, 1)),
        describe((32, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        describe((2, 320, 64, 64), (320, 320, 3, 3), padding=1),
        describe((32, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96),
        describe((32, 128, 56, 56), (128, 1, 31, 31), padding=15, groups=128),
    ),
}
