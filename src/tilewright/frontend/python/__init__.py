"""Plain Python loops into flat programs, by running them on symbolic values."""
