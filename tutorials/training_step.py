"""Another name for `python -m tools.measure.training_step`."""

from tools.measure.training_step import main

if __name__ == "__main__":
    main()
