"""The Python front end, which translates a function into loops and stores by running it on symbolic values.

`translate.py` is the entry point. `frame.py` runs statements and `expressions.py` evaluates expressions, on the values
of `values.py`. They emit IR into a `Builder`. A translation restarts whenever it learns a fact that earlier code
needed, such as a second type for a variable.
"""
