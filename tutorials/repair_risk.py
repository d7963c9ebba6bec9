"""Another name for `python -m tools.measure.repair_risk`."""

from tools.measure.repair_risk import main

if __name__ == "__main__":
    main()
