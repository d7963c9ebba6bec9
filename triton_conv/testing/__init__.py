"""Running a file that someone else wrote: for `check`, `inspect`, `tune`, `bench` and exercises."""
