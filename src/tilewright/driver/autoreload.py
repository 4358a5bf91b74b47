"""Makes IPython's %autoreload update a jitted function in place, as it does a plain one."""

import sys
from collections.abc import Callable
from typing import Any


def follow_autoreload(kind: type, update: Callable[[Any, Any], None]) -> None:
    """If the extension is loaded, it will call `update(old, new)` for each reloaded object of this kind."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if isinstance(rules, list) and all(known is not update for _, known in rules):
        rules.append((lambda old, new: isinstance(old, kind) and isinstance(new, kind), update))
