"""The benchmark, which checks each contender's result before it times the call."""
