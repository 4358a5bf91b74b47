"""Derives facts from programs without changing them: dependences, validity and matches."""
