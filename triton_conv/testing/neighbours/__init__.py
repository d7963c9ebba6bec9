"""The modules that lie beside a submission on the leaderboard, written anew for `check`."""
