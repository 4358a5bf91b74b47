"""Finding contractions, and mapping them onto instructions on any target."""
