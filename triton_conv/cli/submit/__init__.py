"""Submissions to GPU MODE's conv2d_v2 leaderboard: writing one, and checking anyone's."""
