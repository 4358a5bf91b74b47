"""Programs in other languages, as flat programs."""
