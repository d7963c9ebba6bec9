"""Running the tuner: for a command line or a model. The search itself is in autotune/."""
